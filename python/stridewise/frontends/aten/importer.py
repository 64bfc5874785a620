"""Builds one node of an ATen graph into a `Graph`."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import assume, fitted
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.aten import operators, registry  # noqa: F401 - importing operators registers them
from stridewise.frontends.aten.decompositions import Decomposition, decompose
from stridewise.frontends.aten.descriptions import Described, tensors_in, to_numpy
from stridewise.frontends.compositions import cast_marking_nan
from stridewise.frontends.graph import Graph

aten = torch.ops.aten
_SIZE_QUERIES = (
    aten.sym_size,
    aten.sym_stride,
    aten.sym_numel,
    aten.sym_storage_offset,
    aten._assert_tensor_metadata,
)
# Some decompositions lead back to their own operator.
_DEEPEST_DECOMPOSITION = 8


def import_node(
    g: Graph, node: fx.Node, value_of: Callable[[fx.Node], Any], facts: Mapping[fx.Node, Any], depth: int = 0
) -> Any:
    """A tensor, or a list that holds the results in use. `facts` describes the value of every node."""
    if node.op == "get_attr":
        return g.constant(to_numpy(operator.attrgetter(node.target)(node.graph.owning_module)))
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    op, result = node.target, facts[node]
    require(isinstance(op, torch._ops.OpOverload) and tensors_in(result), "it has no kernel")
    require(not op._schema.is_mutable, "it writes in place")
    is_single = isinstance(result, Described)
    wanted = None if is_single else tuple(sorted({user.args[1] for user in node.users if user.users}))
    expected = [result] if wanted is None else [result[n] for n in wanted]
    require(all(isinstance(each, Described) for each in expected), "a result is not a tensor")
    arguments = fx.node.map_arg((node.args, node.kwargs), value_of)
    described = fx.node.map_arg((node.args, node.kwargs), facts.__getitem__)
    if all(each.is_empty for each in expected):
        values = [None] * len(expected)
    elif (built := registry.apply(g, op, *arguments, result=result, operands=described[0])) is not None:
        values = [built] if wanted is None else [built[n] if n < len(built) else None for n in wanted]
    else:
        require(torch.Tag.nondeterministic_seeded not in op.tags, "it draws random numbers")
        require(depth < _DEEPEST_DECOMPOSITION, "it has no kernel")
        tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        # Another operator's decomposition may use it more freely, as index_fill's does index_copy.
        if not depth:
            _check_what_decomposing_would_allow(g, op, *arguments[0])
        values = _import_decomposition(g, decompose(op, described, wanted), tensors, depth + 1)
    checked = [_conformed(g, value, each) for value, each in zip(values, expected, strict=True)]
    return checked[0] if wanted is None else [dict(zip(wanted, checked)).get(n) for n in range(len(result))]


def is_about_sizes(node: fx.Node, facts: Mapping[fx.Node, Any]) -> bool:
    """Whether it reads no tensor's values."""
    packet = getattr(node.target, "overloadpacket", node.target)
    return packet in _SIZE_QUERIES or not tensors_in([facts[each] for each in node.all_input_nodes])


def _check_what_decomposing_would_allow(g: Graph, op: torch._ops.OpOverload, *operands: Any) -> None:
    """Eager PyTorch refuses indices that these decompositions count from the end, or into the next plane."""
    if op.overloadpacket in (aten.index_add, aten.index_copy):
        x, dim, indices, *_ = operands
        checks.indices(g, indices, x.shape[dim] if x.ndim else 1, from_end=False)
    elif op.overloadpacket in (aten.max_unpool2d, aten.max_unpool3d):
        _, indices, plane, *_ = operands
        checks.indices(g, indices, math.prod(plane), from_end=False)


def _import_decomposition(g: Graph, definition: Decomposition, inputs: list[Tensor], depth: int) -> list[Any]:
    (*body, output), facts = definition.module.graph.nodes, definition.facts
    for condition in definition.conditions:
        assume(g, condition, "PyTorch decomposes it in another way")
    values = {node: fitted(g, x, facts[node].shape) for node, x in zip(body, inputs)}
    for node in body[len(inputs) :]:
        if isinstance(node.meta.get("val"), (int, float, *torch.types.py_sym_types)):
            require(is_about_sizes(node, facts), f"it needs {node.target}, and it has no kernel")
            values[node] = facts[node]
            continue
        try:
            values[node] = import_node(g, node, values.__getitem__, facts, depth)
        except Error as error:
            raise Error(f"it needs {node.target}, and {error}" if depth == 1 else str(error)) from None
    return list(fx.node.map_arg(output.args[0], values.__getitem__))


def _conformed(g: Graph, value: Any, expected: Described) -> Tensor:
    if expected.is_empty:
        return g.broadcast(g.constant(0, expected.dtype), expected.shape)
    value = value() if callable(value) else value
    value = fitted(g, value, expected.shape) if isinstance(value, Tensor) else None
    require(value is not None and value.shape == expected.shape, "one of its results has no kernel")
    return cast_marking_nan(g, value, expected.dtype)
