"""A model's inputs and outputs as ONNX Runtime describes them, and the checking of feeds against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import Error, quoted
from stridewise.runtime import arguments, devices, dlpack, host_arrays
from stridewise.runtime.gpu_array import DeviceTensor, GpuArray
from stridewise.sessions.engine import STREAM
from stridewise.sessions.packaging import Coding, Packaging
from stridewise.sessions.values import Array, Items, Value
from stridewise.support import binding, dtypes, sizes
from stridewise.support.sizes import Dim, Size


@dataclass(frozen=True)
class NodeArg:
    name: str
    # Such as "tensor(float)" or "seq(tensor(int64))".
    type: str
    # A size, the name of a symbolic dimension, or None for an unnamed one.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declared(NamedTuple):
    """An input or an output."""

    name: str
    # What the steps call it.
    value: str
    type: str
    # Of its elements. None for strings, and for an output that does not say.
    dtype: np.dtype | None
    # As a `NodeArg` has it, or None if even the rank is open.
    shape: Sequence[int | str | None] | None
    # By axis, those that the session was given.
    ranges: Mapping[int, Dim]

    @property
    def described(self) -> NodeArg:
        return NodeArg(self.name, self.type, list(self.shape or ()))

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional(")


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, Declared]
    # The inputs that have a default.
    overridable: Mapping[str, Declared]
    outputs: Sequence[Declared]
    coding: Coding
    metadata: ModelMetadata
    # The names by which ONNX Runtime's options may replace weights.
    weights: Sequence[str]


def range_of(size: Size) -> Dim:
    """One that holds all the values of an expression."""
    if isinstance(size, Dim):
        return size
    low, high = sizes.bounds(size)
    low, high = max(low, 0), min(high, sizes.UNBOUNDED)
    usual = min(max(sizes.usual(size), low), high)
    return Dim(str(size), low, high, usual=usual, multiple_of=sizes.divisor(size))


def checked_feeds(feeds: Mapping[str, Any], signature: Signature, packaging: Packaging) -> dict[str, Value]:
    required, overridable = signature.inputs, signature.overridable
    for name in feeds:
        if name not in required and name not in overridable:
            raise Error(f'there is no input "{name}"; the model\'s inputs are: {quoted(required)}')
    for name, declared in required.items():
        if name not in feeds and not declared.is_optional:
            raise Error(f'input "{name}" is missing; the model\'s inputs are: {quoted(required)}')
    fed = [*required.values(), *(overridable[name] for name in feeds if name not in required)]
    return {each.name: as_value(feeds.get(each.name), each, packaging) for each in fed}


def as_value(feed: Any, declared: Declared, packaging: Packaging) -> Value:
    label, dtype = arguments.input_label(declared.name), declared.dtype
    if dtype is None:
        array: Array = packaging.codes(feed, label)
    elif feed is None and declared.is_optional:
        return None
    elif "seq(" not in declared.type:
        array = _as_array(feed, dtype, label)
    elif isinstance(feed, list | tuple):
        # As in ONNX Runtime, the shape that a sequence declares is not held against its items.
        return Items(dtype, tuple(_as_array(x, dtype, f"item {n} of {label}") for n, x in enumerate(feed)))
    else:
        raise Error(f"{label} is a sequence; pass a list of arrays, not {type(feed).__name__}")
    require_shape(array.shape, declared)
    return array


def require_shape(shape: Sequence[int], declared: Declared) -> None:
    """Exporters reuse symbolic names carelessly, so like ONNX Runtime this holds nobody to them."""
    if declared.shape is None:
        return
    fits = len(shape) == len(declared.shape) and all(
        wanted == size for wanted, size in zip(declared.shape, shape) if isinstance(wanted, int)
    )
    label = arguments.input_label(declared.name)
    if not fits:
        takes = ", ".join("?" if size is None else str(size) for size in declared.shape)
        raise Error(f"{label} has shape {tuple(shape)}, but the model takes ({takes})")
    for axis, dim in declared.ranges.items():
        if not binding.admits(dim, shape[axis]):
            raise binding.out_of_range(dim, shape[axis], binding.from_axis(label, shape, axis))


def require_declared_type(declared: Declared, computed: np.dtype) -> None:
    if declared.dtype is not None and declared.dtype != computed:
        want, have = dtypes.NAMES[declared.dtype], dtypes.NAMES[computed]
        raise Error(f'output "{declared.name}" is declared as {want}, but the model computes it as {have}')


def _as_array(feed: Any, dtype: np.dtype, label: str) -> Array:
    if type(feed) is np.ndarray and feed.dtype == dtype:
        return feed
    place = dlpack.device_of(feed)
    if feed is None or isinstance(feed, np.ma.MaskedArray):
        raise Error(f"{label} must be an array, not {type(feed).__name__}")
    if place is None or place[0] in dlpack.HOST_DEVICE_TYPES:
        return host_arrays.converted(arguments.on_host(feed, dtype, label), dtype, label)
    array = _borrowed(feed, place, label)
    if array.dtype != dtype:
        raise Error(f"{label} has dtype {array.dtype}, but the model takes {dtype}; convert it")
    return array


def _borrowed(feed: Any, place: tuple[int, int], label: str) -> GpuArray:
    kind = {dlpack.CUDA: "cuda", dlpack.ROCM: "hip"}.get(place[0])
    if kind is None:
        raise Error(f"{label} is on DLPack device type {place[0]}; move it to the host or the GPU")
    gpu = devices.open_gpu(kind, place[1])
    with gpu.current():
        tensor = arguments.shared(feed, gpu, STREAM, label)
    assert isinstance(tensor, DeviceTensor)
    return GpuArray(gpu, tensor, STREAM)
