"""What the runtime asks of a GPU or of the simulator."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stridewise.runtime.plan import Launch, Plan

DEFAULT_STREAM = 0

# A launch, with the address of each of its arguments.
Call = tuple[Launch, Sequence[int]]


@dataclass(eq=False)
class Memory:
    """A range of device memory, which is valid while `owner` lives."""

    address: int
    nbytes: int
    owner: object
    read_only: bool = False
    # The streams on which the memory was handed to other code, whose work we cannot see.
    consumer_streams: set[int] = field(default_factory=set)
    # The failure logs of the runs that its contents come from. Waiting for it raises what they hold.
    logs: frozenset[Any] = frozenset()


@dataclass(frozen=True)
class Stream:
    """A stream's handle, which is valid while `owner` lives."""

    handle: int
    owner: object = None


Enqueue = Callable[[Stream], None]


class Module(abc.ABC):
    """A plan's kernels, loaded."""

    @abc.abstractmethod
    def launch(self, calls: Iterable[Call], stream: Stream) -> None: ...

    def record(self, calls: Sequence[Call]) -> Enqueue:
        """A function that enqueues all the calls at once."""
        return lambda stream: self.launch(calls, stream)


class Device(abc.ABC):
    """Whatever a device hands out is freed when the last reference to it goes."""

    # As `device=` spells it.
    name: str

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Selects the device for this thread. Every other method must be called inside."""
        return contextlib.nullcontext()

    def check_foreign_stream(self, stream: Stream) -> None:  # noqa: B027 - only a GPU has real streams
        """Refuses a caller's stream that cannot take a run."""

    @abc.abstractmethod
    def load(self, plan: Plan) -> Module: ...

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abc.abstractmethod
    def allocate_mapped(self, nbytes: int) -> tuple[Memory, int]:
        """Host memory that kernels can write, and the address that it has on the host."""

    def place_constants(self, image: np.ndarray, stream: Stream) -> Memory:
        memory = self.allocate(image.nbytes)
        self.upload(memory.address, image, stream)
        return memory

    def invalidate(self, memory: Memory) -> None:  # noqa: B027 - only a checking device has work to do
        """Declares that nothing may depend on what the memory now holds."""

    @abc.abstractmethod
    def upload(self, address: int, image: np.ndarray, stream: Stream) -> None:
        """Copies contiguous bytes to the device in stream order, and waits."""

    @abc.abstractmethod
    def download(self, image: np.ndarray, address: int, stream: Stream) -> None:
        """Copies contiguous bytes from the device in stream order, and waits."""

    @abc.abstractmethod
    def create_stream(self) -> Stream: ...

    @abc.abstractmethod
    def synchronize(self, stream: Stream) -> None: ...


class GrowingMemory:
    """A block that follows the most that has been asked of it. Its contents do not survive growing."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.memory = _NOTHING

    def reserve(self, nbytes: int) -> Memory:
        if nbytes > (old := self.memory.nbytes) or self.memory is _NOTHING:
            # Freeing the old one first waits for the runs that use it.
            self.memory = _NOTHING
            self.memory = self._device.allocate(grown(old, nbytes))
        return self.memory


_NOTHING = Memory(0, 0, None)


def grown(old: int, needed: int) -> int:
    """By a quarter at least, so that sizes that creep upwards rarely allocate."""
    return max(needed, old + old // 4)
