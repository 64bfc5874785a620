"""The float arithmetic that models do on sizes, such as floor(0.5 * height), where its outcome is provable.

A float is followed as the ratio that it stands for. Rounding cannot carry a ratio of small enough integers
across a whole number, so each step says, through `needs`, how large its numerator may be.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int, Truth

# Takes a condition that the result rests on.
Needs = Callable[[Truth], None]
_DIGITS = {dtypes.F32: 24, dtypes.F64: 53}
# A factor such as 0.3 is taken for a fraction whose denominator is at most this.
_SIMPLE = 1 << 10


class Inexpressible(Exception):
    """No expression of the sizes is sure to give this number."""


@dataclass(frozen=True)
class Ratio:
    top: Int
    # Positive.
    bottom: Int = 1
    # With none, the float is exactly this ratio.
    roundings: int = 0
    # 1 or -1 if the float may be just above or below the ratio even where that is a whole number.
    drift: int = 0

    @property
    def is_whole(self) -> bool:
        return self.bottom == 1 and not self.roundings


def of_size(size: Int, dtype: np.dtype, needs: Needs) -> Ratio:
    return _held(Ratio(size), dtype, needs)


def converted(x: Ratio, old: np.dtype, new: np.dtype, needs: Needs) -> Ratio:
    return x if _digits(new) >= _digits(old) else _held(_exact(x), new, needs)


def combined(kind: str, a: Ratio | float, b: Ratio | float, dtype: np.dtype, needs: Needs) -> Ratio:
    """`kind` is elementwise. At least one operand is a `Ratio`."""
    if kind == "multiply" and not isinstance(a, Ratio):
        a, b = b, a
    if kind in ("multiply", "divide") and isinstance(a, Ratio) and not isinstance(b, Ratio):
        factor = _fraction(b)
        if kind == "divide" and not factor:
            raise Inexpressible
        return _scaled(_exact(a), factor if kind == "multiply" else 1 / factor, dtype, needs)
    x, y = _ratio(a), _ratio(b)
    if kind in ("add", "subtract") and (x.is_whole or y.is_whole) and not (x.drift or y.drift):
        roundings = x.roundings + y.roundings
    else:
        x, y, roundings = _exact(x), _exact(y), 0
    left, right, both = x.top * y.bottom, y.top * x.bottom, x.bottom * y.bottom
    match kind:
        case "add" | "subtract":
            top, bottom = left + right if kind == "add" else left - right, both
        case "maximum" | "minimum":
            top, bottom = getattr(sizes, kind)(left, right), both
        case "multiply":
            top, bottom = x.top * y.top, both
        case "divide":
            needs(right > 0)
            top, bottom = left, right
        case _:
            raise Inexpressible
    return _rounded(top, bottom, roundings, dtype, needs)


def difference(a: Ratio | float, b: Ratio | float) -> Int:
    """An integer with the sign of a - b."""
    x, y = _exact(_ratio(a)), _exact(_ratio(b))
    return x.top * y.bottom - y.top * x.bottom


def negated(x: Ratio) -> Ratio:
    return replace(x, top=-x.top, drift=-x.drift)


def floor(x: Ratio) -> Int:
    if x.drift < 0:
        raise Inexpressible
    return x.top // x.bottom


def ceil(x: Ratio) -> Int:
    return -floor(negated(x))


def floor_of_product(size: Int, factor: float, dtype: np.dtype, needs: Needs) -> Int:
    """For any positive factor. Where no ratio will do, the expression itself follows the rounding."""
    with contextlib.suppress(Inexpressible):
        return floor(combined("multiply", of_size(size, dtype, needs), factor, dtype, needs))
    digits, (top, bottom) = _digits(dtype), _fraction(factor).as_integer_ratio()
    product = size * top
    whole = product // bottom
    needs(size <= 1 << digits)
    needs(whole < 1 << digits - 1)
    # The product is rounded up to the next whole number if that is within half of its last digit.
    gap = (whole + 1) * bottom - product
    spare_bits = sizes.bit_length(product) - digits - sizes.bit_length(gap - 1)
    return whole + sizes.minimum(sizes.maximum(spare_bits, 0), 1)


def truncated(x: Ratio) -> Int:
    if sizes.known(x.top >= 0):
        return floor(x)
    return sizes.maximum(floor(x), 0) + sizes.minimum(ceil(x), 0)


def nearest(x: Ratio) -> Int:
    """Halves go to the even number."""
    top, bottom = 2 * _exact(x).top + x.bottom, 2 * x.bottom
    is_half = 1 - sizes.minimum(top % bottom, 1)
    return top // bottom - is_half * (top // bottom % 2)


def _scaled(x: Ratio, factor: Fraction, dtype: np.dtype, needs: Needs) -> Ratio:
    simple = factor.limit_denominator(_SIMPLE)
    # In units of the greatest error that rounding makes.
    error = (factor / simple - 1) * 2 ** _digits(dtype) if simple else math.inf
    if not error or abs(error) > 2:
        return _rounded(x.top * factor.numerator, x.bottom * factor.denominator, 0, dtype, needs)
    top = x.top * simple.numerator
    if not (sizes.known(top >= 0) and x.is_whole):
        raise Inexpressible
    # Under half a unit, a product that should be whole is rounded back to it.
    drift = 0 if abs(error) < 0.5 else 1 if error > 0 else -1
    return _held(Ratio(top, simple.denominator, 2, drift), dtype, needs)


def _rounded(top: Int, bottom: Int, roundings: int, dtype: np.dtype, needs: Needs) -> Ratio:
    """The result of one operation, whose operands have had this many roundings."""
    if (whole := sizes.quotient(top, bottom)) is not None:
        top, bottom = whole, 1
    common = sizes.gcd(top, bottom)
    top, bottom = top // common, bottom // common
    is_exact = not roundings and isinstance(bottom, int) and bottom.bit_count() == 1
    return _held(Ratio(top, bottom, 0 if is_exact else roundings + 1), dtype, needs)


def _held(x: Ratio, dtype: np.dtype, needs: Needs) -> Ratio:
    """Each rounding may err by half as much as the last, so that together they stay under 1 / bottom."""
    most = 1 << max(_digits(dtype) - x.roundings, 0)
    for condition in (x.top <= most, x.top >= -most, x.bottom <= most):
        # Such a limit would refuse sizes that are nothing out of the ordinary.
        if not sizes.known(condition) and sizes.usual(abs(x.top) + x.bottom) * 16 > most:
            raise Inexpressible
        needs(condition)
    return x


def _digits(dtype: np.dtype) -> int:
    if dtype not in _DIGITS:
        raise Inexpressible
    return _DIGITS[dtype]


def _exact(x: Ratio) -> Ratio:
    if x.roundings:
        raise Inexpressible
    return x


def _fraction(number: float) -> Fraction:
    if not math.isfinite(number):
        raise Inexpressible
    return Fraction(number)


def _ratio(x: Ratio | float) -> Ratio:
    return x if isinstance(x, Ratio) else Ratio(*_fraction(x).as_integer_ratio())
