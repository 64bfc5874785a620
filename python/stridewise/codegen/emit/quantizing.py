"""Casts of floats that were clipped to a byte's range, which a chip may do in an instruction or two."""

import numpy as np
from mlir import ir

from stridewise.codegen.emit.registers import U32, Vec
from stridewise.dialects import ops, views
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes
from stridewise.targets.target import Encoder

_IN_A_WORD = 4


def unclipped(cast: ops.Cast) -> ir.Value | None:
    """The f32 of which a cast's result is the nearest code, if it is."""
    is_integer = cast.dtype in (dtypes.I8, dtypes.U8)
    if dtype_of(cast.input) != dtypes.F32 or not (is_integer or dtypes.is_e4m3(cast.dtype)):
        return None
    largest = 0 if is_integer else dtypes.largest_finite(cast.dtype)
    least, most = dtypes.integer_range(cast.dtype) if is_integer else (-largest, largest)
    above = _bounded(cast.input, "minimum", most)
    x = above and _bounded(above, "maximum", least)
    if not (x and is_integer):
        return x
    # A cast truncates, so it gives the nearest code only to a whole number.
    return x.owner.input if _is_rounded(x) else x if _is_whole(x) else None


def encode(x: Vec, dtype: np.dtype, encoder: Encoder) -> Vec:
    padded = [x[min(n, x.width - 1)].value for n in range(x.width + -x.width % _IN_A_WORD)]
    words = [Vec(encoder(padded[n : n + _IN_A_WORD]), U32) for n in range(0, x.width, _IN_A_WORD)]
    return Vec.join(words).regrouped(dtype).part(0, x.width)


def _bounded(value: ir.Value, kind: str, bound: float) -> ir.Value | None:
    op = value.owner
    is_bound = (
        isinstance(op, ops.Binary) and op.kind == kind and views.uniform_constant(op.operands[1]) == bound
    )
    return op.input if is_bound else None


def _is_rounded(value: ir.Value) -> bool:
    return isinstance(value.owner, ops.Unary) and value.owner.kind == "rint"


def _is_whole(value: ir.Value) -> bool:
    op, number = views.storage(value).owner, views.uniform_constant(value)
    if isinstance(op, ops.Binary) and op.kind == "add":
        return all(map(_is_whole, op.operands))
    if isinstance(op, ops.Cast):
        return dtypes.is_integer(dtype_of(op.input))
    return _is_rounded(value) if number is None else float(number).is_integer()
