"""Random operators, once `seeding` has given each a key: an element is a hash of that and of its position."""

import math

from stridewise import dtypes
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.registry import Ints, operator
from stridewise.frontends.onnx.seeding import PRIVATE_DOMAIN
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.frontends.tensor import Tensor

# SplitMix64's increment, and the shift and the multiplier of each of its rounds.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# As many as f32 holds exactly.
_BITS = 24


@operator(f"{PRIVATE_DOMAIN}.RandomUniform", f"{PRIVATE_DOMAIN}.RandomUniformLike")
def uniform(
    g: Graph,
    key: Tensor,
    like: Tensor | None = None,
    *,
    shape: Ints = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    fraction, _ = _fractions(g, key, shape if like is None else like.shape)
    return _typed(g, fraction * (high - low) + low, dtype, like)


@operator(f"{PRIVATE_DOMAIN}.RandomNormal", f"{PRIVATE_DOMAIN}.RandomNormalLike")
def normal(
    g: Graph,
    key: Tensor,
    like: Tensor | None = None,
    *,
    shape: Ints = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    """By the Box–Muller transform."""
    radius, turn = _fractions(g, key, shape if like is None else like.shape)
    standard = g.sqrt(g.log(1 - radius) * -2) * g.cos(turn * math.tau)
    return _typed(g, standard * scale + mean, dtype, like)


def _fractions(g: Graph, key: Tensor, shape: Ints) -> tuple[Tensor, Tensor]:
    """Two independent numbers in [0, 1) for each element."""
    bits = g.reshape(g.iota((math.prod(shape),), 0, "u64"), shape) * _INCREMENT + key
    for shift, multiplier in _ROUNDS:
        bits = g.bitwise_xor(bits, g.right_shift(bits, shift)) * multiplier
    upper, lower = g.right_shift(bits, 64 - _BITS), g.bitwise_and(bits, (1 << _BITS) - 1)
    return g.cast(upper, "f32") * 2.0**-_BITS, g.cast(lower, "f32") * 2.0**-_BITS


def _typed(g: Graph, values: Tensor, code: int | None, like: Tensor | None) -> Tensor:
    dtype = dtype_for(code) if code else dtypes.F32 if like is None else like.dtype
    require(dtypes.is_float(dtype), f'random numbers cannot be {dtypes.NAMES[dtype]}; set "dtype"')
    return g.cast(values, dtype)
