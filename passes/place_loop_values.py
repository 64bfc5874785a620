"""A loop's ops launch nothing: kernels read and write its memory in place. Most copies for that fuse away."""

import itertools

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loop_memory, loops, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import build, building, value_of
from stridewise.dialects.op import Looping
from stridewise.dialects.tensor_type import TensorType, dtype_of, layout_of, shape_of
from stridewise.passes.cleanup import erase_dead_ops
from stridewise.passes.relayout import conform
from stridewise.support import dtypes
from stridewise.support.sizes import known

_REMARK = "a loop needs it in a buffer of its own, with dense and aligned rows"


def place_loop_values(graph: func.FuncOp, *, precision: str | None = None) -> None:
    """Copies each operand of a loop that cannot lie where the loop needs it."""
    if not any(isinstance(op, Looping) for op in modules.body(graph)):
        return
    _scan_what_is_indexed_by_the_step(graph)
    if precision in ("f16", "bf16"):
        _copy_states_for_products(graph)
    erase_dead_ops(graph)
    body = modules.body(graph)
    phases = loops.Phases(body)
    for op in body:
        if isinstance(op, Looping) and not loop_memory.is_in_place(op, phases):
            with ir.InsertionPoint(op), op.location:
                op.operands[len(op.operands) - 1] = _copy_for(op, phases)
    erase_dead_ops(graph)
    loops.sort_by_phase(graph)


def _scan_what_is_indexed_by_the_step(graph: func.FuncOp) -> None:
    """A row needs no launch, which a gather before a product would."""
    body = modules.body(graph)
    phases = loops.Phases(body)
    for op in (op for op in body if isinstance(op, ops.Gather)):
        x, counter = op.input, views.storage(op.operands[1]).owner
        is_counter = isinstance(counter, ops.Row) and isinstance(counter.input.owner, ops.Iota)
        if not is_counter or shape_of(counter.result) or layout_of(op.operands[1]).size != 1:
            continue
        is_before = phases.of_value(x) < phases.of(counter) and not dtypes.is_narrow(dtype_of(x))
        if is_before and known(counter.steps <= shape_of(x)[op.axis]):
            g, others = BuilderAt(op), (axis for axis in range(len(shape_of(x))) if axis != op.axis)
            row = build(g, ops.Row, g.transpose(x, (op.axis, *others))[: counter.steps], loop=counter.loop)
            with building(g):
                same = conform(value_of(g.reshape(row, shape_of(op.result))), op.result.type)
            op.result.replace_all_uses_with(same)


def _copy_states_for_products(graph: func.FuncOp) -> None:
    """A state that only products read can be narrowed, while the original keeps all its bits."""
    states = [op for op in modules.body(graph) if isinstance(op, ops.State)]
    numbers = itertools.count(1 + max((state.number for state in states), default=0))
    for state in states:
        carry = loops.carry_of(state)
        reads = [read for read in views.readers(state.result) if read != (carry, 0)]
        factors = [read for read in reads if ops.is_factor(*read)]
        has_other_uses = len(factors) < len(reads) or next(carry.result.uses, None) is not None
        if factors and has_other_uses and dtype_of(state.result) == dtypes.F32:
            with ir.InsertionPoint(state):
                twin = state.rebuild([state.input], number=next(numbers))
            with ir.InsertionPoint(carry):
                carry.rebuild([twin, carry.operands[1]])
            for product, at in factors:
                with ir.InsertionPoint(product):
                    product.operands[at] = views.replay(views.trace(product.operands[at])[1], twin)


def _copy_for(op: Looping, phases: loops.Phases) -> ir.Value:
    value = op.operands[-1]
    if isinstance(op, ops.State):
        # Several layers' first states are often slices of one tensor of zeros, which need not be stored.
        value = views.before_copy(value) or value
    if isinstance(op, ops.Row):
        row = TensorType.dense(dtype_of(value), shape_of(value)[1:])
        return ops.Contiguous.build(value, layout=ops.stacked(row, op.steps).layout, remark=_REMARK)
    if not isinstance(op, ops.State) and phases.of_value(value) != phases.of(op):
        # It is the same in every step, but each step must store it.
        once = ops.Contiguous.build(value, remark=_REMARK)
        value = ops.Row.build(ops.Broadcast.build(once, shape=(op.steps, *shape_of(value))), loop=op.loop)
    return ops.Contiguous.build(value, remark=_REMARK)
