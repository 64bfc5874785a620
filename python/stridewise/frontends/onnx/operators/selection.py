"""Operators whose results have as many elements as the data decides.

Each has two steps: one marks what is selected and counts it, and one gives results of that size. A session
reads the count back between them. Anywhere else, it must be known when compiling.
"""

import math
from collections.abc import Sequence

from stridewise.dialects import ops, views
from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume, keep_within
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import require
from stridewise.errors import NeedsSession
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.support import dtypes, limits, sizes
from stridewise.support.sizes import Int

# A longer row is counted in pieces, since one scan is the work of one block of threads.
_LONGEST_SCAN, _PIECE = 1 << 14, 1024


def _take(g: Graph, x: Tensor, positions: Tensor | Int, axis: int | None = None) -> Tensor:
    return g.gather(x, positions, axis, checked=False)


def _flat(g: Graph, x: Tensor) -> Tensor:
    return g.reshape(x, (math.prod(x.shape),))


def running_count(g: Graph, mask: Tensor) -> Tensor:
    """For each element of each row, how many are true up to and including it."""
    rows, size = mask.shape
    keep_within(g, limits.POSITIONS, size, "there are {} elements to select from")
    ones = g.cast(mask, dtypes.I32)
    if sizes.known(size <= _LONGEST_SCAN):
        return g.cumsum(ones, 1)
    count = -(-size // _PIECE)
    within = g.cumsum(g.reshape(g.pad(ones, ((0, 0), (0, -size % _PIECE))), (rows, count, _PIECE)), 2)
    totals = within[:, :, -1:]
    return g.reshape(within + (g.cumsum(totals, 1) - totals), (rows, count * _PIECE))[:, :size]


def true_positions(g: Graph, running: Tensor, count: Int) -> Tensor:
    """From a running count, where each row's first `count` true elements are. Then, the row's length."""
    return build(g, ops.Search, running, count=count + 1)[:, 1:]


def counted(g: Graph, x: Tensor) -> Tensor:
    """The running count of the elements that are not zero, through a whole tensor and in its shape."""
    mask = x if x.dtype == dtypes.BOOL else g.not_equal(x, 0)
    return g.reshape(running_count(g, _flat(g, mask)[None]), x.shape)


def count_of(g: Graph, running: Tensor) -> Tensor:
    """The last element, or 0 if there is none."""
    return _take(g, _flat(g, running), -1)


def selected(g: Graph, running: Tensor, count: Int) -> Tensor:
    """The flat positions of what was `counted`."""
    return true_positions(g, _flat(g, running)[None], count)[0]


def coordinates(g: Graph, flat: Tensor, shape: Sequence[Int]) -> Tensor:
    # As in ONNX Runtime, a scalar counts as a vector.
    shape = [sizes.maximum(size, 1) for size in shape or (1,)]
    rows = [g.truncate_divide(flat, step) % size for step, size in zip(Layout.dense(shape).strides, shape)]
    return g.cast(g.concat([row[None] for row in rows]), dtypes.I64)


def _along(g: Graph, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, an operator flattens its input."""
    return (_flat(g, x), 0) if axis is None else (x, arguments.axis(axis, x.ndim))


def compressed(g: Graph, x: Tensor, running: Tensor, count: Int, axis: int | None) -> Tensor:
    x, axis = _along(g, x, axis)
    return _take(g, x, selected(g, running, count), axis)


def mark_unique(g: Graph, x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """The order that sorts the slices, and in that order, the running count of different ones."""
    x, axis = _along(g, x, axis)
    slices = g.transpose(x, (axis, *(other for other in range(x.ndim) if other != axis)))
    keys = _keys(g, g.reshape(slices, (x.shape[axis], math.prod(slices.shape[1:]))))
    order, slots = g.argsort(keys), g.iota(keys.shape)
    differs = g.not_equal(_take(g, keys, order), _take(g, keys, _take(g, order, slots - 1)))
    return order, counted(g, g.equal(slots, 0) | differs)


def unique_results(
    g: Graph, x: Tensor, order: Tensor, running: Tensor, count: Int, axis: int | None, is_sorted: bool
) -> list[Tensor]:
    x, axis = _along(g, x, axis)
    bounds = g.cast(selected(g, running, count + 1), dtypes.I64)
    first, counts = _take(g, order, bounds[:-1]), bounds[1:] - bounds[:-1]
    group = g.cast(_take(g, running, g.argsort(order)) - 1, dtypes.I64)
    if not is_sorted:
        as_met = g.argsort(first)
        first, counts = _take(g, first, as_met), _take(g, counts, as_met)
        group = _take(g, g.argsort(as_met), group)
    return [_take(g, x, first, axis), first, group, counts]


def _keys(g: Graph, rows: Tensor) -> Tensor:
    """A number for each row, which compares as the rows do lexicographically."""
    size, width = rows.shape
    if width in (0, 1):
        return rows[:, 0] if width else g.broadcast(0, (size,))
    rows = g.cast(rows, dtypes.I32) if rows.dtype == dtypes.BOOL else rows
    a, b, column = rows[:, None], rows[None], g.iota((width,), 0, dtypes.I32)
    # The first difference has the lowest code, which is even if the other row is the smaller.
    code = g.where(g.equal(a, b), 2 * width + 1, 2 * column + g.cast(a < b, dtypes.I32))
    return g.sum(1 - g.min(code, 2) % 2, 1)


def _known_count(g: Graph, node: Node, running: Tensor) -> int:
    return node.constants.required_value(count_of(g, running), "the size of the result").item()


@operator("NonZero", ranged=True)
def nonzero(g: Graph, x: Tensor, *, node: Node) -> Tensor:
    if _is_filled(x):
        # Old exporters spell a range this way.
        return coordinates(g, g.iota((math.prod(x.shape),)), x.shape)
    running = counted(g, x)
    return coordinates(g, selected(g, running, _known_count(g, node, running)), x.shape)


def _is_filled(x: Tensor) -> bool:
    """With one number, other than zero."""
    value = views.storage(value_of(x))
    while isinstance(value.owner, ops.Contiguous):
        value = views.storage(value.owner.input)
    return bool(views.uniform_constant(value))


@operator("Compress", ranged=True)
def compress(g: Graph, x: Tensor, condition: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    require(condition.ndim == 1, f'"condition" must be a vector, not of shape {condition.shape}')
    x, axis = _along(g, x, axis)
    if not sizes.is_fixed(length := x.shape[axis]):
        # The count would otherwise change.
        assume(g, condition.shape[0] <= length, '"condition" is longer than the axis')
        length = condition.shape[0]
    running = counted(g, condition[:length])
    return compressed(g, x, running, _known_count(g, node, running), axis)


@operator("Unique", ranged=True)
def unique(g: Graph, x: Tensor, *, axis: int | None = None, sorted: bool = True, node: Node) -> list[Tensor]:
    order, running = mark_unique(g, x, axis)
    return unique_results(g, x, order, running, _known_count(g, node, running), axis, sorted)


@operator("NonMaxSuppression", ranged=True)
def non_max_suppression(
    g: Graph, boxes: Tensor, scores: Tensor, *limits: Tensor | None, center_point_box: int = 0, node: Node
) -> Tensor:
    for tensor in (scores, boxes):
        node.constants.required_value(tensor, "the size of the result")
    raise NeedsSession(
        "it takes as many steps as the data decides, so run the model with sw.InferenceSession"
    )
