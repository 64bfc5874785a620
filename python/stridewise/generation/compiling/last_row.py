"""The last position's logits alone. What leads only to them is then computed for one row."""

import math
from collections.abc import Collection, Sequence

from mlir import ir

from stridewise.dialects import ops, views
from stridewise.dialects.building.assumptions import stretch
from stridewise.dialects.building.builder import Builder, BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.op import Op, Pointwise
from stridewise.dialects.tensor_type import shape_of
from stridewise.support.graphs import postorder
from stridewise.support.sizes import is_fixed

# A value, and the axis along which its last row is wanted. With None, all of it is.
_Wanted = tuple[ir.Value, int | None]


def last_row(g: Builder, x: Tensor, axis: int, others: Collection[Tensor]) -> Tensor:
    """Whatever the `others` need is computed whole anyway, and so is sliced."""
    whole: set[ir.Value] = set()
    for other in others:
        whole.update(views.unknown_behind(value_of(other), whole))

    def operands(wanted: _Wanted) -> list[_Wanted]:
        value, along = wanted
        if along is None or value in whole or not isinstance(value.owner, Op):
            return []
        return list(zip(value.owner.operands, _operand_axes(value.owner, along)))

    rows: dict[_Wanted, ir.Value] = {}
    root: _Wanted = value_of(x), axis
    end = value_of(x).owner.operation.block.operations[-1]
    for wanted in postorder([root], operands):
        value, along = wanted
        if along is None:
            rows[wanted] = value
        elif given := [rows[each] for each in operands(wanted)]:
            rows[wanted] = _for_one_row(BuilderAt(end, value.location), value.owner, along, given)
        else:
            at, size = BuilderAt(end, value.location), shape_of(value)[along]
            rows[wanted] = value_of(stretch(at, Tensor(at, value), along, size - 1, size))
    return Tensor(g, rows[root])


def _operand_axes(op: Op, axis: int) -> Sequence[int | None]:
    """For each operand, the axis that a row of the result comes from. Nothing if it takes several rows."""
    shape, source = shape_of(op.result), shape_of(op.input) if op.operands else ()
    same = [axis] * len(op.operands)
    match op:
        case Pointwise():
            return same
        case ops.RowOp() if axis not in op.axes:
            return same
        case ops.Concat() if axis != op.axis:
            return same
        case ops.Slice() if (op.starts[axis], op.steps[axis], shape[axis]) == (0, 1, source[axis]):
            return same
        # Not attention's products, which are recognised only together.
        case ops.Matmul() if axis == len(shape) - 2 and is_fixed(shape_of(op.operands[1])):
            return [axis, None]
        case ops.Transpose():
            return [op.permutation[axis]]
        case ops.Broadcast():
            own = axis - len(shape) + len(source)
            return [own if own >= 0 and source[own] == shape[axis] else None]
        case ops.Reshape():
            alike = (n for n, size in enumerate(source) if size == shape[axis])
            return [n for n in alike if math.prod(source[:n]) == math.prod(shape[:axis])][:1]
    return []


def _for_one_row(g: Builder, op: Op, axis: int, operands: list[ir.Value]) -> ir.Value:
    shape = tuple(1 if n == axis else size for n, size in enumerate(shape_of(op.result)))
    given = [Tensor(g, x) for x in operands]
    if isinstance(op, ops.Reshape):
        return value_of(g.reshape(given[0], shape))
    changes = {"shape": shape} if "shape" in op.parameters else {}
    return value_of(build(g, type(op), *given, **op.parameters | changes))
