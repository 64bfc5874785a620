"""Each variant of a kernel costs time to compile, which a small part of a long program does not repay."""

import collections
from collections.abc import Hashable

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loop_memory, loops, ops, ranges
from stridewise.dialects import module as modules

_LAUNCHES_OF_A_LONG_PROGRAM = 32


def mark_rare_kernels(graph: func.FuncOp) -> None:
    """Marks the products over changing sizes that a long program launches only once."""
    body, calls, callees = modules.body(graph), modules.calls(graph), modules.kernels(graph)
    if len(calls) < _LAUNCHES_OF_A_LONG_PROGRAM:
        return
    repeated = {n for each in loop_memory.launches_of_loops(body, loops.Phases(body)).values() for n in each}
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for position, call in enumerate(calls):
        inside = modules.body(kernel := callees[call.callee.value])
        if any(isinstance(op, ops.Matmul | ops.Conv) for op in inside):
            alike[kernel.type, *(op.name for op in inside)].append(position)
    for position, *others in alike.values():
        kernel = callees[calls[position].callee.value]
        if not others and position not in repeated and ranges.dims_in(kernel):
            kernel.attributes[modules.RARE] = ir.UnitAttr.get()
