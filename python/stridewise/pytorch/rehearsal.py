"""Runs a graph once in PyTorch, to learn each value's layout and which values are views. No result is kept.

Fake tensors would cost less, but their strides are not always those of the kernels that they stand for.
"""

import contextlib
from collections.abc import Iterator, Sequence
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
        with torch.no_grad(), leaving_no_trace(module):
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


@contextlib.contextmanager
def leaving_no_trace(module: fx.GraphModule) -> Iterator[None]:
    """Undoes what running the graph does to the random generators and to the gradient mode."""
    examples = [node.meta.get("val", node.meta.get("example_value")) for node in module.graph.nodes]
    devices = {x.device for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor)}
    gpus = [device for device in devices if device.type == "cuda"]
    with torch.random.fork_rng(gpus), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


def storage_of(x: torch.Tensor) -> int:
    """Equal for tensors that share a storage, even an empty one."""
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


def _storages(value: Any) -> set[int]:
    return {storage_of(x) for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)}
