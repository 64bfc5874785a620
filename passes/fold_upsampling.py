"""A convolution of repeated pixels multiplies each by several taps, which can be added up beforehand.

Results that lie alike within their pixel, a *phase*, then get filters of their own, as in a transposed
convolution. After doubling an image, a window of 3 × 3 becomes four of 2 × 2, and no large copy is stored.
"""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import folding, ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, builder_of, value_of, widened
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.rewrite import Pattern, apply_patterns
from stridewise.support import dtypes, sizes


class _Axis(NamedTuple):
    """Each of `size` pixels is repeated `factor` times, and the rest is the convolution's."""

    size: int
    factor: int
    taps: int
    low: int
    results: int

    @property
    def folded_taps(self) -> int:
        return -(-(self.taps - 1) // self.factor) + 1

    @property
    def places(self) -> range:
        """The pixels under the last tap."""
        first = self.taps - 1 - self.low
        return range(first // self.factor, (first + self.results - 1) // self.factor + 1)

    @property
    def padding(self) -> tuple[int, int]:
        return self.folded_taps - 1 - self.places.start, self.places.stop - self.size

    @property
    def kept(self) -> slice:
        """The phases of the first and last places may lie outside the result."""
        start = (self.taps - 1 - self.low) % self.factor
        return slice(start, start + self.results)

    def sources(self) -> list[list[int]]:
        """For each phase and then each folded tap, the taps that it is the sum of."""
        behind = [
            [(self.taps - 1 - tap - phase + self.factor - 1) // self.factor for tap in range(self.taps)]
            for phase in range(self.factor)
        ]
        distances = range(self.folded_taps)[::-1]
        return [[tap for tap, own in enumerate(each) if own == far] for each in behind for far in distances]


def fold_upsampling(graph: func.FuncOp) -> None:
    """Has a convolution of an image that was enlarged by repeating its pixels read the small image."""
    constants = compile_time_values(graph)

    def fold(conv: ops.Conv) -> ir.Value | None:
        x, weight = conv.operands
        is_plain = (
            set(conv.strides + conv.dilations) == {1} and conv.groups == 1 and sizes.is_fixed(shape_of(x)[1:])
        )
        if not is_plain or weight not in constants or x in constants or not dtypes.is_float(dtype_of(x)):
            return None
        small, factors = _unrepeated(x)
        spaces = (shape_of(each)[2:] for each in (small, weight, conv.result))
        axes = [
            _Axis(n, factor, taps, low, results)
            for n, taps, results, factor, low in zip(*spaces, factors, conv.low)
        ]
        # A zero for a missing tap would spread NaNs.
        if set(factors) == {1} or not all(all(axis.sources()) and min(axis.padding) >= 0 for axis in axes):
            return None
        if not _sums_fit(weight):
            return None
        g = BuilderAt(conv)
        folded = _folded(Tensor(g, small), Tensor(g, weight), axes, conv)
        return value_of(g.layout_like(folded, Tensor(g, conv.result)))

    apply_patterns(graph, [Pattern(ops.Conv, fold)])


def _sums_fit(weight: ir.Value) -> bool:
    """In f16, to which `precision` may yet narrow them."""
    values, taps = folding.cheap_value(weight), math.prod(shape_of(weight)[2:])
    if values is None or not values.size:
        return False
    return taps * max(float(values.max()), -float(values.min())) <= dtypes.largest_finite(dtypes.F16)


def _unrepeated(x: ir.Value) -> tuple[ir.Value, list[int]]:
    """What an image repeats the pixels of, and how often along each axis."""
    factors = [1] * (len(shape_of(x)) - 2)
    while isinstance(op := x.owner, ops.Gather | ops.Contiguous) and len(list(views.readers(x))) == 1:
        if isinstance(op, ops.Gather):
            indices, size = folding.cheap_value(op.operands[1]), shape_of(op.input)[op.axis]
            if op.axis < 2 or indices is None or not sizes.is_fixed(size) or not 0 < size <= indices.size:
                break
            if not np.array_equal(indices, np.arange(size).repeat(indices.size // size)):
                break
            factors[op.axis - 2] *= indices.size // size
        x = op.input
    return x, factors


def _folded(x: Tensor, weight: Tensor, axes: list[_Axis], conv: ops.Conv) -> Tensor:
    g, (filters, channels), rank = builder_of(x), weight.shape[:2], len(axes)
    summed = widened(weight)
    for number, axis in enumerate(axes, 2):
        taps = [summed[(*[slice(None)] * number, slice(tap, tap + 1))] for tap in range(axis.taps)]
        sums = [functools.reduce(operator.add, (taps[tap] for tap in each)) for each in axis.sources()]
        summed = g.concat(sums, number)
    cells = g.reshape(
        g.cast(summed, weight.dtype),
        (filters, channels, *(n for a in axes for n in (a.factor, a.folded_taps))),
    )
    by_phase = g.transpose(cells, (*range(2, cells.ndim, 2), 0, 1, *range(3, cells.ndim, 2)))
    factors, places = [axis.factor for axis in axes], [len(axis.places) for axis in axes]
    folded = g.reshape(
        by_phase, (math.prod(factors) * filters, channels, *(axis.folded_taps for axis in axes))
    )
    low, high = zip(*(axis.padding for axis in axes))
    y = build(g, ops.Conv, x, folded, **conv.parameters | {"low": low, "high": high})
    y = g.reshape(y, (x.shape[0], *factors, filters, *places))
    y = g.transpose(
        y, (0, *(n for number in range(1, rank + 1) for n in (number + rank + 1, number)), rank + 1)
    )
    y = g.reshape(y, (x.shape[0], *map(operator.mul, places, factors), filters))
    return g.transpose(y, (0, -1, *range(1, rank + 1)))[:, :, *(axis.kept for axis in axes)]
