"""Restores the layouts that tracing loses.

AOTAutograd replaces in-place operators, and a few others, by ones whose results can have other strides. So
Dynamo's own graph is run once, and any result that differs from it is laid out anew. Only a graph in which
one does is run again for other sizes.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from stridewise.dialects.layout import Layout
from stridewise.frontends.aten.descriptions import Described, describe
from stridewise.pytorch.rehearsal import leaving_no_trace, storage_of
from stridewise.pytorch.signature import REMEMBERED_KEYS, Signature
from stridewise.support.lru import LruCache


class _Placed(NamedTuple):
    # For a view of an argument, the offset counts from that argument's.
    described: Described
    # The first of the arguments, then the results, that has the same storage.
    owner: int


class EagerLayouts:
    def __init__(
        self, module: fx.GraphModule, compiled: Callable[..., Any], written: Collection[int]
    ) -> None:
        """`written` holds the positions of the arguments that the graph changes."""
        self._module, self._compiled, self._written = module, compiled, written
        self._signature = Signature(module)
        # By result, what eager gives where ours differs, and what ours was.
        self._corrections: LruCache[dict[int, tuple[_Placed, _Placed]]] = LruCache(REMEMBERED_KEYS)
        # For the arguments that have needed no correction, their `_short_axes`.
        self._faithful: set[Hashable] = set()

    def __call__(self, *arguments: Any) -> Any:
        key = self._signature.key(arguments)
        corrections = self._corrections.get(key)
        if corrections is None and (kind := self._short_axes(arguments)) in self._faithful:
            corrections = self._corrections.put(key, {})
        if corrections is not None:
            results = self._compiled(*arguments)
        else:
            spares = [_spare(x) if n in self._written else x for n, x in enumerate(arguments)]
            with leaving_no_trace(self._module):
                wanted = _places(spares, self._module.forward(*spares))
            results = self._compiled(*arguments)
            corrections = self._corrections.put(key, _differences(wanted, _places(arguments, results)))
            if not corrections:
                self._faithful.add(kind)
        return _corrected(arguments, results, corrections) if corrections else results

    def _short_axes(self, arguments: Sequence[Any]) -> Hashable:
        """Which have no element or one. Two layouts that differ elsewhere may be the same there."""
        tensors = (x for n in self._signature.open if isinstance(x := arguments[n], torch.Tensor))
        return tuple(min(size, 2) for x in tensors for size in x.shape)


def _spare(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _places(arguments: Sequence[Any], results: Sequence[Any]) -> dict[int, _Placed]:
    owners: dict[int, int] = {}
    places = {}
    for n, x in enumerate((*arguments, *results)):
        if type(x) in (torch.Tensor, torch.nn.Parameter):
            owner = owners.setdefault(storage_of(x), n)
            if n >= len(arguments) and (described := describe(x)).is_plain and not x.is_conj():
                start = arguments[owner].storage_offset() if owner < len(arguments) else 0
                places[n - len(arguments)] = _Placed(described.moved_by(-start), owner)
    return places


def _differences(wanted: dict[int, _Placed], got: dict[int, _Placed]) -> dict[int, tuple[_Placed, _Placed]]:
    """Results that share a storage are corrected together."""
    pairs = {n: (wanted[n], got[n]) for n in wanted if n in got}
    owners = {want.owner for want, have in pairs.values() if want != have}
    return {n: pair for n, pair in pairs.items() if pair[0].owner in owners}


def _corrected(
    arguments: Sequence[Any], results: Sequence[Any], corrections: dict[int, tuple[_Placed, _Placed]]
) -> Sequence[Any]:
    if any(results[n].shape != want.described.shape for n, (want, _) in corrections.items()):
        return results  # Their sizes depend on values.
    corrected = list(results)
    for owner in {want.owner for want, _ in corrections.values()}:
        group = {n: pair for n, pair in corrections.items() if pair[0].owner == owner}
        if all(_has_same_addresses(*pair) for pair in group.values()):
            for n, (want, _) in group.items():
                corrected[n] = results[n].as_strided(want.described.shape, want.described.strides)
            continue
        layouts = {n: want.described for n, (want, _) in group.items()}
        if owner >= len(arguments):
            extent = max(x.offset + Layout(x.shape, x.strides).span for x in layouts.values())
            holder = results[next(iter(group))].new_empty(extent)
        else:
            holder = arguments[owner]
        if any(x.torch_dtype != holder.dtype for x in layouts.values()):
            continue
        for n, x in layouts.items():
            corrected[n] = holder.as_strided(x.shape, x.strides, holder.storage_offset() + x.offset)
            if owner >= len(arguments):
                once = tuple(slice(None if stride else 1) for stride in x.strides)
                corrected[n][once].copy_(results[n][once])
    return corrected


def _has_same_addresses(want: _Placed, have: _Placed) -> bool:
    x, y = want.described, have.described
    in_same_place = (want.owner, x.offset) == (have.owner, y.offset)
    return in_same_place and Layout(x.shape, x.strides).matches(Layout(y.shape, y.strides))
