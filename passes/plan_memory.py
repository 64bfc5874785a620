"""Places every intermediate buffer in one arena."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Pointwise
from stridewise.dialects.tensor_type import type_of
from stridewise.passes.compile_time import compile_time_values
from stridewise.runtime.plan import aligned

# Storing over an operand keeps a kernel from loading ahead of its stores, so it must save this many bytes.
_SMALLEST_OVERWRITTEN = 16 << 20


@dataclass(eq=False)
class Allocation:
    """Live from the launch that writes it to the last that reads it, both included."""

    first: int
    last: int
    nbytes: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


def plan_memory(graph: func.FuncOp) -> None:
    """Gives each buffer that passes between kernels an offset in the arena."""
    homes = lifetimes(graph)
    arena_bytes = place(list(dict.fromkeys(homes.values())))
    for call in modules.calls(graph):
        offsets = [homes[result].offset if result in homes else modules.RETURNED for result in call.results]
        call.attributes[modules.OFFSETS] = ir.DenseI64ArrayAttr.get(offsets)
    _mark_constant_arguments(graph)
    graph.attributes[modules.ARENA_BYTES] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), arena_bytes)


def lifetimes(graph: func.FuncOp) -> dict[ir.Value, Allocation]:
    """The buffer, not yet placed, of each result that lies in the arena. Several may share one."""
    calls = {op: n for n, op in enumerate(modules.calls(graph))}
    owners = {result: views.enclosure(result)[0] for call in calls for result in call.results}
    returned = {views.storage(value) for value in modules.returned(graph)}
    allocations: dict[ir.Value, Allocation] = {}
    callees = modules.kernels(graph)
    for result, owner in owners.items():
        if owner not in returned:
            first = calls[result.owner]
            if (spent := _spent_operand(result, owners, allocations, first, callees)) is not None:
                allocations[result] = allocations[spent]
            allocation = allocations.setdefault(
                owner, Allocation(first, first, aligned(type_of(owner).nbytes))
            )
            allocation.last = max(allocation.last, first, *_read_times(result, calls))
    return {result: allocations[owner] for result, owner in owners.items() if owner in allocations}


def _spent_operand(
    result: ir.Value,
    owners: dict[ir.Value, ir.Value],
    allocations: dict[ir.Value, Allocation],
    now: int,
    callees: dict[str, func.FuncOp],
) -> ir.Value | None:
    """An operand that the result can be stored over, which is then marked on the kernel."""
    call = result.owner
    if len(call.results) > 1 or owners[result] != result or type_of(result).nbytes < _SMALLEST_OVERWRITTEN:
        return None
    kernel = callees[call.callee.value]
    homes = [allocations.get(views.enclosure(views.storage(operand))[0]) for operand in call.operands]
    for position, (operand, home) in enumerate(zip(call.operands, homes)):
        is_spent = home and home.last == now and homes.count(home) == 1 and owners.get(operand) == operand
        if is_spent and operand.type == result.type and _is_read_only_in_place(kernel, position):
            marked = sorted({position, *modules.overwritten_arguments(kernel)})
            kernel.attributes[modules.OVERWRITTEN] = ir.DenseI64ArrayAttr.get(marked)
            return operand
    return None


def _is_read_only_in_place(kernel: func.FuncOp, position: int) -> bool:
    """Whether each element serves only the result's element of the same index."""
    reached = {kernel.arguments[position]}
    for op in modules.body(kernel):
        if not reached.isdisjoint(op.operands):
            if not isinstance(op, Pointwise):
                return False
            reached.add(op.result)
    return True


def _mark_constant_arguments(graph: func.FuncOp) -> None:
    constants, callees = compile_time_values(graph), modules.kernels(graph)
    positions: dict[str, set[int]] = {}
    for call in modules.calls(graph):
        here = {position for position, operand in enumerate(call.operands) if operand in constants}
        positions.setdefault(call.callee.value, here).intersection_update(here)
    for name, always in positions.items():
        if always:
            callees[name].attributes[modules.CONSTANTS] = ir.DenseI64ArrayAttr.get(sorted(always))


def _read_times(value: ir.Value, calls: dict[func.CallOp, int]) -> Iterator[int]:
    for reader, _ in views.readers(value):
        if isinstance(reader, ops.Concat) and reader.in_place:
            yield from _read_times(reader.result, calls)
        else:
            # A reader that is no call yet has no place in the order, so the buffer stays to the end.
            yield calls.get(reader, len(calls))


def place(allocations: list[Allocation]) -> int:
    """Sets the offsets, largest first into the lowest gap, and gives the arena's size."""
    rivals: dict[Allocation, list[Allocation]] = {allocation: [] for allocation in allocations}
    for one, other in _live_together(allocations):
        rivals[one].append(other)
        rivals[other].append(one)
    placed: set[Allocation] = set()
    for allocation in sorted(allocations, key=lambda a: -a.nbytes):
        allocation.offset = 0
        for rival in sorted(placed.intersection(rivals[allocation]), key=lambda a: a.offset):
            if allocation.end <= rival.offset:
                break
            allocation.offset = max(allocation.offset, rival.end)
        placed.add(allocation)
    check_disjoint(allocations)
    return max((allocation.end for allocation in allocations), default=0)


def check_disjoint(allocations: list[Allocation]) -> None:
    for one, other in _live_together(allocations):
        if max(one.offset, other.offset) < min(one.end, other.end):
            raise AssertionError(f"{one} and {other} are live together and overlap")


def _live_together(allocations: list[Allocation]) -> Iterator[tuple[Allocation, Allocation]]:
    live: list[Allocation] = []
    for allocation in sorted(allocations, key=lambda a: a.first):
        live = [other for other in live if other.last >= allocation.first]
        yield from ((allocation, other) for other in live)
        live.append(allocation)
