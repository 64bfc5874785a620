"""One workgroup owns a row, so a few long rows would leave most of the chip idle. They take two steps."""

import math
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops
from stridewise.dialects.building.builder import Builder, BuilderAt
from stridewise.dialects.building.tensor import Tensor, value_of, widened
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.op import Compute, Op
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of, type_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.rewrite import Pattern, apply_patterns
from stridewise.support.sizes import Int, divisor, usual
from stridewise.support.strided import moves

# How much of one row a workgroup loads at a time, where the row lies along memory and where across it.
_STEP_ALONG, _STEP_ACROSS = 2048, 16
_ROWS_IN_A_WORKGROUP_ACROSS = 16
# A thread's loads wait for each other, and this many take longer than the launches that splitting adds.
_MOST_STEPS = {ops.Reduce: 64, ops.Layernorm: 256}
_WORKGROUPS_THAT_FILL_A_CHIP = 256
_FEWEST_PIECES = 8


@dataclass(frozen=True)
class _Split:
    """The operand's shape with one axis cut in two, and the axes that each step combines."""

    shape: Shape
    within_pieces: Shape
    between_pieces: Shape


def split_long_rows(graph: func.FuncOp) -> None:
    """Has reductions and instance norms of a few long rows combine pieces of each row, then the pieces."""
    constants = compile_time_values(graph)

    def split_row(op: ops.RowOp) -> ir.Value | None:
        eligible = isinstance(op, ops.Reduce) or _normalizes_feature_maps(op)
        split = _choose_split(op) if eligible and op.result not in constants else None
        if split is None:
            return None
        g = _InOperandOrder(op)
        x = widened(g.reshape(op.input, split.shape))
        if isinstance(op, ops.Layernorm):
            whole = _normalize(g, op, x, split)
        else:
            pieces = g.reduce(op.kind, x, split.within_pieces, keepdims=True)
            whole = g.reduce(op.kind, pieces, split.between_pieces, keepdims=True)
        whole = g.cast(g.reshape(whole, shape_of(op.result)), dtype_of(op.result))
        return value_of(g.layout_like(whole, op.result))

    apply_patterns(graph, [Pattern(ops.RowOp, split_row)])


def _normalizes_feature_maps(op: ops.RowOp) -> bool:
    """An instance or group norm. A layernorm stays in one kernel with its neighbours, whatever its length."""
    return isinstance(op, ops.Layernorm) and min(op.axes, default=0) >= 2 and moves(shape_of(op.input)[1])


def _choose_split(op: ops.RowOp) -> _Split | None:
    layout = layout_of(op.input)
    length = usual(math.prod(layout.shape[axis] for axis in op.axes))
    rows = usual(layout.size) // max(length, 1)
    along = rows == 1 or layout.order[-1] in op.axes
    step = _STEP_ALONG if along else _STEP_ACROSS
    workgroups = rows if along else rows // _ROWS_IN_A_WORKGROUP_ACROSS
    if not rows or length < step * _MOST_STEPS[type(op)] or workgroups >= _WORKGROUPS_THAT_FILL_A_CHIP:
        return None
    # Pieces are runs of the row as it is stored. Across memory, both steps are equally slow for a length.
    wanted = length / (4 * step) if along else math.sqrt(length)
    axes = [axis for axis in layout.order if axis in op.axes]
    choices = [
        (usual(math.prod(layout.shape[axis] for axis in axes[:n]) * outer), n, outer)
        for n, cut in enumerate(axes)
        for outer in _divisors(layout.shape[cut])
    ]
    pieces, n, outer = min(choices, key=lambda choice: abs(math.log(choice[0] / wanted)))
    if not _FEWEST_PIECES <= pieces <= length // _FEWEST_PIECES:
        return None
    cut = axes[n]
    between, within = ([axis + (axis > cut) for axis in part] for part in (axes[:n], axes[n + 1 :]))
    shape = (*layout.shape[:cut], outer, layout.shape[cut] // outer, *layout.shape[cut + 1 :])
    return _Split(shape, tuple(sorted([cut + 1, *within])), tuple(sorted([cut, *between])))


def _divisors(number: Int) -> list[Int]:
    whole = divisor(number)
    small = [each for each in range(1, math.isqrt(whole) + 1) if whole % each == 0]
    return small + [number // each for each in small]


def _normalize(g: Builder, op: ops.Layernorm, x: Tensor, split: _Split) -> Tensor:
    """The variance is the mean of the pieces' variances plus the variance of their means."""
    # Each kernel widens for itself, so that no wide copy is stored.
    result = widened(Tensor(g, op.input))
    per_row = [1 if axis in op.axes else size for axis, size in enumerate(result.shape)]
    if op.centered:
        means = g.mean(x, split.within_pieces, keepdims=True)
        variances = g.mean(_square(x - means), split.within_pieces, keepdims=True)
        mean = g.mean(means, split.between_pieces, keepdims=True)
        variances += _square(means - mean)
        result -= g.reshape(mean, per_row)
    else:
        variances = g.mean(_square(x), split.within_pieces, keepdims=True)
    variance = g.mean(variances, split.between_pieces, keepdims=True)
    return result * g.reshape(1 / g.sqrt(variance + op.epsilon), per_row)


def _square(x: Tensor) -> Tensor:
    return x * x


class _InOperandOrder(BuilderAt):
    """Layouts have been chosen by now, so a result keeps its first operand's order of axes."""

    def _build(self, op: type[Op], *operands: Tensor, **parameters: Any) -> Tensor:
        if issubclass(op, Compute) and "layout" not in parameters:
            shape = op.infer(*(type_of(value_of(x)) for x in operands), **parameters).shape
            parameters["layout"] = Layout.dense(shape, layout_of(value_of(operands[0])).order)
        return super()._build(op, *operands, **parameters)
