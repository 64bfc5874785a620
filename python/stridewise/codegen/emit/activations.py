"""The functions that follow most products, in f32 and without branches.

A GEMM's epilogue runs on few waves, which cannot hide the branch in an exact division.
"""

import math

from stridewise.codegen.emit import coefficients
from stridewise.codegen.emit.mathlib import copysign, horner
from stridewise.codegen.emit.registers import Vec, where
from stridewise.targets.target import Backend

_LOG2_E = 1 / math.log(2)
# Below this, 1 - 2 sigmoid(-2x) would cancel.
_SMALL_TANH = 0.625


def sigmoid(backend: Backend, x: Vec, scale: float = 1) -> Vec:
    """Of x times the scale."""
    return _each(backend.flushing_reciprocal, 1 + _each(backend.flushing_exp2, x * (-scale * _LOG2_E)))


def tanh(backend: Backend, x: Vec) -> Vec:
    near = x * horner(x * x, coefficients.fit(coefficients.tanh_over_x, 0, _SMALL_TANH**2, 5))
    far = sigmoid(backend, abs(x), -2).intrinsic("fma", -2, 1)
    return where(abs(x) < _SMALL_TANH, near, copysign(far, x))


def one_plus_tanh(backend: Backend, x: Vec) -> Vec:
    return 2 * sigmoid(backend, x, 2)


def one_plus_erf(backend: Backend, x: Vec) -> Vec:
    """Adding 1 would lose what erf gains by a second polynomial near zero."""
    tail = _each(backend.flushing_exp2, abs(x) * horner(abs(x), coefficients.log2_erfc_over_x()))
    return where(x < 0, tail, 2 - tail)


# By elementwise kind. A GELU adds 1 to its function.
ALONE = {"sigmoid": sigmoid, "tanh": tanh}
PLUS_ONE = {"erf": one_plus_erf, "tanh": one_plus_tanh}


def _each(intrinsic: str, x: Vec) -> Vec:
    return Vec.join([x[n].intrinsic(intrinsic) for n in range(x.width)])
