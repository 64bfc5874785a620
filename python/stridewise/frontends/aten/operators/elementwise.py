"""Arithmetic, comparisons and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stridewise.dialects import ops
from stridewise.dialects.building.tensor import Tensor, build, widened
from stridewise.frontends import compositions
from stridewise.frontends.aten.descriptions import Described, numpy_dtype
from stridewise.frontends.aten.formulas import Formula
from stridewise.frontends.aten.operators.operands import as_type, promoted
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.graph import Graph, Operand
from stridewise.support import dtypes
from stridewise.support.sizes import Size

_SAME_NAME = "abs sqrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf sigmoid maximum minimum"
_KINDS = {
    **{name: name for name in (*_SAME_NAME.split(), "bitwise_and", "bitwise_or", "bitwise_xor")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "left_shift"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "right_shift"),
    **dict.fromkeys(("max.other", "clamp_min"), "maximum"),
    **dict.fromkeys(("min.other", "clamp_max"), "minimum"),
    "neg": "negative",
    "bitwise_not": "invert",
    **dict.fromkeys(("mul", "prims.mul"), "multiply"),
}
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")
_FOR_BOOLEANS = {"add": "bitwise_or", "multiply": "bitwise_and"}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
# Computed in f32 at least, and rounded once.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "reciprocal": lambda g, x: 1 / x,
    "rsqrt": lambda g, x: 1 / g.sqrt(x),
    "exp2": lambda g, x: g.power(2, x),
    "silu": lambda g, x: x * g.sigmoid(x),
}
# They leave integers as they are.
_ROUNDINGS: dict[str, Callable[..., Tensor]] = {
    "floor": lambda g, x: g.floor(x),
    "ceil": lambda g, x: g.ceil(x),
    **dict.fromkeys(("round.default", "prims.round"), lambda g, x: g.rint(x)),
    "trunc": lambda g, x: g.where(x < 0, g.ceil(x), g.floor(x)),
}


def apply_kind(kind: str, g: Graph, *values: Operand, result: Described) -> Tensor:
    if result.dtype == dtypes.BOOL:
        kind = _FOR_BOOLEANS.get(kind, kind)
    return g.elementwise(kind, *promoted(g, result.dtype, *values))


def _compare(kind: str, g: Graph, x: Tensor, y: Operand, *, operands: Any) -> Tensor:
    dtype = numpy_dtype(torch.result_type(*map(_stand_in, operands)))
    return g.elementwise(kind, as_type(g, x, dtype), as_type(g, y, dtype))


def _stand_in(x: Any) -> Any:
    """The common type depends on which operands are numbers, and on which have rank 0."""
    if isinstance(x, Described):
        return torch.empty([1] * min(len(x.shape), 1), dtype=x.torch_dtype, device="meta")
    return 1 if isinstance(x, Size) else 1.0 if isinstance(x, Formula) else x


def _formula(formula: Callable[..., Tensor], g: Graph, x: Tensor, *, result: Described) -> Tensor:
    return formula(g, g.cast(x, dtypes.computed_in(result.dtype)))


def _round(rounding: Callable[..., Tensor], g: Graph, x: Tensor) -> Tensor:
    return rounding(g, x) if dtypes.is_float(x.dtype) else x


def _classify(kind: str, g: Graph, x: Tensor) -> Tensor:
    return g.elementwise(kind, x) if dtypes.is_float(x.dtype) else g.broadcast(False, x.shape)


_TABLES: tuple[tuple[Callable[..., Tensor], dict[str, Any]], ...] = (
    (apply_kind, _KINDS),
    (_compare, _COMPARISONS),
    (_formula, _FORMULAS),
    (_round, _ROUNDINGS),
    (lambda name, g, *tensors: getattr(g, name)(*tensors), {name: name for name in _LOGICAL}),
    (_classify, {"isnan": "isnan", "isinf": "isinf"}),
)
for _function, _table in _TABLES:
    for _name, _row in _table.items():
        operator(_name)(functools.partial(_function, _row))


def _add_scaled(
    kind: str, g: Graph, x: Operand, y: Operand, alpha: float = 1, *, result: Described
) -> Tensor:
    if alpha == 1:
        return apply_kind(kind, g, x, y, result=result)
    x, y, scale = (as_type(g, each, dtypes.computed_in(result.dtype)) for each in (x, y, alpha))
    return g.elementwise(kind, x, y * scale)


operator("add")(functools.partial(_add_scaled, "add"))
operator("sub")(functools.partial(_add_scaled, "subtract"))
operator("relu")(lambda g, x: g.maximum(x, 0))
operator("masked_fill")(lambda g, x, mask, value: g.where(mask, as_type(g, value, x.dtype), x))
operator("where.self")(lambda g, mask, *xs, result: g.where(mask, *(as_type(g, x, result.dtype) for x in xs)))


@operator("div", "true_divide")
def divide(
    g: Graph, x: Operand, y: Operand, *, rounding_mode: str | None = None, result: Described
) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(g, x, y, result=result)
    if not dtypes.is_float(result.dtype):
        return apply_kind("truncate_divide", g, x, y, result=result)
    if not rounding_mode:
        return apply_kind("divide", g, x, y, result=result)
    # A quotient by a number is not rounded to 16 bits before it is truncated.
    dtype = result.dtype if isinstance(y, Tensor) and y.ndim else dtypes.computed_in(result.dtype)
    return _ROUNDINGS["trunc"](g, as_type(g, x, dtype) / as_type(g, y, dtype))


@operator("pow")
def power(g: Graph, x: Operand, y: Operand, *, result: Described) -> Tensor:
    """PyTorch takes square roots where it can, which differ from powers at -0 and -inf."""
    if y in (0.5, -0.5):
        root = g.sqrt(g.cast(x, dtypes.computed_in(result.dtype)))
        return root if y > 0 else 1 / root
    return apply_kind("power", g, x, y, result=result)


@operator("fmod")
def fmod(g: Graph, x: Operand, y: Operand, *, result: Described) -> Tensor:
    """Unlike in other arithmetic, a number is rounded to the result's type first."""
    return g.fmod(as_type(g, x, result.dtype), as_type(g, y, result.dtype))


