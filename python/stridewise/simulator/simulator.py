"""Checks a launch against the kernel's metadata and runs it."""

import contextlib
import ctypes
import itertools
import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence

from stridewise.errors import Error
from stridewise.simulator.host_module import Mode
from stridewise.simulator.trace import AccessCounts, Trace
from stridewise.support import forking
from stridewise.support.code_object import KernelMetadata, read_bitcode, read_metadata

# MESSAGE_BYTES in native/simulator.h.
_MESSAGE_BYTES = 512
_MAX_WORKGROUP_SIZE = 1024

Extents = tuple[int, int, int]
Buffers = Sequence[tuple[int, int]]


class Simulator:
    """The kernels of one code object. Each is compiled for the host when it is first launched."""

    def __init__(self, code_object: bytes, *, checked: bool = False) -> None:
        metadata = read_metadata(code_object)
        self._chip, self._kernels = metadata.chip, metadata.kernels
        self._bitcode = read_bitcode(code_object)
        self._mode = Mode.CHECKED if checked else Mode.FAST
        self._libraries: dict[tuple[str, Mode], ctypes.CDLL] = {}
        self._lock = forking.lock()

    def launch(
        self, kernel: str, grid: Extents, block: Extents, buffers: Buffers, scalars: Sequence[int] = ()
    ) -> None:
        """Runs to completion. `buffers` holds a host address and a size in bytes for each pointer."""
        with self._checking(kernel, grid, block, buffers, scalars) as buffers:
            library, checked = self._library(kernel, self._mode), self._mode is Mode.CHECKED
            _call(library, grid, block, buffers, range(math.prod(grid)), checked=checked)

    def count_accesses(
        self, kernel: str, grid: Extents, block: Extents, buffers: Buffers, scalars: Sequence[int] = ()
    ) -> AccessCounts:
        """Runs only the first, the middle and the last workgroup, and counts how their waves use memory."""
        with self._checking(kernel, grid, block, buffers, scalars) as buffers:
            library, counts = self._library(kernel, Mode.TRACED), AccessCounts()
            for workgroup in sorted({0, math.prod(grid) // 2, math.prod(grid) - 1}):
                trace = Trace(ctypes.c_uint32.in_dll(library, "sw_access_count").value, math.prod(block))
                _call(library, grid, block, buffers, range(workgroup, workgroup + 1), trace=trace)
                counts += trace.count(self._chip, self._kernels[kernel].wave_size)
            return counts

    @contextlib.contextmanager
    def _checking(
        self, kernel: str, grid: Extents, block: Extents, buffers: Buffers, scalars: Sequence[int]
    ) -> Iterator[Buffers]:
        """Gives all the parameters as the native side takes them, where a scalar has an address's place."""
        try:
            if kernel not in self._kernels:
                raise Error("the code object has no such kernel")
            _check_launch(self._kernels[kernel], grid, block, buffers, scalars)
            yield [*buffers, *((scalar, 0) for scalar in scalars)]
        except Error as error:
            raise Error(f'kernel "{kernel}": {error}') from error.__cause__

    def _library(self, kernel: str, mode: Mode) -> ctypes.CDLL:
        # This imports LLVM, which a program that runs on a GPU never needs.
        from stridewise.simulator.build import build_library

        with self._lock:
            if (kernel, mode) not in self._libraries:
                if kernel not in self._bitcode:
                    raise Error("the code object holds no bitcode for it")
                wave_size = self._kernels[kernel].wave_size
                image = build_library(self._bitcode[kernel], kernel, self._chip, wave_size, mode)
                self._libraries[kernel, mode] = _load(image)
            return self._libraries[kernel, mode]


def _call(
    library: ctypes.CDLL,
    grid: Extents,
    block: Extents,
    buffers: Buffers,
    workgroups: range,
    *,
    checked: bool = False,
    trace: Trace | None = None,
) -> None:
    message = ctypes.create_string_buffer(_MESSAGE_BYTES)
    library.sw_launch(
        (ctypes.c_uint32 * 3)(*grid),
        (ctypes.c_uint32 * 3)(*block),
        (ctypes.c_uint64 * (2 * len(buffers)))(*itertools.chain.from_iterable(buffers)),
        *map(ctypes.c_uint64, (workgroups.start, workgroups.stop)),
        ctypes.c_bool(checked),
        trace.addresses if trace else None,
        ctypes.c_uint32(min(len(workgroups), len(os.sched_getaffinity(0)))),
        message,
    )
    if message.value:
        raise Error(message.value.decode(errors="replace"))


def _check_launch(
    kernel: KernelMetadata, grid: Extents, block: Extents, buffers: Buffers, scalars: Sequence[int]
) -> None:
    parameters = [argument for argument in kernel.arguments if not argument.kind.startswith("hidden_")]
    count = sum(parameter.kind == "global_buffer" for parameter in parameters)
    if any((parameter.kind, parameter.size) != ("by_value", 8) for parameter in parameters[count:]):
        raise Error("only parameters that point to global memory, and then 64-bit scalars, can be simulated")
    if len(buffers) != count:
        raise Error(f"it takes {count} buffers, but was given {len(buffers)}")
    if len(scalars) != len(parameters) - count:
        raise Error(f"it takes {len(parameters) - count} scalars, but was given {len(scalars)}")
    for index, (address, size) in enumerate(buffers):
        if size < 0 or (size > 0 and address <= 0):
            raise Error(f"argument {index} is not a buffer: it has address {address:#x} and size {size}")
    if len(grid) != 3 or len(block) != 3 or min(*grid, *block) < 1:
        raise Error(f"grid {grid} and block {block} must each be three positive sizes")
    if any(groups * threads >= 2**32 for groups, threads in zip(grid, block)) or math.prod(grid) >= 2**63:
        raise Error(f"grid {grid} of block {block} has more threads than the hardware can count")
    if kernel.required_workgroup_size not in (None, tuple(block)):
        raise Error(f"it requires block {kernel.required_workgroup_size}, but was given {block}")
    limit = min(kernel.max_workgroup_size, _MAX_WORKGROUP_SIZE)
    if math.prod(block) > limit:
        raise Error(f"block {block} has more than its limit of {limit} threads")


@forking.postponed()
def _load(image: bytes) -> ctypes.CDLL:
    try:
        with tempfile.NamedTemporaryFile(prefix="stridewise-", suffix=".so") as file:
            file.write(image)
            file.flush()
            library = ctypes.CDLL(file.name)
    except OSError as error:
        raise Error(f"cannot load its host code ({error}); TMPDIR must allow executable files") from error
    library.sw_launch.restype = None
    # ctypes never unloads, and a process may simulate more kernels than it can keep mapped.
    # PyDLL keeps the GIL: a child that is forked meanwhile would find the loader locked.
    unload = weakref.finalize(library, ctypes.PyDLL(None).dlclose, ctypes.c_void_p(library._handle))
    unload.atexit = False
    return library
