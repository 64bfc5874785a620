"""ONNX Runtime's tensors, seen in place. What these give is valid only while the tensor is."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_ssize_t, c_void_p

import numpy as np

from stridewise.ort.c_api import Api, Handle

_PyBUF_WRITE = 0x200
_Sizes = ctypes.POINTER(c_int64)
# A ctypes array would need a new type for each length.
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def layout_of(api: Api, tensor: Handle) -> tuple[int, list[int]]:
    """Its element type and its shape."""
    code, sizes = c_int(), _Sizes()
    rank = api.GetTensorElementTypeAndShapeDataReference(tensor, byref(code), byref(sizes))
    return code.value, sizes[:rank]


def bytes_of(api: Api, tensor: Handle) -> np.ndarray:
    return array_at(api.GetTensorData(tensor), [api.GetTensorSizeInBytes(tensor)], np.dtype("u1"))


def array_at(address: int | None, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, _memory_at(address, nbytes, _PyBUF_WRITE) if nbytes else None)
