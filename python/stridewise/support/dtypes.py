"""Element types: NumPy dtypes, and the short names that the API, listings and files use for them.

Importing `ml_dtypes` takes most of a second, so it waits until one of its types is asked for.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise.errors import Error

BOOL = np.dtype(np.bool_)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
I8 = np.dtype(np.int8)
U8 = np.dtype(np.uint8)
I32 = np.dtype(np.int32)
I64 = np.dtype(np.int64)
if TYPE_CHECKING:
    BF16: np.dtype
    # Powers of two, with no sign and no zero.
    E8M0: np.dtype
else:

    def __getattr__(name: str) -> np.dtype:
        if name not in ("BF16", "E8M0"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return BY_NAME["bf16" if name == "BF16" else "f8e8m0fnu"]


# Types that are only stored, moved and cast. In an array each element takes a byte, as in `ml_dtypes`.
_NARROW_FLOATS = {
    "f8e4m3fn": "float8_e4m3fn",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2": "float8_e5m2",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "f8e8m0fnu": "float8_e8m0fnu",
    "f6e2m3fn": "float6_e2m3fn",
    "f6e3m2fn": "float6_e3m2fn",
    "f4e2m1fn": "float4_e2m1fn",
}
_NARROW_INTEGERS = {"i4": "int4", "u4": "uint4", "i2": "int2", "u2": "uint2"}
_LONG_NAMES = {
    "bool": "bool",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **_NARROW_FLOATS,
    **_NARROW_INTEGERS,
}
_SHORT_NAMES = {long: short for short, long in _LONG_NAMES.items()}
_WIDER = dict.fromkeys(_NARROW_FLOATS, F32) | {
    name: I8 if name[0] == "i" else U8 for name in _NARROW_INTEGERS
}


def _ml_dtypes() -> Any:
    import ml_dtypes

    return ml_dtypes


@functools.cache
def _dtype(long_name: str) -> np.dtype:
    return np.dtype(getattr(np, long_name, None) or getattr(_ml_dtypes(), long_name))


@functools.cache
def _name(dtype: np.dtype) -> str:
    """Empty for a type that is not ours."""
    return _SHORT_NAMES.get(dtype.name, "") if isinstance(dtype, np.dtype) and dtype.isnative else ""


class _ByName(Mapping[str, np.dtype]):
    def __init__(self, long_names: Mapping[str, str]) -> None:
        self._long_names = long_names

    def __getitem__(self, name: str) -> np.dtype:
        return _dtype(self._long_names[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._long_names)

    def __len__(self) -> int:
        return len(self._long_names)


class _Names(Mapping[np.dtype, str]):
    def __getitem__(self, dtype: np.dtype) -> str:
        if name := _name(dtype):
            return name
        raise KeyError(dtype)

    def __iter__(self) -> Iterator[np.dtype]:
        return iter(BY_NAME.values())

    def __len__(self) -> int:
        return len(BY_NAME)


NARROW_FLOATS = _ByName(_NARROW_FLOATS)
NARROW_INTEGERS = _ByName(_NARROW_INTEGERS)
BY_NAME = _ByName(_LONG_NAMES)
NAMES = _Names()


def as_dtype(spelling: Any) -> np.dtype:
    """The dtype for one of our short names, or for anything that NumPy takes as a dtype."""
    if isinstance(spelling, str):
        # NumPy knows "bfloat16" only once `ml_dtypes` has been imported.
        spelling = _SHORT_NAMES.get(spelling, spelling)
    # Our names count bits and NumPy's short ones bytes, so its "f8" must not pass for an 8-bit float.
    is_short_name = isinstance(spelling, str) and re.fullmatch(r"bool|(b?f|i|u)\d+(e\w+)?", spelling)
    try:
        dtype = BY_NAME.get(spelling) if is_short_name else np.dtype(spelling)
    except (SyntaxError, TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in NAMES:
        raise Error(f"element type {spelling!r} is not supported; use one of {', '.join(BY_NAME)}")
    return dtype


def is_bf16(dtype: np.dtype) -> bool:
    """A comparison with `BF16` would import `ml_dtypes`, which most kernels' workers do without."""
    return _name(dtype) == "bf16"


def is_half(dtype: np.dtype) -> bool:
    """A float of 16 bits."""
    return _name(dtype) in ("f16", "bf16")


def is_float(dtype: np.dtype) -> bool:
    """Of 16 bits or more."""
    return (dtype.kind == "f" and dtype.itemsize > 1) or is_bf16(dtype)


def is_integer(dtype: np.dtype) -> bool:
    """Of 8 bits or more."""
    return dtype.kind in "iu"


def is_narrow(dtype: np.dtype) -> bool:
    return _name(dtype) in _WIDER


def is_code(dtype: np.dtype) -> bool:
    """Whether quantised tensors are stored in this type: a number of at most a byte."""
    return dtype.itemsize == 1 and dtype != BOOL


def is_e4m3(dtype: np.dtype) -> bool:
    """The fp8 that matrix cores multiply, in the OCP format or the FNUZ one."""
    return _name(dtype) in ("f8e4m3fn", "f8e4m3fnuz")


def is_integer_code(dtype: np.dtype) -> bool:
    return wider(dtype) in (I8, U8)


def wider(dtype: np.dtype) -> np.dtype:
    """For a narrow type, an ordinary one that holds all its values. Any other is left as it is."""
    return _WIDER.get(_name(dtype), dtype)


def computed_in(dtype: np.dtype) -> np.dtype:
    """Arithmetic on 16-bit floats is done in f32. Any other type is left as it is."""
    return F32 if is_half(dtype) else dtype


def bit_width(dtype: np.dtype) -> int:
    return int(NAMES[dtype][1]) if is_narrow(dtype) else 8 * dtype.itemsize


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    limits = _home(dtype).iinfo(dtype)
    return int(limits.min), int(limits.max)


def float_info(dtype: np.dtype) -> Any:
    """As `np.finfo`, for the narrow types and bf16 too."""
    return _home(dtype).finfo(dtype)


def largest_finite(dtype: np.dtype) -> float:
    return float(float_info(dtype).max)


def _home(dtype: np.dtype) -> Any:
    return np if issubclass(np.dtype(dtype).type, np.number) else _ml_dtypes()
