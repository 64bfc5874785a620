"""Local simplifications, folding of small constants, and common subexpressions."""

import functools
import operator

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import elementwise, folding, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import value_of
from stridewise.dialects.intervals import Intervals, stays_in_range
from stridewise.dialects.op import Anchor, Compute, Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes import history
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.analysis.quantizers import as_quantized, quantized_from
from stridewise.passes.analysis.terms import Viewed
from stridewise.passes.cleanup import merge_duplicates
from stridewise.passes.eliminate_contiguous import drop_redundant_copy, read_through_copies
from stridewise.passes.regroup_concats import regroup_concats
from stridewise.passes.rewrite import apply_patterns, pattern
from stridewise.passes.shorten_views import shorten_views
from stridewise.support import dtypes
from stridewise.support.sizes import greatest, is_fixed, known

_LARGEST_INLINE_CONSTANT = 256


def simplify(graph: func.FuncOp) -> None:
    """Folds small constants, merges views and duplicates, and moves broadcasts after arithmetic."""
    shorten_views(graph)
    _fold_known_comparisons(graph)
    apply_patterns(
        graph,
        [
            fold_empty_result,
            fold_empty_operand,
            drop_identity_view,
            merge_reshapes,
            merge_transposes,
            drop_redundant_copy,
            read_through_copies(set()),
            broadcast_after_computing,
            broadcast_after_combining,
            broadcast_instead_of_gathering,
            fold_small_constant,
            expand_small_power,
            unflatten_softmax,
            fold_nan_guard_into_softmax,
            fold_zeros_into_conv,
            drop_requantization,
        ],
    )
    regroup_concats(graph)
    merge_duplicates(graph)


@pattern(Compute)
def fold_empty_result(op: Compute) -> ir.Value | None:
    if not layout_of(op.result).is_empty:
        return None
    shape = shape_of(op.result)
    empty = ops.Constant.of(np.empty([size if is_fixed(size) else 1 for size in shape]), dtype_of(op.result))
    return empty if is_fixed(shape) else ops.Broadcast.build(empty, shape=shape)


@pattern(Anchor)
def fold_empty_operand(op: Anchor) -> ir.Value | None:
    """With nothing to combine, every element is the value that combining starts from."""
    if isinstance(op, ops.Sort | ops.Attention | ops.Recurrence) or not any(
        layout_of(operand).is_empty for operand in op.operands
    ):
        return None
    dtype = dtype_of(op.result)
    start = elementwise.identity(op.parameters.get("kind", "sum"), dtype)
    return _spread(ops.Constant.of(start, dtype), op.result)


@pattern(ops.Conv)
def fold_zeros_into_conv(conv: ops.Conv) -> ir.Value | None:
    """A convolution's own padding costs no copy, and leaves its loads whole and aligned."""
    pad = conv.input.owner
    if not isinstance(pad, ops.Pad) or views.uniform_constant(pad.operands[1]) != 0:
        return None
    if {*pad.low[:2], *pad.high[:2]} != {0}:
        return None
    low, high = (
        tuple(map(operator.add, *ends)) for ends in ((conv.low, pad.low[2:]), (conv.high, pad.high[2:]))
    )
    return conv.rebuild([pad.input, conv.operands[1]], low=low, high=high)


@pattern(View)
def drop_identity_view(view: View) -> ir.Value | None:
    # Equal types are not enough: an input may have the same stride on two axes.
    in_order = views.only_reshapes(view) or (
        isinstance(view, ops.Transpose) and list(view.permutation) == sorted(view.permutation)
    )
    return view.input if in_order and view.input.type == view.result.type else None


@pattern(ops.Reshape)
def merge_reshapes(outer: ops.Reshape) -> ir.Value | None:
    inner = outer.input.owner
    if not isinstance(inner, ops.Reshape) or outer.derive(layout_of(inner.input)) is None:
        return None
    return ops.Reshape.build(inner.input, shape=outer.shape, layout=layout_of(outer.result))


@pattern(ops.Transpose)
def merge_transposes(outer: ops.Transpose) -> ir.Value | None:
    inner = outer.input.owner
    if not isinstance(inner, ops.Transpose):
        return None
    return ops.Transpose.build(inner.input, permutation=[inner.permutation[a] for a in outer.permutation])


@pattern(Pointwise)
def broadcast_after_computing(op: Pointwise) -> ir.Value | None:
    """Along an axis that every operand repeats, one element is enough."""
    repeated = set.intersection(*(set(layout_of(operand).repeated_axes) for operand in op.operands))
    if not repeated or isinstance(op, ops.Contiguous):
        return None
    # No element means nothing to check.
    if isinstance(op, ops.Check) and not known(layout_of(op.result).size > 0):
        return None
    once = [views.without_repeats(operand, sorted(repeated)) for operand in op.operands]
    return _spread(op.build(*once, **op.parameters), op.result)


