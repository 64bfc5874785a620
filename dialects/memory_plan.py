"""The memory plan as attributes: where in the arena each result of a call lies, and the rules for that.

Where sizes change, it is the plan for the usual ones. Its order of the buffers serves all the others.
"""

import bisect
import heapq
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loop_memory, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.locations import LocatedError, blame
from stridewise.dialects.op import Looping, Pointwise, View, require
from stridewise.runtime.plan import BUFFER_ALIGNMENT, aligned
from stridewise.support.sizes import usual

# On a graph.
ARENA_BYTES = "sw.arena_bytes"
# On a call: for each result, the byte of the arena at which its buffer starts, or _RETURNED.
OFFSETS = "sw.offsets"
_RETURNED = '"returned"'


@dataclass(eq=False)
class Allocation:
    """Live from the launch that writes it to the last that reads it, both included."""

    first: int
    last: int
    nbytes: int
    offset: int = 0
    # Several, if they are parts of one concatenation or are stored over each other.
    results: list[ir.OpResult] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


def write(graph: func.FuncOp, allocations: Iterable[Allocation], arena_bytes: int) -> None:
    placed = {result: str(each.offset) for each in allocations for result in each.results}
    for call in modules.calls(graph):
        entries = ", ".join(placed.get(result, _RETURNED) for result in call.results)
        call.attributes[OFFSETS] = ir.Attribute.parse(f"[{entries}]")
    graph.attributes[ARENA_BYTES] = ir.Attribute.parse(str(arena_bytes))


def offset_of(result: ir.OpResult) -> int | None:
    """None for a buffer that the graph returns or updates."""
    entry = result.owner.attributes[OFFSETS][result.result_number]
    return entry.value if isinstance(entry, ir.IntegerAttr) else None


def read(graph: func.FuncOp) -> list[Allocation]:
    def is_stored_over(kernel: func.FuncOp, position: int, operand: ir.Value, result: ir.Value) -> bool:
        return position in modules.overwritten_arguments(kernel) and offset_of(operand) == offset_of(result)

    allocations = lifetimes(graph, is_stored_over)
    for allocation in allocations:
        allocation.offset = offset_of(allocation.results[0]) or 0
    return allocations


def erase(module: ir.Module | ir.Operation) -> None:
    for function in modules.functions(module):
        for op in (function, *(() if function.is_external else modules.calls(function))):
            for name in (ARENA_BYTES, OFFSETS, modules.CONSTANTS, modules.OVERWRITTEN):
                if name in op.attributes:
                    del op.attributes[name]


def lifetimes(
    graph: func.FuncOp, store_over: Callable[[func.FuncOp, int, ir.Value, ir.Value], bool]
) -> list[Allocation]:
    """The buffers of the arena, not yet placed.

    Where a result could take an operand's buffer, `store_over(kernel, position, operand, result)` decides.
    """
    body, callees = modules.body(graph), modules.kernels(graph)
    calls = {op: n for n, op in enumerate(op for op in body if isinstance(op, func.CallOp))}
    enclosing = {value: place.owner for value, place in loop_memory.places(body).items()}
    extent = loop_memory.extents(body)
    last_reads = _last_reads(body, calls, enclosing, extent)
    returned = {*map(views.storage, modules.returned(graph)), *graph.arguments}
    allocations: dict[ir.Value, Allocation] = {}

    def spent_buffer(call: func.CallOp, result: ir.Value) -> Allocation | None:
        kernel = callees[call.callee.value]
        homes = [allocations.get(enclosing.get(base, base)) for base in map(views.storage, call.operands)]
        for position, (operand, home) in enumerate(zip(call.operands, homes)):
            is_spent = home and home.last == calls[call] and homes.count(home) == 1
            is_whole = isinstance(operand.owner, func.CallOp) and operand not in enclosing
            fits = is_spent and is_whole and operand.type == result.type
            if (
                fits
                and _is_read_only_in_place(kernel, position)
                and store_over(kernel, position, operand, result)
            ):
                return home
        return None

    for call, now in calls.items():
        for result in call.results:
            if (owner := enclosing.get(result, result)) in returned:
                continue
            if owner not in allocations:
                spent = spent_buffer(call, result) if len(call.results) == 1 and owner == result else None
                nbytes = aligned(max(usual(loop_memory.buffer_bytes(owner)), 0))
                allocations[owner] = spent or Allocation(extent(now, owner)[0], now, nbytes)
            allocation = allocations[owner]
            allocation.last = max(allocation.last, now, last_reads.get(owner, now))
            allocation.results.append(result)
    return list(dict.fromkeys(allocations.values()))


