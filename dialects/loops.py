"""Loops. A body has no region: it is the ops that depend on a loop's rows and states, among all the others.

So a rewrite is as valid in a loop as outside, and what is the same in every step is computed only once.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.locations import blame
from stridewise.dialects.op import Looping, require
from stridewise.support.graphs import reachable
from stridewise.support.sizes import Int


class Phases:
    """When each op runs: in phase 2n + 1 for each step of loop n, and in an even one just once.

    An op is in the latest phase of its operands, so ops of one phase can be joined without making a cycle.
    """

    def __init__(self, body: Sequence[ir.OpView]) -> None:
        # By the phase of each loop.
        self.steps: dict[int, Int] = {}
        self._of_values: dict[ir.Value, int] = {}
        for op in body if any(isinstance(op, Looping) for op in body) else ():
            phase = self.of(op)
            if isinstance(op, Looping):
                self.steps.setdefault(phase, op.steps)
            self._of_values.update(dict.fromkeys(op.results, phase + isinstance(op, ops.Carry | ops.Stack)))

    def of(self, op: ir.OpView) -> int:
        if isinstance(op, Looping):
            return 2 * op.loop + 1
        return max(map(self.of_value, op.operands), default=0) if self._of_values else 0

    def of_value(self, value: ir.Value) -> int:
        """From when it can be read."""
        return self._of_values.get(value, 0)

    def in_order(self, body: Sequence[ir.OpView]) -> Iterator[tuple[int, list[ir.OpView]]]:
        groups = itertools.groupby(sorted(body, key=self.of), key=self.of)
        return ((phase, list(members)) for phase, members in groups)


def repeats(phase: int) -> bool:
    return phase % 2 == 1


def sort_by_phase(graph: func.FuncOp) -> None:
    """Puts the ops of each loop together."""
    body, end = modules.body(graph), modules.terminator(graph)
    if (phases := Phases(body)).steps:
        for op in sorted(body, key=phases.of):
            op.move_before(end)


def carry_of(state: ops.State) -> ops.Carry:
    uses = (use for use in state.result.uses if use.operand_number == 0)
    found = [use.owner for use in uses if isinstance(use.owner, ops.Carry)]
    require(len(found) == 1, f"a state must be the first operand of one carry, not of {len(found)}")
    return found[0]


def needed_carries(graph: func.FuncOp) -> set[ir.Value]:
    """The results of those that an output or a check depends on, if only through the next step."""

    def sources(value: ir.Value) -> list[ir.Value]:
        if isinstance(value, ir.BlockArgument):
            return []
        op = value.owner
        return [*op.operands, carry_of(op).result] if isinstance(op, ops.State) else list(op.operands)

    callees = modules.kernels(graph)
    checking = [call for call in modules.calls(graph) if modules.checks(callees[call.callee.value])]
    roots = [x for op in (modules.terminator(graph), *modules.checks(graph), *checking) for x in op.operands]
    return {value for value in reachable(roots, sources) if isinstance(value.owner, ops.Carry)}


def verify(function: func.FuncOp) -> None:
    """Each op must be valid by itself."""
    body = modules.body(function)
    looping = [op for op in body if isinstance(op, Looping)]
    if not looping:
        return
    numbers = collections.Counter((op.loop, op.number) for op in looping if isinstance(op, ops.State))
    for op in looping:
        with blame(op.location):
            require(function in modules.graphs(function.parent), "a kernel cannot hold a loop")
            if isinstance(op, ops.Carry):
                require(isinstance(op.input.owner, ops.State), "a carry's first operand must be a state")
            elif isinstance(op, ops.State):
                require(numbers[op.loop, op.number] == 1, f"loop {op.loop} has several states {op.number}")
                carry_of(op)
    phases = Phases(body)
    for op in body:
        with blame(op.location):
            phase, is_entry = phases.of(op), isinstance(op, ops.Row | ops.State)
            if isinstance(op, Looping):
                steps = phases.steps[phase]
                require(op.steps == steps, f"loop {op.loop} cannot have both {steps} and {op.steps} steps")
            for given in map(phases.of_value, op.operands):
                is_ready = (given == phase and not is_entry) or (given < phase and not repeats(given))
                require(is_ready, "a loop reads only what is computed before it, and only it reads its steps")
    with blame(function.location):
        escapes = any(repeats(phases.of_value(value)) for value in modules.returned(function))
        require(not escapes, "a value of one step cannot be an output; stack it or carry it")
