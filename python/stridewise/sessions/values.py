"""What passes between a session's steps. Tensors stay wherever kernels wrote them."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stridewise.errors import Error
from stridewise.runtime.gpu_array import GpuArray, residence_of
from stridewise.runtime.plan import TensorSpec
from stridewise.support.strided import dense_strides

Array = np.ndarray | GpuArray
Shape = tuple[int, ...]


class Blank(np.ndarray):
    """Stands for a tensor in a rehearsal, which compiles programs without running them."""


@dataclass(frozen=True)
class Items:
    """A sequence of tensors."""

    dtype: np.dtype
    items: tuple[Array, ...]


# None is an empty optional. One that has an element is simply that element.
Value = Array | Items | None


class SequenceType(NamedTuple):
    dtype: np.dtype
    length: int


TENSOR = "tensor"
Kind = str | SequenceType | None


def kind_of(value: Value) -> Kind:
    if isinstance(value, Items):
        return SequenceType(value.dtype, len(value.items))
    return None if value is None else TENSOR


def blank(shape: Shape, dtype: np.dtype) -> Blank:
    """Read as a count it is 1, so that what follows has work to do. As a flag it is false, so loops end."""
    return np.broadcast_to(np.array(dtype != np.bool_).astype(dtype), shape).view(Blank)


def leading(array: Array, count: int) -> Array:
    """A view of the start of the first axis."""
    if isinstance(array, np.ndarray):
        return array[:count]
    return _viewed(array, (count, *array.shape[1:]), array.strides)


def reshaped(dense: Array, shape: Shape) -> Array:
    if isinstance(dense, np.ndarray):
        return dense.reshape(shape)
    return _viewed(dense, shape, dense_strides(shape))


def _viewed(array: GpuArray, shape: Shape, strides: Shape) -> GpuArray:
    at, spec = residence_of(array), TensorSpec(array.dtype, shape, strides)
    return GpuArray(at.device, dataclasses.replace(at.tensor, spec=spec), at.stream)


def spec_of(array: Array) -> TensorSpec:
    """The layout to compile for: a GPU array's own, so that it need not be copied."""
    if isinstance(array, GpuArray) and not (own := residence_of(array).tensor.spec).is_dense:
        return own
    return TensorSpec(array.dtype, array.shape, dense_strides(array.shape))


def require(holds: object, message: str) -> None:
    if not holds:
        raise Error(message)


def axis(given: int, rank: int) -> int:
    require(-rank <= given < rank, f"axis {given} is out of range for a tensor of rank {rank}")
    return given % rank


def as_tensor(value: Value, what: str) -> Array:
    if value is None or isinstance(value, Items):
        raise Error(f"{what} must be a tensor")
    return value


def single(value: Value, what: str) -> bool | int | float:
    """Reads back a count or a condition."""
    array = np.asarray(as_tensor(value, what))
    if array.size != 1:
        raise Error(f"{what} must have one element, not shape {array.shape}")
    return array.item()


def condition(value: Value, what: str) -> bool:
    if as_tensor(value, what).dtype != bool:
        raise Error(f"{what} must be one bool")
    return bool(single(value, what))


def flattened(name: str, value: Value) -> Iterator[tuple[str, Array]]:
    """Each tensor in a value, with the name that a program knows it by."""
    if isinstance(value, Items):
        yield from ((item_name(name, index), item) for index, item in enumerate(value.items))
    elif value is not None:
        yield name, value


def item_name(sequence: str, index: int) -> str:
    return f"{sequence} (item {index})"
