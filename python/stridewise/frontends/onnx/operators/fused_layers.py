"""ONNX Runtime's products, convolutions and activations, with the operators that it fuses into them."""

import math
from collections.abc import Sequence

from stridewise.dialects.building import arguments
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators import activations, products
from stridewise.frontends.onnx.operators.named_activations import named_activations
from stridewise.frontends.onnx.operators.windows.convolution import (
    ConvWindow,
    channels_back,
    channels_first,
    conv,
)
from stridewise.frontends.onnx.registry import operator, rounded_once


def _activated(g: Graph, x: Tensor, name: str, *parameters: float | None) -> Tensor:
    if not name:
        return x
    alphas, betas = ([] if value is None else [value] for value in (*parameters, None, None)[:2])
    return named_activations(g, [name], alphas, betas)[0](x)


@operator("MemcpyFromHost", "MemcpyToHost", gives_views=True, in_any_opset=True, ranged=True)
def memcpy(g: Graph, x: Tensor) -> Tensor:
    return x


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", ranged=True)
@rounded_once
def bias_gelu(g: Graph, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(g, x if bias is None else x + bias)


@operator("com.microsoft.FastGelu", ranged=True)
@rounded_once
def fast_gelu(g: Graph, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(g, x if bias is None else x + bias, approximate="tanh")


@operator("com.microsoft.QuickGelu", ranged=True)
def quick_gelu(g: Graph, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.ACTIVATIONS["Swish"](g, x, alpha=alpha)


@operator("com.microsoft.BiasSplitGelu", ranged=True)
@rounded_once
def bias_split_gelu(g: Graph, x: Tensor, bias: Tensor) -> Tensor:
    require(x.shape[-1] % 2 == 0, f"shape {x.shape} cannot be split in half")
    biased, half = x + bias, x.shape[-1] // 2
    return biased[..., :half] * activations.gelu(g, biased[..., half:])


@operator("com.microsoft.BiasAdd", ranged=True)
def bias_add(g: Graph, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@operator("com.microsoft.GemmFastGelu", ranged=True)
def gemm_fast_gelu(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(g, x @ w, bias)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", ranged=True)
def fused_matmul(
    g: Graph,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    product = _factor(g, a, transA, transBatchA) @ _factor(g, b, transB, transBatchB)
    return product if alpha == 1 else g.cast(widened(product) * alpha, product.dtype)


def _factor(g: Graph, x: Tensor, transposed: bool, rows_first: bool) -> Tensor:
    if x.ndim < 2:
        return x
    *batch, rows, columns = (*range(1, x.ndim - 1), 0, -1) if rows_first else range(x.ndim)
    return g.transpose(x, (*batch, columns, rows) if transposed else (*batch, rows, columns))


@operator("com.microsoft.FusedGemm", ranged=True)
def fused_gemm(
    g: Graph,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    form: products.GemmForm,
) -> Tensor:
    y = products.gemm(g, a, b, c, form=form)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(g, y, activation, activation_alpha, second)


@operator("com.microsoft.FusedConv", ranged=True)
def fused_conv(
    g: Graph,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    window: ConvWindow,
) -> Tensor:
    y = conv(g, x, w, b, window=window)
    return _activated(g, y if z is None else y + z, activation, *activation_params)


@operator("com.microsoft.NhwcConv", ranged=True)
def nhwc_conv(g: Graph, x: Tensor, w: Tensor, b: Tensor | None = None, *, window: ConvWindow) -> Tensor:
    return channels_back(g, conv(g, channels_first(g, x), channels_first(g, w), b, window=window))


@operator("com.microsoft.BiasSoftmax", ranged=True)
@rounded_once
def bias_softmax(g: Graph, x: Tensor, bias: Tensor, *, axis: int = 1, is_inner_broadcast: bool) -> Tensor:
    """Its rows take those of the bias in turn: each several times over, or all of them again and again."""
    columns = math.prod(x.shape[arguments.axis(axis, x.ndim) :])
    count = math.prod(bias.shape) // columns
    if is_inner_broadcast:
        biased = g.reshape(x, (count, -1, columns)) + g.reshape(bias, (count, 1, columns))
    else:
        biased = g.reshape(x, (-1, count, columns)) + g.reshape(bias, (count, columns))
    return g.reshape(g.softmax(biased), x.shape)
