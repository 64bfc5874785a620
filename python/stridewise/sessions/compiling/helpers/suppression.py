"""The graphs of NonMaxSuppression, whose algorithm `sessions/suppression.py` describes."""

import numpy as np

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.compositions import box_corners, boxes_overlap
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.selection import (
    count_of,
    counted,
    running_count,
    selected,
    true_positions,
)
from stridewise.support import dtypes
from stridewise.support.sizes import Int

_SWEEPS_IN_A_ROUND = 4


def count_candidates(g: Graph, scores: Tensor, threshold: Tensor | None = None) -> dict[str, Tensor]:
    """From here on, a row is one class of one image."""
    scores = g.reshape(scores, (-1, scores.shape[2]))
    passes = g.broadcast(True, scores.shape) if threshold is None else scores > g.reshape(threshold, ())
    running = running_count(g, passes)
    return {"running": running, "most": g.max(running[:, -1])}


def rank(
    g: Graph, boxes: Tensor, scores: Tensor, running: Tensor, length: Int, centered: int
) -> dict[str, Tensor]:
    """Each row's candidates, best first: which boxes they are, and their corners."""
    batch, _, size = scores.shape
    positions, candidates = true_positions(g, running, length), running[:, -1, None]
    found = _from_rows(g, g.reshape(scores, running.shape), positions)
    keys = g.where(g.iota(positions.shape, 1, dtypes.I32) < candidates, found, -np.inf)
    order = _from_rows(g, positions, g.cast(g.argsort(keys, 1, descending=True), dtypes.I32))
    in_image = g.reshape(order, (batch, -1)) + g.iota((batch, 1), 0, dtypes.I32) * size
    columns = g.transpose(g.cast(g.reshape(boxes, (-1, 4)), dtypes.F32))
    given = g.gather(columns, g.reshape(in_image, order.shape), 1, checked=False)
    return {"order": order, "corners": box_corners(g, given, bool(centered)), "candidates": candidates}


def decide(
    g: Graph,
    corners: Tensor,
    candidates: Tensor,
    limit: Tensor,
    threshold: Tensor,
    start: Tensor,
    guess: Tensor,
    kept: Tensor,
    count: Tensor,
) -> dict[str, Tensor]:
    """Improves the guess for the block at `start`. If it no longer changes, moves on to the next block."""
    (rows, block), threshold = guess.shape, g.reshape(threshold, ())
    in_block, slots = (g.iota((size,), 0, dtypes.I32) for size in (block, kept.shape[1]))
    boxes = g.gather(corners, start + in_block, 2, checked=False)
    row_starts = g.iota((rows, 1), 0, dtypes.I32) * corners.shape[2]
    earlier = g.gather(g.reshape(corners, (4, -1)), kept + row_starts, 1, checked=False)
    beaten = g.max(_overlaps(g, boxes, earlier, threshold) & (slots < count)[:, None], 2)
    open_to_keep = (start + in_block < candidates) & ~beaten
    rivals = _overlaps(g, boxes, boxes, threshold) & (in_block[None] < in_block[:, None])
    keeps = guess & open_to_keep
    for _ in range(_SWEEPS_IN_A_ROUND):
        before, keeps = keeps, open_to_keep & ~g.max(rivals & keeps[:, None], 2)
    settled = ~g.max(keeps ^ before)

    running = g.cumsum(g.cast(keeps, dtypes.I32), 1)
    added = start + _from_rows(g, true_positions(g, running, block), slots - count)
    kept = g.where(slots < count, kept, added)
    count = g.where(settled, g.minimum(count + running[:, -1, None], limit), count)
    start = g.where(settled, start + block, start)
    unfinished = g.max((count < limit) & (start < candidates))
    return {"start": start, "guess": keeps | settled, "kept": kept, "count": count, "unfinished": unfinished}


def list_kept(g: Graph, order: Tensor, kept: Tensor, count: Tensor, classes: Int) -> dict[str, Tensor]:
    running = counted(g, g.iota(kept.shape, 1, dtypes.I32) < count)
    flat, total = selected(g, running, kept.shape[0] * kept.shape[1]), count_of(g, running)
    row = g.truncate_divide(flat, kept.shape[1])
    columns = [
        g.truncate_divide(row, classes),
        row % classes,
        g.gather(_from_rows(g, order, kept), flat, checked=False),
    ]
    return {
        "selected": g.cast(g.concat([column[:, None] for column in columns], 1), dtypes.I64),
        "total": total,
    }


def _overlaps(g: Graph, first: Tensor, second: Tensor, threshold: Tensor) -> Tensor:
    """For each pair of boxes in a row, whether their intersection over union is above the threshold."""
    return boxes_overlap(g, first[:, :, :, None], second[:, :, None, :], threshold)


def _from_rows(g: Graph, x: Tensor, positions: Tensor) -> Tensor:
    """`x[r, positions[r, i]]`. A position outside the row gives some element, or zero."""
    return g.gather(x, positions + g.iota((x.shape[0], 1), 0, dtypes.I32) * x.shape[1], checked=False)
