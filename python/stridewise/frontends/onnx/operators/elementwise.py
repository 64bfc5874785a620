"""Arithmetic, comparisons and logic."""

import functools
import math
from typing import Literal

import numpy as np

from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.frontends.graph import Graph, Operand
from stridewise.frontends.onnx.registry import Node, operator, rounded_once
from stridewise.support import dtypes

_SAME_NAME = "Abs Add Ceil Equal Exp Expm1 Floor Greater IsNaN Less Log Log1p Sigmoid Sign Sqrt"
_TRIGONOMETRY = ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")
_KINDS = {
    **{name: name.lower() for name in (*_SAME_NAME.split(), *_TRIGONOMETRY)},
    **{f"A{name.lower()}": f"arc{name.lower()}" for name in _TRIGONOMETRY},
    **dict.fromkeys(("And", "BitwiseAnd"), "bitwise_and"),
    **dict.fromkeys(("Or", "BitwiseOr"), "bitwise_or"),
    **dict.fromkeys(("Xor", "BitwiseXor"), "bitwise_xor"),
    **dict.fromkeys(("Not", "BitwiseNot"), "invert"),
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Round": "rint",
    "Sub": "subtract",
}
_VARIADIC_KINDS = {"Max": "maximum", "Min": "minimum", "Sum": "add"}
# Every integer up to these is a number of that type.
_EXACT_IN_F32, _EXACT_IN_F64 = 2.0**24, 2.0**53


def _apply(kind: str, g: Graph, *operands: Tensor) -> Tensor:
    return g.elementwise(kind, *operands)


def _combine(kind: str, g: Graph, *operands: Tensor) -> Tensor:
    return functools.reduce(functools.partial(g.elementwise, kind), operands)


for _table, _function in ((_KINDS, _apply), (_VARIADIC_KINDS, _combine)):
    for _name, _kind in _table.items():
        operator(_name, ranged=True)(functools.partial(_function, _kind))

operator("Div", ranged=True)(lambda g, a, b: g.truncate_divide(a, b) if dtypes.is_integer(a.dtype) else a / b)
operator("Mod", ranged=True)(lambda g, a, b, *, fmod=False: g.fmod(a, b) if fmod else a % b)
operator("Reciprocal", ranged=True)(lambda g, x: 1 / x)
operator("Erf", ranged=True)(lambda g, x: g.cast(g.erf(x), x.dtype))
operator("Where", ranged=True)(lambda g, condition, x, y: g.where(condition, x, y))


@operator("Mean", ranged=True)
@rounded_once
def mean(g: Graph, *operands: Tensor) -> Tensor:
    return _combine("add", g, *operands) / len(operands)


@operator("Pow", ranged=True)
def power(g: Graph, base: Tensor, exponent: Tensor, *, node: Node) -> Tensor:
    if dtypes.is_float(base.dtype):
        known = node.constants.cheap_value(exponent)
        return g.cast(_float_power(g, base, exponent, known), base.dtype)
    whole = g.cast(g.cast(base, "i64") ** g.cast(exponent, "i64"), base.dtype)
    if dtypes.is_integer(exponent.dtype):
        return whole
    real = g.cast(exponent, dtypes.F64)
    is_whole = g.equal(g.floor(real), real) & (abs(real) < _EXACT_IN_F64)
    return g.where(is_whole, whole, g.cast(g.cast(base, dtypes.F64) ** real, base.dtype))


def _float_power(g: Graph, base: Tensor, exponent: Tensor, known: np.ndarray | None) -> Tensor:
    """In the narrowest type that holds both operands. `known` is the exponent's value, if it is constant."""
    if base.dtype == exponent.dtype:
        return base**exponent
    wide = widened(base)
    if known is not None and np.all(abs(known.astype(float)) <= _EXACT_IN_F32):
        is_held = np.array_equal(known.astype(wide.dtype), known)
    else:
        is_held = dtypes.computed_in(exponent.dtype) == dtypes.F32 or exponent.dtype.itemsize <= 2
    if is_held:
        return wide ** g.cast(exponent, wide.dtype)
    result = g.cast(base, dtypes.F64) ** g.cast(exponent, dtypes.F64)
    if dtypes.is_float(exponent.dtype):
        return result
    # Even f64 rounds the largest odd exponents to even ones.
    return g.where(g.equal(exponent & 1, 1) & (base < 0), -abs(result), result)


@operator("BitShift", ranged=True)
def bit_shift(g: Graph, x: Tensor, amount: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return g.elementwise(f"{direction.lower()}_shift", x, amount)


@operator("IsInf", ranged=True)
def is_inf(g: Graph, x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    if detect_negative and detect_positive:
        return g.isinf(x)
    if detect_negative or detect_positive:
        return g.equal(x, math.inf if detect_positive else -math.inf)
    return g.broadcast(False, x.shape)


@operator("Clip", ranged=True)
def clip(g: Graph, x: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    for kind, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            x = g.elementwise(kind, x, g.reshape(bound, ()) if isinstance(bound, Tensor) else bound)
    return x
