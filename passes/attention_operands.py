"""Rewrites an attention's scales and masks into the forms that its kernel loads cheaply."""

import itertools
import math

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import folding, ops, score_functions, views
from stridewise.dialects import module as modules
from stridewise.dialects.op import Op, Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.analysis.rescaling import is_rescaling
from stridewise.passes.mark_rounding import rounded_values
from stridewise.support import dtypes, sizes

# A scale further from 1 than this may be what keeps its operand in range.
_LEAST_SCALE = 1 / 64
_MOST_OPS_AFTER_A_PROJECTION = 4
_MOST_OPS_OF_A_MASK = 16


def simplify_attention_operands(graph: func.FuncOp) -> None:
    attentions = [op for op in modules.body(graph) if isinstance(op, ops.Attention)]
    constants = compile_time_values(graph) if attentions else set()
    known: dict[ir.Value, np.ndarray] = {}
    for op in (op for op in attentions if op.result not in constants):
        with ir.InsertionPoint(op), op.location:
            _scale_scores_instead(op)
            loaded: set[ir.Value] = set()
            for position, mask in list(enumerate(op.operands))[
                op.FACTORS : len(op.operands) - len(op.key_ranges)
            ]:
                op.operands[position] = _shrunk(mask, known) if mask in constants else _own(op, mask, loaded)


def _scale_scores_instead(attention: ops.Attention) -> None:
    """Moves constant scales of Q and K, which exporters apply apart, into the score function.

    Q and K then load as they are. Fused scores stay in f32, so they cannot overflow on the way.
    """
    function = attention.score_function
    first = function.arguments[0]
    # On the way to a jump, such as a comparison, 16-bit scores are rounded after all.
    if dtype_of(first) != dtypes.F32 and first in rounded_values(function, ()):
        return
    scales = []
    for position in (0, 1):
        base, chain = views.trace(attention.operands[position])
        is_product = isinstance(base.owner, ops.Binary) and base.owner.kind == "multiply"
        for x, factor in itertools.permutations(base.owner.operands) if is_product else ():
            # `precision` would round the unscaled operand. A projection's result it narrows in any case.
            may_move = dtype_of(x) != dtypes.F32 or _is_projection(x)
            number = views.uniform_constant(factor) or 0
            if may_move and _LEAST_SCALE < number < 1 / _LEAST_SCALE and views.derive(chain, layout_of(x)):
                attention.operands[position] = views.replay(chain, x)
                scales.append(number)
                break

    def score(product: ir.Value, *elements: ir.Value) -> list[ir.Value]:
        # A 16-bit constant could not hold the product of two scales.
        for scale in [math.prod(scales)] if dtype_of(product) == dtypes.F32 else scales:
            product = ops.Binary.build(product, ops.Constant.of(scale, dtype_of(product)), kind="multiply")
        return score_functions.apply(function, [product, *elements])

    if scales:
        name = score_functions.define(map(dtype_of, function.arguments), score)
        attention.attributes["score"] = ir.FlatSymbolRefAttr.get(name)


def _is_projection(value: ir.Value, depth: int = _MOST_OPS_AFTER_A_PROJECTION) -> bool:
    """Perhaps with a bias, a norm or a rotary embedding after it."""
    op = views.storage(value).owner
    if isinstance(op, ops.Contiguous):
        return _is_projection(op.input, depth)
    if isinstance(op, ops.Binary) and op.kind in ("add", "subtract", "multiply") and depth:
        return any(_is_projection(operand, depth - 1) for operand in op.operands)
    return isinstance(op, ops.Contraction | ops.Layernorm) or is_rescaling(op)


def _shrunk(constant: ir.Value, known: dict[ir.Value, np.ndarray]) -> ir.Value:
    """Exporters spell out a mask even where it hides nothing, or hides the same keys from every query."""
    mask = folding.cheap_value(constant, known)
    if mask is None or layout_of(constant).span <= 1:
        return constant
    repeated = layout_of(constant).repeated_axes
    mask = mask[tuple(slice(1 if axis in repeated else None) for axis in range(mask.ndim))]
    stored = mask.size
    for axis in range(mask.ndim):
        first = mask.take([0], axis)
        mask = first if np.all(mask == first) else mask
    if mask.size == stored:
        return constant
    return ops.Broadcast.build(ops.Constant.of(mask, mask.dtype), shape=shape_of(constant))


def _is_smaller(size: int, matrix: int) -> bool:
    """Where they change, whether it grows more slowly."""
    return sizes.usual(size) < matrix if sizes.is_fixed(matrix) else sizes.quotient(size, matrix) is None


def _bytes(value: ir.Value) -> int:
    return sizes.usual(layout_of(value).span) * dtype_of(value).itemsize


def _own(attention: ops.Attention, mask: ir.Value, loaded: set[ir.Value]) -> ir.Value:
    """A copy of the ops that build a mask from tensors that are smaller, or `loaded` anyway.

    The copy then fuses into the attention, where a mask shared between layers would be stored at full size.
    """
    matrix = math.prod(attention.scores_shape[-2:])
    recipe: list[Op] = []
    values, spare_bytes = [mask], _bytes(views.storage(mask))
    for value in values:
        op, base = value.owner, views.storage(value)
        if (
            _is_smaller(layout_of(base).size, matrix)
            or base in loaded
            or (isinstance(op, Op) and op in recipe)
        ):
            continue
        if not isinstance(op, View | Pointwise) and (spare_bytes := spare_bytes - _bytes(base)) > 0:
            # Booleans, say, are cheaper to load than the numbers that are made of them.
            continue
        if not isinstance(op, View | Pointwise) or len(recipe) == _MOST_OPS_OF_A_MASK:
            loaded.add(views.storage(mask))
            return mask
        recipe.append(op)
        values += op.operands
    copies: dict[ir.Value, ir.Value] = {}
    for step in modules.in_program_order(recipe):
        copies[step.result] = step.rebuild([copies.get(x, x) for x in step.operands])
    return copies.get(mask, mask)
