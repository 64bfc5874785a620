"""Enqueues a plan's kernels over given addresses, which the caller owns and orders."""

from collections.abc import Mapping, Sequence
from typing import Literal

from stridewise.runtime.device import Call, Device, Enqueue, Stream
from stridewise.runtime.plan import Buffer, Plan, Space
from stridewise.runtime.shared_constant import SharedConstant
from stridewise.support import forking
from stridewise.support.lru import LruCache

# For a fixed plan, and for a ranged one, in which each set of sizes has graphs of its own.
_REMEMBERED_ADDRESS_SETS, _REMEMBERED_IF_RANGED = 16, 128


class LoadedPlan:
    """A plan's kernels and weights on one device, which all its workspaces share."""

    def __init__(self, plan: Plan, device: Device, shared: Mapping[int, SharedConstant]) -> None:
        self.plan = plan
        self.device = device
        self.module = device.load(plan) if plan.launches else None
        stream = device.create_stream()
        self.constants = device.place_constants(plan.constants, stream)
        self.shared = {position: constant.on(device, stream) for position, constant in shared.items()}


class Launcher:
    """It checks nothing, copies nothing and never waits for a run. Its device must be current.

    `addresses` are those of the inputs, the result buffers, the status if the plan has checks, and the
    arena, each aligned. For a ranged plan, each method also takes the fixed `plan` of the run.
    """

    def __init__(self, loaded: LoadedPlan) -> None:
        self._loaded = loaded
        self._lock = forking.lock()
        # By the addresses baked into it, a graph; or False for addresses that have been used only once.
        remembered = _REMEMBERED_IF_RANGED if loaded.plan.dims else _REMEMBERED_ADDRESS_SETS
        self._graphs: LruCache[Enqueue | Literal[False]] = LruCache(remembered)

    def enqueue(self, addresses: tuple[int, ...], stream: Stream, plan: Plan | None = None) -> None:
        """A graph pays only if it is replayed, so addresses must recur first."""
        with self._lock:
            graph = self._graphs.get(key := (addresses, plan))
            if graph is None:
                self._graphs.put(key, False)
                self.enqueue_each(addresses, stream, plan)
                return
            if graph is False:
                graph = self.record(addresses, plan)
                self._graphs.put(key, graph)
            graph(stream)

    def enqueue_each(self, addresses: Sequence[int], stream: Stream, plan: Plan | None = None) -> None:
        """With no graph, so the stream may be one that is being captured."""
        if module := self._loaded.module:
            module.launch(self._calls(addresses, plan), stream)

    def record(self, addresses: Sequence[int], plan: Plan | None = None) -> Enqueue:
        """All the launches as one graph."""
        module, calls = self._loaded.module, self._calls(addresses, plan)
        return module.record(calls) if module and calls else lambda stream: None

    def _calls(self, addresses: Sequence[int], sized: Plan | None) -> list[Call]:
        plan, shared = sized or self._loaded.plan, self._loaded.shared
        assert not plan.dims
        bases = {Space.ARENA: addresses[-1], Space.CONSTANT: self._loaded.constants.address}
        if plan.checks:
            bases[Space.STATUS] = addresses[-2]

        def address(buffer: Buffer) -> int:
            if buffer.space is Space.CONSTANT and buffer.position in shared:
                return shared[buffer.position].address
            if buffer.space in bases:
                return bases[buffer.space] + buffer.position
            return addresses[buffer.position + (len(plan.inputs) if buffer.space is Space.RESULT else 0)]

        return [(each, [address(a.buffer) + a.offset for a in each.arguments]) for each in plan.launches]
