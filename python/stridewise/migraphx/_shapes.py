"""`shape`: an element type, lengths and strides."""

import enum
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stridewise.migraphx._ranges import checked, dynamic_dimension, range_of
from stridewise.migraphx._refusals import Refusal, unsupported
from stridewise.runtime.plan import TensorSpec, span_bytes
from stridewise.support import dtypes
from stridewise.support.sizes import is_fixed
from stridewise.support.strided import dense_strides

# In the order of MIGraphX's enumeration: each type's name there, its C++ name, and ours.
_TYPES = (
    ("bool_type", "bool", "bool"),
    ("half_type", "half", "f16"),
    ("float_type", "float", "f32"),
    ("double_type", "double", "f64"),
    ("uint8_type", "uint8_t", "u8"),
    ("int8_type", "int8_t", "i8"),
    ("uint16_type", "uint16_t", "u16"),
    ("int16_type", "int16_t", "i16"),
    ("int32_type", "int32_t", "i32"),
    ("int64_type", "int64_t", "i64"),
    ("uint32_type", "uint32_t", "u32"),
    ("uint64_type", "uint64_t", "u64"),
    ("fp8e4m3fnuz_type", "migraphx::fp8::fp8e4m3fnuz", "f8e4m3fnuz"),
    ("fp8e4m3fn_type", "migraphx::fp8::fp8e4m3fn", "f8e4m3fn"),
    ("fp8e5m2_type", "migraphx::fp8::fp8e5m2", "f8e5m2"),
    ("bf16_type", "bf16", "bf16"),
    ("fp8e5m2fnuz_type", "migraphx::fp8::fp8e5m2fnuz", "f8e5m2fnuz"),
)
_NUMBERS = {ours: number for number, (_, _, ours) in enumerate(_TYPES)}


class Enumeration(enum.IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


type_t: Any = Enumeration("type_t", [row[0] for row in _TYPES], start=0)  # type: ignore[call-arg, arg-type]


def dtype_for(type: str | int) -> np.dtype:
    for number, (name, cpp_name, ours) in enumerate(_TYPES):
        if type in (number, name, cpp_name):
            return dtypes.BY_NAME[ours]
    raise unsupported(f"the type {type!r}", f"use one of {', '.join(type_t.__members__)}")


class shape:
    """A scalar has `lens` [1] and `strides` [0]. A dynamic shape has neither, but has `dyn_dims`."""

    type_t = type_t
    dynamic_dimension = dynamic_dimension

    def __init__(
        self,
        *,
        type: str | int = "float",
        lens: Sequence[int] = (1,),
        strides: Sequence[int] | None = None,
        permutation: Sequence[int] | None = None,
        dyn_dims: Sequence[Any] | None = None,
    ) -> None:
        ranges = list(map(checked, dyn_dims or ()))
        self._ranges = [] if all(each.is_fixed() for each in ranges) else ranges
        sizes = _sizes(lens if dyn_dims is None else [each.max for each in ranges], "lens")
        steps = ordered_strides(sizes, permutation) if strides is None else _sizes(strides, "strides")
        if len(steps) != len(sizes):
            raise Refusal(f"strides {braced(steps)} do not have one entry for each of lens {braced(sizes)}")
        # Of a dynamic shape, at its largest.
        self._spec = TensorSpec(dtype_for(type), sizes or (1,), steps or (0,))

    def type(self) -> Any:
        return type_t(_NUMBERS[dtypes.NAMES[self._spec.dtype]])

    def type_string(self) -> str:
        return self.type().name

    def type_size(self) -> int:
        return self._spec.dtype.itemsize

    def lens(self) -> list[int]:
        return list(self._static("lens").shape)

    def strides(self) -> list[int]:
        return list(self._static("strides").strides)

    def ndim(self) -> int:
        return len(self._spec.shape)

    def elements(self) -> int:
        return self._static("elements").size

    def bytes(self) -> int:
        return span_bytes(self._spec)

    def packed(self) -> bool:
        return not self._ranges and self._spec.is_gapless and self._spec.span == self._spec.size

    def transposed(self) -> bool:
        moving = [stride for stride in self._spec.strides if stride]
        return moving != sorted(moving, reverse=True)

    def broadcasted(self) -> bool:
        return not self._ranges and 0 in self._spec.strides

    def standard(self) -> bool:
        return not self._ranges and self._spec.is_dense

    def scalar(self) -> bool:
        return not self._ranges and not any(self._spec.strides)

    def dynamic(self) -> bool:
        return bool(self._ranges)

    def dyn_dims(self) -> list[Any]:
        if not self._ranges:
            raise Refusal(f"the shape {self} is static, so it has no dyn_dims; use lens")
        return list(self._ranges)

    def _static(self, wanted: str) -> TensorSpec:
        if self._ranges:
            raise Refusal(f"the shape {self} has no {wanted}; use dyn_dims")
        return self._spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and (self._spec, self._ranges) == (other._spec, other._ranges)

    def __repr__(self) -> str:
        spec, name = self._spec, dtypes.NAMES[self._spec.dtype]
        label = self.type_string() if name in _NUMBERS else name
        if self._ranges:
            return f"dynamic, {label}, {braced(self._ranges)}"
        return f"{label}, {braced(spec.shape)}, {braced(spec.strides)}"


def shape_of(tensor: Any) -> shape:
    """For anything with a dtype, a shape, and strides in elements."""
    result, lens, strides = shape(), tensor.shape, tensor.strides
    if not is_fixed(lens):
        result._ranges = list(map(range_of, lens))
        lens = tuple(each.max for each in result._ranges)
    if not is_fixed((tensor.shape, strides)):
        strides = dense_strides(lens)
    result._spec = TensorSpec(tensor.dtype, lens or (1,), strides or (0,))
    return result


def spec_of(s: shape) -> TensorSpec:
    """For a dynamic shape, the dense one that has room for any of its sizes."""
    return s._spec


def is_rank_zero(s: shape) -> bool:
    return not s.dynamic() and (s.lens(), s.strides()) == ([1], [0])


def ordered_strides(lens: Sequence[int], permutation: Sequence[int] | None) -> tuple[int, ...]:
    """Those of a packed tensor whose axes lie in memory in this order, outermost first."""
    order = list(range(len(lens)) if permutation is None else permutation)
    if sorted(order) != list(range(len(lens))):
        raise Refusal(f"{braced(order)} is not a permutation of the axes of {braced(lens)}")
    return dense_strides(lens, order)


def braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _sizes(values: Iterable[int], what: str) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, values))
    if any(size < 0 for size in sizes):
        raise Refusal(f"{what} {braced(sizes)} must not be negative")
    return sizes
