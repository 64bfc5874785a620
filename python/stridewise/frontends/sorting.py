"""Sorts and scatters of any size, as a few launches of `sort`, `search` and `segment_reduce`.

A scatter is turned round: its indices are sorted, and each element of the result looks up the updates that
name it. So it needs no atomics, writes only its own element, and combines duplicates in their given order.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stridewise import dtypes
from stridewise.dialects import elementwise, ops
from stridewise.dialects.layout import inverse
from stridewise.dialects.op import require
from stridewise.frontends.tensor import Tensor

if TYPE_CHECKING:
    from stridewise.frontends.builder import Builder

# Up to this many updates, comparing every element with each is one launch and needs no sort.
_MOST_COMPARED_UPDATES = 4


def first_in_order(g: "Builder", x: Tensor, axis: int, count: int, *, descending: bool) -> Tensor:
    """The first `count` indices of a stable argsort. The fewer are wanted, the less is sorted."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if x.shape[axis] == 1 or not math.prod(shape):
        return g.iota(shape, axis)
    axes = (*(a for a in range(x.ndim) if a != axis), axis)
    order = _sorted_positions(g, _grouped(g, x, axes, (-1, x.shape[axis])), count, descending)
    return g.cast(_ungrouped(g, order, axes, shape), dtypes.I64)


def put_along_axis(
    g: "Builder", x: Tensor, indices: Tensor, values: Tensor, axis: int, reduce: str | None
) -> Tensor:
    known = reduce is None or (isinstance(reduce, str) and reduce in elementwise.COMBINERS)
    require(known, f"reduce must be None or one of {', '.join(elementwise.COMBINERS)}, not {reduce!r}")
    require(dtypes.is_integer(indices.dtype), f"indices must be integers, not {dtypes.NAMES[indices.dtype]}")
    others = [a for a in range(x.ndim) if a != axis]
    fits = indices.ndim == x.ndim and all(indices.shape[a] in (1, x.shape[a]) for a in others)
    require(fits, f"indices of shape {indices.shape} do not fit shape {x.shape} outside axis {axis}")
    size, count = x.shape[axis], indices.shape[axis]
    values = g.broadcast(values, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if not count or not math.prod(x.shape):
        return g.contiguous(x)
    require(size < ops.MOST_POSITIONS, f"an axis of size {size} is too long to scatter into")
    if x.dtype == dtypes.BOOL and reduce in ("sum", "prod"):
        reduce = "max" if reduce == "sum" else "min"
    targets = _targets(g, indices, size)
    if count <= _MOST_COMPARED_UPDATES:
        places = g.iota([size if a == axis else 1 for a in range(x.ndim)], axis, dtypes.I32)
        for n in range(count):
            one = (*[slice(None)] * axis, slice(n, n + 1))
            x = g.where(g.equal(places, targets[one]), _combined(g, reduce, x, values[one]), x)
        return x
    # Along the axes that the indices do not vary on, whole rows move together.
    varying, inner = ([a for a in others if (indices.shape[a] > 1) == varies] for varies in (True, False))
    axes, batch = (*varying, axis, *inner), math.prod(x.shape[a] for a in varying)
    updates = _grouped(g, values, axes, (batch, count, -1))
    written, new = _scattered(g, _grouped(g, targets, axes, (batch, count)), updates, size, reduce)
    written = _ungrouped(g, written, axes, [1 if a in inner else n for a, n in enumerate(x.shape)])
    return g.where(written, _combined(g, reduce, x, _ungrouped(g, new, axes, x.shape)), x)


def _sorted_positions(g: "Builder", keys: Tensor, count: int, descending: bool = False) -> Tensor:
    """Sorts short runs, then joins them until one is left. Each keeps only its first `count` positions."""
    batch, size = keys.shape
    require(size < ops.MOST_POSITIONS, f"an axis of size {size} is too long to sort")
    length = min(size, ops.LONGEST_SORTED_ROW)
    runs = -(-size // length)
    order = g.broadcast(g.iota((runs * length,), 0, dtypes.I32), (batch, runs * length))
    order, merge = g.reshape(order, (batch, runs, length)), False
    while True:
        length = min(count, order.shape[2])
        order = g._build(ops.Sort, keys, order, count=length, descending=descending, merge=merge)
        if runs == 1:
            return order[:, 0]
        joined = min(runs, max(ops.LONGEST_SORTED_ROW // length, 2))
        if missing := -runs % joined:
            order = g.pad(order, ((0, 0), (0, missing), (0, 0)), size)
        runs, merge = (runs + missing) // joined, joined == 2
        order = g.reshape(order, (batch, runs, joined * length))


def _targets(g: "Builder", indices: Tensor, size: int) -> Tensor:
    """As i32 and counted from the start. One that is out of range becomes `size`, which no element has."""
    wide = g.cast(indices, dtypes.I64)
    if indices.dtype.kind == "i":
        wide = g.where(wide < 0, wide + size, wide)
    return g.cast(g.where((wide >= 0) & (wide < size), wide, size), dtypes.I32)


def _scattered(
    g: "Builder", targets: Tensor, updates: Tensor, size: int, reduce: str | None
) -> tuple[Tensor, Tensor]:
    """For each of `size` rows, whether any update names it, and the last or the combination of those."""
    order = _sorted_positions(g, targets, targets.shape[1])
    bounds = g._build(ops.Search, _take_rows(g, targets, order), count=size + 1)
    starts, ends = bounds[:, :-1], bounds[:, 1:]
    if reduce is None:
        return ends > starts, _take_rows(g, updates, _take_rows(g, order, ends - 1))
    return ends > starts, g._build(
        ops.SegmentReduce, _take_rows(g, updates, order), starts, ends, kind=reduce
    )


def _take_rows(g: "Builder", x: Tensor, positions: Tensor) -> Tensor:
    """`x[b, positions[b, i]]`."""
    batch, size, *inner = x.shape
    if batch > 1:
        positions = positions + g.iota((batch, 1), 0, dtypes.I64 if batch * size >> 31 else dtypes.I32) * size
    return g.gather(g.reshape(x, (batch * size, *inner)), positions, 0)


def _combined(g: "Builder", reduce: str | None, old: Tensor, new: Tensor) -> Tensor:
    return new if reduce is None else g.elementwise(elementwise.COMBINERS[reduce], old, new)


def _grouped(g: "Builder", x: Tensor, axes: Sequence[int], shape: Sequence[int]) -> Tensor:
    return g.reshape(g.transpose(x, axes), shape)


def _ungrouped(g: "Builder", x: Tensor, axes: Sequence[int], shape: Sequence[int]) -> Tensor:
    return g.transpose(g.reshape(x, [shape[a] for a in axes]), inverse(axes))
