"""What may differ between two calls that both pass Dynamo's guards."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

MOST_SPECIALIZATIONS = 64
# How many keys are remembered. One that is forgotten needs no new compilation.
REMEMBERED_KEYS = 256


class Signature:
    """The guards fix everything about a tensor but its symbolic sizes and its storage offset."""

    def __init__(self, module: fx.GraphModule) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val", node.meta.get("example_value")) for node in inputs]
        tensors = {n: x for n, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        self.reads_storage = any(map(_reads_storage, module.graph.nodes))
        self._offsets = list(tensors) if self.reads_storage else []
        self._open_tensors = [n for n, x in tensors.items() if free_symbols(x)]
        numbers = (int, float, *torch.types.py_sym_types)
        self._numbers = [n for n, x in enumerate(examples) if isinstance(x, numbers)]
        # The positions of the arguments that the key looks at.
        self.open = sorted({*self._numbers, *self._open_tensors, *self._offsets})

    def key(self, arguments: Sequence[Any]) -> Hashable:
        if not self.open:
            return ()
        return (
            *[arguments[n] for n in self._numbers],
            *[(arguments[n].shape, arguments[n].stride()) for n in self._open_tensors],
            *[arguments[n].storage_offset() for n in self._offsets],
        )


def _reads_storage(node: fx.Node) -> bool:
    return node.op.startswith("call") and any(w in str(node.target) for w in ("as_strided", "storage_offset"))
