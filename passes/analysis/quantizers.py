"""Reads plain arithmetic as quantising or dequantising."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import folding, ops, views
from stridewise.dialects.building.builder import Builder
from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.dialects.layout import Shape
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.passes.analysis.terms import Viewed
from stridewise.support import dtypes

# Flipping the top bit of an unsigned byte takes this from it.
_SIGN_BIT = 128
# Within it and its reciprocal, every code times its scale is a normal f32.
_LEAST_SCALE = 1e-30


class Grid(NamedTuple):
    """One scale and one zero point for a whole tensor."""

    dtype: np.dtype
    scale: float
    zero: float


@dataclass(frozen=True)
class Quantized:
    """(codes - zero) × scale."""

    codes: Viewed
    zero: Viewed | None
    scale: Viewed | None

    @property
    def is_fp8(self) -> bool:
        return dtypes.is_e4m3(dtype_of(self.codes.value))

    @property
    def offset(self) -> int:
        return _SIGN_BIT if dtype_of(self.codes.value) == dtypes.U8 else 0

    @property
    def grid(self) -> Grid | None:
        scale, zero = (x.number() if x else absent for x, absent in ((self.scale, 1), (self.zero, 0)))
        return None if scale is None or zero is None else Grid(dtype_of(self.codes.value), scale, zero)

    def signed_codes(self, g: Builder, dtype: np.dtype = dtypes.I8) -> Tensor:
        codes = Tensor(g, self.codes.value)
        if self.offset:
            codes = g.cast(codes ^ _SIGN_BIT, dtypes.I8)
        return Viewed(value_of(g.cast(codes, dtype)), self.codes.views).build(g)

    def signed_zero(self, g: Builder) -> Tensor | None:
        """The zero point of the signed codes in i32, or None where it is 0."""
        zero = g.cast(0 if self.zero is None else unbroadcast(g, self.zero), dtypes.I32) - self.offset
        known = folding.cheap_value(value_of(zero))
        if known is None or known.min() != known.max():
            return zero
        return g.constant(known.max(), dtypes.I32) if known.any() else None


def as_quantized(operand: ir.Value, summed: Shape) -> Quantized | None:
    whole = Viewed.of(operand)
    for centred, scale in _readings(whole, "multiply"):
        for widened, zero in _readings(centred, "subtract"):
            codes = _codes_behind(widened)
            if (
                codes is not None
                and all(term is None or _is_constant_along(term, summed) for term in (scale, zero))
                and (zero is None or _is_a_code(zero, dtype_of(codes.value)))
            ):
                return Quantized(codes, zero, scale)
    return None


def quantized_from(codes: ir.Value) -> tuple[ir.Value, Grid] | None:
    """The f32 that these are the nearest codes to, as QuantizeLinear has them."""
    cast, dtype = codes.owner, dtype_of(codes)
    if not isinstance(cast, ops.Cast) or (x := unclipped(cast)) is None:
        return None
    x, zero = _peeled(x, "subtract" if dtypes.is_e4m3(dtype) else "add")
    if dtypes.is_e4m3(dtype):
        is_nearest = not zero
    elif is_nearest := isinstance(x.owner, ops.Unary) and x.owner.kind == "rint":
        x = x.owner.input
    x, scale = _peeled(x, "divide")
    grid = Grid(dtype, scale or 0, zero or 0)
    is_sane = _LEAST_SCALE < grid.scale < 1 / _LEAST_SCALE and float(grid.zero).is_integer()
    return (x, grid) if is_nearest and is_sane else None


def unclipped(cast: ops.Cast) -> ir.Value | None:
    """The f32 that is clipped to the whole range of an integer code or an e4m3, and then cast to it."""
    if dtypes.is_e4m3(cast.dtype):
        ends = -dtypes.largest_finite(cast.dtype), dtypes.largest_finite(cast.dtype)
    elif dtypes.is_integer_code(cast.dtype):
        ends = dtypes.integer_range(cast.dtype)
    else:
        return None
    x, most = _peeled(cast.input, "minimum")
    x, least = _peeled(x, "maximum")
    return x if (least, most) == ends and dtype_of(x) == dtypes.F32 else None


def _peeled(value: ir.Value, kind: str) -> tuple[ir.Value, float | None]:
    """The operands of an op of this kind with a number, or else the value itself."""
    op = value.owner
    number = (
        views.uniform_constant(op.operands[1]) if isinstance(op, ops.Binary) and op.kind == kind else None
    )
    return (value, None) if number is None else (op.input, number)


def _readings(term: Viewed, kind: str) -> list[tuple[Viewed, Viewed | None]]:
    """The term as an op of this kind, or as itself with the op left out."""
    return [*((x, y) for x, y in term.operands(kind, either_order=kind == "multiply")), (term, None)]


def _codes_behind(term: Viewed) -> Viewed | None:
    cast = term.value.owner
    is_widening = isinstance(cast, ops.Cast) and (dtypes.is_float(cast.dtype) or cast.dtype == dtypes.I32)
    if not is_widening:
        return None
    is_fp8 = dtypes.is_e4m3(dtype_of(cast.input)) and dtypes.is_float(cast.dtype)
    return (
        Viewed.of(cast.input, term.views) if is_fp8 or dtypes.is_integer_code(dtype_of(cast.input)) else None
    )


def _is_constant_along(term: Viewed, axes: Shape) -> bool:
    layout = views.derive(term.views, layout_of(term.value))
    return layout is not None and all(layout.shape[a] == 1 or a in layout.repeated_axes for a in axes)


def _is_a_code(zero: Viewed, dtype: np.dtype) -> bool:
    if dtypes.is_e4m3(dtype):
        value = folding.cheap_value(zero.value)
        return value is not None and not value.any()
    if (codes := _codes_behind(zero)) is not None:
        return dtype_of(codes.value) == dtype
    value, (lowest, highest) = folding.cheap_value(zero.value), dtypes.integer_range(dtype)
    return value is not None and bool(np.all(value == np.clip(np.rint(value), lowest, highest)))


def unbroadcast(g: Builder, term: Viewed) -> Tensor:
    """Without its broadcasts."""
    if layout_of(term.value).size == 1:
        return g.reshape(term.value, ())
    value = value_of(term.build(g))
    return Tensor(g, views.without_repeats(value, layout_of(value).repeated_axes))
