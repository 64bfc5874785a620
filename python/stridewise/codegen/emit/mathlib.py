"""The functions behind the elementwise kinds, from hardware primitives and polynomials.

No device library is linked.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from mlir.dialects import arith

from stridewise.codegen.emit import coefficients, double_double, float_parts
from stridewise.codegen.emit.double_double import DoubleDouble
from stridewise.codegen.emit.registers import Vec, unify, where
from stridewise.support import dtypes

_LN2 = math.log(2)
# Past this, exp is 0 or infinite even in f64.
_LARGEST_EXPONENT = 800


def like(x: Vec, number: float) -> Vec:
    return Vec.constant(number, x.dtype)


def sign(x: Vec) -> Vec:
    return where(x > 0, 1, where(x < 0, -like(x, 1), abs(x)))


def floor(x: Vec) -> Vec:
    return x.intrinsic("floor")


def rint(x: Vec) -> Vec:
    return x.intrinsic("roundeven")


def sqrt(x: Vec) -> Vec:
    return x.intrinsic("sqrt")


def copysign(x: Vec, source: Vec) -> Vec:
    return x.intrinsic("copysign", source)


def maximum(x: Vec, y: Vec) -> Vec:
    """Like NumPy's, it gives NaN if either operand is."""
    return where(x.differs(x) | (x > y) if dtypes.is_float(x.dtype) else x > y, x, y)


def minimum(x: Vec, y: Vec) -> Vec:
    return where(x.differs(x) | (x < y) if dtypes.is_float(x.dtype) else x < y, x, y)


def divide_by_constant(x: Vec, divisor: float) -> Vec:
    """A product and one exact correction give the quotient, in a third of a division's instructions."""
    if not 2.0**-30 < abs(divisor) < 2.0**30:
        return x / divisor
    estimate = x * (1 / divisor)
    corrected = estimate.intrinsic("fma", -divisor, x).intrinsic("fma", 1 / divisor, estimate)
    # The correction would turn an infinity into NaN, and lose the sign of a zero.
    return where((abs(estimate) < math.inf) & estimate.differs(0), corrected, estimate)


def exp(x: Vec) -> Vec:
    if x.dtype == dtypes.F32:
        return (x * (1 / _LN2)).intrinsic("exp2")
    x = minimum(maximum(x, like(x, -_LARGEST_EXPONENT)), like(x, _LARGEST_EXPONENT))
    doublings, ln2 = rint(x * (1 / _LN2)), DoubleDouble.constant(-double_double.LN2)
    rest = doublings.intrinsic("fma", ln2.low, doublings.intrinsic("fma", ln2.high, x))
    return float_parts.doubled(horner(rest, [1 / math.factorial(n) for n in range(14)]), doublings)


def expm1(x: Vec) -> Vec:
    series = x * horner(x, [1 / math.factorial(n) for n in range(1, 9 if x.dtype == dtypes.F32 else 15)])
    return where(abs(x) < 0.4, series, exp(x) - 1)


