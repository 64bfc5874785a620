"""`argument`: a shape and its data, on the host, on the GPU or behind a bare pointer."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stridewise.migraphx._refusals import Refusal, left_out, refusing
from stridewise.migraphx._shapes import shape, shape_of, spec_of
from stridewise.runtime import host_arrays, status
from stridewise.runtime.device import DEFAULT_STREAM, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import DeviceTensor
from stridewise.runtime.plan import TensorSpec, origin_bytes
from stridewise.support import dtypes


class argument:
    """`argument(data)` shares the memory of a NumPy array, or of any other buffer."""

    def __new__(cls, data: Any) -> Any:
        # No subclass may have an __init__, which Python would call again on what this returns.
        if isinstance(data, argument):
            return data
        try:
            array = np.asarray(data if isinstance(data, np.ndarray | np.generic) else memoryview(data))
        except TypeError:
            raise TypeError(f"an argument is made from a NumPy array, not {type(data).__name__}") from None
        if array.dtype not in dtypes.NAMES:
            raise Refusal(f"an argument cannot hold {array.dtype}; use booleans or real numbers")
        if any(stride % array.itemsize for stride in array.strides):
            array = array.copy()
        return (array if array.ndim else np.lib.stride_tricks.as_strided(array, (1,), (0,))).view(OnHost)

    save = staticmethod(left_out("argument.save", "use numpy.save"))
    load = staticmethod(left_out("argument.load", "use numpy.load"))

    def get_shape(self) -> shape:
        raise NotImplementedError

    def data_ptr(self) -> int:
        raise NotImplementedError

    def tolist(self) -> Any:
        """The elements as one flat list."""
        return np.asarray(self).ravel().tolist()

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, argument):
            return np.asarray(self) == other
        return self.get_shape() == other.get_shape() and np.array_equal(np.asarray(self), np.asarray(other))

    def __ne__(self, other: object) -> Any:
        return not self == other if isinstance(other, argument) else np.asarray(self) != other

    def __repr__(self) -> str:
        return ", ".join(f"{x:g}" if isinstance(x, float) else str(int(x)) for x in self.tolist())

    def __str__(self) -> str:
        return repr(self)


class OnHost(argument, np.ndarray):
    """It inherits from an array because Python 3.11 has no other way to offer the buffer protocol."""

    def get_shape(self) -> shape:
        strides = tuple(stride // self.itemsize for stride in self.strides)
        return shape_of(TensorSpec(self.dtype, self.shape, strides))

    def data_ptr(self) -> int:
        return host_arrays.address_of(self)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions give plain arrays, whose `tolist` nests."""
        result = super().__array_function__(func, types, args, kwargs)
        return np.asarray(result) if isinstance(result, OnHost) else result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


class AtPointer(argument):
    """The use that it is put to decides whether the memory is the host's or the GPU's."""

    _spec: TensorSpec
    _address: int

    def __new__(cls, spec: TensorSpec, address: int) -> Self:
        self = object.__new__(cls)
        self._spec, self._address = spec, address
        return self

    def get_shape(self) -> shape:
        return shape_of(self._spec)

    def data_ptr(self) -> int:
        return self._address

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(host_arrays.at_address(self._address, self._spec, None), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<argument {self.get_shape()} at {self._address:#x}>"


class OnGpu(argument):
    device: GpuDevice
    tensor: DeviceTensor

    def __new__(cls, device: GpuDevice, tensor: DeviceTensor) -> Self:
        self = object.__new__(cls)
        self.device, self.tensor = device, tensor
        return self

    def get_shape(self) -> shape:
        return shape_of(self.tensor.spec)

    def data_ptr(self) -> int:
        return self.tensor.start + origin_bytes(self.tensor.spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an argument on the GPU cannot reach the host without a copy")
        with refusing(), self.device.current():
            # The stream that wrote it may be gone by now.
            status.wait_for(self.device, self.tensor.memory.logs)
            values = self.tensor.download(self.device, Stream(DEFAULT_STREAM))
        return np.atleast_1d(np.asarray(values, dtype))


def argument_from_pointer(shape: shape, address: int) -> argument:
    """The caller keeps the memory alive."""
    if address <= 0 and spec_of(shape).size:
        raise Refusal(f"{address} is not the address of an argument")
    return AtPointer(spec_of(shape), address)


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Floats are multiples of 1/16 from -1 up to 1, and integers are below 10."""
    dtype, count = spec_of(s).dtype, spec_of(s).span
    random = np.random.default_rng(seed)
    if dtypes.is_float(dtypes.wider(dtype)):
        values = random.integers(-16, 16, count, np.int8) / np.float32(16)
    else:
        values = random.integers(0, 2 if dtype == dtypes.BOOL else 10, count, np.int8)
    return _over(values.astype(dtype), s)


def fill_argument(s: shape, value: float) -> argument:
    return _over(np.full(spec_of(s).span, value, spec_of(s).dtype), s)


def create_argument(s: shape, values: Sequence[float]) -> argument:
    if len(values) != s.elements():
        raise Refusal(f"{len(values)} values were given for the {s.elements()} elements of {s}")
    result = fill_argument(s, 0)
    np.asarray(result)[...] = np.reshape(values, s.lens())
    return result


def _over(storage: np.ndarray, s: shape) -> argument:
    return argument(host_arrays.view(storage.view(np.uint8), spec_of(s), origin_bytes(spec_of(s))))
