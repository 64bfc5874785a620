"""General prologue and epilogue fusion. Afterwards the graph holds only calls, views and constants."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Anchor, Literal
from stridewise.dialects.tensor_type import layout_of
from stridewise.passes.analysis.grouping import Grouping
from stridewise.passes.analysis.norm_prologues import norm_prologues
from stridewise.passes.analysis.positions import counted_values
from stridewise.passes.attention_operands import simplify_attention_operands
from stridewise.passes.cleanup import copy_for_each_reader, erase_dead_ops, erase_unused_functions
from stridewise.passes.decompose_attention import decompose_attention
from stridewise.passes.key_ranges import add_key_ranges
from stridewise.passes.outline import outline
from stridewise.passes.place_loop_values import place_loop_values
from stridewise.passes.place_updates import place_updates
from stridewise.passes.quantized_weights import decode_for_each_reader
from stridewise.passes.raise_attention import raise_attention
from stridewise.passes.rewrite import respell

_CALLER_OWNS_IT = "the caller may write to an output, so it cannot be a view of the weights"


def fuse_kernels(graph: func.FuncOp) -> None:
    """Groups every op that runs on the device into a kernel."""
    raise_attention(graph)
    decompose_attention(graph)
    decode_for_each_reader(graph)
    erase_dead_ops(graph)
    _copy_returned_literals(graph)
    add_key_ranges(graph)
    simplify_attention_operands(graph)
    copy_for_each_reader(graph, counted_values(graph))
    copy_for_each_reader(graph, norm_prologues(graph))
    erase_dead_ops(graph)
    erase_unused_functions(graph)
    place_loop_values(graph)
    place_updates(graph)
    grouping = Grouping(graph)
    for op in grouping.free_ops():
        if isinstance(op, ops.Attention):
            grouping.start(op)
    # Segments may cover little of their operand, which can then be far too large to store.
    for op in grouping.free_ops():
        if isinstance(op, ops.SegmentReduce):
            grouping.take_producers(grouping.start(op))
    # Softmax picks early so that a mask is added in its f32 registers, not stored with the scores.
    for op in grouping.free_ops():
        if isinstance(op, ops.Softmax) and grouping.is_free(op):
            grouping.grow(grouping.start(op))
    for group in grouping.groups:
        grouping.take_consumers(group)
    # Epilogues come before prologues: an epilogue computes each element once.
    for op in grouping.free_ops():
        if isinstance(op, Anchor) and grouping.is_free(op) and op.result not in grouping.norm_prologues:
            grouping.take_consumers(grouping.start(op))
    for group in grouping.groups:
        grouping.grow(group)
    # A norm that its product had no room for must start a kernel, before a map can take its neighbours.
    for op in grouping.free_ops():
        if isinstance(op, Anchor) and grouping.is_free(op):
            grouping.grow(grouping.start(op))
    for op in reversed(grouping.free_ops()):
        if grouping.is_free(op):
            grouping.grow(grouping.start(op))
    outline(graph, [group.members for group in grouping.groups])


def _copy_returned_literals(graph: func.FuncOp) -> None:
    """The caller may write to a result, so it cannot be a view of the weights."""
    terminator = modules.terminator(graph)
    for position, value in enumerate(terminator.operands):
        base, chain = views.trace(value)
        if isinstance(base.owner, Literal | ops.Size) and not layout_of(value).is_empty:
            with ir.InsertionPoint(terminator), base.owner.location:
                copy = views.replay(chain, ops.Contiguous.build(base, remark=_CALLER_OWNS_IT))
                terminator.operands[position] = respell(copy, value.type)
