"""Runs a plan over memory that the caller owns and orders, as a framework with its own allocator does."""

import collections
import threading
from collections.abc import Sequence

from stridewise.runtime.device import Call, Stream
from stridewise.runtime.plan import Buffer, Space
from stridewise.runtime.workspace import Enqueue, LoadedPlan

_REMEMBERED_ADDRESS_SETS = 32


class Launcher:
    """It checks nothing, copies nothing and never waits for a run."""

    def __init__(self, loaded: LoadedPlan) -> None:
        self._loaded = loaded
        self._lock = threading.Lock()
        with loaded.device.current():
            self._scratch = loaded.device.create_stream()
        # By the addresses baked into it, a graph; or None for addresses that have been used only once.
        self._graphs: collections.OrderedDict[tuple[int, ...], Enqueue | None] = collections.OrderedDict()

    def enqueue(self, addresses: tuple[int, ...], stream: Stream, *, is_captured: bool = False) -> None:
        """`addresses` are those of the inputs, the result buffers and the arena, each aligned.

        `is_captured` says that the caller is recording the stream into a graph of its own.
        """
        module = self._loaded.module
        if module is None:
            return
        with self._lock, self._loaded.device.current():
            if is_captured:
                module.launch(self._calls(addresses), stream)
            elif addresses in self._graphs:
                self._graphs.move_to_end(addresses)
                graph = self._graphs[addresses] or module.record(self._calls(addresses), self._scratch)
                self._graphs[addresses] = graph
                graph(stream)
            else:
                self._graphs[addresses] = None
                if len(self._graphs) > _REMEMBERED_ADDRESS_SETS:
                    self._graphs.popitem(last=False)
                module.launch(self._calls(addresses), stream)

    def _calls(self, addresses: Sequence[int]) -> list[Call]:
        plan = self._loaded.plan

        def address(buffer: Buffer) -> int:
            if buffer.space is Space.CONSTANT and buffer.position in self._loaded.shared:
                return self._loaded.shared[buffer.position].address
            if buffer.space is Space.CONSTANT:
                return self._loaded.constants.address + buffer.position
            if buffer.space is Space.ARENA:
                return addresses[-1] + buffer.position
            return addresses[buffer.position + (len(plan.inputs) if buffer.space is Space.RESULT else 0)]

        return [
            (launch, [address(a.buffer) + a.offset for a in launch.arguments]) for launch in plan.launches
        ]
