"""The elementwise kinds. One row gives a kind its type rule, its NumPy meaning and its emitter.

An emitter takes the code generator's math library and register values, which have Python's operators.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.support import dtypes

FLOATS = "floats"
INTEGERS = "integers"
NUMBERS = "numbers"
BITS = "integers or booleans"
ANY = "any type"

# erf is 1 from here on, and its table has so many points to a unit.
_ERF_REACH, _ERF_POINTS = 6, 8192


@dataclass(frozen=True)
class Kind:
    arity: int
    accepts: str
    numpy: Callable[..., Any]
    emit: Callable[..., Any]
    # Gives booleans, where the other kinds give their operands' type.
    predicate: bool = False
    # Its result jumps, so the least change in an operand can change it by any amount. A predicate's does too.
    jumps: bool = False
    # Can take moderate operands far out of f16's range.
    amplifies: bool = False
    # A cheaper emitter for when the second operand is a constant, which it takes as a Python number.
    emit_with_constant: Callable[..., Any] | None = None


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: function(*operands)


def _library(name: str) -> Callable[..., Any]:
    return lambda m, *operands: getattr(m, name)(*operands)


def _erf(x: np.ndarray) -> np.ndarray:
    """NumPy has none. Three terms of its series from the nearest point of a table are exact in f64."""
    size = np.minimum(np.abs(x), _ERF_REACH)
    nearest = np.rint(np.fmin(size, _ERF_REACH) * _ERF_POINTS)
    at, step = nearest / _ERF_POINTS, size - nearest / _ERF_POINTS
    values, slopes = (table[nearest.astype(np.intp)] for table in _erf_table())
    return np.copysign(values + slopes * step * (1 - step * (at - step * (2 * at * at - 1) / 3)), x)


@functools.cache
def _erf_table() -> tuple[np.ndarray, np.ndarray]:
    points = np.arange(_ERF_REACH * _ERF_POINTS + 1) / _ERF_POINTS
    return np.vectorize(math.erf)(points), 2 / math.sqrt(math.pi) * np.exp(-points * points)


def _truncate_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "i":
        return np.power(x, y)
    # NumPy refuses negative integer exponents; the truncated result is 0 unless the base is ±1.
    return np.where((y < 0) & (abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


KINDS: dict[str, Kind] = {
    "negative": Kind(1, NUMBERS, np.negative, _operator(operator.neg)),
    "abs": Kind(1, NUMBERS, np.abs, _operator(abs)),
    "sign": Kind(1, NUMBERS, np.sign, _library("sign"), jumps=True),
    "floor": Kind(1, FLOATS, np.floor, _library("floor"), jumps=True),
    "ceil": Kind(1, FLOATS, np.ceil, lambda m, x: -m.floor(-x), jumps=True),
    "rint": Kind(1, FLOATS, np.rint, _library("rint"), jumps=True),
    "sqrt": Kind(1, FLOATS, np.sqrt, _library("sqrt")),
    "exp": Kind(1, FLOATS, np.exp, _library("exp"), amplifies=True),
    "expm1": Kind(1, FLOATS, np.expm1, _library("expm1"), amplifies=True),
    "log": Kind(1, FLOATS, np.log, _library("log")),
    "log2": Kind(1, FLOATS, np.log2, lambda m, x: m.log_to_base(x, 2)),
    "log10": Kind(1, FLOATS, np.log10, lambda m, x: m.log_to_base(x, 10)),
    "log1p": Kind(1, FLOATS, np.log1p, _library("log1p")),
    "sin": Kind(1, FLOATS, np.sin, _library("sin")),
    "cos": Kind(1, FLOATS, np.cos, _library("cos")),
    "tan": Kind(1, FLOATS, np.tan, lambda m, x: m.sin(x) / m.cos(x), amplifies=True),
    "arcsin": Kind(1, FLOATS, np.arcsin, lambda m, x: m.arctan(x / m.sqrt((1 - x) * (1 + x)))),
    "arccos": Kind(1, FLOATS, np.arccos, lambda m, x: 2 * m.arctan(m.sqrt((1 - x) / (1 + x)))),
    "arctan": Kind(1, FLOATS, np.arctan, _library("arctan")),
    "sinh": Kind(1, FLOATS, np.sinh, _library("sinh"), amplifies=True),
    "cosh": Kind(1, FLOATS, np.cosh, _library("cosh"), amplifies=True),
    "tanh": Kind(1, FLOATS, np.tanh, _library("tanh")),
    "arcsinh": Kind(1, FLOATS, np.arcsinh, _library("arcsinh")),
    "arccosh": Kind(1, FLOATS, np.arccosh, _library("arccosh")),
    "arctanh": Kind(1, FLOATS, np.arctanh, lambda m, x: (m.log1p(x) - m.log1p(-x)) * 0.5),
    "erf": Kind(1, FLOATS, _erf, _library("erf")),
    "sigmoid": Kind(1, FLOATS, lambda x: 1 / (1 + np.exp(-x)), lambda m, x: 1 / (1 + m.exp(-x))),
    "isnan": Kind(1, FLOATS, np.isnan, lambda m, x: x.differs(x), predicate=True),
    "isinf": Kind(1, FLOATS, np.isinf, lambda m, x: abs(x).equals(math.inf), predicate=True),
    "invert": Kind(1, BITS, np.invert, _operator(operator.invert)),
    "add": Kind(2, NUMBERS, np.add, _operator(operator.add)),
    "subtract": Kind(2, NUMBERS, np.subtract, _operator(operator.sub)),
    "multiply": Kind(2, NUMBERS, np.multiply, _operator(operator.mul)),
    "divide": Kind(
        2, FLOATS, np.divide, _operator(operator.truediv), emit_with_constant=_library("divide_by_constant")
    ),
    "truncate_divide": Kind(2, INTEGERS, _truncate_divide, _library("truncate_divide")),
    "remainder": Kind(2, NUMBERS, np.remainder, _library("remainder"), jumps=True),
    "fmod": Kind(2, NUMBERS, np.fmod, _library("fmod"), jumps=True),
    "power": Kind(
        2,
        NUMBERS,
        _power,
        _library("power"),
        amplifies=True,
        emit_with_constant=_library("power_of_constant"),
    ),
    "maximum": Kind(2, ANY, np.maximum, _library("maximum")),
    "minimum": Kind(2, ANY, np.minimum, _library("minimum")),
    "equal": Kind(2, ANY, np.equal, lambda m, x, y: x.equals(y), predicate=True),
    "not_equal": Kind(2, ANY, np.not_equal, lambda m, x, y: x.differs(y), predicate=True),
    "less": Kind(2, ANY, np.less, _operator(operator.lt), predicate=True),
    "less_equal": Kind(2, ANY, np.less_equal, _operator(operator.le), predicate=True),
    "greater": Kind(2, ANY, np.greater, _operator(operator.gt), predicate=True),
    "greater_equal": Kind(2, ANY, np.greater_equal, _operator(operator.ge), predicate=True),
    "bitwise_and": Kind(2, BITS, np.bitwise_and, _operator(operator.and_)),
    "bitwise_or": Kind(2, BITS, np.bitwise_or, _operator(operator.or_)),
    "bitwise_xor": Kind(2, BITS, np.bitwise_xor, _operator(operator.xor)),
    "left_shift": Kind(2, INTEGERS, np.left_shift, _library("left_shift")),
    "right_shift": Kind(2, INTEGERS, np.right_shift, _library("right_shift")),
}

# What a reduction, pool or scan can combine elements with, and the elementwise kind that does it.
COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def admits(accepts: str, dtype: np.dtype) -> bool:
    if dtypes.is_narrow(dtype):
        return accepts == ANY
    is_bool, is_integer = dtype.kind == "b", dtype.kind in "iu"
    return {
        FLOATS: not (is_bool or is_integer),
        INTEGERS: is_integer,
        NUMBERS: not is_bool,
        BITS: is_bool or is_integer,
        ANY: True,
    }[accepts]


def identity(combiner: str, dtype: np.dtype) -> float | int:
    """The value that a combiner starts from."""
    if combiner in ("sum", "prod"):
        return int(combiner == "prod")
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return lowest if combiner == "max" else highest
    if dtype.kind == "b":
        return int(combiner == "min")
    return -math.inf if combiner == "max" else math.inf
