"""The numbers in the formulas of `mathlib` and `activations`.

Polynomials are interpolated at Chebyshev nodes, from Python's `math`.
"""

import decimal
import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial


@functools.cache
def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


def natural_log(number: int) -> Fraction:
    return Fraction(decimal.Context(prec=40).ln(number))


def log1p_over_x(x: float) -> float:
    return math.log1p(x) / x


def erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def log2_erfc_past_one(excess: float) -> float:
    return math.log2(math.erfc(1 + excess))


@functools.cache
def log2_erfc_over_x() -> list[float]:
    """By least squares on erfc's own error. The last is negative, so that erfc falls to 0 beyond the fit."""
    x = np.linspace(0.01, 4, 400)
    erfc = np.vectorize(math.erfc)(x)
    return [float(c) for c in Polynomial.fit(x, np.log2(erfc) / x, 7, w=x * erfc).convert().coef]


def tanh_over_x(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def scaled_erfc(ratio: float) -> float:
    x = 3 * (1 + ratio) / (1 - ratio)
    return math.erfc(x) * math.exp(x * x)


def arctan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


@functools.cache
def pieces_of_one_over_two_pi(bits: int, count: int) -> list[Fraction]:
    def arctan_of_reciprocal(n: int) -> Fraction:
        terms = (Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(bits * count // 4 + 10))
        return sum(terms, Fraction())

    pi = 16 * arctan_of_reciprocal(5) - 4 * arctan_of_reciprocal(239)
    return [Fraction(int(2**end / (2 * pi)) % 2**bits, 2**end) for end in range(bits, bits * count + 1, bits)]
