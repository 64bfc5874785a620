"""ONNX Runtime's operators between quantised tensors. Each dequantises, computes in f32, and quantises."""

from stridewise.dialects.building import arguments
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.activations import ACTIVATIONS
from stridewise.frontends.onnx.operators.quantization import (
    Quantization,
    Quantized,
    dequantized,
    single,
    to_codes,
)
from stridewise.frontends.onnx.operators.windows.convolution import channels_back, channels_first
from stridewise.frontends.onnx.operators.windows.pooling import PoolWindow, average, global_average_pool
from stridewise.frontends.onnx.registry import Ints, Node, operator
from stridewise.support import dtypes


def _real(g: Graph, x: Quantized) -> Tensor:
    dtype = x.codes.dtype
    require(dtypes.is_integer_code(dtype), f"a quantised input cannot be {dtypes.NAMES[dtype]}")
    return dequantized(g, x.codes, single(g, x.scale), None if x.zero is None else single(g, x.zero))


def _like(g: Graph, x: Quantized, real: Tensor, y: Quantization, node: Node) -> Tensor:
    zero = None if y.zero is None else single(g, y.zero)
    return to_codes(g, real / single(g, y.scale), zero, x.codes.dtype, node)


@operator("com.microsoft.QLinearAdd", ranged=True)
def add(g: Graph, a: Quantized, b: Quantized, y: Quantization, *, node: Node) -> Tensor:
    return _like(g, a, _real(g, a) + _real(g, b), y, node)


@operator("com.microsoft.QLinearMul", ranged=True)
def multiply(g: Graph, a: Quantized, b: Quantized, y: Quantization, *, node: Node) -> Tensor:
    return _like(g, a, _real(g, a) * _real(g, b), y, node)


@operator("com.microsoft.QLinearWhere", ranged=True)
def where(g: Graph, condition: Tensor, a: Quantized, b: Quantized, y: Quantization, *, node: Node) -> Tensor:
    return _like(g, a, g.where(condition, _real(g, a), _real(g, b)), y, node)


@operator("com.microsoft.QLinearSigmoid", ranged=True)
def sigmoid(g: Graph, x: Quantized, y: Quantization, *, node: Node) -> Tensor:
    return _like(g, x, g.sigmoid(_real(g, x)), y, node)


@operator("com.microsoft.QLinearLeakyRelu", ranged=True)
def leaky_relu(g: Graph, x: Quantized, y: Quantization, *, alpha: float = 0.01, node: Node) -> Tensor:
    return _like(g, x, ACTIVATIONS["LeakyRelu"](g, _real(g, x), alpha=alpha), y, node)


@operator("com.microsoft.QLinearSoftmax", ranged=True)
def softmax(g: Graph, x: Quantized, y: Quantization, *, axis: int = -1, opset: int, node: Node) -> Tensor:
    axes = axis if opset >= 13 else range(arguments.axis(axis, x.codes.ndim), x.codes.ndim)
    return _like(g, x, g.softmax(_real(g, x), axes), y, node)


@operator("com.microsoft.QLinearConcat", ranged=True)
def concat(g: Graph, y: Quantization, *inputs: Tensor | None, axis: int, node: Node) -> Tensor:
    require(inputs and len(inputs) % 3 == 0, "each input must come with a scale and a zero point")
    parts = []
    for codes, scale, zero in zip(inputs[::3], inputs[1::3], inputs[2::3]):
        if codes is None or scale is None:
            raise Error('a tensor or a scale among "inputs" is missing')
        parts.append(Quantized(codes, scale, zero))
    return g.concat([_like(g, part, _real(g, part), y, node) for part in parts], axis)


@operator("com.microsoft.QLinearReduceMean", ranged=True)
def mean(g: Graph, x: Quantized, y: Quantization, *, axes: Ints, keepdims: bool = True, node: Node) -> Tensor:
    return _like(g, x, g.mean(_real(g, x), axes or None, keepdims), y, node)


@operator("com.microsoft.QLinearGlobalAveragePool", ranged=True)
def global_pool(
    g: Graph, x: Quantized, y: Quantization, *, channels_last: bool = False, node: Node
) -> Tensor:
    real = channels_first(g, _real(g, x)) if channels_last else _real(g, x)
    pooled = _like(g, x, global_average_pool(g, real), y, node)
    return channels_back(g, pooled) if channels_last else pooled


@operator("com.microsoft.QLinearAveragePool", ranged=True)
def pool(
    g: Graph,
    x: Quantized,
    y: Quantization,
    *,
    window: PoolWindow,
    channels_last: bool = False,
    count_include_pad: bool = False,
    node: Node,
) -> Tensor:
    real = channels_first(g, _real(g, x)) if channels_last else _real(g, x)
    pooled = _like(
        g, x, average(g, real, window.axes(real), count_include_pad, include_overhang=True), y, node
    )
    return channels_back(g, pooled) if channels_last else pooled
