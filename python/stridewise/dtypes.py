"""Element types: NumPy dtypes, and the short names that the API, listings and files use for them."""

import re
from typing import Any

import ml_dtypes
import numpy as np

from stridewise.errors import Error

BOOL = np.dtype(np.bool_)
F16 = np.dtype(np.float16)
BF16 = np.dtype(ml_dtypes.bfloat16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
I8 = np.dtype(np.int8)
U8 = np.dtype(np.uint8)
I32 = np.dtype(np.int32)
I64 = np.dtype(np.int64)

# Types that are only stored, moved and cast. In an array each element takes a byte, as in `ml_dtypes`.
NARROW_FLOATS: dict[str, np.dtype] = {
    "f8e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "f8e8m0fnu": np.dtype(ml_dtypes.float8_e8m0fnu),
    "f6e2m3fn": np.dtype(ml_dtypes.float6_e2m3fn),
    "f6e3m2fn": np.dtype(ml_dtypes.float6_e3m2fn),
    "f4e2m1fn": np.dtype(ml_dtypes.float4_e2m1fn),
}
NARROW_INTEGERS: dict[str, np.dtype] = {
    "i4": np.dtype(ml_dtypes.int4),
    "u4": np.dtype(ml_dtypes.uint4),
    "i2": np.dtype(ml_dtypes.int2),
    "u2": np.dtype(ml_dtypes.uint2),
}
# Powers of two, with no sign and no zero.
E8M0 = NARROW_FLOATS["f8e8m0fnu"]
_WIDER = dict.fromkeys(NARROW_FLOATS.values(), F32) | {
    dtype: I8 if name[0] == "i" else U8 for name, dtype in NARROW_INTEGERS.items()
}

BY_NAME: dict[str, np.dtype] = {
    "bool": BOOL,
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "f64": F64,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **NARROW_FLOATS,
    **NARROW_INTEGERS,
}
NAMES: dict[np.dtype, str] = {dtype: name for name, dtype in BY_NAME.items()}


def as_dtype(spelling: Any) -> np.dtype:
    """The dtype for one of our short names, or for anything that NumPy takes as a dtype."""
    # Our names count bits and NumPy's short ones bytes, so its "f8" must not pass for an 8-bit float.
    is_short_name = isinstance(spelling, str) and re.fullmatch(r"bool|(b?f|i|u)\d+(e\w+)?", spelling)
    try:
        dtype = BY_NAME.get(spelling) if is_short_name else np.dtype(spelling)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in NAMES:
        raise Error(f"element type {spelling!r} is not supported; use one of {', '.join(BY_NAME)}")
    return dtype


def is_float(dtype: np.dtype) -> bool:
    """Of 16 bits or more."""
    return (dtype.kind == "f" and dtype.itemsize > 1) or dtype == BF16


def is_integer(dtype: np.dtype) -> bool:
    """Of 8 bits or more."""
    return dtype.kind in "iu"


def is_narrow(dtype: np.dtype) -> bool:
    return dtype in _WIDER


def is_code(dtype: np.dtype) -> bool:
    """Whether quantised tensors are stored in this type: a number of at most a byte."""
    return dtype.itemsize == 1 and dtype != BOOL


def is_integer_code(dtype: np.dtype) -> bool:
    return wider(dtype) in (I8, U8)


def wider(dtype: np.dtype) -> np.dtype:
    """For a narrow type, an ordinary one that holds all its values. Any other is left as it is."""
    return _WIDER.get(dtype, dtype)


def bit_width(dtype: np.dtype) -> int:
    return int(NAMES[dtype][1]) if is_narrow(dtype) else 8 * dtype.itemsize


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def largest_finite(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)
