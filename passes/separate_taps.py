"""A convolution to a few filters fills little of a tile, and loads each pixel again for every tap.

Instead, one product takes all the taps' filters at once, and its results are then shifted and added.
"""

import functools
import itertools
import math
import operator

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.op import SCHEDULE
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis import windows
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.rewrite import Pattern, apply_patterns
from stridewise.support import dtypes, sizes

_MOST_FILTERS, _MOST_TAPS = 16, 16
# Fewer take about as long as the added launch.
_FEWEST_PRODUCTS = 1 << 25


def separate_taps(graph: func.FuncOp, *, precision: str | None = None) -> None:
    """Turns an f32 convolution of many channels to a few into a matmul and a sum of its shifted results."""
    constants = compile_time_values(graph)

    def separate(conv: ops.Conv) -> ir.Value | None:
        if conv.result in constants or conv.operands[1] not in constants or not _pays(conv, precision):
            return None
        g = BuilderAt(conv)
        x, weight = (Tensor(g, each) for each in conv.operands)
        (images, channels, *space), (filters, _, *window) = x.shape, weight.shape
        by_tap = g.reshape(g.transpose(weight, (*range(2, weight.ndim), 0, 1)), (-1, channels))
        left = g.broadcast(by_tap, (images, *by_tap.shape))
        pixels = g.reshape(x, (images, channels, math.prod(space)))
        products = build(g, ops.Matmul, left, pixels, precision=conv.precision)
        products = g.reshape(products, (images, math.prod(window), filters, *space))

        def shifted(number: int, tap: tuple[int, ...]) -> Tensor:
            padded = g.pad(products[:, number], [(0, 0), (0, 0), *zip(conv.low, conv.high)])
            starts = map(operator.mul, tap, conv.dilations)
            return padded[..., *(slice(at, at + n) for at, n in zip(starts, shape_of(conv.result)[2:]))]

        terms = itertools.starmap(shifted, enumerate(itertools.product(*map(range, window))))
        return value_of(g.layout_like(functools.reduce(operator.add, terms), Tensor(g, conv.result)))

    apply_patterns(graph, [Pattern(ops.Conv, separate)])


def _pays(conv: ops.Conv, precision: str | None) -> bool:
    """Narrower factors have a halo instead, and still fewer filters are direct."""
    shape = filters, channels, *window = shape_of(conv.operands[1])
    is_plain = conv.groups == 1 and set(conv.strides) == {1} and SCHEDULE not in conv.attributes
    is_wide = dtype_of(conv.input) == dtypes.F32 and conv.factor_bytes(precision) == dtypes.F32.itemsize
    if not (is_plain and is_wide and sizes.is_fixed(shape)) or windows.is_direct(conv, precision):
        return False
    taps = math.prod(window)
    # The products are stored and loaded again, which must move no more than loading the image does.
    is_thin = filters <= _MOST_FILTERS and 1 < taps <= _MOST_TAPS and 2 * taps * filters <= channels
    return is_thin and sizes.usual(layout_of(conv.result).size) * taps * channels >= _FEWEST_PRODUCTS
