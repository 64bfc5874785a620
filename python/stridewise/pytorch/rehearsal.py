"""Runs a graph once in PyTorch, to learn each value's layout and which values are views. No result is kept.

Fake tensors would cost less, but their strides are not always those of the kernels that they stand for.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stridewise.frontends.aten.descriptions import describe, tensors_in


class Rehearsal(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.facts: dict[fx.Node, Any] = {}
        # The nodes whose results all lie in the storage of their first argument.
        self.views: set[fx.Node] = set()
        traced = _traced_devices(module)
        gpus = [device for device in traced if device.type == "cuda"]
        with torch.no_grad(), torch.random.fork_rng(gpus):
            self.run(*arguments)
        devices = [x.device for x in tensors_in(list(self.facts.values()))]
        # Where the kernels run. A graph for a GPU may also hold numbers on the host.
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        self.facts[node] = describe(value)
        if node.op == "call_function" and node.args and isinstance(node.args[0], fx.Node):
            source, storages = self.env[node.args[0]], _storages(value)
            if isinstance(source, torch.Tensor) and storages and storages == _storages(source):
                self.views.add(node)
        return value


def _traced_devices(module: fx.GraphModule) -> set[torch.device]:
    examples = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    return {x.device for x in examples if isinstance(x, torch.Tensor)}


def _storages(value: Any) -> set[int]:
    tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]
    return {x.untyped_storage()._cdata if x.layout == torch.strided else id(x) for x in tensors}
