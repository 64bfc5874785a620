"""An update launches nothing: its rows are stored in place, by a copy that mostly fuses away."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, state

_REMARK = "it stores the rows of an update in their buffer"


def place_updates(graph: func.FuncOp) -> None:
    for op in modules.body(graph):
        if isinstance(op, ops.Update) and not state.is_in_place(op):
            with ir.InsertionPoint(op), op.location:
                layout = state.layout_of_rows(op)
                op.operands[1] = ops.Contiguous.build(op.operands[1], layout=layout, remark=_REMARK)
