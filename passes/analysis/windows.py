"""Which convolutions are too narrow for a GEMM, so that each thread slides a window by itself."""

import math

from stridewise.dialects import ops
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.support import dtypes
from stridewise.support.sizes import usual

_FEWEST_FILTERS_FOR_A_GEMM, _MOST_CHANNELS_OF_AN_IMAGE = 8, 4
# With matrix cores and without: the most filters and channels in a group, and products in an image's sum.
_WIDEST_GROUP, _LONGEST_SUM = (8, 16), (16, 32)
_FEWEST_FILTERS_FOR_A_HALO, _FEWEST_CHANNELS_FOR_A_HALO = 3, 32


def is_direct(conv: ops.Conv, precision: str | None = None) -> bool:
    """`precision` is one that it has yet to be given. That can only turn it into a GEMM."""
    filters, channels, *window = usual(shape_of(conv.operands[1]))
    dtype = dtype_of(conv.input)
    is_exact = dtype.itemsize >= 4 and not (dtype == dtypes.F32 and (precision or conv.precision))
    filters //= conv.groups
    is_narrow = filters < _FEWEST_FILTERS_FOR_A_GEMM or max(filters, channels) <= _WIDEST_GROUP[is_exact]
    depth = channels * math.prod(window)
    return is_narrow or (channels <= _MOST_CHANNELS_OF_AN_IMAGE and depth <= _LONGEST_SUM[is_exact])


def repays_a_halo(conv: ops.Conv, precision: str | None = None) -> bool:
    """Whether a direct one is faster still on matrix cores, mostly idle, if it loads each pixel once."""
    filters, channels, *window = usual(shape_of(conv.operands[1]))
    is_large = (
        filters // conv.groups >= _FEWEST_FILTERS_FOR_A_HALO and channels >= _FEWEST_CHANNELS_FOR_A_HALO
    )
    return (
        is_large and math.prod(window) > 1 and set(conv.strides) == {1} and conv.factor_bytes(precision) <= 2
    )
