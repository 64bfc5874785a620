"""A GPU as a device: everything that HIP and CUDA share above their driver calls."""

import collections
import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import Error
from stridewise.runtime.device import Call, Device, Event, Memory, Module, Stream
from stridewise.runtime.driver import Driver
from stridewise.runtime.host_arrays import address_of
from stridewise.runtime.plan import Plan


class _Release(NamedTuple):
    destroy: Callable[[], None]
    wait: bool
    needs: object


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
        # Freeing is illegal during a capture, but the garbage collector can ask for it at any moment,
        # on any thread. So releases queue up, and whoever holds this lock works them off.
        self._capturing_or_releasing = threading.Lock()
        self._releases: collections.deque[_Release] = collections.deque()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        previous = self.driver.enter(self.index)
        try:
            yield
        finally:
            self.driver.leave(previous)

    def load(self, plan: Plan) -> Module:
        return _GpuModule(self, plan)

    def allocate(self, nbytes: int) -> Memory:
        try:
            address = int(self.driver.allocate(max(nbytes, 1)))
        except Error as error:
            raise Error(f"cannot allocate {nbytes:,} bytes on {self.name}: {error}") from None
        return Memory(address, nbytes, self.own(address, self.driver.free))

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

    def mark(self, stream: Stream) -> Event:
        """The point that the stream's work has now reached."""
        return _GpuEvent(self, stream)

    def own(
        self, handle: Any, destroy: Callable[[Any], None], *, wait: bool = True, needs: object = None
    ) -> Resource:
        """With `wait`, the handle is destroyed only once the GPU is idle. `needs` outlives the handle."""
        release = _Release(partial(destroy, handle), wait, needs)
        return Resource(handle, partial(self._release, release))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        try:
            with self._capturing_or_releasing:
                yield
        finally:
            self._work_off_releases()

    def _release(self, release: _Release) -> None:
        self._releases.append(release)
        self._work_off_releases()

    def _work_off_releases(self) -> None:
        while self._releases and self._capturing_or_releasing.acquire(blocking=False):
            try:
                self._destroy_oldest()
            finally:
                self._capturing_or_releasing.release()

    def _destroy_oldest(self) -> None:
        if not self._releases:
            return
        release = self._releases.popleft()
        with self._reporting_failure(), self.current():
            if release.wait:
                with self._reporting_failure():
                    self.driver.synchronize_device()
            release.destroy()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """A release has no caller to raise to."""
        try:
            yield
        except Error as error:
            warnings.warn(f"while freeing resources of {self.name}: {error}", RuntimeWarning, stacklevel=1)


class _GpuEvent(Event):
    def __init__(self, device: GpuDevice, stream: Stream) -> None:
        self._driver = driver = device.driver
        self._event = device.own(driver.create_event(), driver.destroy_event, wait=False)
        driver.record_event(self._event.handle, stream.handle)

    def has_passed(self) -> bool:
        return self._driver.event_has_passed(self._event.handle)

    def hold_back(self, stream: Stream) -> None:
        self._driver.wait_for_event(stream.handle, self._event.handle, 0)


class _GpuModule(Module):
    def __init__(self, device: GpuDevice, plan: Plan) -> None:
        self._device = device
        driver = device.driver
        try:
            self._module = self._load(plan.cubin or plan.code_object)
        except Error:
            if not plan.cubin:
                raise
            # A cubin suits one chip and recent enough drivers; its PTX suits more.
            self._module = self._load(plan.code_object)
        shared_bytes: dict[str, int] = {}
        for launch in plan.launches:
            shared_bytes[launch.kernel] = max(shared_bytes.get(launch.kernel, 0), launch.dynamic_shared_bytes)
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

    def launch(self, calls: Sequence[Call], stream: Stream) -> None:
        for launch, addresses in calls:
            try:
                self._device.driver.launch(self._kernels[launch.kernel], launch, addresses, stream.handle)
            except Error as error:
                raise Error(f'cannot launch kernel "{launch.kernel}": {error}') from None

    def record(self, calls: Sequence[Call], scratch: Stream) -> Callable[[Stream], None]:
        device, driver = self._device, self._device.driver
        with device.capturing():
            driver.begin_capture(scratch.handle)
            try:
                self.launch(calls, scratch)
            except BaseException:
                # The stream is unusable until its capture ends, and the first failure is the one to report.
                with contextlib.suppress(Error):
                    driver.destroy_graph(driver.end_capture(scratch.handle))
                raise
            graph = device.own(driver.end_capture(scratch.handle), driver.destroy_graph, wait=False)
        handle = driver.instantiate(graph.handle, 0)
        executable = device.own(handle, driver.destroy_executable, needs=self._module)
        return lambda stream: driver.launch_executable(executable.handle, stream.handle)
