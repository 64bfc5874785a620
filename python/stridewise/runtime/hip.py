"""HIP's driver calls, through hip-python."""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from stridewise.errors import Error
from stridewise.runtime import dlpack, hip_library
from stridewise.runtime.driver import Driver, DriverAbsent
from stridewise.runtime.plan import Launch, Plan

# The default, legacy and per-thread streams, which are those of the current device.
_BUILT_IN_STREAMS = range(3)


class HipDriver(Driver):
    kind = "hip"
    dlpack_device_type = dlpack.ROCM
    dlpack_default_stream = 0
    # Only some releases of ROCm do.
    defers_destruction = False

    def __init__(self) -> None:
        super().__init__()
        path = hip_library.preferred() or hip_library.installed()
        if path is None:
            raise DriverAbsent("no HIP library (libamdhip64.so) was found; install ROCm")
        try:
            self._library = ctypes.CDLL(path)
            hip, status = _initialize(path)
        except (ImportError, OSError, RuntimeError) as error:
            raise _unusable(
                f"HIP is installed ({path}) but cannot be used: {error}; install hip-python, and "
                "set ROCM_PATH to the folder that holds lib/libamdhip64.so"
            ) from error
        if status:
            raise _unusable(f"HIP is installed but finds no usable GPU ({status.name})")

        self._modules_when_checked = 0
        self._hip = hip
        checked = self._checked
        self.device_count = checked(hip.hipGetDeviceCount)
        self.synchronize_device = checked(hip.hipDeviceSynchronize)
        self.allocate = checked(hip.hipMalloc)
        self.free = checked(hip.hipFree)
        self.upload = checked(hip.hipMemcpyHtoDAsync)
        self.download = checked(hip.hipMemcpyDtoHAsync)
        self.copy = checked(hip.hipMemcpyDtoDAsync)
        self.create_stream = checked(hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking)
        self.destroy_stream = checked(hip.hipStreamDestroy)
        self.synchronize_stream = checked(hip.hipStreamSynchronize)
        self.create_event = checked(hip.hipEventCreateWithFlags, hip.hipEventDisableTiming)
        self.destroy_event = checked(hip.hipEventDestroy)
        self.record_event = checked(hip.hipEventRecord)
        self.wait_for_event = checked(hip.hipStreamWaitEvent)
        self.unload_module = checked(hip.hipModuleUnload)
        # When this fails, hip-python raises a ValueError over the result that was never written.
        self.capture_status = partial(self._call_directly, "hipStreamIsCapturing")
        self.create_graph = checked(hip.hipGraphCreate, 0)
        self.destroy_graph = checked(hip.hipGraphDestroy)
        self.instantiate = checked(hip.hipGraphInstantiateWithFlags)
        self.destroy_executable = checked(hip.hipGraphExecDestroy)
        self.launch_executable = checked(hip.hipGraphLaunch)
        self._properties = checked(hip.hipGetDeviceProperties)
        self._get_device = checked(hip.hipGetDevice)
        self._set_device = checked(hip.hipSetDevice)
        self._launch = checked(hip.hipModuleLaunchKernel)
        self._add_node = checked(hip.hipGraphAddKernelNode)
        self._device_of_stream = checked(hip.hipStreamGetDevice)

    def chip(self, index: int) -> str:
        # Features follow the chip, as in "gfx942:sramecc+:xnack-". Our code runs with any of them.
        return _text(self._properties(index).gcnArchName).partition(":")[0]

    def compute_units(self, index: int) -> int:
        return self._properties(index).multiProcessorCount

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

    def find_kernel(self, module: Any, name: str, dynamic_shared_bytes: int) -> Any:
        return self._checked(self._hip.hipModuleGetFunction)(module, name.encode())

    def launch(self, kernel: Any, launch: Launch, addresses: Sequence[int], stream: int) -> None:
        # hip-python packs these into the one argument buffer that HIP documents as `extra`.
        packed = tuple(map(ctypes.c_void_p, addresses))
        self._launch(kernel, *launch.grid, *launch.block, launch.dynamic_shared_bytes, stream, None, packed)

    def add_node(self, graph: Any, after: Any, kernel: Any, launch: Launch, addresses: Sequence[int]) -> Any:
        values = list(map(ctypes.c_void_p, addresses))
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

    def event_has_passed(self, event: Any) -> bool:
        (status,) = self._hip.hipEventQuery(event)
        if status == self._hip.hipError_t.hipErrorNotReady:
            self._acknowledge_failure()
        elif status:
            raise self._failure("hipEventQuery", status)
        return not status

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


def _initialize(path: str) -> tuple[Any, Any]:
    """hip-python, bound to this library, and the status of its first call."""
    from hip import hip
    from rocm.bindings.util import paths

    # Its own search, which runs at the first call, ignores a copy that is already loaded.
    search = paths.get_library_path
    paths.get_library_path = lambda name, *more: (
        os.fsencode(path) if name == "amdhip64" else search(name, *more)
    )
    try:
        return hip, hip.hipInit(0)[0]
    finally:
        paths.get_library_path = search


def _unusable(reason: str) -> Error:
    """A copy that merely came with a Python package does not say that the machine has a GPU."""
    return Error(reason) if hip_library.installed() else DriverAbsent(reason)
