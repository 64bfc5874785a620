"""From f32 to fp8 by v_cvt_pk_fp8_f32, which gives the chip's own format and does not saturate."""

import functools
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, llvm, vector

from stridewise.support import dtypes
from stridewise.targets.primitives import call_intrinsic, register_type
from stridewise.targets.target import Encoder

_LARGEST_OCP, _LARGEST_FNUZ = 448.0, 240.0


def _native(largest: float, floats: Sequence[ir.Value]) -> ir.Value:
    ends = [arith.constant(floats[0].type, end) for end in (-largest, largest)]
    return _packed([_unless_nan(x, call_intrinsic("llvm.amdgcn.fmed3", x.type, x, *ends), x) for x in floats])


def _ocp_by_fnuz(floats: Sequence[ir.Value]) -> ir.Value:
    """Half of an OCP size has the same bits in FNUZ, whose largest has those of OCP's NaN."""
    single, word = floats[0].type, register_type(dtypes.I32)
    half, largest, nan = (arith.constant(single, x) for x in (0.5, _LARGEST_OCP / 2, _LARGEST_FNUZ))
    halved = (arith.mulf(call_intrinsic("llvm.fabs", single, x), half) for x in floats)
    sizes = [_unless_nan(x, call_intrinsic("llvm.minnum", single, x, largest), nan) for x in halved]
    joined = vector.from_elements(register_type(dtypes.F32, 4), floats)
    as_bytes = llvm.bitcast(register_type(dtypes.I8, 16), joined)
    tops = llvm.bitcast(word, vector.shuffle(as_bytes, as_bytes, [3, 7, 11, 15]))
    return arith.ori(_packed(sizes), arith.andi(tops, arith.constant(word, 0x80808080 - (1 << 32))))


def _packed(floats: Sequence[ir.Value]) -> ir.Value:
    word = arith.constant(register_type(dtypes.I32), 0)
    for half in (0, 1):
        pair, is_high = floats[2 * half : 2 * half + 2], arith.constant(register_type(dtypes.BOOL), half)
        word = call_intrinsic("llvm.amdgcn.cvt.pk.fp8.f32", word.type, *pair, word, is_high)
    return word


def _unless_nan(x: ir.Value, number: ir.Value, instead: ir.Value) -> ir.Value:
    return arith.select(arith.cmpf(arith.CmpFPredicate.UNO, x, x), instead, number)


OCP_ENCODERS: dict[str, Encoder] = {"f8e4m3fn": functools.partial(_native, _LARGEST_OCP)}
FNUZ_ENCODERS: dict[str, Encoder] = {
    "f8e4m3fnuz": functools.partial(_native, _LARGEST_FNUZ),
    "f8e4m3fn": _ocp_by_fnuz,
}
