"""Finds that a factor is (codes - zero) × scale, with whole words of codes that share a zero and a scale."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, Variable
from stridewise.codegen.emit.view_indices import operand_index
from stridewise.codegen.templates.mainloop.tiles import Factor
from stridewise.dialects import ops, views
from stridewise.dialects.op import View
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes

# Keeps the variables that stand for any batch, row and k apart from a kernel's own.
_FIRST_SERIAL = 1 << 30


class Part(NamedTuple):
    """A value that a factor is computed from, and the views on the way back to it."""

    value: ir.Value
    path: tuple[View, ...] = ()

    def at(self, in_factor: Indices) -> Indices:
        return functools.reduce(lambda index, view: operand_index(view, index), self.path, in_factor)

    def source(self, operand: np.dtype) -> "Part":
        """Before any views and copies, and any casts that round no more than the product may."""
        op = self.value.owner
        if isinstance(op, View):
            return Part(op.input, (*self.path, op)).source(operand)
        is_exact = isinstance(op, ops.Cast) and op.dtype in (dtypes.F32, operand) and not op.saturate
        if isinstance(op, ops.Contiguous) or (is_exact and dtypes.is_float(dtype_of(op.input))):
            return Part(op.input, self.path).source(operand)
        return self

    def operands(self, kind: str, operand: np.dtype) -> list["Part"]:
        """None, unless it is a binary op of this kind."""
        op = self.value.owner
        is_kind = isinstance(op, ops.Binary) and op.kind == kind
        return [Part(x, self.path).source(operand) for x in op.operands] if is_kind else []

    def integers(self, fused: FusedFunction) -> "Part | None":
        """The codes that it is a cast of, if they lie in memory with no bits between them."""
        op = self.value.owner
        if not isinstance(op, ops.Cast) or not dtypes.is_integer_code(dtype_of(op.input)):
            return None
        memory = fused.memory_of(op.input)
        return Part(op.input, self.path) if memory and memory.is_packed else None


@dataclass(frozen=True)
class Codes:
    codes: Part
    zero: Part | None
    scale: Part | None
    # How many one load brings, and how many of those share a zero and a scale.
    width: int
    run: int

    @property
    def bits(self) -> int:
        return dtypes.bit_width(dtype_of(self.codes.value))

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def offset(self) -> int:
        """What flipping its top bit adds to a signed code."""
        return -dtypes.integer_range(dtype_of(self.codes.value))[0]

    @property
    def uniform_zero(self) -> float | None:
        return views.uniform_constant(self.zero.value) if self.zero else 0


def find_codes(fused: FusedFunction, factor: Factor, batches: int, operand: np.dtype) -> Codes | None:
    def anywhere(width: int) -> Indices:
        counts = batches, factor.rows, -(-factor.depth // width)
        batch, row, vector = (Index({Variable(_FIRST_SERIAL + n, x): 1}) for n, x in enumerate(counts))
        return factor.locate(batch, row, vector * width + element_number(width))[0]

    def is_one_load(codes: Part, width: int) -> bool:
        place = fused.place_of(codes.value, codes.at(anywhere(width)))
        return place is not None and place[0].is_one_vector(place[1], width)

    def are_shared(parts: list[Part | None], run: int) -> bool:
        return not any(at.varies for part in parts if part for at in part.at(anywhere(run)))

    for codes, zero, scale in _readings(fused, Part(factor.value).source(operand), operand):
        widths = [words * 32 // dtypes.bit_width(dtype_of(codes.value)) for words in (4, 2, 1)]
        width = next((n for n in widths if is_one_load(codes, n)), 0)
        if run := next((n for n in widths if n <= width and are_shared([zero, scale], n)), 0):
            return Codes(codes, zero, scale, width, run)
    return None


def _readings(
    fused: FusedFunction, whole: Part, operand: np.dtype
) -> Iterator[tuple[Part, Part | None, Part | None]]:
    """The ways to take it for codes, a zero and a scale."""
    factors = whole.operands("multiply", operand)
    for centred, scale in itertools.permutations(factors) if factors else [(whole, None)]:
        cast, *zero = centred.operands("subtract", operand) or [centred]
        if codes := cast.integers(fused):
            yield codes, next(iter(zero), None), scale
