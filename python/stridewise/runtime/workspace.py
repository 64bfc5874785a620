"""What a program keeps on a device between runs."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping

from stridewise.errors import Error
from stridewise.runtime.device import Call, Device, Event, Memory, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.plan import Buffer, Plan, Space
from stridewise.runtime.shared_constant import SharedConstant

# An input or result buffer: its space and position.
Slot = tuple[Space, int]
Enqueue = Callable[[Stream], None]

_SPARES_PER_SLOT = 4
_REMEMBERED_ADDRESS_SETS = 16


def slot_of(buffer: Buffer) -> Slot:
    return buffer.space, buffer.position


class LoadedPlan:
    """A plan's kernels and weights on one device, which all its workspaces share."""

    def __init__(self, plan: Plan, device: Device, shared: Mapping[int, SharedConstant]) -> None:
        self.plan = plan
        self.device = device
        self.module = device.load(plan) if plan.launches else None
        stream = device.create_stream()
        self.constants = device.place_constants(plan.constants, stream)
        self.shared = {position: constant.on(device, stream) for position, constant in shared.items()}
        buffers = (argument.buffer for launch in plan.launches for argument in launch.arguments)
        # The inputs and results that some kernel is given.
        self.kernel_slots = tuple({slot_of(b): 0 for b in buffers if b.space in (Space.INPUT, Space.RESULT)})


class Workspace:
    """An arena, with the buffers and graphs that go with it. It serves one run at a time."""

    def __init__(self, loaded: LoadedPlan) -> None:
        self.loaded = loaded
        self.device = device = loaded.device
        self.arena = device.allocate(loaded.plan.arena_bytes)
        self.own_stream = device.create_stream()
        self._lock = threading.Lock()
        self._spares: dict[Slot, collections.deque[Memory]] = {}
        # By the addresses baked into it, a graph; or None for addresses that have been used only once.
        self._graphs: collections.OrderedDict[tuple[int, ...], Enqueue | None] = collections.OrderedDict()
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
        self._in_flight.append((self.device.mark(stream), arrays))

    def lease(self, slot: Slot, nbytes: int, stream: Stream) -> Memory:
        """Memory that comes back for reuse once nothing refers to it.

        Reuse spares a run the driver's allocator, which synchronises, and keeps its addresses unchanged.
        """
        spares = self._spares.setdefault(slot, collections.deque(maxlen=_SPARES_PER_SLOT))
        for _ in range(len(spares)):
            memory = spares.pop()
            # An earlier consumer may still be reading, which is harmless only on this same stream.
            if memory.consumer_streams <= {stream.handle}:
                break
            spares.appendleft(memory)
        else:
            memory = self.device.allocate(nbytes)
        memory.consumer_streams.clear()
        lease = Memory(memory.address, nbytes, memory, consumer_streams=memory.consumer_streams)
        weakref.finalize(lease, _give_back, weakref.ref(spares), memory).atexit = False
        return lease

    def record(self, addresses: Mapping[Slot, int]) -> Enqueue:
        """All the launches as one graph over these addresses."""
        module = self.loaded.module
        if module is None:
            return lambda stream: None
        return module.record(self._calls(addresses), self.own_stream)

    def launch(self, addresses: Mapping[Slot, int], stream: Stream) -> None:
        """Enqueues all the launches. A graph pays only if it is replayed, so addresses must recur first."""
        module = self.loaded.module
        if module is None:
            return
        key = tuple(addresses[slot] for slot in self.loaded.kernel_slots)
        if key not in self._graphs:
            self._graphs[key] = None
            if len(self._graphs) > _REMEMBERED_ADDRESS_SETS:
                self._graphs.popitem(last=False)
            module.launch(self._calls(addresses), stream)
            return
        self._graphs.move_to_end(key)
        graph = self._graphs[key] = self._graphs[key] or self.record(addresses)
        graph(stream)

    def _calls(self, addresses: Mapping[Slot, int]) -> list[Call]:
        bases = {Space.ARENA: self.arena.address, Space.CONSTANT: self.loaded.constants.address}

        def address(buffer: Buffer) -> int:
            if buffer.space is Space.CONSTANT and buffer.position in self.loaded.shared:
                return self.loaded.shared[buffer.position].address
            base = bases.get(buffer.space)
            return addresses[slot_of(buffer)] if base is None else base + buffer.position

        launches = self.loaded.plan.launches
        return [(launch, [address(a.buffer) + a.offset for a in launch.arguments]) for launch in launches]


def _give_back(spares: weakref.ref[collections.deque[Memory]], memory: Memory) -> None:
    if (living := spares()) is not None:
        living.append(memory)
