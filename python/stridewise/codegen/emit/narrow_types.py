"""Conversions for the narrow types, whose registers hold their bits in a byte.

They use integer arithmetic alone, so that every chip gives the same bits as `ml_dtypes`.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from stridewise.support import dtypes

if TYPE_CHECKING:
    from stridewise.codegen.emit.registers import Vec

_F32_MANTISSA, _F32_BIAS, _F64_MANTISSA = 23, 127, 52


def decode(x: "Vec") -> "Vec":
    """The value, in `dtypes.wider` of its type."""
    dtype, bits = x.dtype, dtypes.bit_width(x.dtype)
    if dtypes.is_integer_code(dtype):
        return x.bits_as(dtypes.wider(dtype)) << 8 - bits >> 8 - bits
    code = x.bits_as(dtypes.U8).to(dtypes.I32)
    if dtype == dtypes.E8M0:
        power = code.equals(0).choose(2.0**-_F32_BIAS, (code << _F32_MANTISSA).bits_as(dtypes.F32))
        return code.equals(255).choose(math.nan, power)
    info, sign = dtypes.float_info(dtype), 1 << bits - 1
    size = code & sign - 1
    normal = ((size + _rebias(dtype)) << _F32_MANTISSA - info.nmant).bits_as(dtypes.F32)
    value = (size < 1 << info.nmant).choose(size.to(dtypes.F32) * float(info.smallest_subnormal), normal)
    largest, infinity = _code(info.max, dtype), _code(math.inf, dtype)
    if largest < sign - 1:
        value = (size > largest).choose(math.nan, value)
    if np.isinf(_value(infinity, dtype)):
        value = size.equals(infinity).choose(math.inf, value)
    value = (code & sign).differs(0).choose(-value, value)
    # Some types spend the code of -0 on NaN.
    return code.equals(sign).choose(math.nan, value) if np.isnan(_value(sign, dtype)) else value


def encode(x: "Vec", dtype: np.dtype) -> "Vec":
    """From `dtypes.wider` of the type. An integer wraps, and a float rounds to the nearest, ties to even."""
    bits = dtypes.bit_width(dtype)
    if dtypes.is_integer_code(dtype):
        return (x & (1 << bits) - 1).bits_as(dtype)
    info, sign = dtypes.float_info(dtype), 1 << bits - 1
    dropped, size = _F32_MANTISSA - info.nmant, abs(x)
    word = size.bits_as(dtypes.I32)
    normal = ((word + (word >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped) - _rebias(dtype)
    subnormal = (size * (1 / float(info.smallest_subnormal))).intrinsic("roundeven").to(dtypes.I32)
    code = (size < float(info.smallest_normal)).choose(subnormal, normal)
    code = (code > _code(info.max, dtype)).choose(_code(math.inf, dtype), code)
    is_negative = x.bits_as(dtypes.I32) < 0
    if np.isnan(_value(sign, dtype)):
        is_negative &= code.differs(0)
    code = is_negative.choose(code | sign, code)
    return x.differs(x).choose(_code(math.nan, dtype), code).to(dtypes.U8).bits_as(dtype)


def halved_as_fnuz(x: "Vec") -> "Vec":
    """Half of each OCP e4m3 has the same bits in FNUZ, but for -0 and NaN. Whole words are done at once."""
    unit = np.dtype(np.uint8 if x.width % 4 else np.uint32)
    word, ones = x.regrouped(unit), int.from_bytes(b"\x01" * unit.itemsize)
    size = word & 0x7F * ones
    # Each of these carries into a byte's top bit.
    is_nonzero, is_nan = ((size + added * ones) & 0x80 * ones for added in (0x7F, 1))
    found = (size ^ (is_nan - (is_nan >> 7))) | (word & is_nonzero) | is_nan
    return found.regrouped(dtypes.BY_NAME["f8e4m3fnuz"])


def rounded_to_odd(x: "Vec") -> "Vec":
    """An f64 cut to f32's precision. Its last bit is set if any were lost, or it could pass for a tie."""
    lost = (1 << _F64_MANTISSA - _F32_MANTISSA) - 1
    bits = x.bits_as(dtypes.I64)
    return (bits & lost).equals(0).choose(bits, (bits & ~lost) | (lost + 1)).bits_as(dtypes.F64)


def _rebias(dtype: np.dtype) -> int:
    """What turns a normal number's code into the top bits of an f32."""
    info = dtypes.float_info(dtype)
    return int(_F32_BIAS + info.minexp - 1) << int(info.nmant)


def _code(number: float, dtype: np.dtype) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(float(number), dtypes.F32).astype(dtype).view(np.uint8))


def _value(code: int, dtype: np.dtype) -> float:
    return float(np.array(code, np.uint8).view(dtype))
