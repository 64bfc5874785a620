"""Recognises layernorm and RMSNorm written in pieces. A missed match still runs correctly."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import value_of
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.passes.analysis.terms import Viewed
from stridewise.passes.rewrite import apply_patterns, pattern
from stridewise.passes.unflatten_norm import unflatten_norm
from stridewise.support.sizes import is_fixed


def raise_layernorm(graph: func.FuncOp) -> None:
    """Replaces layernorm and RMSNorm written in pieces with one op."""
    apply_patterns(graph, [raise_quotient, raise_scale_and_shift, unflatten_norm])


@pattern(ops.Binary)
def raise_quotient(op: ops.Binary) -> ir.Value | None:
    """scale * d / sqrt(mean(d * d) + epsilon), where d is x - mean(x) or, for RMSNorm, x."""
    shape = shape_of(op.result)
    for numerator, radicand, scales in _divisions_by_a_root(Viewed.of(op.result)):
        for spread in _spreads(radicand, shape):
            x = _uncentered(spread.deviation, spread.axes, shape)
            for deviation, *more_scales in [[numerator], *numerator.operands("multiply", either_order=True)]:
                # `x.var()` subtracts a mean of its own, which may be in another type.
                other_x = _uncentered(deviation, spread.axes, shape)
                if deviation.equals(spread.deviation) or (x and other_x and x.equals(other_x)):
                    scales = [*scales, *more_scales]
                    return _layernorm(x or deviation, op.result, spread, centered=bool(x), scales=scales)
    return None


@pattern(ops.Binary)
def raise_scale_and_shift(op: ops.Binary) -> ir.Value | None:
    """Keras writes x * inv + (bias - mean(x) * inv), where inv is scale / sqrt(variance + epsilon)."""
    shape = shape_of(op.result)
    for product, shift in Viewed.of(op.result).operands("add", either_order=True):
        for x, inverse in product.operands("multiply", either_order=True):
            for radicand, scales in _inverse_roots(inverse):
                for spread, (center, bias) in itertools.product(
                    _spreads(radicand, shape), _shifts(shift, inverse)
                ):
                    source = _uncentered(spread.deviation, spread.axes, shape)
                    if source and source.equals(x) and _is_mean_of(center, x, spread.axes, shape):
                        return _layernorm(x, op.result, spread, centered=True, scales=scales, bias=bias)
    return None


@dataclass(frozen=True)
class _Spread:
    """correction * mean(deviation²) + epsilon. An unbiased variance has a correction of n / (n - 1)."""

    deviation: Viewed
    axes: Shape
    epsilon: float
    correction: float


def _divisions_by_a_root(term: Viewed) -> Iterator[tuple[Viewed, Viewed, list[Viewed]]]:
    """Each way to read a term as numerator / sqrt(radicand), times any scales."""
    for numerator, root in term.operands("divide"):
        yield from ((numerator, radicand, []) for radicand in _radicands(root))
    for numerator, factor in term.operands("multiply", either_order=True):
        yield from ((numerator, radicand, scales) for radicand, scales in _inverse_roots(factor))


def _inverse_roots(term: Viewed) -> Iterator[tuple[Viewed, list[Viewed]]]:
    """Each way to read a term as 1 / sqrt(radicand), times any scales."""
    for factor, *scales in [[term], *term.operands("multiply", either_order=True)]:
        for numerator, root in factor.operands("divide"):
            for radicand in _radicands(root):
                yield radicand, scales if numerator.number() == 1 else [numerator, *scales]
        for radicand, exponent in factor.operands("power"):
            if exponent.number() == -0.5:
                yield radicand, scales


def _radicands(root: Viewed) -> Iterator[Viewed]:
    yield from (radicand for (radicand,) in root.operands("sqrt"))
    yield from (base for base, exponent in root.operands("power") if exponent.number() == 0.5)


def _shifts(term: Viewed, factor: Viewed) -> Iterator[tuple[Viewed, Viewed | None]]:
    """Each way to read a term as bias - center * factor, where there need be no bias."""

    def cofactors(product: Viewed) -> Iterator[Viewed]:
        return (a for a, b in product.operands("multiply", either_order=True) if b.equals(factor))

    for minuend, product in term.operands("subtract"):
        yield from ((center, minuend) for center in cofactors(product))
    for product, *bias in [[term], *term.operands("add", either_order=True)]:
        for negated in cofactors(product):
            yield from ((center, bias[0] if bias else None) for (center,) in negated.operands("negative"))


def _spreads(radicand: Viewed, shape: Shape) -> Iterator[_Spread]:
    for variance, constant in radicand.operands("add", either_order=True):
        if (epsilon := constant.number()) is None:
            continue
        for uncorrected, correction in [(variance, 1.0), *_corrections(variance)]:
            if mean := _mean(uncorrected, shape):
                yield from (_Spread(d, mean[1], epsilon, correction) for d in _squared(mean[0]))


def _corrections(term: Viewed) -> Iterator[tuple[Viewed, float]]:
    """Each way to read a term as value * a / b, for positive numbers, with their ratio."""
    for product, divisor in term.operands("divide"):
        for value, factor in product.operands("multiply", either_order=True):
            a, b = factor.number() or 0, divisor.number() or 0
            if 0 < a < math.inf and 0 < b < math.inf:
                yield value, a / b


def _mean(term: Viewed, shape: Shape) -> tuple[Viewed, Shape] | None:
    """What is averaged, and along which axes, if each element of `shape` sees the mean of its own row."""
    for kind in ("divide", "multiply"):
        for total, constant in term.operands(kind, either_order=kind == "multiply"):
            total = total.unrounded()
            reduce = total.value.owner
            if not isinstance(reduce, ops.Reduce) or reduce.kind != "sum" or shape_of(reduce.input) != shape:
                continue
            averages = _averages(kind, constant, math.prod(shape[axis] for axis in reduce.axes))
            seen, own_row = total.numbering(), Layout.dense(shape_of(total.value)).broadcast(shape)
            if averages and seen and seen.matches(own_row):
                return Viewed.of(reduce.input), reduce.axes
    return None


def _averages(kind: str, constant: Viewed, count: int) -> bool:
    """Whether dividing or multiplying by the constant makes a mean of a sum."""
    if not is_fixed(count):
        return kind == "divide" and views.uniform_size(constant.unrounded().value) == count
    expected = max(count, 1) if kind == "divide" else 1 / max(count, 1)
    return constant.number() == np.asarray(expected, dtype_of(constant.value)).item()


def _squared(term: Viewed) -> Iterator[Viewed]:
    yield from (a for a, b in term.operands("multiply") if a.equals(b))
    yield from (a for a, b in term.operands("power") if b.number() == 2)


def _is_mean_of(center: Viewed, x: Viewed, axes: Shape, shape: Shape) -> bool:
    mean = _mean(center, shape)
    return mean is not None and mean[1] == axes and mean[0].equals(x)


def _uncentered(deviation: Viewed, axes: Shape, shape: Shape) -> Viewed | None:
    """The x for which the deviation is x - mean(x)."""
    return next(
        (x for x, center in deviation.operands("subtract") if _is_mean_of(center, x, axes, shape)), None
    )


def _layernorm(
    x: Viewed,
    like: ir.Value,
    spread: _Spread,
    *,
    centered: bool,
    scales: Sequence[Viewed],
    bias: Viewed | None = None,
) -> ir.Value:
    """Computes in the widest type among its operands and `like`, and stores as `like` does."""
    g = BuilderAt(like.owner)
    steps = [(g.multiply, scale.build(g)) for scale in scales] + ([(g.add, bias.build(g))] if bias else [])
    y = x.build(g)
    dtype = max([dtype_of(like), y.dtype, *(operand.dtype for _, operand in steps)], key=lambda d: d.itemsize)
    epsilon = spread.epsilon / spread.correction
    y = g.layernorm(g.cast(y, dtype), axis=spread.axes, epsilon=epsilon, centered=centered)
    if spread.correction != 1:
        y *= spread.correction**-0.5
    for apply, operand in steps:
        y = apply(y, g.cast(operand, dtype))
    result = value_of(g.cast(y, dtype_of(like)))
    result.set_type(like.type)
    return result
