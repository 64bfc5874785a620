"""Exact f16 products on matrix cores that take subnormal factors for zero.

Times 2¹⁰, every subnormal is normal. So both factors are scaled by that, and the sums by 2²⁰ until they are
complete. A wave that meets an element too large to scale leaves that factor as it is for the step. If the
factor also holds a subnormal there, the step is done in f32.
"""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np
from mlir.dialects import llvm

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.index import Index
from stridewise.codegen.emit.registers import U32, Vec, where
from stridewise.support import dtypes
from stridewise.targets.primitives import register_type
from stridewise.targets.target import Flushing

SCALE = 1 << 10
_U16 = np.dtype(np.uint16)
_SMALLEST_NORMAL_BITS = 0x0400

# Adds the product of each left operand with each right one to its sum.
AddProducts = Callable[[list[list[Vec]], list[list[Vec]], list[Vec]], list[Vec]]


class _Factor:
    """One side's vectors for a step along K."""

    def __init__(
        self, builder: KernelBuilder, flushing: Flushing, operands: list[list[Vec]], scale: int
    ) -> None:
        self.vectors, self.scale = [vector for (vector,) in operands], scale
        self.scaled = [vector * scale for vector in self.vectors]
        self.overflows = (
            builder.in_any_lane(_any_not_finite(flushing, self.scaled))
            if scale > 1
            else Vec.constant(False, dtypes.BOOL)
        )

    def safely_scaled(self) -> list[Vec]:
        scale = where(self.overflows, Vec.constant(1, dtypes.F16), self.scale)
        return [vector * scale for vector in self.vectors]

    def if_unscaled(self, number: float) -> Vec:
        """Otherwise 1."""
        return where(self.overflows, Vec.constant(number, dtypes.F32), 1)

    def would_flush(self) -> Vec:
        """Whether this lane holds a subnormal that stays one."""
        # Doubling drops the sign, and subtracting one turns zero into the largest number.
        ranks = (vector.bits_as(_U16) * 2 - 1 for vector in self.vectors)
        least = functools.reduce(_lesser, ranks).fold(_lesser)
        return self.overflows & (least < 2 * _SMALLEST_NORMAL_BITS - 1)


def add_scaled_products(
    builder: KernelBuilder,
    flushing: Flushing,
    add_products: AddProducts,
    left_scale: int,
    left_operands: list[list[Vec]],
    right_operands: list[list[Vec]],
    sums: list[Vec],
) -> list[Vec]:
    """Does what `add_products` should, on sums that are `left_scale` × `SCALE` times the true ones."""
    left = _Factor(builder, flushing, left_operands, left_scale)
    right = _Factor(builder, flushing, right_operands, SCALE)
    overflows = left.overflows | right.overflows

    def avoid_overflow() -> list[Vec]:
        needs_f32 = builder.in_any_lane(left.would_flush() | right.would_flush())
        totals = builder.rarely(needs_f32, sums, lambda: _add_in_f32(builder, flushing, left, right, sums))
        vectors = [where(needs_f32, 0, vector) for vector in left.safely_scaled() + right.safely_scaled()]
        shortfall = left.if_unscaled(1 / left.scale) * right.if_unscaled(1 / right.scale)
        return vectors + [total * shortfall for total in totals]

    # Both branches only adjust what the one set of instructions takes and gives. LLVM would copy the sums
    # between two sets.
    values = iter(builder.rarely(overflows, left.scaled + right.scaled + sums, avoid_overflow))
    operands = [[[next(values)] for _ in factor.vectors] for factor in (left, right)]
    results = add_products(operands[0], operands[1], list(values))

    def restore_scale() -> list[Vec]:
        excess = left.if_unscaled(left.scale) * right.if_unscaled(right.scale)
        return [total * excess for total in results]

    return builder.rarely(overflows, results, restore_scale)


def _add_in_f32(
    builder: KernelBuilder, flushing: Flushing, left: _Factor, right: _Factor, sums: list[Vec]
) -> list[Vec]:
    def add_pair(number: Index, totals: list[Vec]) -> list[Vec]:
        at = builder.emit(number)
        lefts, rights = (
            [_pair(x, at).widened() * side.scale for x in side.vectors] for side in (left, right)
        )
        for n in range(2):
            totals = [
                Vec(flushing.multiply_in_f32(a[n].value, b[n].value, c.value), c.dtype, c.width)
                for (a, b), c in zip(itertools.product(lefts, rights), totals, strict=True)
            ]
        return totals

    # A loop keeps this rare path short.
    return builder.loop(left.vectors[0].width // 2, sums, add_pair)


def _pair(vector: Vec, number: Vec) -> Vec:
    """The two elements in one of a vector's registers."""
    words = llvm.bitcast(register_type(U32, vector.width // 2), vector.value)
    word = llvm.extractelement(words, number.value)
    return Vec(llvm.bitcast(register_type(vector.dtype, 2), word), vector.dtype, 2)


def _any_not_finite(flushing: Flushing, vectors: Iterable[Vec]) -> Vec:
    """A sum of f16 products cannot overflow f32, and takes in four elements with each instruction."""
    total = Vec.constant(0, dtypes.F32)
    for vector in vectors:
        for start in range(0, vector.width, 4):
            a, b = vector.part(start, 2), vector.part(start + 2, 2)
            total = Vec(flushing.add_dot(a.value, b.value, total.value), dtypes.F32)
    return ~(abs(total) < np.inf)


def _lesser(a: Vec, b: Vec) -> Vec:
    return a.intrinsic("umin", b)
