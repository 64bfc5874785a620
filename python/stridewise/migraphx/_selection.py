"""NonZero and NonMaxSuppression, whose results MIGraphX pads with zeros. So each is part of one program."""

import math
from typing import Literal

from stridewise.dialects.building import loops
from stridewise.dialects.building.assumptions import assume_equal, fitted
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import box_corners, boxes_overlap
from stridewise.frontends.graph import Graph, outputs_of, promise_sizes
from stridewise.frontends.onnx.operators import selection
from stridewise.frontends.onnx.registry import OPERATORS, Node, Operator
from stridewise.migraphx._running import COUNT
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import UNBOUNDED, Dim, Int


def nonzero(g: Graph, x: Tensor) -> Tensor:
    flat, is_found = _true_positions(g, x)
    return g.where(is_found, selection.coordinates(g, flat, x.shape), 0)


def suppressed(
    g: Graph,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None,
    iou_threshold: Tensor | None,
    is_candidate: Tensor | None,
    *,
    centered: bool,
    trims: bool,
) -> Tensor:
    """Rows of (image, class, box). As in MIGraphX, dynamic operands make it leave out the padding too."""
    misfit = f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}"
    require(scores.ndim == 3, misfit)
    (images, classes, size), trims = scores.shape, trims or not sizes.is_fixed(boxes.shape + scores.shape)
    assume_equal(g, boxes.shape, (images, size, 4), misfit)
    limit = g.constant(0, dtypes.I64) if most is None else g.reshape(g.cast(most, dtypes.I64), ())
    steps = size if limit.scalar is None else sizes.minimum(max(int(limit.scalar), 0), size)
    if 0 in (images, classes, steps):
        return g.contiguous(
            g.broadcast(g.constant(0, dtypes.I64), (0 if trims else images * classes * size, 3))
        )

    rows = images * classes
    order = g.argsort(g.reshape(scores, (rows, size)), 1, descending=True)
    corners = _corners(g, fitted(g, boxes, (images, size, 4)), g.reshape(order, scores.shape), centered)
    in_order = order + g.iota((rows, 1)) * size
    passes = g.broadcast(True, order.shape) if is_candidate is None else _take(g, is_candidate, in_order)
    overlap = g.constant(0.0) if iou_threshold is None else g.reshape(g.cast(iou_threshold, dtypes.F32), ())
    kept = _kept(g, g.reshape(corners, (4, rows, size)), passes, overlap, steps)

    flat, is_found = _true_positions(g, (kept < size) & (g.iota((steps,)) < limit))
    row = g.truncate_divide(g.cast(flat, dtypes.I64), sizes.maximum(steps, 1))
    each = sizes.maximum(classes, 1)
    columns = g.truncate_divide(row, each), row % each, _take(g, order, row * size + _take(g, kept, flat))
    listed = g.where(is_found[:, None], g.concat([x[:, None] for x in columns], 1), 0)
    return (
        _trimmed(g, listed, g.sum(is_found)) if trims else g.pad(listed, [(0, rows * (size - steps)), (0, 0)])
    )


def _true_positions(g: Graph, x: Tensor) -> tuple[Tensor, Tensor]:
    """As many flat positions as it has elements, and which of them are not padding."""
    size = math.prod(x.shape)
    flat = selection.selected(g, selection.counted(g, x), size)
    return flat, flat < size


def _take(g: Graph, x: Tensor, positions: Tensor) -> Tensor:
    return g.gather(x, positions, checked=False)


def _corners(g: Graph, boxes: Tensor, order: Tensor, centered: bool) -> Tensor:
    """The two least and the two greatest coordinates of each class's boxes, best first."""
    images, size, _ = boxes.shape
    columns = g.transpose(g.cast(g.reshape(boxes, (images * size, 4)), dtypes.F32))
    given = g.gather(columns, order + g.iota((images, 1, 1)) * size, 1, checked=False)
    return box_corners(g, given, centered)


def _kept(g: Graph, corners: Tensor, passes: Tensor, threshold: Tensor, steps: Int) -> Tensor:
    """The greedy algorithm: each step keeps each row's first remaining box. The row's length means none."""
    _, rows, size = corners.shape
    places = g.iota((size,), 0, dtypes.I32)

    def first_of(remains: Tensor) -> Tensor:
        return g.min(g.where(remains, places, size), 1, keepdims=True)

    def step(state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        remains, first = state
        at = g.cast(first, dtypes.I64) + g.iota((rows, 1)) * size
        best = g.gather(g.reshape(corners, (4, rows * size)), at, 1, checked=False)
        remains &= (places > first) & ~boxes_overlap(g, corners, best, threshold)
        return [remains, first_of(remains)], [first]

    _, (kept,) = loops.repeat(g, steps, step, [passes, first_of(passes)])
    return g.transpose(kept[:, :, 0])


def _trimmed(g: Graph, listed: Tensor, count: Tensor) -> Tensor:
    """The count becomes both an output and a dimension, of one name. A run makes the two agree."""
    name = f"{COUNT}{sum(name.startswith(COUNT) for name in outputs_of(g))}"
    promise_sizes(g)
    g.output(name, count)
    greatest = min(sizes.greatest(listed.shape[0]), UNBOUNDED)
    return listed[: Dim(name, 0, greatest)]


def _parsed_nonzero(g: Graph, x: Tensor, *, node: Node) -> object:
    """MIGraphX folds that of a constant, with no padding."""
    return (
        nonzero(g, x) if node.constants.depends_on_data(x) else OPERATORS["NonZero"].apply(g, node, [x], {})
    )


def _parsed_suppression(
    g: Graph,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    passes = None if score_threshold is None else scores > g.reshape(score_threshold, ())
    return suppressed(
        g, boxes, scores, most, iou_threshold, passes, centered=bool(center_point_box), trims=False
    )


PARSED = OPERATORS | {
    name: Operator(function, gives_views=False, in_any_opset=False, is_random=False, ranged=True)
    for name, function in (("NonZero", _parsed_nonzero), ("NonMaxSuppression", _parsed_suppression))
}
