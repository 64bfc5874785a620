"""Compiles an ATen graph when it is called, for all the sizes that Dynamo lets through if it can."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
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

_version_of = operator.attrgetter("_version")


class SpecializingGraph:
    # AOTAutograd passes the arguments as one list.
    _boxed_call = True

    def __init__(self, module: fx.GraphModule, settings: Settings, weights: Sequence[int]) -> None:
        """The inputs at the positions in `weights` are compiled in, for as long as they do not change."""
        self._module, self._settings = module, settings
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._signature = Signature(module)
        self._weights = [n for n in weights if isinstance(self._inputs[n].meta.get("val"), torch.Tensor)]
        self._frozen: _Frozen | None = None
        self._versions: list[tuple[Generalization, Stitching]] = []
        self._specialized: LruCache[Callable[..., Any]] = LruCache(REMEMBERED_KEYS)
        self._lock = forking.lock()

    def __call__(self, arguments: list[Any]) -> Any:
        if self._frozen and not self._frozen.matches(arguments):
            self._thaw()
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
        if self._weights and not self._frozen:
            self._frozen = _Frozen(arguments, self._weights)
        constants = {self._inputs[n]: arguments[n] for n in (self._frozen.positions if self._frozen else ())}
        parts = partition(Rehearsal(self._module, arguments), self._settings)
        general = Generalization(parts, self._signature, arguments)
        stitching = Stitching(parts, general.facts, constants, self._settings)
        self._versions.append((general, stitching))
        return stitching.at(general.rehearsed)

    def _thaw(self) -> None:
        with self._lock:
            self._versions, self._weights, self._frozen = [], [], None
            self._specialized = LruCache(REMEMBERED_KEYS)
        self._settings.warn_once(
            "a frozen weight", "has changed, so its graph now reads weights on every call"
        )


class _Frozen:
    """Notices when a weight is replaced, or written through PyTorch's operators."""

    def __init__(self, arguments: list[Any], positions: Sequence[int]) -> None:
        # Writes to a tensor made in inference mode are not counted.
        self.positions = [n for n in positions if not arguments[n].is_inference()]
        self._is_frozen = list(map(set(self.positions).__contains__, range(len(arguments))))
        self._stamps = self._stamp(arguments)
        # While these live, no other tensor can have their addresses.
        self._storages = [arguments[n].untyped_storage() for n in self.positions]

    def matches(self, arguments: list[Any]) -> bool:
        return self._stamp(arguments) == self._stamps

    def _stamp(self, arguments: list[Any]) -> list[int]:
        # A model has hundreds of weights, and every call waits for this. So no Python runs for each.
        weights = list(itertools.compress(arguments, self._is_frozen))
        return [*map(torch.Tensor.data_ptr, weights), *map(_version_of, weights)]


def side_effect(node: fx.Node) -> str | None:
    """The operator, if it must not be run a second time."""
    if node.target is torch.ops.higher_order.with_effects:
        return str(node.args[1])
    return str(node.target) if "c10d" in getattr(node.target, "namespace", "") else None
