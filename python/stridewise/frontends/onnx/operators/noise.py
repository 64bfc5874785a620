"""Random operators. An element is a hash of its position and of a key, which a session draws for each run."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph, Operand
from stridewise.frontends.onnx.operators.reductions import index_of_extreme
from stridewise.frontends.onnx.registry import Ints, Node, operator
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.support import dtypes, limits

# SplitMix64's increment, and the shift and the multiplier of each of its rounds.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# As many as f32 holds exactly.
_BITS = 24


@dataclass(frozen=True)
class Drawn:
    """A random tensor's shape and type, which are given or are those of another."""

    like: Tensor | None = None
    _: KW_ONLY
    shape: Ints = ()
    dtype: int | None = None
    seed: float = 0.0

    def fractions(self, g: Graph, node: Node) -> tuple[Tensor, Tensor]:
        return _fractions(g, node.random_key(), self.shape if self.like is None else self.like.shape)

    def typed(self, g: Graph, values: Tensor) -> Tensor:
        dtype = dtype_for(self.dtype) if self.dtype else dtypes.F32 if self.like is None else self.like.dtype
        require(dtypes.is_float(dtype), f'random numbers cannot be {dtypes.NAMES[dtype]}; set "dtype"')
        return g.cast(values, dtype)


@operator("RandomUniform", "RandomUniformLike", is_random=True, ranged=True)
def uniform(g: Graph, drawn: Drawn, *, low: float = 0.0, high: float = 1.0, node: Node) -> Tensor:
    fraction, _ = drawn.fractions(g, node)
    return drawn.typed(g, fraction * (high - low) + low)


@operator("RandomNormal", "RandomNormalLike", is_random=True, ranged=True)
def normal(g: Graph, drawn: Drawn, *, mean: float = 0.0, scale: float = 1.0, node: Node) -> Tensor:
    """By the Box–Muller transform."""
    radius, turn = drawn.fractions(g, node)
    standard = g.sqrt(g.log(1 - radius) * -2) * g.cos(turn * math.tau)
    return drawn.typed(g, standard * scale + mean)


@operator("Bernoulli", is_random=True, ranged=True)
def bernoulli(g: Graph, chance: Tensor, *, dtype: int | None = None, seed: float = 0.0, node: Node) -> Tensor:
    fraction, _ = _fractions(g, node.random_key(), chance.shape)
    return g.cast(fraction < chance, dtype_for(dtype) if dtype else chance.dtype)


@operator("Multinomial", is_random=True, ranged=True)
def multinomial(
    g: Graph, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0, node: Node
) -> Tensor:
    require(logits.ndim == 2, f"it needs a batch and classes, not shape {logits.shape}")
    require(dtype_for(dtype) in (dtypes.I32, dtypes.I64), '"dtype" must be int32 or int64')
    batch, classes = logits.shape
    assume(g, classes > 0, "there are no classes to draw from")
    # Large logits would round the noise away.
    logits = widened(logits)
    greatest = g.max(logits, 1, keepdims=True)
    checks.ensure(
        g, abs(greatest) < math.inf, "a row of logits has NaN, +inf or only -inf, so it gives no chances"
    )
    rows = g.broadcast((logits - greatest)[:, None], (batch, sample_size, classes))
    return g.cast(drawn_class(g, rows, node.random_key()), dtype_for(dtype))


def drawn_class(g: Graph, logits: Tensor, key: Tensor) -> Tensor:
    """Along the last axis. Gumbel noise needs no sums, so rounding never picks one with no chance."""
    coarse, fine = _fractions(g, key, logits.shape)
    # An unlikely class wins by a tiny fraction, so those need more bits. Neither 0 nor 1 has finite noise.
    fraction = g.minimum(coarse + (fine + 2.0**-_BITS) * 2.0**-_BITS, 1 - 2.0**-_BITS)
    return index_of_extreme("max", g, logits - g.log(-g.log1p(-fraction)), axis=-1, keepdims=False)


@operator("Dropout", is_random=True, ranged=True)
def dropout(
    g: Graph, x: Tensor, ratio: Operand = 0.5, training_mode: bool = False, *, seed: int = 0, node: Node
) -> Iterator[Tensor]:
    if training_mode and isinstance(ratio, Tensor):
        ratio = node.constants.required_value(ratio, "ratio").item()
    if not training_mode or not ratio:
        yield x
        yield g.broadcast(g.constant(1, dtypes.BOOL if node.opset >= 10 else x.dtype), x.shape)
        return
    require(0 < ratio < 1, f'"ratio" must be at least 0 and less than 1, not {ratio}')
    fraction, _ = _fractions(g, node.random_key(), x.shape)
    kept = fraction >= ratio
    yield g.cast(widened(x) * g.cast(kept, dtypes.F32) / (1 - ratio), x.dtype)
    yield kept


def later_key(key: Tensor, draws: Tensor | int) -> Tensor:
    """A key whose numbers lie further on in the same stream than those of so many tensors can reach."""
    stride = (limits.ELEMENTS.most + 1) * _INCREMENT % (1 << 64)
    if isinstance(draws, Tensor):
        return key + draws * stride
    return key + draws * stride % (1 << 64) if draws else key


def _fractions(g: Graph, key: Tensor, shape: Ints) -> tuple[Tensor, Tensor]:
    """Two independent numbers in [0, 1) for each element."""
    bits = g.reshape(g.iota((math.prod(shape),), 0, "u64"), shape) * _INCREMENT + key
    for shift, multiplier in _ROUNDS:
        bits = g.bitwise_xor(bits, g.right_shift(bits, shift)) * multiplier
    upper, lower = g.right_shift(bits, 64 - _BITS), g.bitwise_and(bits, (1 << _BITS) - 1)
    return g.cast(upper, "f32") * 2.0**-_BITS, g.cast(lower, "f32") * 2.0**-_BITS
