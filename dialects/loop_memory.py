"""Where the values of a loop lie. A step's kernels are the same every time, and only their pointers move.

A row is part of its operand, and what is stacked is stored straight into the stack. A state takes turns
between the two halves of its carry's buffer, starting in the one that makes it end in the first.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.locations import blame
from stridewise.dialects.op import Compute, Looping, require
from stridewise.dialects.tensor_type import dtype_of, layout_of, type_of
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import sizes
from stridewise.support.sizes import Int

# From a launch's position and a buffer that it uses, the first and the last launch that must keep that.
Extent = Callable[[int, ir.Value], tuple[int, int]]


class Place(NamedTuple):
    """In elements of the value that owns the storage."""

    owner: ir.Value
    # In the first step.
    offset: Int
    # From one step to the next.
    stride: Int = 0
    # Every other step goes back again.
    alternates: bool = False


def places(body: Sequence[ir.OpView]) -> dict[ir.Value, Place]:
    """For each value that lies within another's storage, in a loop or in a concatenation."""
    found = {value: Place(*within) for value, within in views.enclosures(body).items()}
    for op in body:
        if isinstance(op, ops.Row):
            whole = found.get(storage := views.storage(op.input), Place(storage, 0))
            offset = whole.offset + views.first_element(op.input)
            found[op.result] = Place(whole.owner, offset, layout_of(op.input).strides[0])
        elif isinstance(op, Looping) and (is_stored(op) or isinstance(op, ops.State)):
            found.update(_stored_by(op))
    return found


def _stored_by(op: Looping) -> Iterator[tuple[ir.Value, Place]]:
    if isinstance(op, ops.Stack):
        yield op.input, Place(op.result, 0, layout_of(op.result).strides[0])
        return
    carry = op if isinstance(op, ops.Carry) else loops.carry_of(op)
    half, is_odd = ops.row_stride(type_of(carry.result)), (op.steps + (op == carry)) % 2
    place = Place(carry.result, is_odd * half, (1 - 2 * is_odd) * half, alternates=True)
    if isinstance(op, ops.State):
        yield op.result, place
        place = Place(place.owner, place.offset)
    if is_stored(op):
        yield op.operands[-1], place


def buffer_bytes(owner: ir.Value) -> Int:
    tensor = type_of(owner)
    halves = isinstance(owner.owner, ops.Carry)
    return 2 * ops.row_stride(tensor) * tensor.dtype.itemsize if halves else tensor.nbytes


def launches_of_loops(body: Sequence[ir.OpView], phases: loops.Phases) -> dict[int, range]:
    """By phase, the positions of each loop's calls among all. They must be in order of phase."""
    found: dict[int, range] = {}
    for position, call in enumerate(op for op in body if isinstance(op, func.CallOp)):
        if loops.repeats(phase := phases.of(call)):
            found[phase] = range(found[phase].start if phase in found else position, position + 1)
    return found


def extents(body: Sequence[ir.OpView]) -> Extent:
    """A step needs a buffer from outside its loop for all the steps, and so no launch can store over it."""
    phases = loops.Phases(body)
    around = {n: (phase, each) for phase, each in launches_of_loops(body, phases).items() for n in each}

    def extent(position: int, owner: ir.Value) -> tuple[int, int]:
        if position not in around or phases.of_value(owner) == around[position][0]:
            return position, position
        return around[position][1].start, around[position][1].stop

    return extent


def verify(graph: func.FuncOp) -> None:
    """Of a graph that has a memory plan."""
    body = modules.body(graph)
    phases, latest = loops.Phases(body), 0
    for op in body if phases.steps else ():
        with blame(op.location):
            if isinstance(op, func.CallOp):
                require(phases.of(op) >= latest, "with a memory plan, each loop's calls must be consecutive")
                latest = phases.of(op)
            elif isinstance(op, Looping):
                require(is_in_place(op, phases), "with a memory plan, a loop's operands must need no copy")


def is_stored(op: Looping) -> bool:
    """Whether the last operand of a state, a carry or a stack is a buffer that can lie in its place."""
    value = op.operands[-1]
    is_private = isinstance(value.owner, Compute | func.CallOp) and len(list(value.uses)) == 1
    is_whole = not (isinstance(value.owner, ops.Concat) and value.owner.in_place)
    return is_private and is_whole and layout_of(value).is_dense


def has_plain_rows(value: ir.Value) -> bool:
    """Whether each is dense, and starts where a kernel's pointer may."""
    layout = layout_of(value)
    starts = sizes.gcd(views.first_element(value), layout.strides[0]) * dtype_of(value).itemsize
    return Layout(layout.shape[1:], layout.strides[1:]).is_dense and starts % POINTER_ALIGNMENT == 0


def is_in_place(op: Looping, phases: loops.Phases) -> bool:
    """Whether an op needs no copy of its operand."""
    # A size has no buffer, since each kernel is given it.
    if views.uniform_size(op.operands[-1]) is not None:
        return False
    if isinstance(op, ops.Row):
        return has_plain_rows(op.input)
    return is_stored(op) and (isinstance(op, ops.State) or phases.of_value(op.operands[-1]) == phases.of(op))
