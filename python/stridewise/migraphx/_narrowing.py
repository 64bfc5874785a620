"""Which nodes the `quantize_` functions leave in f32."""

from collections.abc import Collection

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.locations import nodes_of
from stridewise.frontends.graph import Graph, module_of

_PRODUCTS = {ops.Matmul: "dot", ops.Attention: "dot", ops.Conv: "convolution"}


def nodes_outside(graph: Graph, ins_names: Collection[str]) -> set[str]:
    """A node that was added by hand has its operator's name. One from ONNX goes by its products."""
    every, selected = set(), set()
    for op in modules.body(modules.main_graph(module_of(graph))):
        for node in nodes_of(op.location):
            every.add(node.name)
            if node.op_type in ins_names or _PRODUCTS.get(type(op)) in ins_names:
                selected.add(node.name)
    return every - selected


def products_outside(graph: Graph, ins_names: Collection[str]) -> set[str]:
    body = modules.body(modules.main_graph(module_of(graph)))
    others = (op for op in body if type(op) in _PRODUCTS and _PRODUCTS[type(op)] not in ins_names)
    return {node.name for op in others for node in nodes_of(op.location)}