@pattern(ops.Matmul, ops.RowOp)
def broadcast_after_combining(op: ops.Matmul | ops.RowOp) -> ir.Value | None:
    """The same for a changing batch. What is left may be a constant, as it is where the batch is fixed."""
    shape = shape_of(op.input)
    combined = op.axes if isinstance(op, ops.RowOp) else (len(shape) - 2, len(shape) - 1)
    repeated = set.intersection(*(set(layout_of(operand).repeated_axes) for operand in op.operands))
    if not (batch := sorted(axis for axis in repeated.difference(combined) if not is_fixed(shape[axis]))):
        return None
    return _spread(
        op.build(*(views.without_repeats(x, batch) for x in op.operands), **op.parameters), op.result
    )


@pattern(ops.Gather)
def broadcast_instead_of_gathering(op: ops.Gather) -> ir.Value | None:
    """Along an axis that repeats, as in a resized mask of ones, every index in range finds the same."""
    shape, axis, indices = shape_of(op.input), op.axis, op.operands[1]
    if axis not in layout_of(op.input).repeated_axes or not stays_in_range(op, Intervals().of(indices)):
        return None
    lined_up = (*shape[:axis], *[1] * layout_of(indices).rank, *shape[axis + 1 :])
    return _spread(ops.Reshape.build(views.without_repeats(op.input, [axis]), shape=lined_up), op.result)


@pattern(Compute)
def fold_small_constant(op: Compute) -> ir.Value | None:
    layout = layout_of(op.result)
    if greatest(layout.size) > _LARGEST_INLINE_CONSTANT or not layout.is_dense or isinstance(op, ops.Check):
        return None
    if not all(isinstance(views.storage(operand).owner, ops.Constant) for operand in op.operands):
        return None
    value = folding.cheap_value(op.result)
    return None if value is None else ops.Constant.of(value, value.dtype)


@pattern(ops.Binary)
def expand_small_power(op: ops.Binary) -> ir.Value | None:
    """Multiplying is exact where exp and log are not, and faster."""
    exponent = views.uniform_constant(op.operands[1]) if op.kind == "power" else None
    x, layout = op.input, layout_of(op.result)
    if exponent == 1:
        return ops.Contiguous.build(x, layout=layout)
    if exponent in (2, 3):
        factor = x if exponent == 2 else ops.Binary.build(x, x, kind="multiply")
        return ops.Binary.build(factor, x, kind="multiply", layout=layout)
    return None


@pattern(ops.Reshape)
def unflatten_softmax(outer: ops.Reshape) -> ir.Value | None:
    """ONNX's version converter makes a matrix of a softmax's operand, which would hide attention."""
    softmax, shape = outer.input.owner, outer.shape
    if not isinstance(softmax, ops.Softmax) or not isinstance(inner := softmax.input.owner, ops.Reshape):
        return None
    flat = shape_of(inner.result)
    keeps_rows = softmax.axes == (len(flat) - 1,) and flat[-1:] == shape[-1:]
    if (
        not keeps_rows
        or softmax.visible is not None
        or shape_of(inner.input) != shape
        or len(list(softmax.result.uses)) > 1
    ):
        return None
    return softmax.rebuild([inner.input], layout_of(outer.result), axes=(len(shape) - 1,))


@pattern(ops.Where)
def fold_nan_guard_into_softmax(guard: ops.Where) -> ir.Value | None:
    """PyTorch exports attention with where(isnan(p), 0, p), for rows that are fully masked."""
    condition, replacement, weights = guard.operands
    test, softmax = condition.owner, weights.owner
    if not (isinstance(test, ops.Unary) and test.kind == "isnan" and test.input == weights):
        return None
    if not isinstance(softmax, ops.Softmax) or views.uniform_constant(replacement) != 0:
        return None
    return softmax.rebuild(softmax.operands, layout_of(guard.result), nan_to_zero=True)


@pattern(ops.Cast)
def drop_requantization(cast: ops.Cast) -> ir.Value | None:
    """Quantisers put a pair around every reshape, which gives back the same codes."""
    real, grid = quantized_from(cast.result) or (None, None)
    source = real and as_quantized(real, ())
    if not source or source.grid != grid:
        return None
    # On the way through a narrower float, a code might move.
    if (term := Viewed.of(real)).unrounded() != term or dtype_of(term.value) != dtypes.F32:
        return None
    g = BuilderAt(cast)
    return value_of(g.layout_like(source.codes.build(g), cast.result))


def _fold_known_comparisons(graph: func.FuncOp) -> None:
    """Such as of positions with zero, which would otherwise be computed in each run, or stored as a table."""
    intervals, answers = Intervals(), []
    constants = functools.cache(lambda: compile_time_values(graph))
    for op in modules.body(graph):
        compares = isinstance(op, ops.Binary) and elementwise.KINDS[op.kind].predicate
        found = intervals.of(op.result) if compares else None
        if found and found.low == found.high and (views.depends_on_sizes(op) or op.result in constants()):
            answers.append((op, bool(found.low)))
    for op, answer in answers:
        with ir.InsertionPoint(op), op.location:
            constant = _spread(ops.Constant.of(answer, dtype_of(op.result)), op.result)
        history.hand_over(op, constant)
        op.result.replace_all_uses_with(constant)


def _spread(value: ir.Value, like: ir.Value) -> ir.Value:
    return ops.Contiguous.build(ops.Broadcast.build(value, shape=shape_of(like)), layout=layout_of(like))
