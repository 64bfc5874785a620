"""Checks what a caller passes to `run` and `bind`, and turns it into arrays and a stream."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stridewise.errors import Error, quoted
from stridewise.runtime import dlpack, host_arrays
from stridewise.runtime.device import DEFAULT_STREAM, Device, Memory, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import DeviceTensor, GpuArray, residence_of
from stridewise.runtime.plan import Plan, TensorSpec, origin_bytes, span_bytes
from stridewise.support import dtypes, sizes

Array = np.ndarray | DeviceTensor
_GPU_KINDS = {dlpack.CUDA: "cuda", dlpack.ROCM: "hip"}


def shape_of(array: Array) -> tuple[int, ...]:
    return array.spec.shape if isinstance(array, DeviceTensor) else array.shape


def input_label(name: str) -> str:
    return f'input "{name}"'


def out_label(name: str) -> str:
    return f'out["{name}"]'


def check_names(plan: Plan, inputs: object, out: object) -> None:
    for role, given, known in (("input", inputs, plan.inputs), ("output", out, plan.outputs)):
        if not isinstance(given, Mapping):
            raise Error(f"pass a dict from {role} name to array, not {type(given).__name__}")
        for name in given:
            if name not in known:
                raise Error(f'there is no {role} "{name}"; the program\'s {role}s are: {quoted(known)}')
    assert isinstance(inputs, Mapping)
    for name, spec in plan.inputs.items():
        if name not in inputs:
            raise Error(f"{input_label(name)} is missing; pass an array of {spec}")


def gpu_index(values: Iterable[Any]) -> int | None:
    """The index of the GPU that holds the first GPU array among the values, if there is one."""
    places = filter(None, map(dlpack.device_of, values))
    return next((index for kind, index in places if kind not in dlpack.HOST_DEVICE_TYPES), None)


def gpu_kind(values: Iterable[Any]) -> str | None:
    """The vendor's name, as `device=` spells it, for the first GPU array among the values."""
    places = filter(None, map(dlpack.device_of, values))
    return next((_GPU_KINDS[kind] for kind, _ in places if kind in _GPU_KINDS), None)


def as_stream(stream: Any) -> Stream:
    handle = None
    if hasattr(stream, "cuda_stream"):  # PyTorch, on ROCm too.
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "ptr"):  # CuPy.
        handle = stream.ptr
    elif hasattr(stream, "__int__") and not isinstance(stream, bool | float):
        with contextlib.suppress(TypeError, ValueError):
            handle = int(stream)
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise Error(f"stream={stream!r} is not a stream; pass its integer handle, or a torch.cuda.Stream")
    return Stream(handle, stream)


def as_input(name: str, value: Any, spec: TensorSpec, device: Device, stream: Stream) -> Array:
    label = input_label(name)
    if isinstance(value, np.ma.MaskedArray):
        raise Error(f"{label} is a masked array, and the mask would be lost; pass its .filled() values")
    array = shared(value, device, stream, label)
    if array is None:
        array = host_arrays.from_python(value, spec.dtype, label)
    if (shape := shape_of(array)) != spec.shape and sizes.is_fixed(spec.shape):
        raise Error(
            f"{label} has shape {shape}, but the program was compiled for {spec.shape}; "
            "pass that shape, or compile for this one"
        )
    return array


def as_out(name: str, value: Any, spec: TensorSpec, device: Device, stream: Stream) -> Array:
    label = out_label(name)
    array = shared(value, device, stream, label)
    if array is None:
        raise Error(f"{label} must be a NumPy or DLPack array, not {type(value).__name__}")
    if isinstance(array, DeviceTensor):
        dtype, shape, read_only = array.spec.dtype, array.spec.shape, array.memory.read_only
    else:
        dtype, shape, read_only = array.dtype, array.shape, not array.flags.writeable
    if (dtype, shape) != (spec.dtype, spec.shape):
        raise Error(
            f"{label} is {dtypes.NAMES.get(dtype, dtype)}{list(shape)}; "
            f"pass an array of {dtypes.NAMES[spec.dtype]}{list(spec.shape)}"
        )
    if read_only:
        raise Error(f"{label} is read-only; pass an array that can be written")
    if isinstance(value, GpuArray):
        residence_of(value).stream = stream
    return array


def on_host(value: Any, dtype: np.dtype, label: str) -> np.ndarray:
    """Anything but a GPU array as a NumPy array. `dtype` is what Python floats are rounded to."""
    if dlpack.device_of(value) is None:
        return host_arrays.from_python(value, dtype, label)
    return _borrowed_on_host(value, label)


def _borrowed_on_host(value: Any, label: str) -> np.ndarray:
    tensor = dlpack.borrow(value, None, label)
    return host_arrays.at_address(tensor.address, tensor.spec, tensor.capsule, tensor.read_only)


def shared(value: Any, device: Device, stream: Stream, label: str) -> Array | None:
    """The value's own memory, if it is an array."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    place = dlpack.device_of(value)
    if place is None:
        return None
    if place[0] in dlpack.HOST_DEVICE_TYPES:
        return _borrowed_on_host(value, label)
    if not isinstance(device, GpuDevice) or place != (device.driver.dlpack_device_type, device.index):
        kind = _GPU_KINDS.get(place[0], f"DLPack device type {place[0]}")
        raise Error(
            f"{label} is on {kind}:{place[1]}, but the program runs on {device.name}; "
            "move it there or to the host"
        )
    if isinstance(value, GpuArray):
        return residence_of(value).share(stream)
    is_default = stream.handle == DEFAULT_STREAM
    tensor = dlpack.borrow(value, device.driver.dlpack_default_stream if is_default else stream.handle, label)
    start = tensor.address - origin_bytes(tensor.spec)
    memory = Memory(start, span_bytes(tensor.spec), tensor.capsule, tensor.read_only)
    return DeviceTensor(memory, start, tensor.spec)
