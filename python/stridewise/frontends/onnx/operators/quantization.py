"""Linear quantisation: real = (code - zero) × scale, with one of each for a tensor, an index or a block."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume, shaped
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.casts import converted
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.support import dtypes, sizes

# One workgroup reduces a row, so a larger tensor's extremes are found for each of its rows first.
_LONGEST_ROW = 4096


@dataclass(frozen=True)
class Quantization:
    scale: Tensor
    zero: Tensor | None = None


@dataclass(frozen=True)
class Quantized:
    codes: Tensor
    scale: Tensor
    zero: Tensor | None = None


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", ranged=True)
def quantize_linear(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
    node: Node,
) -> Tensor:
    dtype = dtype_for(output_dtype) if output_dtype else dtypes.U8 if zero is None else zero.dtype
    require(zero is None or zero.dtype == dtype, '"output_dtype" must be the type of the zero point')
    exact = dtype_for(precision) if precision else scale.dtype if dtypes.is_float(scale.dtype) else dtypes.F32
    require(dtypes.is_float(exact), f"cannot divide with a precision of {dtypes.NAMES[exact]}")

    def quantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
        real, step = (g.cast(g.cast(value, exact), np.result_type(dtypes.F32, exact)) for value in (x, scale))
        return to_codes(g, g.cast(real / step, exact), zero, dtype, node, saturate)

    return with_granularity(g, quantized, x, scale, zero, axis, block_size)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", ranged=True)
def dequantize_linear(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    real = with_granularity(g, functools.partial(dequantized, g), x, scale, zero, axis, block_size)
    by_default = scale.dtype if dtypes.is_float(scale.dtype) else dtypes.F32
    return g.cast(real, dtype_for(output_dtype) if output_dtype else by_default)


@operator("DynamicQuantizeLinear", ranged=True)
def dynamic_quantize(g: Graph, x: Tensor, *, node: Node) -> tuple[Tensor, Tensor, Tensor]:
    """Unlike ONNX's own definition, a tensor of zeros gets a scale of 1, as in ONNX Runtime."""
    x = g.cast(x, dtypes.F32)
    is_large = sizes.possible(math.prod(x.shape) > _LONGEST_ROW) and x.ndim > 1
    extremes = g.concat([g.reduce(kind, x, -1) for kind in ("min", "max")]) if is_large else x
    return fitted(g, x, g.reduce("min", extremes), g.reduce("max", extremes), node)


def fitted(g: Graph, x: Tensor, lowest: Tensor, highest: Tensor, node: Node) -> tuple[Tensor, Tensor, Tensor]:
    """The u8 codes, scale and zero point that span a range, widened to hold 0."""
    lowest, highest = g.minimum(lowest, 0), g.maximum(highest, 0)
    scale = g.where(g.equal(lowest, highest), 1, (highest - lowest) / 255)
    zero = to_codes(g, -lowest / scale, None, dtypes.U8, node)
    return to_codes(g, x / scale, zero, dtypes.U8, node), scale, zero


def centred(g: Graph, x: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    """`raise-integer-products` looks for this form."""
    if zero is not None and x.dtype == zero.dtype == dtypes.I32:
        return g.cast(x - zero, dtype)
    return g.cast(x, dtype) if zero is None else g.cast(x, dtype) - g.cast(zero, dtype)


def dequantized(g: Graph, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """In f32."""
    return centred(g, x, zero, dtypes.F32) * g.cast(scale, dtypes.F32)


def to_codes(
    g: Graph, steps: Tensor, zero: Tensor | None, dtype: np.dtype, node: Node, saturate: bool = True
) -> Tensor:
    """Rounds a number of steps from the zero point."""
    steps = g.cast(steps, dtypes.F64 if dtypes.bit_width(dtype) > 16 else dtypes.F32)
    if dtype in dtypes.NARROW_FLOATS.values():
        # Subtracting, since -0 + 0 would lose its sign.
        return converted(
            g, steps if zero is None else steps - (0 - g.cast(zero, steps.dtype)), dtype, node, saturate
        )
    require(dtypes.is_integer(dtypes.wider(dtype)), f"cannot quantise to {dtypes.NAMES[dtype]}")
    codes = g.rint(steps) if zero is None else g.rint(steps) + g.cast(zero, steps.dtype)
    lowest, highest = dtypes.integer_range(dtype)
    return g.cast(g.minimum(g.maximum(codes, lowest), highest), dtype)


def with_granularity(
    g: Graph,
    function: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int,
    block_size: int = 0,
) -> Tensor:
    """Applies an elementwise function, with the scale and zero point shaped to broadcast over `x`."""
    if not block_size or math.prod(scale.shape) == 1:
        return function(
            x, per_index(g, scale, x, axis), None if zero is None else per_index(g, zero, x, axis)
        )
    axis = arguments.axis(axis, x.ndim)
    require(block_size > 0, '"block_size" cannot be negative')
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, block_size = -(-size // block_size), min(block_size, sizes.greatest(size))

    def per_block(values: Tensor) -> Tensor:
        blocks = (*before, count, *after)
        values = shaped(
            g, values, blocks, f"shape {values.shape} is not one value for each of {blocks} blocks"
        )
        return g.reshape(values, (*before, count, 1, *after))

    if (missing := count * block_size - size) != 0:
        x = g.pad(x, [(0, missing * (a == axis)) for a in range(x.ndim)])
    x = g.reshape(x, (*before, count, block_size, *after))
    result = function(x, per_block(scale), None if zero is None else per_block(zero))
    return g.reshape(result, (*before, count * block_size, *after))[(*[slice(None)] * axis, slice(size))]


def per_index(g: Graph, values: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value for the whole of `x`, or one for each index along an axis."""
    if math.prod(values.shape) == 1:
        return g.reshape(values, ())
    axis = arguments.axis(axis, x.ndim)
    values = shaped(g, values, [x.shape[axis]], f"shape {values.shape} does not fit axis {axis} of {x.shape}")
    return g.reshape(values, (*values.shape, *[1] * (x.ndim - axis - 1)))


def single(g: Graph, value: Tensor) -> Tensor:
    is_single = sizes.equal(math.prod(value.shape), 1)
    assume(g, is_single, f"a scale or zero point of shape {value.shape} must be one number")
    return g.reshape(value, ())
