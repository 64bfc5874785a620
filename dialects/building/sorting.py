"""Sorts and scatters of any size, as a few launches of `sort`, `search` and `segment_reduce`.

A scatter is turned round: its indices are sorted, and each element of the result looks up the updates that
name it. So it needs no atomics, writes only its own element, and combines duplicates in their given order.
"""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from stridewise.dialects import elementwise, ops
from stridewise.dialects.building import loops
from stridewise.dialects.building.assumptions import assume, fitted, keep_within
from stridewise.dialects.building.tensor import Tensor, build
from stridewise.dialects.layout import Layout, inverse
from stridewise.dialects.op import require
from stridewise.support import dtypes, limits, sizes
from stridewise.support.sizes import Int, minimum

if TYPE_CHECKING:
    from stridewise.dialects.building.builder import Builder

# Up to this many updates, comparing every element with each is one launch and needs no sort.
_MOST_COMPARED_UPDATES = 4
# A thread combines a segment by itself, so from this average length on, they are combined in two rounds.
_LONG_SEGMENT = 256
# Outside a loop, each round of merging is a kernel to compile. An axis that nobody has bounded gets rounds
# for this many times its usual size, and for this size at least.
_GROWTH, _LEAST_BOUND = 64, 1 << 16
# Filtering takes two more launches, in which time a large chip sorts about this many keys.
_FEWEST_FILTERED_KEYS, _SHORTEST_PIECE = 1 << 19, 4


def first_in_order(g: "Builder", x: Tensor, axis: int, count: Int, *, descending: bool) -> Tensor:
    """The first `count` indices of a stable argsort. The fewer are wanted, the less is sorted."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    for condition in (count >= 0, count <= x.shape[axis]):
        assume(g, condition, f"cannot take {count} elements from an axis of size {x.shape[axis]}")
    if x.shape[axis] == 1 or 0 in (*shape, x.shape[axis]):
        return g.iota(shape, axis)
    axes = (*(a for a in range(x.ndim) if a != axis), axis)
    rows = math.prod(x.shape[a] for a in axes[:-1])
    keys = _grouped(g, x, axes, (rows, x.shape[axis]))
    candidates = _candidates(g, keys, count, descending)
    order = _sorted_positions(g, keys, count, descending, candidates)
    if candidates is not None or sizes.known(x.shape[axis] > ops.LONGEST_SORTED_ROW):
        # The runs' padding never comes first, but only this tells a later check of these indices so.
        order = g.minimum(order, x.shape[axis] - 1)
    return g.cast(_ungrouped(g, order, axes, shape), dtypes.I64)


def take_along_axis(g: "Builder", x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As in NumPy, but an index outside `range(x.shape[axis])` gives an arbitrary value."""
    # The last axes that the indices do not vary on are taken as whole rows.
    end = 1 + max(a for a, size in enumerate(indices.shape) if a == axis or size != 1)
    indexed = x.shape[:end]
    dtype = dtypes.I32 if sizes.known(math.prod(indexed) < 1 << 31) else dtypes.I64
    strides = Layout.dense(indexed).strides
    flat = g.cast(g.reshape(indices, indices.shape[:end]), dtype)
    flat = flat if strides[axis] == 1 else flat * strides[axis]
    for a, size in enumerate(indexed):
        if a != axis and size != 1:
            flat += g.iota((size, *[1] * (end - 1 - a)), 0, dtype) * strides[a]
    return g.gather(g.reshape(x, (math.prod(indexed), *x.shape[end:])), flat, 0, checked=False)


