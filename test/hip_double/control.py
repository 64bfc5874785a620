"""The double's Python half: it reads code objects and simulates for the C half, and lets tests steer it."""

import ctypes
import functools
import gc
import os
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint32, c_void_p

from stridewise.errors import Error
from stridewise.simulator import Simulator
from stridewise.support.code_object import read_metadata

# In the order of `Kind` in double.h. Functions belong to their module, and are never destroyed.
_KINDS = {"memory": 0, "stream": 1, "event": 2, "module": 3, "graph": 5, "executable": 6}
_SUCCESS, _INVALID_VALUE, _INVALID_IMAGE, _NO_BINARY, _NOT_FOUND, _LAUNCH_FAILURE = 0, 1, 200, 209, 500, 719


class _Gpu(ctypes.Structure):
    _fields_ = (
        ("chip", ctypes.c_char * 256),
        ("compute_units", c_int),
        ("integrated", c_int),
        ("chiplets", c_int),
    )


def gpu(chip="gfx942:sramecc+:xnack-", compute_units=304, integrated=False, chiplets=0):
    return _Gpu(chip.encode(), compute_units, integrated, chiplets)


class _KernelInfo(ctypes.Structure):
    _fields_ = (
        ("argument_count", c_uint32),
        ("pointer_count", c_uint32),
        ("max_block", c_uint32),
        ("required_block", c_uint32 * 3),
        ("lds_bytes", c_uint32),
    )


class _Callbacks(ctypes.Structure):
    _extent = POINTER(c_uint32)
    _fields_ = (
        ("load", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_char_p)),
        ("unload", CFUNCTYPE(None, c_void_p)),
        ("describe", CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(_KernelInfo))),
        (
            "simulate",
            CFUNCTYPE(
                c_int, c_void_p, c_char_p, _extent, _extent, c_uint32, POINTER(c_void_p), POINTER(c_size_t)
            ),
        ),
        ("observe", CFUNCTYPE(None, c_char_p)),
    )


@functools.cache
def _simulator(image):
    return Simulator(image, checked=True)


class Double:
    """Loads the double under `rocm_path`, and points hip-python at it. Make it before any HIP call."""

    def __init__(self, rocm_path):
        # A finalizer that called HIP from inside one of the callbacks would wait for the double's own lock.
        # This also shows that resources are freed by their reference counts alone.
        gc.disable()
        os.environ["ROCM_PATH"] = str(rocm_path)
        self._library = ctypes.CDLL(f"{rocm_path}/lib/libamdhip64.so")
        self._library.double_rejection.restype = c_char_p
        self._callbacks = _Callbacks(*(kind(getattr(self, f"_{name}")) for name, kind in _Callbacks._fields_))
        self._library.double_set_callbacks(ctypes.byref(self._callbacks))
        self.reset()

    def reset(self):
        self._library.double_reset()
        self.pretend()
        self._images = {}
        # The name of every HIP call so far.
        self.calls = []

    def pretend(self, *gpus, devices=1, version=60342134, **alike):
        """To have these GPUs, or else a number that are alike."""
        self._library.double_pretend_version(version)
        gpus = gpus or [gpu(**alike)] * devices
        self._library.double_pretend((_Gpu * len(gpus))(*gpus), len(gpus))

    def fail_after(self, calls):
        """Lets this many calls pass, and fails the next."""
        self._library.double_fail_after(ctypes.c_long(calls))

    def live(self):
        """How many resources of each kind exist, leaving out the kinds that have none."""
        counts = {name: self._library.double_count_live(kind) for name, kind in _KINDS.items()}
        return {name: count for name, count in counts.items() if count}

    def rejection(self):
        """Why the first misuse was rejected; empty if there was none."""
        return self._library.double_rejection().decode()

    def _observe(self, call):
        self.calls.append(call.decode())

    def _load(self, module, address, nbytes, chip):
        self._images[module] = image = ctypes.string_at(address, nbytes)
        try:
            return _SUCCESS if read_metadata(image).chip == chip.decode().partition(":")[0] else _NO_BINARY
        except Error:
            return _INVALID_IMAGE

    def _unload(self, module):
        del self._images[module]

    def _describe(self, module, name, info):
        kernel = _kernels(self._images[module]).get(name.decode())
        if kernel is None:
            return _NOT_FOUND
        explicit = [(a.offset, a.size, a.kind) for a in kernel.arguments if not a.kind.startswith("hidden_")]
        pointers = sum(kind == "global_buffer" for *_, kind in explicit)
        if explicit != [
            (8 * n, 8, "global_buffer" if n < pointers else "by_value") for n in range(len(explicit))
        ]:
            return _INVALID_VALUE
        required = kernel.required_workgroup_size or (0, 0, 0)
        info[0] = _KernelInfo(len(explicit), pointers, kernel.max_workgroup_size, required, kernel.lds_bytes)
        return _SUCCESS

    def _simulate(self, module, name, grid, block, count, addresses, sizes):
        arguments = _kernels(self._images[module])[name.decode()].arguments
        pointers = sum(argument.kind == "global_buffer" for argument in arguments)
        buffers = list(zip(addresses[:pointers], sizes[:pointers]))
        scalars = [scalar or 0 for scalar in addresses[pointers:count]]
        try:
            simulator = _simulator(self._images[module])
            simulator.launch(name.decode(), tuple(grid[:3]), tuple(block[:3]), buffers, scalars)
        except Exception:
            traceback.print_exc()
            return _LAUNCH_FAILURE
        return _SUCCESS


@functools.lru_cache(maxsize=16)
def _kernels(image):
    return read_metadata(image).kernels
