"""Compiles an ATen graph when it is called, for all the sizes that Dynamo lets through if it can."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import fx

from stridewise.pytorch.generalization import Generalization
from stridewise.pytorch.partition import partition
from stridewise.pytorch.rehearsal import Rehearsal
from stridewise.pytorch.settings import Settings
from stridewise.pytorch.signature import MOST_SPECIALIZATIONS, REMEMBERED_KEYS, Signature
from stridewise.pytorch.stitching import Stitching
from stridewise.support import forking
from stridewise.support.lru import LruCache


class SpecializingGraph:
    # AOTAutograd passes the arguments as one list.
    _boxed_call = True

    def __init__(
        self, module: fx.GraphModule, settings: Settings, weights: Mapping[int, torch.Tensor]
    ) -> None:
        """`weights` are compiled in, in place of the inputs at their positions."""
        self._module, self._settings = module, settings
        inputs = module.graph.find_nodes(op="placeholder")
        self._constants = {inputs[n]: weight for n, weight in weights.items()}
        self._signature = Signature(module)
        self._versions: list[tuple[Generalization, Stitching]] = []
        self._specialized: LruCache[Callable[..., Any]] = LruCache(REMEMBERED_KEYS)
        self._lock = forking.lock()

    def __call__(self, arguments: list[Any]) -> Any:
        key = self._signature.key(arguments)
        return (self._specialized.get(key) or self._specialize(key, arguments))(*arguments)

    def _specialize(self, key: Hashable, arguments: list[Any]) -> Callable[..., Any]:
        with self._lock:
            return self._specialized.get(key) or self._specialized.put(key, self._function_for(arguments))

    def _function_for(self, arguments: list[Any]) -> Callable[..., Any]:
        for general, stitching in self._versions:
            if point := general.point(arguments):
                return stitching.at(point)
        if len(self._versions) >= MOST_SPECIALIZATIONS:
            self._settings.warn_of_too_many(MOST_SPECIALIZATIONS)
            return self._module.forward
        if effect := next(filter(None, map(side_effect, self._module.graph.nodes)), None):
            self._settings.warn_once(effect, "has side effects, so its whole graph runs in PyTorch")
            return self._module.forward
        parts = partition(Rehearsal(self._module, arguments), self._settings)
        general = Generalization(parts, self._signature, arguments)
        stitching = Stitching(parts, general.facts, self._constants, self._settings)
        self._versions.append((general, stitching))
        return stitching.at(general.rehearsed)


def side_effect(node: fx.Node) -> str | None:
    """The operator, if it must not be run a second time."""
    if node.target is torch.ops.higher_order.with_effects:
        return str(node.args[1])
    return str(node.target) if "c10d" in getattr(node.target, "namespace", "") else None
