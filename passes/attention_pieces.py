"""The ops between an attention's two matmuls, as a model spells them out."""

from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from stridewise.dialects import module as modules
from stridewise.dialects import ops, score_functions, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, matrix_transpose
from stridewise.dialects.op import SPARE_OPERANDS, Compute, Pointwise
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.support import dtypes

# Quantising and dequantising a score takes nine.
_MOST_SCORE_OPS = 48


def ops_behind(last: Compute) -> list[Compute]:
    """An op, the pointwise ops and concats that lead to it, and what they start from. Nearest first."""
    found: list[Compute] = [last]
    for op in found:
        if (op is last or isinstance(op, Pointwise | ops.Concat)) and len(found) < 2 * _MOST_SCORE_OPS:
            producers = dict.fromkeys(views.storage(operand).owner for operand in op.operands)
            found += [each for each in producers if isinstance(each, Compute) and each not in found]
    return found


def ops_between(first: Compute, last: Compute) -> list[Compute] | None:
    """All that depends on the first, if it is pointwise, keeps rows whole, and ends in the last."""
    found: list[Compute] = [first]
    for op in found:
        for reader, position in views.readers(op.result) if op != last else ():
            is_between = isinstance(reader, Pointwise) and not isinstance(reader, ops.Check)
            if not (is_between or (reader, position) == (last, 0)):
                return None
            if not keeps_rows(reader.operands[position]) or len(found) > _MOST_SCORE_OPS:
                return None
            found += [reader] if reader not in found else []
    return modules.in_program_order(found) if last in found else None


def keeps_rows(value: ir.Value) -> bool:
    """Whether the views behind a value only regroup its rows."""
    base, chain = views.trace(value)
    return all(map(views.only_reshapes, chain)) and shape_of(base)[-1:] == shape_of(value)[-1:]


def on_elements(
    pointwise: Sequence[Compute], given: dict[ir.Value, ir.Value]
) -> Callable[[ir.Value], ir.Value]:
    """Builds the ops on single elements, and gives the way to find any of their values among those."""
    elements = dict(given)

    def element(x: ir.Value) -> ir.Value:
        if (number := views.uniform_constant(x)) is not None and x not in elements:
            elements[x] = ops.Constant.of(number, dtype_of(x))
        return elements[x if x in elements else views.storage(x)]

    for op in pointwise:
        operands = list(map(element, op.operands))
        elements[op.result] = (
            operands[0] if isinstance(op, ops.Contiguous) else op.build(*operands, **op.parameters)
        )
    return element


def fused_attention(
    g: BuilderAt,
    scoring: Sequence[Compute],
    mix: ops.Matmul,
    factors: Sequence[Tensor],
    scale: float | None = None,
    **options: Any,
) -> Tensor | None:
    """`scoring` goes from a matmul to the softmax. With `scale`, the factors are centred codes."""
    product, *pointwise, softmax = scoring
    read = (x for op in scoring[1:] for x in op.operands if views.storage(x).owner not in scoring)
    operands = [x for x in dict.fromkeys(read) if views.uniform_constant(x) is None]
    matrix = shape_of(product.result)[-2:]
    if len(operands) > SPARE_OPERANDS or any(shape_of(x)[-2:] != matrix for x in (*operands, mix.input)):
        return None

    def score(first: ir.Value, *others: ir.Value) -> list[ir.Value]:
        if scale is not None and dtype_of(product.result) != dtypes.F32:
            first = ops.Cast.build(first, dtype=dtype_of(product.result))
        elif scale is not None:
            first = ops.Binary.build(first, ops.Constant.of(scale, dtypes.F32), kind="multiply")
        element = on_elements(pointwise, dict(zip([product.result, *operands], [first, *others])))
        return list(map(element, softmax.operands))

    types = dtype_of(product.result) if scale is None else dtypes.F32, *map(dtype_of, operands)
    options |= {flag: getattr(softmax, flag) for flag in ("masked_to_zero", "nan_to_zero")}
    (q, k, v), name = factors, score_functions.define(types, score)
    k, others = matrix_transpose(k), (Tensor(g, x) for x in operands)
    return g.reshape(build(g, ops.Attention, q, k, v, *others, score=name, **options), shape_of(mix.result))
