"""Builds a loop's step once, however many times it runs."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from mlir import ir

from stridewise.dialects import ops
from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import fitted
from stridewise.dialects.building.tensor import Tensor, build, building, value_of
from stridewise.dialects.loops import carry_of
from stridewise.dialects.op import require
from stridewise.support import sizes
from stridewise.support.sizes import Int

if TYPE_CHECKING:
    from stridewise.dialects.building.builder import Builder

# From the states and a row of each scanned tensor: the next states, and what to collect of this step.
Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]

_numbers: weakref.WeakKeyDictionary["Builder", Iterator[int]] = weakref.WeakKeyDictionary()
_in_a_step: set["Builder"] = set()


def is_in_a_step(g: "Builder") -> bool:
    return g in _in_a_step


def can_repeat(g: "Builder") -> bool:
    """Loops do not nest, and run in the order in which they are built, so one can only come last."""
    with building(g):
        return not is_in_a_step(g) and ir.InsertionPoint.current.ref_operation.name == "func.return"


def repeat(
    g: "Builder", steps: Int, step: Step, initial: Sequence[Tensor], scanned: Sequence[Tensor] = ()
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and what was collected, with the steps as its first axis."""
    if is_in_a_step(g):
        raise sizes.Undecided("the number of steps of a loop within a loop", sizes.dims_of(steps))
    scanned = [fitted(g, x, (steps, *x.shape[1:])) for x in scanned]
    require(all(x.shape[0] == steps for x in scanned), "the scanned axes differ in length")
    loop = next(_numbers.setdefault(g, itertools.count()))
    rows = [build(g, ops.Row, x, loop=loop) for x in scanned]
    states = [build(g, ops.State, x, loop=loop, number=n, steps=steps) for n, x in enumerate(initial)]
    # If the step is refused, its checks stay in the graph, and the states that they read still need carries.
    following = states
    _in_a_step.add(g)
    try:
        # A check of what is the same in every step runs before the loop.
        with checks.only_if(g, None if sizes.known(steps > 0) else g.constant(steps) > 0):
            updated, collected = step(states, rows)
        following = [_as_state(g, *pair) for pair in zip(states, updated, strict=True)]
    finally:
        _in_a_step.remove(g)
        last = [build(g, ops.Carry, *pair) for pair in zip(states, following)]
    stacks = [build(g, ops.Stack, x, loop=loop, steps=steps) for x in collected]
    for n, (state, value) in enumerate(zip(states, following)):
        if value == state:
            last[n] = initial[n]
            _read_initial_value(value_of(state).owner)
    return last, stacks


def _read_initial_value(state: ops.State) -> None:
    """For a state that no step changes."""
    carry = carry_of(state)
    with state.context, state.location, ir.InsertionPoint(state):
        state.result.replace_all_uses_except(ops.Contiguous.build(state.input), carry.operation)


def _as_state(g: "Builder", state: Tensor, value: Tensor) -> Tensor:
    """A model may well change a state's shape, so sizes that only might be equal are not assumed to be."""
    same = state.ndim == value.ndim and all(map(sizes.known, map(sizes.equal, state.shape, value.shape)))
    require(
        same and state.dtype == value.dtype,
        f"a step turns {state.dtype} of shape {state.shape} into {value.dtype} of shape {value.shape}",
    )
    return fitted(g, value, state.shape)
