"""What a program keeps on a device between runs."""

import collections
import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping

from stridewise.errors import Error
from stridewise.runtime.conversions import Converter
from stridewise.runtime.device import GrowingMemory, Memory, Stream, grown
from stridewise.runtime.gpu import Event, GpuDevice
from stridewise.runtime.launcher import Launcher, LoadedPlan
from stridewise.runtime.plan import Buffer, Space
from stridewise.runtime.status import FailureLog, Status, Statuses
from stridewise.support import forking

# A buffer whose address may change from run to run: its space and position.
Slot = tuple[Space, int]
STATUS: Slot = Space.STATUS, 0

_SPARES_PER_SLOT = 4
_MOST_LENT_AT_ANY_SIZE = 2


def slot_of(buffer: Buffer) -> Slot:
    return buffer.space, buffer.position


class Workspace:
    """An arena, with the buffers and graphs that go with it. It serves one run at a time."""

    def __init__(self, loaded: LoadedPlan) -> None:
        self.loaded = loaded
        self.device = device = loaded.device
        self.arena = GrowingMemory(device)
        self.launcher = Launcher(loaded)
        self.own_stream = device.create_stream()
        self.converter = Converter(device, is_ranged=bool(loaded.plan.dims))
        plan = loaded.plan
        used = {slot_of(argument.buffer) for launch in plan.launches for argument in launch.arguments}
        slots = [(Space.INPUT, n) for n in range(len(plan.inputs))]
        slots += [(Space.RESULT, n) for n in range(len(plan.result_bytes))]
        # For each input and result, whether some kernel is given it.
        self.kernel_slots = {slot: slot in used for slot in slots}
        # For the runs that are waited for, which take turns. The others have one for each failure log.
        self.status = Status(device, plan.checks) if plan.checks else None
        self._statuses: Statuses | None = None
        self._lock = forking.lock()
        self._spares: dict[Slot, collections.deque[Memory]] = {}
        self._lent: dict[Slot, weakref.WeakSet[Memory]] = {}
        # The end of each asynchronous run, oldest first, with the caller's arrays that it uses.
        self._in_flight: collections.deque[tuple[Event, object]] = collections.deque()
        if isinstance(device, GpuDevice):
            self._keeps_arrays_until_idle = device.own(self._in_flight, collections.deque.clear)

    @contextlib.contextmanager
    def turn(self, stream: Stream) -> Iterator[None]:
        """Exclusive use of the workspace, on a stream that is ordered after all earlier runs."""
        with self._lock:
            while self._in_flight and self._in_flight[0][0].has_passed():
                self._in_flight.popleft()
            if self._in_flight:
                self._in_flight[-1][0].hold_back(stream)
            try:
                yield
            except BaseException:
                # Part of the run may be enqueued, and no event marks its end.
                with contextlib.suppress(Error):
                    self.device.synchronize(stream)
                raise

    def leave_in_flight(self, stream: Stream, arrays: object) -> None:
        """Ends a turn without waiting. The arrays stay alive until the GPU is done with them."""
        assert isinstance(self.device, GpuDevice)
        self._in_flight.append((Event(self.device, stream), arrays))

    def status_in(self, log: FailureLog) -> Status:
        self._statuses = self._statuses or Statuses(log.device, self.loaded.plan.checks)
        return self._statuses.of(log, is_idle=not self._in_flight)

    def lease(self, slot: Slot, nbytes: int, stream: Stream) -> Memory:
        """Memory that comes back for reuse once nothing refers to it.

        Reuse spares a run the driver's allocator, which synchronises, and keeps its addresses unchanged.
        """
        spares = self._spares.setdefault(slot, collections.deque(maxlen=_SPARES_PER_SLOT))
        lent = self._lent.setdefault(slot, weakref.WeakSet())
        # A caller who keeps many small results must not keep a large buffer with each.
        most = grown(nbytes, nbytes) if len(lent) >= _MOST_LENT_AT_ANY_SIZE else math.inf
        memory, outgrown = _take_spare(spares, nbytes, most, stream)
        memory = memory or self.device.allocate(grown(outgrown, nbytes))
        memory.consumer_streams.clear()
        lease = Memory(memory.address, nbytes, memory, consumer_streams=memory.consumer_streams)
        weakref.finalize(lease, _give_back, weakref.ref(spares), memory).atexit = False
        lent.add(lease)
        return lease

    def in_order(self, addresses: Mapping[Slot, int]) -> tuple[int, ...]:
        """As the launcher takes them."""
        # An address that no kernel is given must not call for another graph.
        given = [addresses[slot] if is_used else 0 for slot, is_used in self.kernel_slots.items()]
        status = [addresses[STATUS]] if STATUS in addresses else []
        return *given, *status, self.arena.memory.address


def _take_spare(
    spares: collections.deque[Memory], least: int, most: float, stream: Stream
) -> tuple[Memory | None, int]:
    """With the size of one that was too small, if any. Those are freed."""
    outgrown = 0
    for _ in range(len(spares)):
        memory = spares.pop()
        if memory.nbytes < least:
            outgrown = memory.nbytes
        # An earlier consumer may still be reading, which is harmless only on this same stream.
        elif memory.nbytes <= most and memory.consumer_streams <= {stream.handle}:
            return memory, outgrown
        else:
            spares.appendleft(memory)
    return None, outgrown


def _give_back(spares: weakref.ref[collections.deque[Memory]], memory: Memory) -> None:
    if (living := spares()) is not None:
        living.append(memory)
