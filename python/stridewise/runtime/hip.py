"""HIP's driver calls, through hip-python."""

import contextlib
import ctypes
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stridewise.errors import Error
from stridewise.runtime import amd_machine, dlpack, hip_library
from stridewise.runtime.driver import Driver, DriverAbsent
from stridewise.runtime.plan import Launch, Plan
from stridewise.support import llvm_isolation

# The default, legacy and per-thread streams, which are those of the current device.
_BUILT_IN_STREAMS = range(3)
# Not every release of HIP calls these integrated.
_APUS = ("gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx115")


class HipDriver(Driver):
    kind = "hip"
    dlpack_device_type = dlpack.ROCM
    dlpack_default_stream = 0
    # Only some releases of ROCm do.
    defers_destruction = False
    # Replays have been seen to read what a buffer held before a copy: see docs/rocm.md.
    needs_fence_before_replay = True

    def __init__(self) -> None:
        self._library, hip = _open()
        super().__init__(hip)
        self._modules_when_checked = 0
        self._hip, self._query_event = hip, hip.hipEventQuery
        checked = self._checked
        self.allocate_pinned = checked(hip.hipHostMalloc, hip.hipHostMallocMapped | hip.hipHostMallocCoherent)
        # When this fails, hip-python raises a ValueError over the result that was never written.
        self.capture_status = partial(self._call_directly, "hipStreamIsCapturing")
        self._properties = checked(hip.hipGetDeviceProperties)
        self._get_device = checked(hip.hipGetDevice)
        self._set_device = checked(hip.hipSetDevice)
        self._device_of_stream = checked(hip.hipStreamGetDevice)

    def version(self) -> str:
        number = self._version()
        return f"{number // 10**7}.{number // 10**5 % 100}.{number % 10**5}"

    def chip(self, index: int) -> str:
        # Features follow the chip, as in "gfx942:sramecc+:xnack-". Our code runs with any of them.
        return _text(self._properties(index).gcnArchName).partition(":")[0]

    def compute_units(self, index: int) -> int:
        return self._properties(index).multiProcessorCount

    def chiplets(self, index: int) -> int | None:
        # Older releases refuse the question.
        with contextlib.suppress(Error):
            return self._get_attribute(self._hip.hipDeviceAttribute_t.hipDeviceAttributeNumberOfXccs, index)
        return None

    def is_integrated(self, index: int) -> bool:
        return bool(self._properties(index).integrated) or self.chip(index).startswith(_APUS)

    def product(self, index: int) -> str:
        return _text(self._properties(index).name)

    def can_run(self, plan: Plan, chip: str) -> bool:
        return plan.target == chip

    def enter(self, index: int) -> int | None:
        previous = self._get_device()
        if previous == index:
            return None
        self._set_device(index)
        return previous

    def leave(self, previous: int | None) -> None:
        if previous is not None:
            self._set_device(previous)

    def exchange_capture_mode(self, mode: int) -> int:
        # hip-python takes this argument for a mere result, and passes whatever its stack holds.
        return self._call_directly("hipThreadExchangeStreamCaptureMode", last=mode)

    def load_module(self, code_object: bytes) -> Any:
        return self._checked(self._hip.hipModuleLoadData)(code_object)

    def launch(self, kernel: Any, launch: Launch, addresses: Sequence[int], stream: int) -> None:
        # hip-python packs these into the one argument buffer that HIP documents as `extra`.
        packed = tuple(map(ctypes.c_void_p, (*addresses, *launch.scalars)))
        self._launch(kernel, *launch.grid, *launch.block, launch.dynamic_shared_bytes, stream, None, packed)

    def add_node(self, graph: Any, after: Any, kernel: Any, launch: Launch, addresses: Sequence[int]) -> Any:
        values = list(map(ctypes.c_void_p, (*addresses, *launch.scalars)))
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        node = self._hip.hipKernelNodeParams(
            func=int(kernel),
            kernelParams=ctypes.addressof(pointers),
            extra=None,
            sharedMemBytes=launch.dynamic_shared_bytes,
        )
        node.gridDim.x, node.gridDim.y, node.gridDim.z = launch.grid
        node.blockDim.x, node.blockDim.y, node.blockDim.z = launch.block
        if after is None:
            return self._add_node(graph, None, 0, node)
        earlier = ctypes.c_void_p(int(after))
        return self._add_node(graph, ctypes.addressof(earlier), 1, node)

    def has_sound_graphs(self) -> bool:
        # The reports of wrong results from replays are all of this release.
        return not self.version().startswith("7.2.")

    def wait_until_idle(self) -> None:
        # hipFree waits for the device too, and does not ruin every capture in the process as it does so.
        try:
            self.free(int(self.allocate(1)))
        except Error:
            self.synchronize_device()
            raise

    def check_foreign_stream(self, stream: int, index: int) -> None:
        # Looking is slow, and only an import brings another copy.
        if self._modules_when_checked != len(sys.modules):
            if len(copies := hip_library.loaded()) > 1:
                raise Error(
                    f"this process has loaded HIP more than once ({', '.join(copies)}), so GPU arrays and "
                    "streams cannot be shared; import the library that they come from before using Stridewise"
                )
            self._modules_when_checked = len(sys.modules)
        # HIP would launch on the stream's GPU, which has neither our kernels nor our memory.
        if stream not in _BUILT_IN_STREAMS and (found := self._device_of_stream(stream)) != index:
            raise Error(f"the stream is on hip:{found}, but the program runs on hip:{index}")

    def _call_directly(self, name: str, *handles: int, last: int = 0) -> int:
        """For a function whose last parameter points to an int. Gives what it leaves there."""
        value = ctypes.c_int(last)
        if status := getattr(self._library, name)(*map(ctypes.c_void_p, handles), ctypes.byref(value)):
            raise self._failure(name, self._hip.hipError_t(status))
        return value.value

    def _acknowledge_failure(self) -> None:
        self._hip.hipGetLastError()


