"""What a score function does to a product: which masks it applies, and what is left where they keep a key."""

import math
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Op
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes
from stridewise.support.graphs import reachable


class Mask(NamedTuple):
    """A value of the score function that does not depend on the product: a condition, or an addend."""

    value: ir.Value
    # The score once it is applied.
    result: ir.Value
    # What it is where it leaves the score alone.
    keeping: bool | float
    # What a condition otherwise puts in the score's place, or adds to it.
    fill: float | None
    # What the score is multiplied by afterwards.
    later_scale: float

    @property
    def arguments(self) -> set[ir.Value]:
        return arguments_behind(self.value)


class ScoreForm(NamedTuple):
    masks: list[Mask]
    # Where all the masks keep a key, the score is the product times this. None if there is more to it.
    scale: float | None
    # From the score back to the product, or as far as the function was understood.
    path: list[ir.Value]


def score_form(function: func.FuncOp) -> ScoreForm:
    product = function.arguments[0]
    dependent = {product}
    for op in modules.body(function):
        dependent.update([] if dependent.isdisjoint(op.operands) else [op.result])
    masks, path, scale, is_rounded = [], [modules.returned(function)[0]], 1.0, False
    while path[-1] != product:
        op = path[-1].owner
        if isinstance(op, ops.Cast) and dtypes.is_float(dtype_of(op.input)):
            is_rounded |= not np.can_cast(dtype_of(op.input), op.dtype)
            path.append(op.input)
        elif split := _with_independent(op, dependent, "add"):
            masks.append(Mask(split[1], op.result, -0.0, None, scale))
            path.append(split[0])
        elif scaled := _scaled(op, dependent):
            scale *= scaled[1]
            path.append(scaled[0])
        elif chosen := _chosen(op, dependent):
            masks.append(Mask(op.input, op.result, chosen[0], chosen[1], scale))
            path.append(op.operands[1 if chosen[0] else 2])
        else:
            return ScoreForm(masks, None, path)
    return ScoreForm(masks, scale if 2.0**-64 < scale < 2.0**64 and not is_rounded else None, path)


def arguments_behind(value: ir.Value) -> set[ir.Value]:
    behind = reachable([value], lambda x: x.owner.operands if isinstance(x.owner, Op) else ())
    return {x for x in behind if not isinstance(x.owner, Op)}


def _with_independent(op: ir.OpView, dependent: set[ir.Value], kind: str) -> tuple[ir.Value, ir.Value] | None:
    """The operand that depends on the product, and the one that does not."""
    if not isinstance(op, ops.Binary) or op.kind != kind:
        return None
    a, b = op.operands
    pairs = [(a, b)] if kind == "divide" else [(a, b), (b, a)]
    return next(((x, y) for x, y in pairs if x in dependent and y not in dependent), None)


def _scaled(op: ir.OpView, dependent: set[ir.Value]) -> tuple[ir.Value, float] | None:
    for kind, power in (("multiply", 1), ("divide", -1)):
        split = _with_independent(op, dependent, kind)
        if split and 0 < (number := views.uniform_constant(split[1]) or 0) < math.inf:
            return split[0], float(number) ** power
    return None


def _chosen(op: ir.OpView, dependent: set[ir.Value]) -> tuple[bool, float] | None:
    """For a choice between the score and a fill, the condition that keeps the score, and the fill."""
    if not isinstance(op, ops.Where) or op.input in dependent:
        return None
    for keeping, (kept, other) in ((True, op.operands[1:]), (False, list(op.operands)[:0:-1])):
        if added := _with_independent(other.owner, dependent, "add"):
            fill = views.uniform_constant(added[1]) if added[0] == kept else None
        else:
            fill = views.uniform_constant(other)
        if kept in dependent and fill is not None:
            return keeping, fill
    return None
