"""Which convolutions are too narrow for a GEMM, so that each thread slides a window by itself."""

import math

from stridewise.dialects import ops
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.support import dtypes
from stridewise.support.sizes import usual

_FEWEST_FILTERS_FOR_A_GEMM, _MOST_CHANNELS_OF_AN_IMAGE = 8, 4
# With matrix cores and without: the most filters and channels in a group, and products in an image's sum.
_WIDEST_GROUP, _LONGEST_SUM = (8, 16), (16, 32)


def is_direct(conv: ops.Conv, precision: str | None = None) -> bool:
    """`precision` is one that it has yet to be given. That can only turn it into a GEMM."""
    filters, channels, *window = usual(shape_of(conv.operands[1]))
    dtype = dtype_of(conv.input)
    is_exact = dtype.itemsize >= 4 and not (dtype == dtypes.F32 and (precision or conv.precision))
    filters //= conv.groups
    is_narrow = filters < _FEWEST_FILTERS_FOR_A_GEMM or max(filters, channels) <= _WIDEST_GROUP[is_exact]
    depth = channels * math.prod(window)
    return is_narrow or (channels <= _MOST_CHANNELS_OF_AN_IMAGE and depth <= _LONGEST_SUM[is_exact])
