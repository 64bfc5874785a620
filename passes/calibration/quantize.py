"""Turns the products of a float model into products of 8-bit codes, with ranges from the samples.

Only a product's factors are quantised. What it gives stays a float, so a norm loses nothing.
"""

import math
from collections.abc import Collection

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import interpreter, loops, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.locations import is_speculated, nodes_of
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis import windows
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.calibration.coded_layers import (
    Input,
    Layer,
    Product,
    refuse_nan,
    replace_product,
    share_with_residuals,
)
from stridewise.passes.calibration.histograms import Code, Histogram
from stridewise.passes.calibration.samples import Samples, arguments_of, observe, sizes_of
from stridewise.passes.cleanup import erase_dead_ops, merge_duplicates
from stridewise.passes.narrow_precision import is_kept, kept_names
from stridewise.passes.raise_integer_products import LONGEST_SAFE_SUM
from stridewise.support import dtypes, parts, sizes

# The graph's attribute that holds each quantised layer's name and error.
LAYER_ERRORS = "sw.layer_errors"
# A shorter sum, such as an image's first, gains nothing, and its errors do not average out.
_FEWEST_CHANNELS = 16
_SAMPLES_FOR_THE_SUMMARY, _ROWS_FOR_THE_SUMMARY = 4, 256

# A product's input, and the axis of its channels.
_Source = tuple[ir.Value, int]
# For a product and its input or result: a part of it in each of the first samples.
_Excerpts = dict[tuple[Product, ir.Value], list[np.ndarray]]


def quantize_products(
    graph: func.FuncOp, *, code: Code, keep_f32: Collection[str], calibration: Samples
) -> None:
    """Quantises the matmuls and convolutions that have constant weights."""
    kept, samples = kept_names(keep_f32), arguments_of(graph, calibration)
    constants, body = compile_time_values(graph), modules.body(graph)
    phases = loops.Phases(body)
    products = [
        op
        for op in body
        if isinstance(op, Product)
        and _repays(op, constants)
        and not (is_kept(op, kept) or is_speculated(op.location) or loops.repeats(phases.of(op)))
    ]
    inputs, excerpts = _calibrate(graph, products, samples, code)
    planned = (_plan(op, inputs[_source(op)], code) for op in products if _source(op) in inputs)
    layers = list(filter(None, planned))
    _record_errors(graph, layers, excerpts, [sizes_of(graph, each) for each in samples], code)
    if code.is_linear:
        refuse_nan(layers)
    share_with_residuals(layers, code, lambda op: is_kept(op, kept))
    for layer in layers:
        replace_product(layer, code, constants)
    erase_dead_ops(graph)
    # Products of one tensor share its codes.
    merge_duplicates(graph)


def layer_errors(graph: func.FuncOp) -> list[tuple[str, float]]:
    return [(name.value, error.value) for name, error in graph.attributes.get(LAYER_ERRORS, ())]


def _repays(op: Product, constants: set[ir.Value]) -> bool:
    (x, weight), is_conv = op.operands, isinstance(op, ops.Conv)
    if weight not in constants or x in constants or dtypes.computed_in(dtype_of(x)) != dtypes.F32:
        return False
    summed = shape_of(weight)[1:] if is_conv else shape_of(weight)[-2:-1]
    if (
        not sizes.is_fixed(summed)
        or layout_of(op.result).is_empty
        or (is_conv and windows.is_direct(op, "f16"))
    ):
        return False
    return summed[0] >= _FEWEST_CHANNELS and math.prod(summed) <= LONGEST_SAFE_SUM


def _source(op: Product) -> _Source:
    return op.input, 1 if isinstance(op, ops.Conv) else len(shape_of(op.input)) - 1


