"""Each variant of a kernel costs time to compile, which only a large part of a long program repays."""

import collections
from collections.abc import Hashable

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loop_memory, loops, ops, ranges
from stridewise.dialects import module as modules

_LAUNCHES_OF_A_LONG_PROGRAM, _LAUNCHES_OF_A_FREQUENT_KERNEL = 32, 15


def mark_frequency(graph: func.FuncOp) -> None:
    """Marks the products over changing sizes that a long program launches only once, or very often."""
    body, calls, callees = modules.body(graph), modules.calls(graph), modules.kernels(graph)
    if len(calls) < _LAUNCHES_OF_A_LONG_PROGRAM:
        return
    repeated = {n for each in loop_memory.launches_of_loops(body, loops.Phases(body)).values() for n in each}
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for position, call in enumerate(calls):
        inside = modules.body(kernel := callees[call.callee.value])
        if any(isinstance(op, ops.Matmul | ops.Conv) for op in inside):
            alike[kernel.type, *(op.name for op in inside)].append(position)
    for positions in alike.values():
        is_rare = len(positions) == 1 and positions[0] not in repeated
        for kernel in (callees[calls[position].callee.value] for position in positions):
            if (is_rare or len(positions) >= _LAUNCHES_OF_A_FREQUENT_KERNEL) and ranges.dims_in(kernel):
                kernel.attributes[modules.FREQUENCY] = ir.StringAttr.get("rare" if is_rare else "frequent")
