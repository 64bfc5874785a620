"""Exporters write a group norm as a norm of (batch, group, the rest), which is no view of channels-last."""

import math
from typing import Any

from mlir import ir

from stridewise.dialects import ops
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import value_of
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import Op, Pointwise
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.passes.rewrite import pattern
from stridewise.support import sizes


@pattern(ops.Reshape)
def unflatten_norm(outer: ops.Reshape) -> ir.Value | None:
    """Between two reshapes, a norm and the pointwise ops around it can keep the axes that were merged."""
    chain, flat = _chain_behind(outer.input), shape_of(outer.input)
    norms = [op for op in chain if isinstance(op, ops.Layernorm)]
    if len(norms) != 1 or norms[0].axes != (len(flat) - 1,):
        return None
    inner = chain[0].input.owner
    row = _row_axes(shape_of(inner.input), math.prod(flat[:-1])) if isinstance(inner, ops.Reshape) else ()
    if sum(size != 1 for size in row) < 2 or math.prod(row) != flat[-1]:
        return None
    g, shape = BuilderAt(outer), (*flat[:-1], *row)
    # A copy that the merging called for would pass its layout on.
    copy = inner.input.owner
    x = value_of(g.reshape(copy.input if isinstance(copy, ops.Contiguous) else inner.input, shape))
    for op in chain:
        changes: dict[str, Any] = {"axes": tuple(range(len(flat) - 1, len(shape)))} if op in norms else {}
        others = [value_of(g.reshape(operand, shape)) for operand in list(op.operands)[1:]]
        with op.location:
            x = op.build(x, *others, **op.parameters | changes)
    return value_of(g.layout_like(g.reshape(x, outer.shape), outer.result))


def _chain_behind(value: ir.Value) -> list[Op]:
    """The ops that lead to a value through their first operands, and to nothing else, in order."""
    chain = []
    while isinstance(op := value.owner, Pointwise | ops.Layernorm) and len(list(value.uses)) == 1:
        if not all(layout_of(x).strides[-1:] == (0,) for x in list(op.operands)[1:]):
            break
        chain.append(op)
        value = op.input
    return chain[::-1]


def _row_axes(shape: Shape, rows: sizes.Int) -> Shape:
    """What is left of a shape once its first axes have numbered the rows."""
    for axis in range(len(shape)):
        if rows != 0 and (rest := sizes.quotient(math.prod(shape[: axis + 1]), rows)) is not None:
            return (rest, *shape[axis + 1 :])
    return ()
