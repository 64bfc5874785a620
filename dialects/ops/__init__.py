"""The ops of the `sw` dialect, each with its type rule. After a change, run scripts/write-irdl."""

from stridewise.dialects.ops.attention import KEYS_IN_A_RUN, Attention, KeyWindow, group_size
from stridewise.dialects.ops.literals import Constant, Weight
from stridewise.dialects.ops.looping import Carry, Row, Stack, State, row_stride, stacked
from stridewise.dialects.ops.maps import (
    Binary,
    Bitcast,
    Cast,
    Check,
    Concat,
    Contiguous,
    Elementwise,
    Gather,
    Iota,
    Pad,
    Size,
    Unary,
    Where,
)
from stridewise.dialects.ops.products import PRECISIONS, Contraction, Conv, Matmul, is_factor
from stridewise.dialects.ops.recurrence import Recurrence
from stridewise.dialects.ops.rows import Layernorm, LogSoftmax, Pool, Reduce, RowOp, Scan, Softmax
from stridewise.dialects.ops.sorting import LONGEST_SORTED_ROW, MERGE_LEVELS, Search, SegmentReduce, Sort
from stridewise.dialects.ops.updating import Update
from stridewise.dialects.ops.viewing import Broadcast, Reshape, Slice, Transpose

__all__ = [
    "KEYS_IN_A_RUN",
    "LONGEST_SORTED_ROW",
    "MERGE_LEVELS",
    "PRECISIONS",
    "Attention",
    "Binary",
    "Bitcast",
    "Broadcast",
    "Carry",
    "Cast",
    "Check",
    "Concat",
    "Constant",
    "Contiguous",
    "Contraction",
    "Conv",
    "Elementwise",
    "Gather",
    "Iota",
    "KeyWindow",
    "Layernorm",
    "LogSoftmax",
    "Matmul",
    "Pad",
    "Pool",
    "Recurrence",
    "Reduce",
    "Reshape",
    "Row",
    "RowOp",
    "Scan",
    "Search",
    "SegmentReduce",
    "Size",
    "Slice",
    "Softmax",
    "Sort",
    "Stack",
    "State",
    "Transpose",
    "Unary",
    "Update",
    "Weight",
    "Where",
    "group_size",
    "is_factor",
    "row_stride",
    "stacked",
]