@operator("remainder")
def remainder(g: Graph, x: Operand, y: Operand, *, result: Described) -> Tensor:
    """Unlike NumPy's, a zero has the sign of the dividend."""
    x, y = (as_type(g, each, result.dtype) for each in (x, y))
    rest = g.fmod(x, y)
    return g.where(_overshoots(g, rest, y), rest + y, rest)


def _overshoots(g: Graph, rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether a quotient that was truncated, and left this, is above the floor."""
    return g.not_equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


@operator("floor_divide")
def floor_divide(g: Graph, x: Operand, y: Operand, *, result: Described) -> Tensor:
    x, y = (as_type(g, each, dtypes.computed_in(result.dtype)) for each in (x, y))
    rest = g.fmod(x, y)
    overshoot = g.cast(_overshoots(g, rest, y), x.dtype)
    if not dtypes.is_float(x.dtype):
        return g.truncate_divide(x, y) - overshoot
    # Flooring x / y would be off by one where the quotient rounds up to a whole number.
    nearly_whole = (x - rest) / y - overshoot
    floor = g.floor(nearly_whole)
    whole = g.where(nearly_whole - floor > 0.5, floor + 1, floor)
    return g.where(g.equal(y, 0), x / y, g.where(g.equal(whole, 0), x / y * 0, whole))


@operator("sign", "sgn")
def sign(g: Graph, x: Tensor) -> Tensor:
    """PyTorch's sign of NaN is zero."""
    return x if x.dtype == dtypes.BOOL else g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)


@operator("signbit")
def sign_bit(g: Graph, x: Tensor) -> Tensor:
    if not dtypes.is_float(x.dtype):
        return x < 0
    return build(g, ops.Bitcast, x, dtype=np.dtype(f"i{x.dtype.itemsize}")) < 0


@operator("atan2")
def arctan2(g: Graph, y: Tensor, x: Tensor, *, result: Described) -> Tensor:
    y, x = (g.cast(each, dtypes.computed_in(result.dtype)) for each in (y, x))
    slope = g.where(g.equal(abs(y), abs(x)), g.cast(g.not_equal(y, 0), y.dtype), abs(y / x))
    angle = g.where(sign_bit(g, x), math.pi - g.arctan(slope), g.arctan(slope))
    return g.where(sign_bit(g, y), -angle, angle)


@operator("clamp", "hardtanh")
def clamp(g: Graph, x: Tensor, low: Operand, high: Operand, *, result: Described) -> Tensor:
    x = g.cast(x, result.dtype)
    x = x if low is None else g.maximum(x, as_type(g, low, x.dtype))
    return x if high is None else g.minimum(x, as_type(g, high, x.dtype))


@operator("gelu")
def gelu(g: Graph, x: Tensor, *, approximate: str) -> Tensor:
    return compositions.gelu(g, widened(x), with_tanh=approximate == "tanh")
