"""State: an input that is updated in place. That launches nothing, since a kernel stores the rows there."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops, memory_plan, ops
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.locations import blame
from stridewise.dialects.op import Compute, require
from stridewise.dialects.tensor_type import layout_of, shape_of


def layout_of_rows(update: ops.Update) -> Layout:
    """As they lie in the buffer."""
    return Layout(shape_of(update.operands[1]), layout_of(update.input).strides)


def is_in_place(update: ops.Update) -> bool:
    """Whether whatever computes the rows can store them straight into the buffer."""
    rows = update.operands[1]
    is_stored = isinstance(rows.owner, Compute | func.CallOp) and len(list(rows.uses)) == 1
    is_whole = not isinstance(rows.owner, ops.Size) and not getattr(rows.owner, "in_place", False)
    return is_stored and is_whole and layout_of(rows).matches(layout_of_rows(update))


def verify(function: func.FuncOp) -> None:
    """Nothing else reads the old value, so it is dead whichever order the launches take."""
    body = modules.body(function)
    if not (updates := [op for op in body if isinstance(op, ops.Update)]):
        return
    phases, is_graph = loops.Phases(body), function in modules.graphs(function.operation.parent)
    for op in updates:
        with blame(op.location):
            require(
                is_graph and isinstance(op.input, ir.BlockArgument), "only a graph's input can be updated"
            )
            require(len(list(op.input.uses)) == 1, "an input that is updated can be read only afterwards")
            require(not loops.repeats(phases.of(op)), "a loop's step cannot update an input")
            is_planned = memory_plan.ARENA_BYTES in function.attributes
            require(
                not is_planned or is_in_place(op), "with a memory plan, an update's rows must need no copy"
            )
