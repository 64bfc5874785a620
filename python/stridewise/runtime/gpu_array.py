"""Tensors in device memory, and the form in which callers receive them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.runtime import dlpack, host_arrays, status
from stridewise.runtime.device import DEFAULT_STREAM, Device, Memory, Stream
from stridewise.runtime.gpu import Event, GpuDevice
from stridewise.runtime.plan import TensorSpec, origin_bytes, span_bytes

# DLPack's way for a consumer to say that it will do its own ordering.
_UNORDERED = -1


@dataclass(frozen=True)
class DeviceTensor:
    memory: Memory
    # The tensor's lowest address, which lies in `memory`.
    start: int
    spec: TensorSpec

    @property
    def nbytes(self) -> int:
        return span_bytes(self.spec)

    def may_overlap(self, other: "DeviceTensor") -> bool:
        return max(self.start, other.start) < min(self.start + self.nbytes, other.start + other.nbytes)

    def download(self, device: Device, stream: Stream) -> np.ndarray:
        image = np.empty(self.nbytes, np.uint8)
        device.download(image, self.start, stream)
        return host_arrays.view(image, self.spec, origin_bytes(self.spec))


@dataclass
class Residence:
    """Where a `GpuArray` is, and the stream that last wrote it."""

    device: GpuDevice
    tensor: DeviceTensor
    stream: Stream

    def share(self, consumer: Stream) -> DeviceTensor:
        """The tensor, ready for whatever is next enqueued on `consumer`."""
        self.tensor.memory.consumer_streams.add(consumer.handle)
        if consumer.handle not in (self.stream.handle, _UNORDERED):
            Event(self.device, self.stream).hold_back(consumer)
        return self.tensor

    def raise_failures(self) -> None:
        """Once the stream has been waited for."""
        status.raise_failures({status.log_of(self.device, self.stream.handle), *self.tensor.memory.logs})


class GpuArray:
    """A result on the GPU. Pass it to a `from_dlpack` function or to a program, or copy it to the host
    with `np.asarray`."""

    def __init__(self, device: GpuDevice, tensor: DeviceTensor, stream: Stream) -> None:
        self._at = Residence(device, tensor, stream)

    @property
    def dtype(self) -> np.dtype:
        return self._at.tensor.spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._at.tensor.spec.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._at.tensor.spec.strides

    def __repr__(self) -> str:
        return f"<GpuArray {self._at.tensor.spec} on {self._at.device.name}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a GPU array cannot reach the host without a copy")
        with self._at.device.current():
            values = self._at.tensor.download(self._at.device, self._at.stream)
        self._at.raise_failures()
        return np.asarray(values, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._at.device.driver.dlpack_device_type, self._at.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        versioned = max_version is not None and max_version[0] >= 1
        if dl_device is not None and tuple(dl_device) == (dlpack.CPU, 0) and copy is not False:
            values, spec = np.asarray(self), self._at.tensor.spec
            return dlpack.lend(
                host_arrays.address_of(values), spec, (dlpack.CPU, 0), values, False, versioned
            )
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"a result can only be shared where it is, on {self._at.device.name}")
        if stream is not None and not (isinstance(stream, int) and stream >= _UNORDERED):
            raise BufferError(f"stream={stream!r} is neither a stream's integer handle nor -1")
        if stream is None or stream == self._at.device.driver.dlpack_default_stream:
            stream = DEFAULT_STREAM
        with self._at.device.current():
            tensor = self._at.share(Stream(stream))
        address = tensor.start + origin_bytes(tensor.spec)
        return dlpack.lend(address, tensor.spec, device, tensor.memory, tensor.memory.read_only, versioned)


def residence_of(array: GpuArray) -> Residence:
    return array._at


def download(array: GpuArray, destination: np.ndarray) -> None:
    """Into a dense array of the same type and shape."""
    at = array._at
    if not at.tensor.spec.is_dense:
        destination[...] = np.asarray(array)
        return
    with at.device.current():
        at.device.download(destination, at.tensor.start, at.stream)
    at.raise_failures()