def _text(field: Any) -> str:
    return field if isinstance(field, str) else bytes(field).decode(errors="replace")


def _open() -> tuple[ctypes.CDLL, Any]:
    """The library, initialised, and hip-python bound to it."""
    path = hip_library.find()
    if path is None:
        advice = "; install ROCm to use this machine's AMD GPU" if amd_machine.has_gpu_on_bus() else ""
        raise DriverAbsent(f"no HIP library (libamdhip64.so) was found{advice}")
    try:
        library, hip, status = _initialize(path)
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"HIP is installed ({path}) but cannot be used: {error}{_advice(error, path)}"
        if hip_library.named() or amd_machine.obstacle():
            raise Error(reason) from error
        # Nobody asked for this copy and no GPU needs it, so it must not stop a simulation.
        warnings.warn(reason, RuntimeWarning, stacklevel=1)
        raise DriverAbsent(f"{reason}; this machine has no AMD GPU anyway") from error
    if not status:
        return library, hip
    reason = f"HIP is installed ({path}) but finds no usable GPU ({status.name})"
    if obstacle := amd_machine.obstacle():
        raise Error(f"{reason}: {obstacle}")
    # Up to ROCm 6.0 at least, it is the second.
    if status.name in ("hipErrorNoDevice", "hipErrorInvalidDevice"):
        raise DriverAbsent(f"{reason}, and this machine has no AMD GPU")
    raise Error(reason)


def _initialize(path: str) -> tuple[ctypes.CDLL, Any, Any]:
    with llvm_isolation.loading:
        library = ctypes.CDLL(path)
    from hip import hip
    from rocm.bindings.util import paths

    # hip-python's own search, which runs at the first call, ignores a copy that is already loaded.
    search = paths.get_library_path
    paths.get_library_path = lambda name, *more: (
        os.fsencode(path) if name == "amdhip64" else search(name, *more)
    )
    try:
        # Some builds load their LLVM only now.
        with llvm_isolation.loading:
            return library, hip, hip.hipInit(0)[0]
    finally:
        paths.get_library_path = search


def _advice(error: Exception, path: str) -> str:
    if isinstance(error, ImportError):
        return "; install hip-python, which exists only for x86-64"
    if "libstdc++" in str(error):
        bundled = Path(path).with_name("libstdc++.so.6")
        newer = bundled if bundled.exists() else "a newer one"
        return f"; this process has loaded an older libstdc++ than HIP needs, so set LD_PRELOAD to {newer}"
    return ""
