"""Projections of one tensor by several weights, such as Q, K and V, become one wider matmul."""

import itertools
from collections.abc import Collection, Sequence

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import Builder, BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.op import Anchor, Compute, Pointwise
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.passes import history
from stridewise.passes.analysis.compile_time import compile_time_values, decoded_weights
from stridewise.passes.analysis.copy_cost import is_free_in_loads
from stridewise.passes.analysis.gates import MOST_GATES, meet
from stridewise.passes.analysis.rescaling import decoding_ops, epilogue_of, multiplies_codes, up_to_an_end
from stridewise.passes.cleanup import erase_dead_ops, sort_topologically
from stridewise.passes.join_columns import concatenated, join_columns


def merge_matmuls(graph: func.FuncOp) -> None:
    """Merges matmuls of one operand by constant weights, with their biases, where no epilogue is lost."""
    constants, decoded = compile_time_values(graph), decoded_weights(graph)
    weights = constants | decoded
    siblings: dict[tuple[ir.Value, object, bool], list[ops.Matmul]] = {}
    for op in modules.body(graph):
        if isinstance(op, ops.Matmul) and op.input not in weights and op.operands[1] in weights:
            siblings.setdefault((op.input, op.dtype, op.operands[1] in decoded), []).append(op)
    decoding = decoding_ops(graph, weights)
    for matmuls in siblings.values():
        if (
            multiplies_codes(matmuls[0])
            and matmuls[0].operands[1] in constants
            and _merge_with_epilogues(graph, matmuls, constants, decoding)
        ):
            continue
        adds = {op: _bias_add(op, constants) for op in matmuls}
        for biased in (True, False):
            alike = [op for op in matmuls if (adds[op] is not None) == biased]
            ends = {op: (adds[op] or op).result for op in alike}
            chosen = [op for op in alike if _needs_no_epilogue(ends[op])]
            if are_gates := len(chosen) < 2 and _are_gates(list(ends.values())):
                chosen = alike
            if len(chosen) > 1:
                g = BuilderAt(modules.terminator(graph), ir.Location.fused([op.location for op in chosen]))
                _merge(g, chosen, constants, decoded, interleaved=are_gates)
    sort_topologically(graph)
    erase_dead_ops(graph)


def _merge_with_epilogues(
    graph: func.FuncOp, matmuls: Sequence[ops.Matmul], constants: set[ir.Value], decoding: set[Compute]
) -> bool:
    """Products of codes are rescaled and quantised by the same ops, each with constants of its own."""
    chains = [list(epilogue_of(op)) for op in matmuls]
    alike = itertools.takewhile(lambda step: _differ_in_constants(step, constants), zip(*chains))
    steps = list(alike)
    steps = steps[: len(up_to_an_end([step[0] for step in steps]))]
    if len(matmuls) < 2 or not steps or not all(_only_feeds_matmuls(op.result, decoding) for op in steps[-1]):
        return False
    g = BuilderAt(modules.terminator(graph), ir.Location.fused([op.location for op in matmuls]))
    last = len(shape_of(matmuls[0].result)) - 1
    weights = concatenated(g, [op.operands[1] for op in matmuls], last, interleaved=False)
    merged = build(g, ops.Matmul, Tensor(g, matmuls[0].input), weights, dtype=matmuls[0].dtype)
    for step in steps:
        operands = [
            concatenated(g, same, last, interleaved=False) if same[0] in constants else merged
            for same in zip(*(op.operands for op in step))
        ]
        merged = build(g, type(step[0]), *operands, **step[0].parameters)
    _hand_out(g, merged, steps[-1], interleaved=False)
    return True


def _differ_in_constants(step: Sequence[Pointwise], constants: set[ir.Value]) -> bool:
    """Whether each does the same to the result before it, which it reads as it is."""
    forms = [(type(op), op.parameters, [x in constants for x in op.operands]) for op in step]
    read = [[x for x in op.operands if x not in constants] for op in step]
    is_direct = all(len(own) == 1 and isinstance(own[0].owner, Compute) for own in read)
    return is_direct and all(form == forms[0] for form in forms)


