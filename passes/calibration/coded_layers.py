"""A product whose codes and steps have been chosen, and the ops that replace it."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import ops, views
from stridewise.dialects.building import checks
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, builder_of, building, value_of
from stridewise.dialects.op import Literal, Op, Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.calibration.histograms import Code
from stridewise.support import dtypes
from stridewise.support.graphs import reachable

Product = ops.Matmul | ops.Conv
# Short of overflowing f32, these make no NaN.
_SAFE_KINDS = ("add", "subtract", "multiply", "maximum", "minimum")


class Input(NamedTuple):
    """A code is its value over its channel's step, plus its zero. The arrays broadcast against it."""

    steps: np.ndarray
    zeros: np.ndarray
    means: np.ndarray


class Layer(NamedTuple):
    """The result is the product of the codes, times its steps, plus its offsets."""

    op: Product
    input: Input
    codes: np.ndarray
    steps: np.ndarray
    offsets: np.ndarray


def replace_product(layer: Layer, code: Code, constants: Collection[ir.Value]) -> None:
    """A bias joins the offsets."""
    op, users = layer.op, [use.owner for use in layer.op.result.uses]
    biases = (
        [x for x in users[0].operands if x in constants] if len(users) == 1 and _is_a_sum(users[0]) else []
    )
    last = users[0] if biases else op
    g = BuilderAt(last, ir.Location.fused([op.location, last.location]))
    x = _codes(Tensor(g, op.input), layer.input, code)
    weight = g.broadcast(g.constant(layer.codes), shape_of(op.operands[1]))
    summed = {"precision": None, "dtype": dtypes.I32 if code.is_linear else dtypes.F32}
    total = g.cast(build(g, type(op), x, weight, **op.parameters | summed), dtypes.F32)
    offsets = g.constant(layer.offsets)
    for bias in biases:
        offsets += g.cast(_without_repeats(g, bias), dtypes.F32)
    result = g.cast(total * g.constant(layer.steps) + offsets, op.dtype)
    last.result.replace_all_uses_with(value_of(g.layout_like(result, Tensor(g, last.result))))


def share_with_residuals(layers: list[Layer], code: Code, is_kept: Callable[[ir.OpView], bool]) -> None:
    """A sum that reads an int8 convolution's input takes its codes too, so that it is not stored twice.

    Images are large for their work. A matmul's residual has outliers, and fp8 has too few bits for one.
    """
    products = {layer.op for layer in layers}
    images = {layer.op.input: layer.input for layer in layers if isinstance(layer.op, ops.Conv)}
    for x, fitted in images.items() if code.is_linear else ():
        others = [(use.owner, use.operand_number) for use in x.uses if use.owner not in products]
        others = [(op, at) for op, at in others if not (isinstance(op, ops.Unary) and op.kind == "isnan")]
        is_stored = isinstance(views.storage(x).owner, Op)
        if is_stored and all(_ends_a_block(op, at, products) and not is_kept(op) for op, at in others):
            for op, position in others:
                g = BuilderAt(op)
                codes = g.cast(_codes(Tensor(g, x), fitted, code), dtypes.F32)
                centred = _plus(codes, -fitted.zeros)
                op.operands[position] = value_of(g.cast(centred * g.constant(fitted.steps), dtype_of(x)))


def refuse_nan(layers: list[Layer]) -> None:
    """An integer code would stand for some plausible number."""
    products = {layer.op for layer in layers}

    def sources(value: ir.Value) -> list[ir.Value]:
        return list(op.operands) if isinstance(op := value.owner, Op) and op not in products else []

    def is_safe(op: object) -> bool:
        is_plain = isinstance(op, Literal | View | ops.Contiguous | ops.Pool | ops.Pad | ops.Concat)
        return is_plain or op in products or (isinstance(op, ops.Binary) and op.kind in _SAFE_KINDS)

    for x, op in {layer.op.input: layer.op for layer in reversed(layers)}.items():
        if not all(is_safe(value.owner) for value in reachable([x], sources)):
            g = BuilderAt(op)
            checks.ensure(g, ~g.isnan(x), "its input holds a NaN, which int8 cannot")


def _ends_a_block(op: ir.OpView, position: int, products: Collection[Product]) -> bool:
    """Whether it adds an operand to what quantised products have made of something."""

    def sources(value: ir.Value) -> list[ir.Value]:
        return list(value.owner.operands) if isinstance(value.owner, Pointwise | View) else []

    return _is_a_sum(op) and any(x.owner in products for x in reachable([op.operands[1 - position]], sources))


def _is_a_sum(op: ir.OpView) -> bool:
    return isinstance(op, ops.Binary) and op.kind == "add"


def _without_repeats(g: BuilderAt, x: ir.Value) -> Tensor:
    with building(g):
        return Tensor(g, views.without_repeats(x, layout_of(x).repeated_axes))


def _codes(x: Tensor, fitted: Input, code: Code) -> Tensor:
    g = builder_of(x)
    scaled = g.cast(x, dtypes.F32) * g.constant(1 / fitted.steps)
    shifted = _plus(scaled, fitted.zeros)
    rounded = g.rint(shifted) if code.is_linear else shifted
    return g.cast(g.minimum(g.maximum(rounded, code.least), code.largest), code.dtype)


def _plus(x: Tensor, zeros: np.ndarray) -> Tensor:
    """One number for all channels needs no load."""
    if zeros.min() < zeros.max():
        return x + builder_of(x).constant(zeros)
    return x + float(zeros.max()) if zeros.any() else x
