"""A GPU as a device: everything that HIP and CUDA share above their driver calls."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from stridewise.errors import Error
from stridewise.runtime.device import DEFAULT_STREAM, Call, Device, Enqueue, Memory, Module, Stream
from stridewise.runtime.driver import RELAXED_CAPTURE_MODE, Driver
from stridewise.runtime.host_arrays import address_of
from stridewise.runtime.plan import Launch, Plan


class Resource:
    """A driver's handle, which is released when the last reference to this object goes."""

    def __init__(self, handle: Any, release: Callable[[], None]) -> None:
        self.handle = handle
        # At exit the driver frees everything itself, and other libraries may still use our memory.
        weakref.finalize(self, release).atexit = False


class GpuDevice(Device):
    def __init__(self, driver: Driver, index: int) -> None:
        self.name = f"{driver.kind}:{index}"
        self.driver = driver
        self.index = index
        self.chip = driver.chip(index)
        self.is_integrated = driver.is_integrated(index)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        driver = self.driver
        if driver.is_inherited:
            raise Error(
                f"{self.name} cannot be used in a process that was forked after the driver was opened, which "
                'compiling does too; fork earlier, or start the process with "spawn"'
            )
        previous = driver.enter(self.index)
        try:
            # Otherwise our allocations and waits would fail during another thread's capture, and ruin it.
            mode = driver.exchange_capture_mode(RELAXED_CAPTURE_MODE)
            try:
                yield
            finally:
                driver.exchange_capture_mode(mode)
        finally:
            driver.leave(previous)

    def check_foreign_stream(self, stream: Stream) -> None:
        self.driver.check_foreign_stream(stream.handle, self.index)
        self.check_not_captured(stream)

    def check_not_captured(self, stream: Stream) -> None:
        if stream.handle != DEFAULT_STREAM and self.driver.capture_status(stream.handle):
            raise Error(
                "the stream is being captured into a graph, which cannot hold a run; "
                "run outside the capture, where Program.bind makes a graph of its own"
            )

    def uses_graphs(self) -> bool:
        setting = os.environ.get("STRIDEWISE_GRAPHS", "")
        if setting not in ("", "0", "1"):
            raise Error(f'STRIDEWISE_GRAPHS must be 0 or 1, not "{setting}"')
        return setting == "1" if setting else self.driver.has_sound_graphs()

    def load(self, plan: Plan) -> Module:
        return _GpuModule(self, plan)

    def allocate(self, nbytes: int) -> Memory:
        try:
            address = int(self.driver.allocate(max(nbytes, 1)))
        except Error as error:
            raise Error(f"cannot allocate {nbytes:,} bytes on {self.name}: {error}") from None
        return Memory(address, nbytes, self.own(address, self.driver.free))

    def allocate_mapped(self, nbytes: int) -> tuple[Memory, int]:
        try:
            pinned = self.own(int(self.driver.allocate_pinned(nbytes)), self.driver.free_pinned)
        except Error as error:
            raise Error(f"cannot pin {nbytes:,} bytes of host memory for {self.name}: {error}") from None
        return Memory(int(self.driver.map_pinned(pinned.handle)), nbytes, pinned), pinned.handle

    def upload(self, address: int, image: np.ndarray, stream: Stream) -> None:
        if image.nbytes:
            self.driver.upload(address, address_of(image), image.nbytes, stream.handle)
            self.synchronize(stream)

    def download(self, image: np.ndarray, address: int, stream: Stream) -> None:
        if image.nbytes:
            self.driver.download(address_of(image), address, image.nbytes, stream.handle)
            self.synchronize(stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        if nbytes:
            self.driver.copy(destination, source, nbytes, stream.handle)

    def create_stream(self) -> Stream:
        handle = int(self.driver.create_stream())
        return Stream(handle, self.own(handle, self.driver.destroy_stream))

    def synchronize(self, stream: Stream) -> None:
        self.driver.synchronize_stream(stream.handle)

    def own(
        self, handle: Any, destroy: Callable[[Any], None], *, wait: bool = True, needs: object = None
    ) -> Resource:
        """With `wait`, the handle is destroyed only once the GPU is idle. `needs` outlives the handle."""
        return Resource(handle, partial(self._release, partial(destroy, handle), wait, needs))

    def _release(self, destroy: Callable[[], None], wait: bool, needs: object) -> None:
        """The garbage collector calls this at any moment, on any thread."""
        if self.driver.is_inherited:
            return
        with self._reporting_failure(), self.current():
            if wait:
                with self._reporting_failure():
                    self.driver.wait_until_idle()
            destroy()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """A release has no caller to raise to."""
        try:
            yield
        except Error as error:
            warnings.warn(f"while freeing resources of {self.name}: {error}", RuntimeWarning, stacklevel=1)


class Event:
    """The point that a stream's work has now reached."""

    def __init__(self, device: GpuDevice, stream: Stream) -> None:
        self._driver = driver = device.driver
        # HIP looks at an event's stream again when it is asked about the event.
        self._event = device.own(driver.create_event(), driver.destroy_event, wait=False, needs=stream)
        driver.record_event(self._event.handle, stream.handle)

    def has_passed(self) -> bool:
        return self._driver.event_has_passed(self._event.handle)

    def hold_back(self, stream: Stream) -> None:
        """Makes the stream's later work wait for this point."""
        self._driver.wait_for_event(stream.handle, self._event.handle)


class _GpuModule(Module):
    def __init__(self, device: GpuDevice, plan: Plan) -> None:
        # Asked now, so that a bad setting stops the first run and not the second.
        self._device, self._uses_graphs = device, device.uses_graphs()
        driver = device.driver
        try:
            self._module = self._load(plan.cubin or plan.code_object)
        except Error:
            if not plan.cubin:
                raise
            # A cubin suits one chip and recent enough drivers; its PTX suits more.
            self._module = self._load(plan.code_object)
        shared_bytes: dict[str, int] = {}
        for each in (variant for launch in plan.launches for variant in launch.every_variant):
            shared_bytes[each.kernel] = max(shared_bytes.get(each.kernel, 0), each.dynamic_shared_bytes)
        self._kernels = {}
        for name, nbytes in shared_bytes.items():
            try:
                self._kernels[name] = driver.find_kernel(self._module.handle, name, nbytes)
            except Error as error:
                raise Error(f'cannot load kernel "{name}": {error}') from None

    def _load(self, image: bytes) -> Resource:
        driver = self._device.driver
        # HIP may read the image again for as long as the module is loaded.
        return self._device.own(driver.load_module(image), driver.unload_module, needs=image)

    def launch(self, calls: Iterable[Call], stream: Stream) -> None:
        for launch, addresses in calls:
            try:
                self._device.driver.launch(self._kernels[launch.kernel], launch, addresses, stream.handle)
            except Error as error:
                raise _refused(launch, error) from None

    def record(self, calls: Sequence[Call]) -> Enqueue:
        enqueue = self._build_graph(calls) if self._uses_graphs else partial(self.launch, calls)

        def replay(stream: Stream) -> None:
            self._device.check_not_captured(stream)
            enqueue(stream)

        return replay

    def _build_graph(self, calls: Sequence[Call]) -> Enqueue:
        # Not by capturing a stream: no other thread of the process could synchronise meanwhile.
        device, driver = self._device, self._device.driver
        graph, node = device.own(driver.create_graph(), driver.destroy_graph, wait=False), None
        for launch, addresses in calls:
            try:
                node = driver.add_node(graph.handle, node, self._kernels[launch.kernel], launch, addresses)
            except Error as error:
                raise _refused(launch, error) from None
        executable = device.own(
            driver.instantiate(graph.handle),
            driver.destroy_executable,
            wait=not driver.defers_destruction,
            needs=self._module,
        )
        fence = None
        if driver.needs_fence_before_replay:
            fence = device.own(driver.create_event(), driver.destroy_event, wait=False)

        def enqueue(stream: Stream) -> None:
            if fence:
                driver.record_event(fence.handle, stream.handle)
            driver.launch_executable(executable.handle, stream.handle)

        return enqueue


def _refused(launch: Launch, error: Error) -> Error:
    return Error(f'cannot launch kernel "{launch.kernel}": {error}')
