"""Which convolutions are too narrow for a GEMM, so that each thread slides a window by itself."""

import math

from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of
from stridewise.support.sizes import usual

_FEWEST_FILTERS_FOR_A_GEMM = 8
# A sum of no more products takes about as long as storing its result.
_LONGEST_SHORT_SUM = 32


def is_direct(conv: ops.Conv) -> bool:
    filters, channels, *window = usual(shape_of(conv.operands[1]))
    return filters // conv.groups < _FEWEST_FILTERS_FOR_A_GEMM or (
        channels <= 4 and channels * math.prod(window) <= _LONGEST_SHORT_SUM
    )
