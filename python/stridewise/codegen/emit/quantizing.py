"""Casts of floats that were clipped to a byte's range, which a chip may do in an instruction or two."""

import numpy as np
from mlir import ir

from stridewise.codegen.emit.registers import U32, Vec
from stridewise.dialects import ops, views
from stridewise.dialects.tensor_type import dtype_of
from stridewise.passes.analysis.quantizers import unclipped
from stridewise.support import dtypes
from stridewise.targets.target import Encoder

_IN_A_WORD = 4


def source_of(cast: ops.Cast) -> ir.Value | None:
    """The f32 of which a cast's result is the nearest code, if it is."""
    if (x := unclipped(cast)) is None or dtypes.is_e4m3(cast.dtype):
        return x
    # A cast truncates, so it gives the nearest integer only to a whole number.
    return x.owner.input if _is_rounded(x) else x if _is_whole(x) else None


def encode(x: Vec, dtype: np.dtype, encoder: Encoder) -> Vec:
    padded = [x[min(n, x.width - 1)].value for n in range(x.width + -x.width % _IN_A_WORD)]
    words = [Vec(encoder(padded[n : n + _IN_A_WORD]), U32) for n in range(0, x.width, _IN_A_WORD)]
    return Vec.join(words).regrouped(dtype).part(0, x.width)


def _is_rounded(value: ir.Value) -> bool:
    return isinstance(value.owner, ops.Unary) and value.owner.kind == "rint"


def _is_whole(value: ir.Value) -> bool:
    op, number = views.storage(value).owner, views.uniform_constant(value)
    if isinstance(op, ops.Binary) and op.kind == "add":
        return all(map(_is_whole, op.operands))
    if isinstance(op, ops.Cast):
        return dtypes.is_integer(dtype_of(op.input))
    return _is_rounded(value) if number is None else float(number).is_integer()
