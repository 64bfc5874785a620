"""NonMaxSuppression: exactly the greedy algorithm's result, computed by kernels.

Each class's candidates are compacted and sorted, and then decided a block at a time. A box is kept if no kept
box before it overlaps it. That rule has one fixed point, and applying it to a guess for the whole block
settles at least one more box each time, and in practice all of them within a few times. Work and memory
follow the number of candidates and of kept boxes, not the square of the number of boxes.
"""

from collections.abc import Mapping

import numpy as np

from stridewise.sessions import values
from stridewise.sessions.functions import Functions
from stridewise.sessions.values import Array, require

_BLOCK = 256
# A row is one class of one image.
_AXES = {
    "boxes": ("images", "boxes", None),
    "scores": ("images", "classes", "boxes"),
    "running": ("rows", "boxes"),
    "order": ("rows", "length"),
    "corners": (None, "rows", "length"),
    "candidates": ("rows", None),
    "guess": ("rows", "block"),
    "kept": ("rows", "room"),
    "count": ("rows", None),
    "threshold": (None,),
}


def non_max_suppression(
    run: Functions,
    attributes: Mapping[str, int],
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
) -> list[Array]:
    centered = attributes.get("center_point_box", 0)
    require(centered in (0, 1), f'"center_point_box" must be 0 or 1, not {centered}')
    fits = len(scores.shape) == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    nothing = np.zeros((0, 3), np.int64)
    limit = 0 if most is None else int(values.single(most, '"max_output_boxes_per_class"'))
    if limit <= 0 or 0 in scores.shape:
        return [nothing]
    batch, classes, _ = scores.shape

    threshold = {} if score_threshold is None else {"threshold": score_threshold}
    counted = run("suppression.count_candidates", {"scores": scores, **threshold}, axes=_AXES)
    length = int(values.single(counted["most"], "the number of candidates"))
    if not length:
        return [nothing]
    ranked = run(
        "suppression.rank",
        {"boxes": boxes, "scores": scores, "running": counted["running"]},
        sizes={"length": length},
        axes=_AXES,
        centered=centered,
    )

    limit, rows = min(limit, length), batch * classes
    fixed = {
        "corners": ranked["corners"],
        "candidates": ranked["candidates"],
        "limit": np.array(limit, np.int32),
        "threshold": np.zeros((), np.float32) if iou_threshold is None else iou_threshold,
    }
    state: dict[str, Array] = {
        "start": np.zeros((), np.int32),
        "guess": np.ones((rows, min(length, _BLOCK)), bool),
        "kept": np.zeros((rows, limit), np.int32),
        "count": np.zeros((rows, 1), np.int32),
    }
    unfinished = True
    while unfinished:
        state = run("suppression.decide", fixed | state, axes=_AXES)
        unfinished = bool(values.single(state.pop("unfinished"), "the state of the search"))
    decided = {"order": ranked["order"], "kept": state["kept"], "count": state["count"]}
    listed = run("suppression.list_kept", decided, sizes={"classes": classes}, axes=_AXES)
    return [values.leading(listed["selected"], int(values.single(listed["total"], "the count")))]
