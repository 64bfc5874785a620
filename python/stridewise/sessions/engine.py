"""Runs a session's programs, all on one device and stream."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.errors import Error
from stridewise.runtime import arguments, devices, status
from stridewise.runtime.device import DEFAULT_STREAM, Device, Stream
from stridewise.runtime.executable import Executable
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.plan import Plan
from stridewise.sessions.random_keys import RandomKeys
from stridewise.sessions.values import Array
from stridewise.support import forking

# Every step runs on this one, so that the memory of its results can serve the next run.
STREAM = Stream(DEFAULT_STREAM)
_run_options: contextvars.ContextVar[Any] = contextvars.ContextVar("run_options", default=None)
_rehearsing: contextvars.ContextVar[bool] = contextvars.ContextVar("rehearsing", default=False)


@contextlib.contextmanager
def stopped_by(run_options: Any) -> Iterator[None]:
    """Once any thread sets `terminate` in ONNX Runtime's options, the block starts no further program."""
    token = _run_options.set(run_options)
    try:
        _require_not_terminated()
        yield
    finally:
        _run_options.reset(token)


def _require_not_terminated() -> None:
    if (options := _run_options.get()) is not None and options.terminate:
        raise Error("the run was stopped, since `run_options.terminate` is set")


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """In the block, stages are compiled but not run, and give `Blank` results."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


def is_rehearsing() -> bool:
    return _rehearsing.get()


class Engine:
    def __init__(
        self, chips: Sequence[str], device: str | None, cache_size: int, precision: str | None
    ) -> None:
        self.chips, self.cache_size, self.precision = chips, cache_size, precision
        # The position of the one whose plans run.
        self.chip = 0
        # Held while anything is imported or compiled.
        self.compiling = forking.reentrant_lock()
        self.compilations = 0
        self.keys = RandomKeys()
        self._device_name = device
        self._device: Device | None = None

    def choose_device(self, arrays: Sequence[Array]) -> None:
        """The first run decides for good, since results pass from one program to the next."""
        if self._device is None:
            with self.compiling:
                if self._device is None:
                    self.chip, self._device = self._chosen(arrays)

    def _chosen(self, arrays: Sequence[Array]) -> tuple[int, Device]:
        empty = Executable([Plan(chip, b"", {}, {}, (), np.zeros(0, np.uint8), 0, ()) for chip in self.chips])
        name = devices.requested_name(self._device_name)
        if name is None and len(set(map(devices.kind_of, self.chips))) > 1:
            name = arguments.gpu_kind(arrays)
        device = empty.device(name, arguments.gpu_index(arrays))
        return empty.plans.index(empty.plan_for(device)), device

    def run(
        self, program: Executable, inputs: Mapping[str, Array], sizes: Mapping[str, int]
    ) -> dict[str, Array]:
        assert self._device
        _require_not_terminated()
        return program.run(inputs, {}, self._device, STREAM, resident=True, sizes=sizes)

    @contextlib.contextmanager
    def reporting_failures(self, *, waits: bool) -> Iterator[None]:
        """A check that fails in the block is raised there, if it `waits` or ends in an error anyway."""
        try:
            yield
        except Error:
            self._wait()
            raise
        if waits:
            self._wait()

    def _wait(self) -> None:
        if isinstance(self._device, GpuDevice):
            with self._device.current():
                self._device.synchronize(STREAM)
            status.raise_failures([status.log_of(self._device, STREAM.handle)])
