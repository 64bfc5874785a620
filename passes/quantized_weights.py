"""Keeps quantised weights narrow: each kernel that reads one decodes it as it loads."""

from collections.abc import Callable

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.op import Pointwise, View
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values, decoded_weights
from stridewise.passes.analysis.microscaling import microscaling_ops
from stridewise.passes.cleanup import copy_for_each_reader
from stridewise.support.graphs import reachable


def decode_for_each_reader(graph: func.FuncOp) -> None:
    """Gives every reader its own copy of the decoding ops, since shared ones would store their result."""
    decoding = [op.result for op in microscaling_ops(graph)]
    between = reachable(
        decoding, lambda x: (use.owner.result for use in x.uses if isinstance(use.owner, View))
    )
    constants = compile_time_values(graph) if decoding else set()
    copy_for_each_reader(graph, decoded_weights(graph) | set(between) - constants)


def decoded_in_order(
    value: ir.Value, order: Shape, decoded: set[ir.Value], pack: Callable[[ir.Value, Shape], ir.Value]
) -> ir.Value:
    """Builds the same value from constants that `pack` has laid out to suit this order of its axes."""
    if value not in decoded:
        return pack(value, order)
    op, wanted = value.owner, Layout.dense(shape_of(value), order)
    if isinstance(op, Pointwise):
        return op.rebuild([decoded_in_order(x, order, decoded, pack) for x in op.operands], wanted)
    inner = _operand_order(op, wanted) if isinstance(op, View) else None
    if inner is None:
        return value
    operand = decoded_in_order(op.input, inner, decoded, pack)
    return value if op.derive(layout_of(operand)) is None else op.rebuild([operand])


def _operand_order(view: View, wanted: Layout) -> Shape | None:
    if isinstance(view, ops.Transpose):
        return tuple(view.permutation[axis] for axis in wanted.order)
    if isinstance(view, ops.Reshape):
        source = wanted.reshape(shape_of(view.input))
        return None if source is None else source.order
    added = wanted.rank - len(shape_of(view.input))
    return tuple(axis - added for axis in wanted.order if axis >= added)