def _calibrate(
    graph: func.FuncOp, products: list[Product], samples: list[list[np.ndarray]], code: Code
) -> tuple[dict[_Source, Input], _Excerpts]:
    histograms = {(x, axis): Histogram(shape_of(x)[axis]) for x, axis in map(_source, products)}
    excerpts: _Excerpts = {(op, x): [] for op in products for x in (op.input, op.result)}

    def record(value: ir.Value, array: np.ndarray) -> None:
        for op in {value.owner, *(use.owner for use in value.uses)}:
            if (kept := excerpts.get((op, value))) is not None and len(kept) < _SAMPLES_FOR_THE_SUMMARY:
                kept.append(_excerpt(op, array))
        for axis in range(array.ndim):
            if histogram := histograms.get((value, axis)):
                histogram.add(parts.without_repeats(np.moveaxis(array, axis, -1), array.ndim - 1))

    for number, arguments in enumerate(samples if products else ()):
        observe(graph, arguments, number, record)
    # Hardware pads with the code 0, which must then stand for 0.
    padded = {_source(op) for op in products if isinstance(op, ops.Conv) and set(op.low + op.high) != {0}}

    def fitted(source: _Source, histogram: Histogram) -> Input:
        is_shifted = code.is_linear and not (histogram.is_signed or source in padded)
        steps, means = histogram.steps(code, code.largest * (1 + is_shifted)), histogram.means
        zeros = np.full_like(steps, -code.largest * is_shifted)
        if not (code.is_linear or source in padded):
            # A float's error grows with its size, so each channel is centred. Its 0 stays exact.
            zeros = code.rounded(-means / steps).astype(np.float32)
        shape = (-1, *[1] * (len(shape_of(source[0])) - 1 - source[1]))
        return Input(*(each.reshape(shape) for each in (steps, zeros, means)))

    return {source: fitted(source, each) for source, each in histograms.items() if each.has_a_range}, excerpts


def _plan(op: Product, x: Input, code: Code) -> Layer | None:
    """Each column of a matmul, or filter of a convolution, has a step of its own."""
    operand, is_conv = op.operands[1], isinstance(op, ops.Conv)
    batch = range(0 if is_conv else len(shape_of(operand)) - 2)
    with ir.InsertionPoint(op), op.location:
        once = views.without_repeats(
            operand, [axis for axis in layout_of(operand).repeated_axes if axis in batch]
        )
    if (weight := interpreter.constant_value(once)) is None or not np.isfinite(weight).all():
        return None

    def along_weight(channels: np.ndarray) -> np.ndarray:
        if not is_conv:
            return channels[:, None]
        return channels.reshape(op.groups, -1, *channels.shape[1:]).repeat(len(weight) // op.groups, 0)

    summed = tuple(range(1, weight.ndim)) if is_conv else -2
    scaled = weight.astype(np.float32) * along_weight(x.steps)
    steps = np.maximum(
        np.abs(scaled).max(summed, keepdims=True) / np.float32(code.largest), np.finfo(np.float32).tiny
    )
    codes = code.rounded(scaled / steps)
    # With these the mean input gives the exact result, whatever its zero and the weights' rounding.
    means, rounded = along_weight(x.means / x.steps), codes.astype(np.float32) * steps
    offsets = (
        (scaled * means - rounded * (means + along_weight(x.zeros)))
        .sum(summed, keepdims=True)
        .astype(np.float32)
    )
    return Layer(op, x, codes, *(each.swapaxes(0, 1) if is_conv else each for each in (steps, offsets)))


def _excerpt(op: Product, array: np.ndarray) -> np.ndarray:
    """Of its input or its result: the first image, or some of the rows."""
    if isinstance(op, ops.Conv):
        return array[:1].copy()
    return array[..., :: -(-math.prod(array.shape[:-1]) // _ROWS_FOR_THE_SUMMARY) or 1, :].copy()


def _record_errors(
    graph: func.FuncOp, layers: list[Layer], excerpts: _Excerpts, points: list[sizes.Point], code: Code
) -> None:
    """Each layer's own relative error, given the float model's input to it."""
    squares = np.zeros((len(layers), 2))
    for sums, (op, x, codes, steps, offsets) in zip(squares, layers):
        for given, exact, point in zip(excerpts[op, op.input], excerpts[op, op.result], points):
            factors = code.rounded(given / x.steps + x.zeros), codes
            difference = interpreter.product(op, *factors, exact.shape, point) * steps + offsets - exact
            sums += np.square(difference).sum(), np.square(exact, dtype=np.float64).sum()
    errors = np.sqrt(squares[:, 0] / np.maximum(squares[:, 1], np.finfo(np.float64).tiny))
    graph.attributes[LAYER_ERRORS] = ir.ArrayAttr.get(
        [
            ir.ArrayAttr.get([ir.StringAttr.get(_name(layer.op)), ir.FloatAttr.get_f64(error)])
            for layer, error in zip(layers, errors)
        ]
    )


def _name(op: Product) -> str:
    return ",".join(dict.fromkeys(node.name for node in nodes_of(op.location))) or op.word
