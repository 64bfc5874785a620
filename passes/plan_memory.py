"""Places every intermediate buffer in one arena."""

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops, memory_plan
from stridewise.dialects import module as modules
from stridewise.dialects.memory_plan import Allocation
from stridewise.dialects.tensor_type import type_of
from stridewise.support import limits
from stridewise.support.sizes import greatest

# Storing over an operand keeps a kernel from loading ahead of its stores, so it must save this many bytes.
_SMALLEST_OVERWRITTEN = 16 << 20


def plan_memory(graph: func.FuncOp) -> None:
    """Gives each buffer that passes between kernels an offset in the arena."""
    loops.sort_by_phase(graph)
    allocations = memory_plan.lifetimes(graph, _store_over)
    memory_plan.write(graph, allocations, place(allocations))
    _mark_constant_arguments(graph)


def _store_over(kernel: func.FuncOp, position: int, operand: ir.Value, result: ir.Value) -> bool:
    if greatest(type_of(result).nbytes) < _SMALLEST_OVERWRITTEN:
        return False
    marked = sorted({position, *modules.overwritten_arguments(kernel)})
    kernel.attributes[modules.OVERWRITTEN] = ir.DenseI64ArrayAttr.get(marked)
    return True


def _mark_constant_arguments(graph: func.FuncOp) -> None:
    callees = modules.kernels(graph)
    positions: dict[str, set[int]] = {}
    for caller in modules.graphs(graph.operation.parent):
        constants = modules.input_free_values(caller)
        for call in modules.calls(caller):
            here = {position for position, operand in enumerate(call.operands) if operand in constants}
            positions.setdefault(call.callee.value, here).intersection_update(here)
    for name, always in positions.items():
        if always:
            callees[name].attributes[modules.CONSTANTS] = ir.DenseI64ArrayAttr.get(sorted(always))


def place(allocations: list[Allocation]) -> int:
    """Sets the offsets, largest first into the lowest gap, and gives the arena's size."""
    # Thousands may be live together, so the pairs are left to NumPy. The columns are in order of offset.
    placed = np.zeros((4, len(allocations)), np.int64)
    for count, allocation in enumerate(sorted(allocations, key=lambda a: -a.nbytes)):
        firsts, lasts, offsets, ends = placed[:, :count]
        rivals = (firsts <= allocation.last) & (lasts >= allocation.first)
        candidates = np.maximum.accumulate(np.append(0, ends[rivals]))
        fits = np.append(candidates[:-1] + allocation.nbytes <= offsets[rivals], True)
        allocation.offset = int(candidates[fits.argmax()])
        limits.ARENA_BYTES.check(allocation.end, "the tensors between kernels take {} bytes")
        at = offsets.searchsorted(allocation.offset, "right")
        placed[:, at + 1 : count + 1] = placed[:, at:count]
        placed[:, at] = allocation.first, allocation.last, allocation.offset, allocation.end
    return max((allocation.end for allocation in allocations), default=0)