def _is_read_only_in_place(kernel: func.FuncOp, position: int) -> bool:
    """Whether each element serves only the result's element of the same index."""
    reached = {kernel.arguments[position]}
    for op in modules.body(kernel):
        if not reached.isdisjoint(op.operands):
            # A check may be left to other threads than those that store.
            if not isinstance(op, Pointwise) or isinstance(op, ops.Check):
                return False
            reached.update(op.results)
    return True


def _last_reads(
    body: list[ir.OpView],
    calls: Mapping[func.CallOp, int],
    enclosing: Mapping[ir.Value, ir.Value],
    extent: loop_memory.Extent,
) -> dict[ir.Value, int]:
    """For each value that owns storage, the last launch that reads any of it."""
    last: dict[ir.Value, int] = {}
    for op in body:
        if not isinstance(op, View | Looping) and not (isinstance(op, ops.Concat) and op.in_place):
            for base in map(views.storage, op.operands):
                owner = enclosing.get(base, base)
                # A reader that is no call yet has no place in the order, so the buffer stays to the end.
                read = extent(calls[op], owner)[1] if op in calls else len(calls)
                last[owner] = max(last.get(owner, 0), read)
    return last


def verify(graph: func.FuncOp) -> None:
    calls = modules.calls(graph)
    if calls:
        _verify_constants(graph, calls)
    if not any(OFFSETS in call.attributes for call in calls):
        return
    with blame(graph.location):
        is_sized = _is_count(graph.attributes.get(ARENA_BYTES))
        require(is_sized, f"a graph whose calls have {OFFSETS} needs a number of bytes in {ARENA_BYTES}")
    for call in calls:
        entries = call.attributes.get(OFFSETS)
        is_whole = isinstance(entries, ir.ArrayAttr) and len(entries) == len(call.results)
        if not (is_whole and all(_is_count(each) or str(each) == _RETURNED for each in entries)):
            raise LocatedError(
                call.location, f"{OFFSETS} must list a byte offset or {_RETURNED} for each result"
            )
    loop_memory.verify(graph)
    allocations = read(graph)
    homes = {result: allocation for allocation in allocations for result in allocation.results}
    for call in calls:
        with blame(call.location):
            for result in call.results:
                _verify_place(result, homes.get(result), graph.attributes[ARENA_BYTES].value)
    _verify_disjoint(allocations)


def _verify_constants(graph: func.FuncOp, calls: list[func.CallOp]) -> None:
    """A kernel may read these before the launch ahead of it has finished."""
    callees, constants = modules.kernels(graph), modules.input_free_values(graph)
    for call in calls:
        for position in modules.constant_arguments(callees[call.callee.value]):
            if call.operands[position] not in constants:
                reason = f"operand {position} is in the kernel's {modules.CONSTANTS}, but is not a constant"
                raise LocatedError(call.location, reason)


def _is_count(attribute: ir.Attribute | None) -> bool:
    return isinstance(attribute, ir.IntegerAttr) and str(attribute.type) == "i64" and attribute.value >= 0


def _verify_place(result: ir.OpResult, home: Allocation | None, arena_bytes: int) -> None:
    name, offset = f"result {result.result_number}", offset_of(result)
    if home is None:
        require(offset is None, f"{name} is an output of the graph, so its offset must be {_RETURNED}")
        return
    require(offset is not None, f"{name} is not an output of the graph, so it needs an offset")
    require(offset == home.offset, f"{name} is part of a concatenation, which is at offset {home.offset}")
    require(home.offset % BUFFER_ALIGNMENT == 0, f"offset {offset} is not a multiple of {BUFFER_ALIGNMENT}")
    require(home.end <= arena_bytes, f"{name} ends at byte {home.end} of an arena of {arena_bytes}")


def _verify_disjoint(allocations: list[Allocation]) -> None:
    """The live ones are kept in order of offset, so a newcomer can only overlap a neighbour."""
    live: list[tuple[int, int, int]] = []
    ending: list[tuple[int, tuple[int, int, int]]] = []
    for new in sorted((a for a in allocations if a.nbytes), key=lambda a: a.first):
        while ending and ending[0][0] < new.first:
            del live[bisect.bisect_left(live, heapq.heappop(ending)[1])]
        extent = new.offset, new.end, new.first
        at = bisect.bisect_left(live, extent)
        for offset, end, writer in live[max(at - 1, 0) : at + 1]:
            if max(offset, new.offset) < min(end, new.end):
                raise LocatedError(
                    new.results[0].owner.location,
                    f"bytes {new.offset} to {new.end} overlap bytes {offset} to {end}, "
                    f"which hold a result of launch {writer} that is still live",
                )
        live.insert(at, extent)
        heapq.heappush(ending, (new.last, extent))
