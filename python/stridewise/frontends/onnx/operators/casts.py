"""Conversions between element types."""

from typing import Literal

import numpy as np

from stridewise.dialects import ops
from stridewise.dialects.building.tensor import Tensor, build
from stridewise.dialects.op import require
from stridewise.frontends.compositions import cast_marking_nan
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.support import dtypes

RoundMode = Literal["up", "down", "nearest"]

_F64_MANTISSA, _F64_BIAS = 52, 1023
_E8M0_BIAS, _E8M0_NAN = 127, 255
# Before this opset, saturating left an infinity as NaN in the types that have no -0.
_INFINITIES_SATURATE = 24


@operator("Cast", ranged=True)
def cast(
    g: Graph, x: Tensor, *, to: int, saturate: bool = True, round_mode: RoundMode = "up", node: Node
) -> Tensor:
    return converted(g, x, dtype_for(to), node, saturate, round_mode)


@operator("CastLike", ranged=True)
def cast_like(
    g: Graph, x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: RoundMode = "up", node: Node
) -> Tensor:
    return converted(g, x, like.dtype, node, saturate, round_mode)


@operator("BitCast", ranged=True)
def bit_cast(g: Graph, x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_for(to)
    fits = dtypes.bit_width(x.dtype) == dtypes.bit_width(dtype)
    require(fits, f"{dtypes.NAMES[x.dtype]} and {dtypes.NAMES[dtype]} differ in width")
    source = g.cast(x, dtypes.U8) if x.dtype == dtypes.BOOL else x
    return g.cast(bits_as(g, source, dtypes.U8 if dtype == dtypes.BOOL else dtype), dtype)


def bits_as(g: Graph, x: Tensor, dtype: np.dtype) -> Tensor:
    return x if x.dtype == dtype else build(g, ops.Bitcast, x, dtype=dtype)


def converted(
    g: Graph, x: Tensor, dtype: np.dtype, node: Node, saturate: bool = True, round_mode: RoundMode = "up"
) -> Tensor:
    if dtype == dtypes.E8M0 != x.dtype:
        return _power_of_two(g, x, saturate, round_mode)
    wide = dtypes.F64 if x.dtype == dtypes.F64 else dtypes.F32
    if saturate and dtype in dtypes.NARROW_FLOATS.values() and dtype != dtypes.E8M0:
        x, limit = g.cast(x, wide), dtypes.largest_finite(dtype)
        clipped = g.minimum(g.maximum(x, -limit), limit)
        keeps_infinities = node.opset < _INFINITIES_SATURATE and dtypes.NAMES[dtype].endswith("uz")
        x = g.where(g.isinf(x), x, clipped) if keeps_infinities else clipped
    if dtype in dtypes.NARROW_INTEGERS.values() and not dtypes.is_integer(dtypes.wider(x.dtype)):
        # ONNX leaves a float out of range undefined. It gives 0, as in `ml_dtypes`.
        x, (lowest, highest) = g.cast(x, wide), dtypes.integer_range(dtype)
        x = g.where((x > lowest - 1) & (x < highest + 1), x, 0)
    return cast_marking_nan(g, x, dtype)


def _power_of_two(g: Graph, x: Tensor, saturate: bool, round_mode: RoundMode) -> Tensor:
    """In f64, where the least power is a normal number, rounding is a carry into the exponent."""
    size = abs(g.cast(x, dtypes.F64))
    inside = g.minimum(g.maximum(size, 2.0**-_E8M0_BIAS), 2.0**_E8M0_BIAS)
    carry = {"up": (1 << _F64_MANTISSA) - 1, "nearest": 1 << _F64_MANTISSA - 1, "down": 0}[round_mode]
    exponent = g.right_shift(bits_as(g, inside, dtypes.I64) + carry, _F64_MANTISSA) - _F64_BIAS
    is_nan = g.isnan(size) if saturate else g.not_equal(size, inside)
    return bits_as(g, g.cast(g.where(is_nan, _E8M0_NAN, exponent + _E8M0_BIAS), dtypes.U8), dtypes.E8M0)
