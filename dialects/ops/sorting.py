"""Sorting, and what reads sorted rows."""

from stridewise.dialects import op
from stridewise.dialects.op import Anchor, require, require_at_each_size
from stridewise.dialects.ops.rules import require_combiner, require_same_shape
from stridewise.dialects.tensor_type import TensorType
from stridewise.support import dtypes, limits
from stridewise.support.sizes import Int

# A workgroup sorts a row in shared memory.
LONGEST_SORTED_ROW = 2048


# A sort's level is clamped to these.
MERGE_LEVELS = 2, 30


class Sort(Anchor, name="sort"):
    """Sorts each row `order[b, r]` of positions in `keys[b]` by key, then by position, and keeps `count`.

    NaN is the greatest key, and a position out of range comes last. With `merge`, both halves of each row
    must be sorted already. With a third operand n too, each stretch of 2ⁿ positions is merged, as if a row.
    """

    count = op.size()
    descending = op.flag()
    merge = op.flag()

    @staticmethod
    def infer(
        keys: TensorType,
        order: TensorType,
        level: TensorType | None = None,
        *,
        count: Int,
        descending: bool,
        merge: bool,
    ) -> TensorType:
        fits = (len(keys.shape), len(order.shape)) == (2, 3) and keys.shape[0] == order.shape[0]
        require(
            fits and (keys.shape[1] != 0 or order.layout.size == 0),
            f"positions of shape {order.shape} are not rows for keys of shape {keys.shape}",
        )
        length = order.shape[2]
        _require_positions(order, keys.shape[1], length // 2)
        for condition in (count >= 0, count <= length):
            require_at_each_size(condition, f"cannot keep {count} positions of {length}")
        if level is not None:
            fits = merge and count == length and (level.dtype, level.shape) == (dtypes.I32, ())
            require(fits, "a level must be one i32, for a merge that keeps every position")
        require(not merge or length % 2 == 0, f"a row of {length} has no two halves to merge")
        require_at_each_size(
            merge or length <= LONGEST_SORTED_ROW,
            f"a row of {length} is longer than {LONGEST_SORTED_ROW}; sort its parts and merge them",
        )
        return TensorType.dense(order.dtype, (*order.shape[:2], count))


class Search(Anchor, name="search"):
    """Element i of a row says how many elements of the operand's row, which must ascend, are less than i."""

    count = op.size()

    @staticmethod
    def infer(x: TensorType, *, count: Int) -> TensorType:
        require(len(x.shape) == 2, f"search takes a matrix, not shape {x.shape}")
        _require_positions(x, x.shape[1], count)
        return TensorType.dense(x.dtype, (x.shape[0], count))


class SegmentReduce(Anchor, name="segment_reduce"):
    """Result `[b, i]` combines, in order, those of the rows `x[b, starts[b, i] : ends[b, i]]` that exist."""

    kind = op.text()

    @staticmethod
    def infer(x: TensorType, starts: TensorType, ends: TensorType, *, kind: str) -> TensorType:
        require_same_shape(starts, ends)
        fits = (len(x.shape), len(starts.shape)) == (3, 2) and x.shape[0] == starts.shape[0]
        require(fits, f"bounds of shape {starts.shape} are not segments of shape {x.shape}")
        _require_positions(starts)
        _require_positions(ends, x.shape[1])
        require_combiner(kind, x)
        return TensorType.dense(x.dtype, (*starts.shape, x.shape[2]))


def _require_positions(positions: TensorType, *counts: Int) -> None:
    require(positions.dtype == dtypes.I32, f"positions must be i32, not {dtypes.NAMES[positions.dtype]}")
    for count in counts:
        # A search also counts the position after the last.
        for condition in (count >= 0, count <= limits.POSITIONS.most + 1):
            require_at_each_size(condition, f"i32 positions cannot number {count} elements")
