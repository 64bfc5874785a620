"""Finds attention between codes, whose weights are quantised too.

Codes less their zero point are exact in f16, and their sums of products in f32.
"""

import numpy as np
from mlir import ir

from stridewise.dialects import interpreter, ops, score_functions, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.dialects.op import Compute, Pointwise
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.quantizers import Grid, as_quantized
from stridewise.passes.analysis.terms import Viewed
from stridewise.passes.attention_pieces import (
    fused_attention,
    on_elements,
    ops_behind,
    ops_between,
)
from stridewise.passes.decompose_attention import fits_a_kernel
from stridewise.support import dtypes


def raise_quantized(mix: ops.Matmul) -> ir.Value | None:
    weights, values = map(_on_a_grid, mix.operands)
    if not (weights and values and _is_read_as_float(mix)):
        return None
    behind = ops_behind(op) if isinstance(op := weights[0].value.owner, Pointwise) else []
    softmax = next((op for op in behind if isinstance(op, ops.Softmax)), None)
    weighing = softmax and ops_between(softmax, mix)
    if not (softmax and weighing) or softmax.axes != (len(shape_of(softmax.result)) - 1,):
        return None
    others = (x for op in weighing[1:-1] for x in op.operands if views.storage(x).owner not in weighing)
    if any(views.uniform_constant(x) is None for x in others):
        return None
    for product in (op for op in ops_behind(softmax) if isinstance(op, ops.Matmul)):
        queries, keys = map(_on_a_grid, product.operands)
        if not (queries and keys and (scoring := ops_between(product, softmax))):
            continue
        g = BuilderAt(mix, ir.Location.fused([op.location for op in (*scoring, mix)]))
        q, k, v = (_centred(g, *factor) for factor in (queries, keys, values))
        if not fits_a_kernel(*map(value_of, (q, v, k)), softmax.result):
            return None
        if (weigh := _weight_function(weighing, *weights)) is None:
            return None
        scale = queries[1].scale * keys[1].scale
        mixed = fused_attention(g, scoring, mix, (q, k, v), scale=scale, weigh=weigh, dtype=dtypes.F32)
        if mixed is None:
            return None
        result = g.cast(mixed * (weights[1].scale * values[1].scale), mix.dtype)
        return value_of(g.layout_like(result, mix.result))
    return None


def _on_a_grid(factor: ir.Value) -> tuple[Viewed, Grid] | None:
    found = as_quantized(factor, ()) if dtype_of(factor) in (dtypes.F32, dtypes.I32) else None
    if not (found and found.grid) or (found.scale and dtype_of(factor) == dtypes.I32):
        return None
    return None if layout_of(factor).is_empty else (found.codes, found.grid)


def _is_read_as_float(mix: ops.Matmul) -> bool:
    """A long sum of integers is exact only to the last bit of an f32."""
    readers = (op for op, _ in views.readers(mix.result))
    return mix.dtype == dtypes.F32 or all(
        isinstance(op, ops.Cast) and op.dtype == dtypes.F32 for op in readers
    )


def _centred(g: BuilderAt, codes: Viewed, grid: Grid) -> Tensor:
    wide = g.cast(codes.value, dtypes.F32)
    centred = g.cast(wide - grid.zero if grid.zero else wide, dtypes.F16)
    return Viewed(value_of(centred), codes.views).build(g)


def _weight_function(weighing: list[Compute], codes: Viewed, grid: Grid) -> str | None:
    """From a weight to its centred code. None unless that of 0 is 0, as a key that is skipped needs."""
    softmax, *later = weighing[: weighing.index(codes.value.owner) + 1]

    def weigh(weight: ir.Value) -> list[ir.Value]:
        element = on_elements(later, {softmax.result: weight})
        wide = ops.Cast.build(element(codes.value), dtype=dtypes.F32)
        return [ops.Binary.build(wide, ops.Constant.of(grid.zero, dtypes.F32), kind="subtract")]

    if dtype_of(softmax.result) != dtypes.F32:
        return None
    name = score_functions.define([dtypes.F32], weigh)
    function = ir.SymbolTable(softmax.operation.parent.parent)[name]
    return None if interpreter.interpret(function, [np.zeros((), np.float32)])[0] else name
