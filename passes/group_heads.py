"""Models repeat keys and values for each head that shares them. An attention can share them itself."""

import math

from mlir import ir

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, matrix_transpose, value_of
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.support.sizes import is_fixed

_MOST_OPS_UNDONE = 12


def group_heads(op: ops.Attention) -> ir.Value | None:
    """Its heads then read each tile together."""
    found = [_back_to_repeats(x) for x in list(op.operands)[1 : op.FACTORS]]
    if not any(found):
        return None
    g, operands = BuilderAt(op), list(op.operands)
    for position, each in enumerate(found, 1):
        if each:
            operands[position] = value_of(_without_repeats(g, *each))
    with ir.InsertionPoint(op):
        return op.rebuild(operands)


def _back_to_repeats(value: ir.Value) -> tuple[ir.Value, list[ir.OpView]] | None:
    """A value whose consecutive matrices repeat, and the ops that lead on from it, matrix by matrix."""
    later: list[ir.OpView] = []
    while not _repeated_heads(value):
        op = value.owner
        if len(later) == _MOST_OPS_UNDONE or not _keeps_matrices_apart(op):
            return None
        later.insert(0, op)
        value = op.input
    return value, later


def _keeps_matrices_apart(op: ir.OpView) -> bool:
    match op:
        case ops.Contiguous() | ops.Cast():
            return True
        case ops.Reshape():
            return len(op.shape) > 2 and shape_of(op.input)[-2:] == op.shape[-2:]
        case ops.Transpose():
            *batch, rows, columns = range(len(op.permutation))
            return op.permutation == (*batch, columns, rows)
        case ops.Binary():
            return op.kind == "multiply" and views.uniform_constant(op.operands[1]) is not None
    return False


def _repeated_heads(value: ir.Value) -> list[int]:
    """The innermost batch axes, as far as they repeat."""
    layout, axes = layout_of(value), []
    for axis in reversed(range(layout.rank - 2)):
        if layout.shape[axis] != 1 and not (axis in layout.repeated_axes and is_fixed(layout.shape[axis])):
            break
        axes.append(axis)
    return axes if math.prod(layout.shape[axis] for axis in axes) > 1 else []


def _without_repeats(g: BuilderAt, value: ir.Value, later: list[ir.OpView]) -> Tensor:
    axes = _repeated_heads(value)
    x = Tensor(g, value)[tuple(slice(1 if axis in axes else None) for axis in range(max(axes) + 1))]
    for op in later:
        if isinstance(op, ops.Transpose):
            x = matrix_transpose(x)
        elif isinstance(op, ops.Cast):
            x = build(g, ops.Cast, x, **op.parameters)
        elif isinstance(op, ops.Binary):
            x *= g.constant(views.uniform_constant(op.operands[1]), x.dtype)
    return x
