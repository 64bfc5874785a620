"""Puts weights side by side. Quantised ones are joined as codes, zeros and scales, and decoded as one."""

import math
from collections.abc import Container, Sequence

from mlir import ir

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import Builder
from stridewise.dialects.building.tensor import Tensor, build, building
from stridewise.dialects.layout import Shape, inverse, regrouped
from stridewise.dialects.op import Op, Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of

_SMALLEST_BLOCK = 8


def join_columns(
    g: Builder, values: Sequence[ir.Value], decoded: Container[ir.Value], *, interleaved: bool
) -> Tensor | None:
    """Along the last axis. None if they are decoded in different ways."""
    elements = sum(math.prod(shape_of(x)[-2:]) for x in values)

    def joined(parts: Sequence[ir.Value], axis: int) -> Tensor | None:
        if len({shape_of(x)[:axis] + shape_of(x)[axis + 1 :] for x in parts}) > 1:
            return None
        if not any(x in decoded for x in parts):
            return concatenated(g, parts, axis, interleaved)
        owners = [x.owner for x in parts]
        inner = {_operand_axis(op, axis) for op in owners} if _are_alike(owners) else {None}
        if len(inner) > 1 or (operand_axis := inner.pop()) is None:
            # Small scales and zeros may have been folded. Choosing among those as they load costs little.
            is_for_blocks = _SMALLEST_BLOCK * sum(layout_of(x).span for x in parts) <= elements
            return concatenated(g, parts, axis, interleaved) if is_for_blocks else None
        op, shape = owners[0], _joined_shape(parts, axis)
        operands = [
            x
            for same in zip(*(each.operands for each in owners))
            if (x := joined(same, operand_axis)) is not None
        ]
        if len(operands) < len(op.operands):
            return None
        if isinstance(op, ops.Reshape):
            return g.reshape(operands[0], shape)
        parameters = {name: shape if name == "shape" else value for name, value in op.parameters.items()}
        return build(g, type(op), *operands, **parameters)

    return joined(values, len(shape_of(values[0])) - 1)


def _joined_shape(parts: Sequence[ir.Value], axis: int) -> Shape:
    shape = shape_of(parts[0])
    return (*shape[:axis], sum(shape_of(x)[axis] for x in parts), *shape[axis + 1 :])


def _are_alike(owners: Sequence[Op]) -> bool:
    def kind(op: Op) -> object:
        parameters = {name: value for name, value in op.parameters.items() if name not in ("shape", "remark")}
        return type(op), parameters, [(dtype_of(x), len(shape_of(x))) for x in op.operands]

    return all(isinstance(op, Pointwise | View) and kind(op) == kind(owners[0]) for op in owners)


def _operand_axis(op: Op, axis: int) -> int | None:
    """The axis of its operands that an op leaves as this one of its result."""
    if isinstance(op, Pointwise):
        return axis
    if isinstance(op, ops.Transpose):
        return op.permutation[axis]
    if isinstance(op, ops.Slice) and op.steps[axis] != 1:
        return None
    old, new = shape_of(op.input), shape_of(op.result)
    if isinstance(op, ops.Reshape):
        runs = [a for a, b in regrouped(old, new) if b.start <= axis < b.stop]
        candidates = [n for a in runs for n in range(a.start, a.stop) if old[n] == math.prod(old[a])]
    else:
        candidates = [axis - len(new) + len(old)]
    return next((n for n in candidates if n >= 0 and old[n] == new[axis]), None)


def concatenated(g: Builder, values: Sequence[ir.Value], axis: int, interleaved: bool) -> Tensor:
    """Without spelling out the broadcasts that they share."""
    shape, numbers = _joined_shape(values, axis), {views.uniform_constant(x) for x in values}
    if len(numbers) == 1 and (number := numbers.pop()):
        return g.broadcast(g.constant(number, dtype_of(values[0])), shape)
    repeated = set.intersection(*(set(layout_of(value).repeated_axes) for value in values))
    with building(g):
        once = [views.without_repeats(value, sorted(repeated - {axis})) for value in values]
    if not interleaved:
        return g.broadcast(g.concat(once, axis), shape)
    # Columns go first, so that each is copied in one run, and ends up as a kernel wants it.
    order = sorted(range(len(shape)), key=lambda each: each != axis)
    turns = g.concat([g.transpose(x, order)[:, None] for x in once], 1)
    return g.broadcast(g.transpose(g.reshape(turns, (shape[axis], *turns.shape[2:])), inverse(order)), shape)
