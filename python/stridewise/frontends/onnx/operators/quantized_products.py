"""Products of quantised tensors, written plainly in i32. `raise-integer-products` makes them int8."""

import math

import numpy as np

from stridewise.dialects.building.assumptions import shaped
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.quantization import (
    Quantization,
    Quantized,
    centred,
    dynamic_quantize,
    per_index,
    single,
    to_codes,
)
from stridewise.frontends.onnx.operators.windows.convolution import (
    ConvWindow,
    channels_back,
    channels_first,
    conv,
)
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.support import dtypes

_ROWS, _COLUMNS = -2, -1


@operator("MatMulInteger", "com.microsoft.MatMulInteger16", ranged=True)
def matmul_integer(
    g: Graph, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left, right = (
        centred(g, x, None if zero is None else _per_line(g, zero, x, axis), _summed_in(a, b))
        for x, zero, axis in ((a, a_zero, _ROWS), (b, b_zero, _COLUMNS))
    )
    return left @ right


@operator("QLinearMatMul", ranged=True)
def qlinear_matmul(g: Graph, a: Quantized, b: Quantized, y: Quantization, *, node: Node) -> Tensor:
    total = matmul_integer(g, a.codes, b.codes, a.zero, b.zero)
    return _requantized(g, total, _product_scale(g, a, b), y, a.codes.dtype, node)


@operator("com.microsoft.MatMulIntegerToFloat", ranged=True)
def matmul_integer_to_float(
    g: Graph,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scale = _product_scale(g, Quantized(a, a_scale), Quantized(b, b_scale))
    y = matmul_integer(g, a, b, a_zero, b_zero) * scale
    return g.cast(y if bias is None else y + bias, a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul", ranged=True)
def dynamic_quantize_matmul(
    g: Graph, a: Tensor, b: Quantized, bias: Tensor | None = None, *, node: Node
) -> Tensor:
    codes, scale, zero = dynamic_quantize(g, a, node=node)
    return matmul_integer_to_float(g, codes, b.codes, scale, b.scale, zero, b.zero, bias)


@operator("com.microsoft.QGemm", ranged=True)
def qgemm(
    g: Graph,
    a: Quantized,
    b: Quantized,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    node: Node,
) -> Tensor:
    left, right = a.codes, b.codes
    require(left.ndim == right.ndim == 2, f"factors of shapes {left.shape} and {right.shape} are no matrices")
    left, right = g.transpose(left) if transA else left, g.transpose(right) if transB else right
    total = matmul_integer(g, left, right, a.zero, b.zero)
    total = total if c is None else total + g.broadcast(c, total.shape)
    scale = _product_scale(g, Quantized(left, a.scale * alpha), Quantized(right, b.scale))
    if y_scale is None:
        return total * scale
    return _requantized(g, total, scale, Quantization(y_scale, y_zero), left.dtype, node)


@operator("ConvInteger", ranged=True)
def conv_integer(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    window: ConvWindow,
) -> Tensor:
    x = centred(g, x, None if x_zero is None else single(g, x_zero), dtypes.I32)
    weight = centred(
        g, weight, None if weight_zero is None else per_index(g, weight_zero, weight, 0), dtypes.I32
    )
    return conv(g, x, weight, window=window)


@operator("QLinearConv", "com.microsoft.QLinearConv", ranged=True)
def qlinear_conv(
    g: Graph,
    x: Quantized,
    weight: Quantized,
    y: Quantization,
    bias: Tensor | None = None,
    *,
    window: ConvWindow,
    channels_last: bool = False,
    node: Node,
) -> Tensor:
    codes = channels_first(g, x.codes) if channels_last else x.codes
    total = conv_integer(g, codes, weight.codes, x.zero, weight.zero, window=window)
    total = total if bias is None else total + per_index(g, bias, total, 1)
    scale = single(g, x.scale) * per_index(g, weight.scale, total, 1)
    result = _requantized(g, total, scale, y, codes.dtype, node)
    return channels_back(g, result) if channels_last else result


def _summed_in(*factors: Tensor) -> np.dtype:
    return dtypes.I32 if all(dtypes.is_integer(x.dtype) for x in factors) else dtypes.F32


def _per_line(g: Graph, values: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value for a factor, for each of its rows or columns, or for each of those in each batch."""
    if math.prod(values.shape) == 1 or x.ndim == 1:
        return single(g, values)
    if values.ndim == 1:
        return per_index(g, values, x, axis)
    summed = _COLUMNS if axis == _ROWS else _ROWS
    misfit = f"a scale or zero point of shape {values.shape} does not fit a factor of shape {x.shape}"
    require(values.shape[summed] == 1, misfit)
    lengths = zip(values.shape, x.shape[-values.ndim :])
    return shaped(g, values, [None if have == 1 else want for have, want in lengths], misfit)


def _product_scale(g: Graph, a: Quantized, b: Quantized) -> Tensor:
    rows, columns = _per_line(g, a.scale, a.codes, _ROWS), _per_line(g, b.scale, b.codes, _COLUMNS)
    # A factor that is a vector leaves no axis in the product.
    rows = rows[..., 0] if b.codes.ndim == 1 and rows.ndim else rows
    columns = columns[..., 0, :] if a.codes.ndim == 1 and columns.ndim > 1 else columns
    return g.cast(rows, dtypes.F32) * g.cast(columns, dtypes.F32)


def _requantized(
    g: Graph, total: Tensor, scale: Tensor, y: Quantization, dtype: np.dtype, node: Node
) -> Tensor:
    """`dtype` is for a result with no zero point to give it one."""
    zero = g.constant(0, dtype) if y.zero is None else _per_line(g, y.zero, total, _ROWS)
    steps = total * (scale / g.cast(_per_line(g, y.scale, total, _ROWS), dtypes.F32))
    return to_codes(g, steps, zero, zero.dtype, node)
