"""Enqueues a plan's kernels over given addresses, which the caller owns and orders."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from stridewise.runtime.device import Call, Device, Enqueue, Stream
from stridewise.runtime.plan import Buffer, Launch, Plan, Space
from stridewise.runtime.shared_constant import SharedConstant
from stridewise.support import forking
from stridewise.support.lru import LruCache

# For a fixed plan, and for a ranged one, in which each set of sizes has graphs of its own.
_REMEMBERED_ADDRESS_SETS, _REMEMBERED_IF_RANGED = 16, 128
# Fewer launches than this take no longer one by one than as a graph.
_SHORTEST_PARTIAL_GRAPH = 4


class LoadedPlan:
    """A plan's kernels and weights on one device, which all its workspaces share."""

    def __init__(self, plan: Plan, device: Device, shared: Mapping[int, SharedConstant]) -> None:
        self.plan = plan
        self.device = device
        self.module = device.load(plan) if plan.launches else None
        stream = device.create_stream()
        self.constants = device.place_constants(plan.constants, stream)
        self.shared = {position: constant.on(device, stream) for position, constant in shared.items()}


@dataclass
class _Drift:
    """The runs in one arena whose other addresses were new."""

    first: tuple[int, ...]
    # The positions at which a later run's have differed from the first's.
    moving: frozenset[int] = frozenset()
    # In order: graphs of the launches that take none of those, and the launches between them.
    pieces: list[Enqueue | Sequence[Launch]] | None = None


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
        self._drifts: LruCache[_Drift] = LruCache(remembered)

    def enqueue(self, addresses: tuple[int, ...], stream: Stream, plan: Plan | None = None) -> None:
        """A graph pays only if it is replayed, so addresses must recur first."""
        with self._lock:
            graph = self._graphs.get(key := (addresses, plan))
            if graph is None:
                self._graphs.put(key, False)
                self._enqueue_in_pieces(addresses, stream, plan or self._loaded.plan)
                return
            if graph is False:
                graph = self.record(addresses, plan)
                self._graphs.put(key, graph)
            graph(stream)

    def enqueue_each(self, addresses: Sequence[int], stream: Stream, plan: Plan | None = None) -> None:
        """With no graph, so the stream may be one that is being captured."""
        plan = plan or self._loaded.plan
        self._launch(plan.launches, addresses, stream, plan)

    def record(self, addresses: Sequence[int], plan: Plan | None = None) -> Enqueue:
        """All the launches as one graph."""
        plan = plan or self._loaded.plan
        return self._record(plan.launches, addresses, plan)

    def _enqueue_in_pieces(self, addresses: tuple[int, ...], stream: Stream, plan: Plan) -> None:
        """A caller who keeps results or brings new inputs never repeats all addresses, but repeats most."""
        drift = self._drifts.get(key := (addresses[-1], plan)) or self._drifts.put(key, _Drift(addresses))
        moved = frozenset(itertools.compress(itertools.count(), map(operator.ne, addresses, drift.first)))
        if not (drift.moving and moved <= drift.moving):
            drift.moving, drift.pieces = drift.moving | moved, None
            self.enqueue_each(addresses, stream, plan)
            return
        if drift.pieces is None:
            drift.pieces = self._pieces(drift.moving, addresses, plan)
        for piece in drift.pieces:
            if callable(piece):
                piece(stream)
            else:
                self._launch(piece, addresses, stream, plan)

    def _pieces(
        self, moving: frozenset[int], addresses: Sequence[int], plan: Plan
    ) -> list[Enqueue | Sequence[Launch]]:
        def stays(launch: Launch) -> bool:
            return moving.isdisjoint(_position(argument.buffer, plan) for argument in launch.arguments)

        stretches = ((is_still, list(each)) for is_still, each in itertools.groupby(plan.launches, stays))
        return [
            self._record(each, addresses, plan) if is_still and len(each) >= _SHORTEST_PARTIAL_GRAPH else each
            for is_still, each in stretches
        ]

    def _launch(
        self, launches: Sequence[Launch], addresses: Sequence[int], stream: Stream, plan: Plan
    ) -> None:
        if module := self._loaded.module:
            module.launch(self._calls(launches, addresses, plan), stream)

    def _record(self, launches: Sequence[Launch], addresses: Sequence[int], plan: Plan) -> Enqueue:
        module, calls = self._loaded.module, list(self._calls(launches, addresses, plan))
        return module.record(calls) if module and calls else lambda stream: None

    def _calls(self, launches: Sequence[Launch], addresses: Sequence[int], plan: Plan) -> Iterator[Call]:
        """One by one, so that the device starts on the first while the host works out the rest."""
        assert not plan.dims
        shared = self._loaded.shared
        bases = {Space.ARENA: addresses[-1], Space.CONSTANT: self._loaded.constants.address}
        if plan.checks:
            bases[Space.STATUS] = addresses[-2]

        def address(buffer: Buffer) -> int:
            if buffer.space is Space.CONSTANT and buffer.position in shared:
                return shared[buffer.position].address
            if buffer.space in bases:
                return bases[buffer.space] + buffer.position
            return addresses[buffer.position + (len(plan.inputs) if buffer.space is Space.RESULT else 0)]

        return ((each, [address(a.buffer) + a.offset for a in each.arguments]) for each in launches)


def _position(buffer: Buffer, plan: Plan) -> int | None:
    """Among a run's addresses. None for the arena and the constants."""
    if buffer.space is Space.STATUS:
        return len(plan.inputs) + len(plan.result_bytes)
    if buffer.space is Space.RESULT:
        return len(plan.inputs) + buffer.position
    return buffer.position if buffer.space is Space.INPUT else None
