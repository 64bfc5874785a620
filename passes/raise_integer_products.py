"""Products of quantised tensors become products of signed bytes, which the matrix cores sum exactly.

Along the summed axis the scales and zero points are constant, so they move out of the sum:

    Σ s(a - y) · t(b - z) = st · (Σ ab - z Σ a - y Σ (b - z))
"""

import functools
import math
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import Builder, BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.layout import Shape
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.quantizers import Quantized, as_quantized, unbroadcast
from stridewise.passes.cleanup import merge_duplicates
from stridewise.passes.rewrite import apply_patterns, pattern
from stridewise.support import dtypes, sizes

# A longer sum could wrap, where the floats that it replaces would not.
LONGEST_SAFE_SUM = (1 << 31) // 255**2


def raise_integer_products(graph: func.FuncOp) -> None:
    """Turns matmuls and convolutions of dequantised tensors into int8 or fp8 products."""
    if any(dtypes.is_code(dtype_of(x)) for op in graph.entry_block for x in op.operands):
        apply_patterns(graph, [multiply_codes])
        merge_duplicates(graph)


@pattern(ops.Matmul, ops.Conv)
def multiply_codes(op: ops.Contraction) -> ir.Value | None:
    rank, is_conv = len(shape_of(op.result)), isinstance(op, ops.Conv)
    # An image's zero point is also what it is padded with, so it must be one number.
    summed = (tuple(range(rank)), tuple(range(1, rank))) if is_conv else ((rank - 1,), (rank - 2,))
    if dtypes.is_e4m3(dtype_of(op.input)):
        return None
    depth = math.prod(shape_of(op.operands[1])[axis] for axis in summed[1])
    is_float = dtypes.computed_in(op.dtype) == dtypes.F32
    if not (is_float or op.dtype == dtypes.I32):
        return None
    a, b = map(as_quantized, op.operands, summed)
    if a is None or b is None or any(layout_of(operand).is_empty for operand in op.operands):
        return None
    g, wide = BuilderAt(op), dtypes.F32 if is_float else dtypes.I32
    if a.is_fp8 or b.is_fp8:
        if not is_float or dtype_of(a.codes.value) != dtype_of(b.codes.value):
            return None
        total = build(
            g,
            type(op),
            a.codes.build(g),
            b.codes.build(g),
            **op.parameters | {"precision": None, "dtype": wide},
        )
    elif is_float and not sizes.known(depth <= LONGEST_SAFE_SUM):
        return None
    else:
        total = g.cast(_convolve(g, op, a, b) if isinstance(op, ops.Conv) else _multiply(g, a, b), wide)
    scales = [] if a.scale is None else [unbroadcast(g, a.scale)]
    scales += [] if b.scale is None else [_per_column(g, op, unbroadcast(g, b.scale))]
    if scales:
        total *= functools.reduce(g.multiply, [g.cast(scale, wide) for scale in scales])
    return value_of(g.layout_like(g.cast(total, op.dtype), op.result))


def _multiply(g: Builder, a: Quantized, b: Quantized) -> Tensor:
    left, right = a.signed_codes(g), b.signed_codes(g)
    left_zero, right_zero = a.signed_zero(g), b.signed_zero(g)
    total, last = build(g, ops.Matmul, left, right, dtype=dtypes.I32), left.ndim - 1
    if right_zero is not None:
        total -= right_zero * _centred_sum(g, a, None, (last,))
    if left_zero is not None:
        total -= left_zero * _centred_sum(g, b, right_zero, (last - 1,))
    return total


def _convolve(g: Builder, op: ops.Conv, a: Quantized, b: Quantized) -> Tensor:
    x, weight, x_zero, weight_zero = a.signed_codes(g), b.signed_codes(g), a.signed_zero(g), b.signed_zero(g)
    sliding: dict[str, Any] = op.parameters | {"dtype": dtypes.I32, "precision": None}
    filters, *taps = weight.shape
    if x_zero is not None and any(op.low + op.high):
        x = g.pad(x, [(0, 0), (0, 0), *zip(op.low, op.high)], x_zero)
        sliding["low"] = sliding["high"] = (0,) * len(op.low)
    total = build(g, ops.Conv, x, weight, **sliding)
    if weight_zero is not None:
        windows = build(g, ops.Conv, x, g.broadcast(np.int8(1), (op.groups, *taps)), **sliding)
        if 1 < op.groups < filters:
            group_of_filter = np.arange(filters, dtype=np.int32) // (filters // op.groups)
            windows = g.gather(windows, group_of_filter, 1, checked=False)
        total -= _per_column(g, op, weight_zero) * windows
    if x_zero is not None:
        total -= x_zero * _per_column(g, op, _centred_sum(g, b, weight_zero, tuple(range(1, weight.ndim))))
    return total


def _per_column(g: Builder, op: ops.Contraction, x: Tensor) -> Tensor:
    """Lines up with the result what lines up with the second operand."""
    return x if isinstance(op, ops.Matmul) or not x.ndim else g.transpose(x, (1, 0, *range(2, x.ndim)))


def _centred_sum(g: Builder, x: Quantized, zero: Tensor | None, axes: Shape) -> Tensor:
    codes = value_of(x.signed_codes(g, dtypes.I32))
    codes = views.without_repeats(codes, [a for a in layout_of(codes).repeated_axes if a not in axes])
    total = g.sum(codes, axes, keepdims=True)
    return total if zero is None else total - zero * math.prod(shape_of(codes)[axis] for axis in axes)