def log(x: Vec) -> Vec:
    """x = m * 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    mantissa, doublings = float_parts.near_one(x)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = horner(ratio * ratio, [2 / (2 * n + 1) for n in range(5 if x.dtype == dtypes.F32 else 11)])
    return _log_or_special(x, doublings.intrinsic("fma", _LN2, ratio * series))


def log_to_base(x: Vec, base: int) -> Vec:
    """In twice the precision, so that a power of the base gives a whole number."""
    factor = 1 / coefficients.natural_log(base)
    if x.dtype == dtypes.F32:
        return (log(x.to(dtypes.F64)) * float(factor)).to(x.dtype)
    return _log_or_special(x, (double_double.log(x) * DoubleDouble.constant(factor)).high)


def log1p(x: Vec) -> Vec:
    shifted = x + 1
    if x.dtype == dtypes.F32:
        # With no division, which would outlast the loads of a softplus.
        mantissa, doublings = float_parts.near_one(shifted)
        rest = where(doublings.equals(0), x, mantissa - 1)
        series = coefficients.fit(coefficients.log1p_over_x, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 9)
        near = rest * horner(rest, series)
        return _log_or_special(
            shifted, where(doublings.equals(0), near, doublings.intrinsic("fma", _LN2, near))
        )
    # The quotient makes up for what adding 1 rounded away.
    return where(shifted.equals(1) | x.equals(math.inf), x, log(shifted) * (x / (shifted - 1)))


def tanh(x: Vec) -> Vec:
    grown = expm1(2 * abs(x))
    return copysign(where(abs(x) > 20, 1, grown / (grown + 2)), x)


def sinh(x: Vec) -> Vec:
    grown = expm1(abs(x))
    return copysign(where(abs(x) > 20, cosh(x), 0.5 * (grown + grown / (grown + 1))), x)


def cosh(x: Vec) -> Vec:
    # Halving first keeps the largest results from overflowing on the way.
    root = exp(0.5 * abs(x))
    half = 0.5 * root * root
    return half + 0.25 / half


def arcsinh(x: Vec) -> Vec:
    size = abs(x)
    return copysign(where(size > 1e9, log(size) + _LN2, log1p(size + x * x / (1 + sqrt(1 + x * x)))), x)


def arccosh(x: Vec) -> Vec:
    excess = where(x < 1, math.nan, x - 1)
    return where(x > 1e9, log(x) + _LN2, log1p(excess + sqrt(excess * (excess + 2))))


def erf(x: Vec) -> Vec:
    if x.dtype == dtypes.F64:
        return _erf_f64(x)
    near = x * horner(x * x, coefficients.fit(coefficients.erf_over_x, 0, 1, 6))
    excess = where(abs(x) > 4, 4, abs(x)) - 1
    tail = horner(excess, coefficients.fit(coefficients.log2_erfc_past_one, 0, 3, 8))
    return where(abs(x) < 1, near, copysign(1 - tail.intrinsic("exp2"), x))


def arctan(x: Vec) -> Vec:
    steep = abs(x) > 1
    slope = where(steep, 1 / abs(x), abs(x))
    if x.dtype == dtypes.F64:
        # Turning by an eighth of a circle brings the slope to where the series is short.
        turned = slope > math.tan(math.pi / 8)
        slope = where(turned, (slope - 1) / (slope + 1), slope)
        angle = slope * horner(slope * slope, [(-1) ** n / (2 * n + 1) for n in range(20)])
        angle = where(turned, angle + math.pi / 4, angle)
    else:
        angle = slope * horner(slope * slope, coefficients.fit(coefficients.arctan_over_x, 0, 1, 9))
    return copysign(where(steep, math.pi / 2 - angle, angle), x)


def sin(x: Vec) -> Vec:
    turns, rest = _turns(x)
    mirrored = copysign(like(turns, 0.5), turns) - turns - rest
    sine = _sine_of_turns(where(abs(turns) > 0.25, mirrored, turns + rest), x.dtype)
    # The turns of the smallest numbers would underflow, and those of -0 lose its sign.
    return where(abs(x) < 1e-30, x, sine)


def cos(x: Vec) -> Vec:
    turns, rest = _turns(x)
    return _sine_of_turns(0.25 - abs(turns) + where(turns < 0, rest, -rest), x.dtype)


def power(x: Vec, y: Vec) -> Vec:
    if not dtypes.is_float(x.dtype):
        return _integer_power(x, y)
    # In twice the precision, so that a result that is a whole number comes out as one.
    exponent = y.to(dtypes.F64) * log(abs(x).to(dtypes.F64))
    size = exp(exponent).to(x.dtype)
    if x.dtype == dtypes.F64:
        size = where(
            abs(exponent) < _LARGEST_EXPONENT,
            double_double.exp(double_double.log(abs(x)) * DoubleDouble.of(y)),
            size,
        )
    size = where(y.equals(0) | abs(x).equals(1), 1, size)
    whole, even = floor(y).equals(y), floor(0.5 * y).equals(0.5 * y)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return where(undefined, math.nan, where(whole & ~even, copysign(size, x), size))


def power_of_constant(x: Vec, exponent: float) -> Vec:
    if exponent == 0.5:
        return where(x.equals(-math.inf), math.inf, abs(sqrt(x)))
    return power(x, like(x, exponent))


def truncate_divide(x: Vec, y: Vec) -> Vec:
    """As in NumPy, dividing by zero gives zero, and the lowest integer over -1 wraps."""
    if x.dtype.kind == "u":
        return where(y.equals(0), 0, x.combine(arith.DivUIOp, where(y.equals(0), 1, y)))
    trivial = y.equals(0) | y.equals(-1)
    return where(trivial, x * y, x.combine(arith.DivSIOp, where(trivial, 1, y)))


def fmod(x: Vec, y: Vec) -> Vec:
    if not dtypes.is_float(x.dtype):
        return where(y.equals(0), 0, x - truncate_divide(x, y) * y)
    size = float_parts.remainder(abs(x).to(dtypes.F64), abs(y).to(dtypes.F64)).to(x.dtype)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    return where(abs(x) < abs(y), x, where(is_defined, copysign(size, x), math.nan))


def remainder(x: Vec, y: Vec) -> Vec:
    rest = fmod(x, y)
    rest = where(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
    return copysign(rest, y) if dtypes.is_float(x.dtype) else rest


def left_shift(x: Vec, amount: Vec) -> Vec:
    return where(_shifts_out(amount), 0, x << (amount & (8 * x.dtype.itemsize - 1)))


def right_shift(x: Vec, amount: Vec) -> Vec:
    last = 8 * x.dtype.itemsize - 1
    return where(_shifts_out(amount), x >> last >> 1, x >> (amount & last))


def _shifts_out(amount: Vec) -> Vec:
    return (amount < 0) | (amount >= 8 * amount.dtype.itemsize)


def _integer_power(x: Vec, y: Vec) -> Vec:
    result, square = unify(1, x)
    for bit in range(8 * x.dtype.itemsize - (x.dtype.kind == "i")):
        result = where(((y >> bit) & 1).equals(1), result * square, result)
        square = square * square
    return where((y < 0) & abs(x).differs(1), 0, result)


def _log_or_special(x: Vec, result: Vec) -> Vec:
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def _turns(x: Vec) -> tuple[Vec, Vec]:
    """x / 2π less the nearest whole number, as the sum of two f64. Each product is exact, for any x."""
    wide = x.to(dtypes.F64)
    rest = like(wide, -0.0)
    if x.dtype == dtypes.F32:
        # An f32 times 29 bits fits in an f64.
        products = (wide * float(piece) for piece in coefficients.pieces_of_one_over_two_pi(29, 7))
        return functools.reduce(lambda total, part: _fraction(total + part), map(_fraction, products)), rest
    turns = like(x, 0)
    for piece in coefficients.pieces_of_one_over_two_pi(53, 23):
        # The last pieces are too small for an f64 to hold unscaled.
        scale = 2**300 if piece < 2.0**-900 else 1
        scaled, factor = x * (1 / scale), float(piece * scale)
        # Not a plain product, which a back end might fuse with the subtraction that follows.
        product = scaled.intrinsic("fma", factor, 0.0)
        for part in map(_fraction, (product, scaled.intrinsic("fma", factor, -product))):
            total = double_double.exact_sum(turns, part)
            turns, rest = _fraction(total.high), rest + total.low
    return turns, rest


def _fraction(x: Vec) -> Vec:
    return x - rint(x)


def _sine_of_turns(turns: Vec, dtype: np.dtype) -> Vec:
    angle, terms = (turns * math.tau).to(dtype), 7 if dtype == dtypes.F32 else 12
    return angle * horner(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(terms)])


def _erf_f64(x: Vec) -> Vec:
    series = [(-1) ** n * 2 / (math.sqrt(math.pi) * math.factorial(n) * (2 * n + 1)) for n in range(18)]
    size = where(abs(x) > 6, 6, abs(x))
    fitted = coefficients.fit(coefficients.scaled_erfc, -1 / 2, 1 / 3, 17)
    tail = exp(-size * size) * horner((size - 3) / (size + 3), fitted)
    return where(abs(x) < 1, x * horner(x * x, series), copysign(1 - tail, x))


def horner(x: Vec, factors: Sequence[float]) -> Vec:
    total = like(x, factors[-1])
    for factor in reversed(factors[:-1]):
        total = total.intrinsic("fma", x, factor)
    return total
