"""Which convolutions are too narrow for a GEMM, so that each thread slides a window by itself."""

from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of
from stridewise.support.sizes import usual

_FEWEST_FILTERS_FOR_A_GEMM = 8


def is_direct(conv: ops.Conv) -> bool:
    filters = usual(shape_of(conv.operands[1])[0]) // conv.groups
    return conv.groups > 1 and filters < _FEWEST_FILTERS_FOR_A_GEMM
