"""Chooses where values are stored. Layout affects speed, never legality."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.op import Compute
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.passes.analysis import windows
from stridewise.passes.analysis.compile_time import compile_time_values, decoded_weights
from stridewise.passes.analysis.copy_cost import repays_a_copy
from stridewise.passes.analysis.crops import crop_behind
from stridewise.passes.cleanup import erase_dead_ops, merge_duplicates
from stridewise.passes.conv_inputs import channels_last, give_vectors_of_channels
from stridewise.passes.quantized_weights import decoded_in_order
from stridewise.passes.relayout import relayout
from stridewise.support import sizes
from stridewise.support.strided import moves


def choose_layouts(graph: func.FuncOp, *, precision: str | None = None) -> None:
    """Runs convolutions channels-last, has other ops follow their operands, and packs constant factors."""
    constants = compile_time_values(graph) | decoded_weights(graph)
    pinned = {views.storage(value) for value in modules.returned(graph)}

    def choose(op: Compute) -> Layout:
        order = None if op.result in constants or op.result in pinned else _order(op, constants)
        return layout_of(op.result) if order is None else Layout.dense(shape_of(op.result), order)

    relayout(graph, choose)
    convs = (op for op in modules.body(graph) if isinstance(op, ops.Conv) and op.input not in constants)
    for conv in list(filter(repays_a_copy, convs)):
        give_vectors_of_channels(conv, constant_weight=conv.operands[1] in constants)
    erase_dead_ops(graph)
    constants, decoded = compile_time_values(graph), decoded_weights(graph)
    for op in modules.body(graph):
        if isinstance(op, ops.Contraction) and op.result not in constants:
            for position, operand in enumerate(list(op.operands)[: op.FACTORS]):
                if operand in constants or operand in decoded:
                    with ir.InsertionPoint(op), op.location:
                        order = _wanted_order(op, position, precision)
                        op.operands[position] = decoded_in_order(operand, order, decoded, _packed)
                elif isinstance(op, ops.Conv) and position == 1 and repays_a_copy(op, position):
                    with ir.InsertionPoint(op), op.location:
                        op.operands[position] = _packed(operand, _wanted_order(op, position, precision))
    # Products that share a weight, as an unrolled loop's do, share its packed copy.
    merge_duplicates(graph)
    erase_dead_ops(graph)


def _order(op: Compute, constants: set[ir.Value]) -> Shape | None:
    rank = len(shape_of(op.result))
    feeds_conv = any(isinstance(use.owner, ops.Conv) and use.operand_number == 0 for use in op.result.uses)
    if isinstance(op, ops.Conv) or feeds_conv:
        return channels_last(rank)
    if isinstance(op, ops.Contiguous) and (crop := crop_behind(op.input)):
        return layout_of(crop.result).order
    # Any other copy exists for the sake of its layout, and the others do not line up with their operands.
    if isinstance(op, ops.Contiguous | ops.Contraction | ops.Reduce):
        return None
    for operand in op.operands:
        layout = layout_of(operand)
        if operand not in constants and layout.rank == rank and not layout.repeated_axes:
            return layout.order if moves(layout.size) else None
    return None


def _wanted_order(op: ops.Contraction, position: int, precision: str | None) -> Shape:
    """The summed axis innermost, so that one wide load serves a matrix instruction."""
    rank = len(shape_of(op.operands[position]))
    if isinstance(op, ops.Conv):
        # A thread of a direct convolution takes a vector of filters, if there are that many.
        filters, channels = shape_of(op.operands[1])[:2]
        by_filter = (
            position == 1
            and windows.is_direct(op, precision)
            and not windows.repays_a_halo(op, precision)
            and sizes.gcd(filters, 4) >= sizes.gcd(channels, 4)
        )
        return (*range(1, rank), 0) if by_filter else channels_last(rank)
    return (*range(rank - 2), rank - 1, rank - 2) if position == op.FACTORS - 1 else tuple(range(rank))


def _packed(constant: ir.Value, order: Shape) -> ir.Value:
    layout = layout_of(constant)
    once = tuple(1 if axis in layout.repeated_axes else size for axis, size in enumerate(layout.shape))
    wanted = Layout.dense(once, order)
    # A part of a constant that changes with the sizes would have to be copied in every run.
    is_part = not sizes.is_fixed((once, views.first_element(constant), layout.strides))
    if is_part or wanted.broadcast(layout.shape).matches(layout):
        return constant
    packed = ops.Contiguous.build(views.without_repeats(constant, layout.repeated_axes), layout=wanted)
    return ops.Broadcast.build(packed, shape=layout.shape) if layout.repeated_axes else packed