def _needs_no_epilogue(result: ir.Value) -> bool:
    """A slice of the merged result has none, unless it is a gate."""
    return _only_feeds_matmuls(result) or _is_rearranged(result)


def _are_gates(results: Sequence[ir.Value]) -> bool:
    """Three would leave a quarter of the kernel's columns idle."""
    shapes = {shape_of(result) for result in results}
    return len(results) in (2, MOST_GATES) and len(shapes) == 1 and meet(results)


def _is_rearranged(value: ir.Value) -> bool:
    """Whether a kernel of its own follows in any case, as for a rotary embedding, a cache or a norm."""
    reads = list(views.readers(value))
    chains = (views.trace(reader.operands[position])[1] for reader, position in reads)
    in_parts = all(any(isinstance(view, ops.Slice) for view in chain) for chain in chains)
    return in_parts or any(_moves_elements(reader, reader.operands[at]) for reader, at in reads)


def _moves_elements(reader: ir.OpView, operand: ir.Value) -> bool:
    if isinstance(reader, ops.Cast | ops.Contiguous):
        return any(_moves_elements(op, op.operands[at]) for op, at in views.readers(reader.result))
    if isinstance(reader, Pointwise):
        # A rotation reads its partners backwards, and a cache offers one step to every position.
        slices = (view for view in views.trace(operand)[1] if isinstance(view, ops.Slice))
        is_offered = isinstance(reader, ops.Where) and bool(layout_of(operand).repeated_axes)
        return is_offered or any(step < 0 for view in slices for step in view.steps)
    return isinstance(reader, ops.Layernorm | ops.Update) or (
        isinstance(reader, Compute) and not isinstance(reader, Anchor)
    )


def _only_feeds_matmuls(value: ir.Value, free: Collection[Compute] = ()) -> bool:
    pending, seen = [value], set[ir.OpView]()
    while pending:
        readers = [reader for reader, _ in views.readers(pending.pop())]
        between = {reader for reader in readers if not isinstance(reader, ops.Matmul | ops.Attention)} - seen
        if not readers or not all(op in free or is_free_in_loads(op) for op in between):
            return False
        seen |= between
        pending += (reader.result for reader in between)
    return True


def _bias_add(op: ops.Matmul, constants: set[ir.Value]) -> ops.Binary | None:
    users = [use.owner for use in op.result.uses]
    is_add = len(users) == 1 and isinstance(users[0], ops.Binary) and users[0].kind == "add"
    return users[0] if is_add and any(operand in constants for operand in users[0].operands) else None


def _merge(
    g: Builder,
    matmuls: Sequence[ops.Matmul],
    constants: set[ir.Value],
    decoded: set[ir.Value],
    *,
    interleaved: bool,
) -> None:
    weights = join_columns(g, [op.operands[1] for op in matmuls], decoded, interleaved=interleaved)
    if weights is None:
        return
    merged = build(g, ops.Matmul, Tensor(g, matmuls[0].input), weights, dtype=matmuls[0].dtype)
    ends = [_bias_add(op, constants) or op for op in matmuls]
    if ends[0] != matmuls[0]:
        biases = [operand for add in ends for operand in add.operands if operand in constants]
        merged += concatenated(g, biases, merged.ndim - 1, interleaved)
    _hand_out(g, merged, ends, interleaved=interleaved)


def _hand_out(g: Builder, merged: Tensor, ends: Sequence[Compute], *, interleaved: bool) -> None:
    bounds = itertools.accumulate((shape_of(end.result)[-1] for end in ends), initial=0)
    for n, (end, (start, stop)) in enumerate(zip(ends, itertools.pairwise(bounds))):
        history.hand_over(end, value_of(merged))
        columns = slice(n, None, len(ends)) if interleaved else slice(start, stop)
        part = g.contiguous(merged[..., columns], layout_of(end.result).strides)
        end.result.replace_all_uses_with(value_of(part))