def put_along_axis(
    g: "Builder", x: Tensor, indices: Tensor, values: Tensor, axis: int, reduce: str | None
) -> Tensor:
    known = reduce is None or (isinstance(reduce, str) and reduce in elementwise.COMBINERS)
    require(known, f"reduce must be None or one of {', '.join(elementwise.COMBINERS)}, not {reduce!r}")
    require(dtypes.is_integer(indices.dtype), f"indices must be integers, not {dtypes.NAMES[indices.dtype]}")
    others = [a for a in range(x.ndim) if a != axis]
    lengths = enumerate(zip(indices.shape, x.shape))
    indices = fitted(g, indices, [None if a == axis or have == 1 else want for a, (have, want) in lengths])
    fits = indices.ndim == x.ndim and all(indices.shape[a] in (1, x.shape[a]) for a in others)
    require(fits, f"indices of shape {indices.shape} do not fit shape {x.shape} outside axis {axis}")
    size, count = x.shape[axis], indices.shape[axis]
    values = g.broadcast(values, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if 0 in (count, *x.shape):
        return g.contiguous(x)
    keep_within(g, limits.POSITIONS, size, "the axis to scatter into has {} elements")
    if x.dtype == dtypes.BOOL and reduce in ("sum", "prod"):
        reduce = "max" if reduce == "sum" else "min"
    # Exporters broadcast the indices of whole rows, which need sorting only once.
    repeated = [a for a in others if indices.strides[a] == 0 and sizes.known(indices.shape[a] > 0)]
    indices = indices[tuple(slice(1 if a in repeated else None) for a in range(x.ndim))]
    targets = _targets(g, indices, size)
    if sizes.is_fixed(count) and count <= _MOST_COMPARED_UPDATES:
        places = g.iota([size if a == axis else 1 for a in range(x.ndim)], axis, dtypes.I32)
        for n in range(count):
            one = (*[slice(None)] * axis, slice(n, n + 1))
            x = g.where(g.equal(places, targets[one]), _combined(g, reduce, x, values[one]), x)
        return x
    # Along the axes that the indices do not vary on, whole rows move together.
    varying, inner = ([a for a in others if (indices.shape[a] != 1) == varies] for varies in (True, False))
    axes, batch = (*varying, axis, *inner), math.prod(x.shape[a] for a in varying)
    updates = _grouped(g, values, axes, (batch, count, math.prod(x.shape[a] for a in inner)))
    written, new = _scattered(g, _grouped(g, targets, axes, (batch, count)), updates, size, reduce)
    written = _ungrouped(g, written, axes, [1 if a in inner else n for a, n in enumerate(x.shape)])
    return g.where(written, _combined(g, reduce, x, _ungrouped(g, new, axes, x.shape)), x)


def _candidates(g: "Builder", keys: Tensor, count: Int, descending: bool) -> Tensor | None:
    """Fewer positions, among which are the first `count`, if finding them pays.

    A row is cut into pieces, and each stands for its best key. The first `count` pieces hold them all.
    """
    batch, size = keys.shape
    if not sizes.is_fixed(count) or dtypes.is_narrow(keys.dtype):
        return None
    # There are then about as many pieces as candidates.
    length = 1 << (sizes.usual(size) // count).bit_length() // 2
    if length < _SHORTEST_PIECE or sizes.usual(batch * size) < _FEWEST_FILTERED_KEYS:
        return None
    kind, pieces = "max" if descending else "min", sizes.maximum(-(-size // length), count)
    if dtypes.is_float(keys.dtype) and not descending:
        keys = _as_ordered_integers(g, keys)
    if pieces * length != size:
        last = g.constant(elementwise.identity(kind, keys.dtype), keys.dtype)
        keys = g.pad(keys, ((0, 0), (0, pieces * length - size)), last)
    best = g.reduce(kind, g.reshape(keys, (batch, pieces, length)), 2)
    starts = _sorted_positions(g, best, count, descending)[..., None] * length
    return g.reshape(starts + g.iota((length,), 0, dtypes.I32), (batch, count * length))


def _as_ordered_integers(g: "Builder", x: Tensor) -> Tensor:
    """NaN comes last in a sort, but a minimum of floats would put it first."""
    bits = build(g, ops.Bitcast, x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
    greatest = int(np.iinfo(bits.dtype).max)
    return g.where(g.isnan(x), greatest, g.where(bits < 0, -(bits & greatest), bits))


def _sorted_positions(
    g: "Builder", keys: Tensor, count: Int, descending: bool = False, among: Tensor | None = None
) -> Tensor:
    """Sorts short runs, then joins them until one is left. Each keeps only its first `count` positions.

    Unless a loop merges them, there are rounds for the greatest size. Those that a smaller one does not need
    have no runs, and so are never launched.
    """
    (batch, size), stray = (keys if among is None else among).shape, keys.shape[1]
    keep_within(g, limits.POSITIONS, stray, "the axis to sort has {} elements")
    # How many keys each run stands for.
    span, greatest = ops.LONGEST_SORTED_ROW, _greatest(size)
    # Merging is faster for a multiple of four. Positions past the end come last.
    step = 4 if greatest > span and not sizes.is_fixed(count) else 1
    kept, length = -(-count // step) * step, minimum(-(-size // step) * step, span)
    runs = 1 if sizes.known(size <= span) else -(-size // span)
    if among is None:
        order = g.broadcast(g.iota((runs * length,), 0, dtypes.I32), (batch, runs * length))
    else:
        order = among if runs * length == size else g.pad(among, ((0, 0), (0, runs * length - size)), stray)
    order = g.reshape(order, (batch, runs, length))
    order = build(g, ops.Sort, keys, order, count=minimum(kept, span), descending=descending, merge=False)
    if not sizes.is_fixed(size) and count == size and greatest > span and loops.can_repeat(g):
        return _merged_in_a_loop(g, keys, order, descending)
    rounds = [order]
    while span < greatest:
        runs, length = -(-size // span), order.shape[2]
        ways = max(ops.LONGEST_SORTED_ROW // max(sizes.greatest(length), 1), 2)
        joined = 2 if ways == 2 else minimum(runs, ways)
        groups = minimum(-(-runs // ways), sizes.maximum(runs - 1, 0))
        order = g.reshape(_with_runs(g, order, groups * joined, stray), (batch, groups, joined * length))
        span *= ways
        length, merge = minimum(kept, span), joined == 2
        order = build(g, ops.Sort, keys, order, count=length, descending=descending, merge=merge)
        rounds.append(order)
    assume(g, size <= span, "the axis to sort has grown too long; give its dimensions a range")
    return _only_run(g, rounds, count)


def _merged_in_a_loop(g: "Builder", keys: Tensor, order: Tensor, descending: bool) -> Tensor:
    """Runs that keep every position can merge where they lie, so one kernel serves every round."""
    (batch, runs, length), first = order.shape, ops.LONGEST_SORTED_ROW.bit_length()
    steps = sizes.minimum(sizes.bit_length(runs - 1), ops.MERGE_LEVELS[1] + 1 - first)
    # A loop reads aligned rows with no launch.
    levels = g.constant(np.arange(first, ops.MERGE_LEVELS[1] + 1, dtype=np.int32)[:, None].repeat(4, 1))

    def merge(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        options = {"count": runs * length, "descending": descending, "merge": True}
        return [build(g, ops.Sort, keys, states[0], rows[0][0], **options)], []

    (order,), _ = loops.repeat(
        g, steps, merge, [g.reshape(order, (batch, 1, runs * length))], [levels[:steps]]
    )
    return fitted(g, order[:, 0, : keys.shape[1]], keys.shape)


def _only_run(g: "Builder", rounds: Sequence[Tensor], count: Int) -> Tensor:
    """At any size, just one round leaves a single run."""
    if rounds[-1].shape[1] == 1:
        return fitted(g, rounds[-1][:, 0, :count], (None, count))
    places = g.iota((count,), 0, dtypes.I32)

    def run_or_zeros(order: Tensor) -> Tensor:
        single = order[:, : 2 - minimum(order.shape[1], 2)]
        flat = g.reshape(single, (order.shape[0], math.prod(single.shape[1:])))
        return g.gather(flat, places, 1, checked=False)

    candidates = [order for order in rounds if sizes.possible(order.shape[1] <= 1)]
    return functools.reduce(g.maximum, map(run_or_zeros, candidates))


def _greatest(size: Int) -> int:
    greatest = min(sizes.greatest(size), limits.POSITIONS.most)
    if not all(map(sizes.is_bounded, sizes.dims_of(size))):
        return min(greatest, max(_GROWTH * sizes.usual(size), _LEAST_BOUND))
    return greatest


def _with_runs(g: "Builder", order: Tensor, runs: Int, stray: Int) -> Tensor:
    """Drops runs, or adds some whose positions are out of range."""
    order = order[:, :runs]
    missing = runs - order.shape[1]
    return order if missing == 0 else g.pad(order, ((0, 0), (0, missing), (0, 0)), stray)


def _targets(g: "Builder", indices: Tensor, size: Int) -> Tensor:
    """As i32 and counted from the start. One that is out of range becomes `size`, which no element has."""
    wide = g.cast(indices, dtypes.I64)
    if indices.dtype.kind == "i":
        wide = g.where(wide < 0, wide + size, wide)
    return g.cast(g.where((wide >= 0) & (wide < size), wide, size), dtypes.I32)


def _scattered(
    g: "Builder", targets: Tensor, updates: Tensor, size: Int, reduce: str | None
) -> tuple[Tensor, Tensor]:
    """For each of `size` rows, whether any update names it, and the last or the combination of those."""
    order = _sorted_positions(g, targets, targets.shape[1])
    bounds = build(g, ops.Search, take_along_axis(g, targets, order, 1), count=size + 1)
    starts, ends = bounds[:, :-1], bounds[:, 1:]
    if reduce is None:
        last = take_along_axis(g, order, ends - 1, 1)
        return ends > starts, take_along_axis(g, updates, last[..., None], 1)
    in_order = take_along_axis(g, updates, order[..., None], 1)
    return ends > starts, _reduced_segments(g, reduce, in_order, starts, ends)


def _reduced_segments(g: "Builder", kind: str, x: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    batch, count, inner = x.shape
    if sizes.usual(count < _LONG_SEGMENT * starts.shape[1]):
        return build(g, ops.SegmentReduce, x, starts, ends, kind=kind)
    # A segment is a head, whole chunks and a tail. Partial sums would overflow and round in 16 bits.
    wide = g.cast(x, dtypes.computed_in(x.dtype))
    chunk = max(math.isqrt(sizes.usual(count)), 1)
    chunks = g.reshape(wide[:, : count // chunk * chunk], (batch, count // chunk, chunk, inner))
    totals = g.reduce(kind, chunks, 2)
    first, last = g.truncate_divide(starts + (chunk - 1), chunk), g.truncate_divide(ends, chunk)
    head_end = g.minimum(first * chunk, ends)
    parts = (wide, starts, head_end), (totals, first, last), (wide, g.maximum(last * chunk, head_end), ends)
    head, middle, tail = (build(g, ops.SegmentReduce, *part, kind=kind) for part in parts)
    return g.cast(_combined(g, kind, _combined(g, kind, head, middle), tail), x.dtype)


def _combined(g: "Builder", reduce: str | None, old: Tensor, new: Tensor) -> Tensor:
    return new if reduce is None else g.elementwise(elementwise.COMBINERS[reduce], old, new)


def _grouped(g: "Builder", x: Tensor, axes: Sequence[int], shape: Sequence[Int]) -> Tensor:
    return g.reshape(g.transpose(x, axes), shape)


def _ungrouped(g: "Builder", x: Tensor, axes: Sequence[int], shape: Sequence[Int]) -> Tensor:
    return g.transpose(g.reshape(x, [shape[a] for a in axes]), inverse(axes))
