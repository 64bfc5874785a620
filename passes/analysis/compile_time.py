"""Which values are computed once, when compiling, and stored with the weights.

Large ones stay ops until the program is assembled, so no intermediate copy of a weight is ever held.
"""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import folding, loop_memory, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.op import Compute, Map, Op, View
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.support import dtypes
from stridewise.support.graphs import reachable
from stridewise.support.sizes import usual

# A result larger than this and than its operands is cheaper to compute than to store.
_LARGEST_EXPANSION = 1 << 20
# Up to this many quantised elements are stored as what they stand for.
_LARGEST_WIDENED = 1024
_LONGEST_DECODING = 128
# Folding may cost this much, and so much more for each element that the model stores. Kernels do the rest.
_ALLOWANCE = folding.Cost(elements=1 << 24, work=1 << 28)
_ALLOWANCE_FOR_A_WEIGHT = folding.Cost(elements=4, work=64)
_NEGLIGIBLE_WORK = 4096


def compile_time_values(graph: func.FuncOp) -> set[ir.Value]:
    return _classify(graph)[0]


def decoded_weights(graph: func.FuncOp) -> set[ir.Value]:
    """The values that depend on no input, but are left to kernels since they widen a quantised weight."""
    return _classify(graph)[1]


def widens_codes(op: ir.OpView) -> bool:
    if not isinstance(op, ops.Cast) or not dtypes.is_code(source := dtype_of(op.input)):
        return False
    return dtypes.bit_width(op.dtype) > dtypes.bit_width(source)


def _classify(graph: func.FuncOp) -> tuple[set[ir.Value], set[ir.Value]]:
    # The caller owns what is returned and may write to it, so a kernel has to fill it on every run.
    returned = {views.storage(value) for value in modules.returned(graph)}
    known: set[ir.Value] = set()
    decoded: set[ir.Value] = set()
    lengths: dict[ir.Value, int] = {}
    folded = []
    body = modules.body(graph)
    # So does a loop, to a state's first value, and an update's rows are part of an input.
    returned |= {op.input for op in body if isinstance(op, ops.State) and loop_memory.is_stored(op)}
    returned |= {op.operands[1] for op in body if isinstance(op, ops.Update)}
    weights = folding.literal_elements(body)
    most_elements, work_left = (a + b * weights for a, b in zip(_ALLOWANCE, _ALLOWANCE_FOR_A_WEIGHT))
    for op in body:
        if not isinstance(op, Op) or not all(x in known or x in decoded for x in op.operands):
            continue
        is_returned = op.result in returned and isinstance(op, Compute)
        if isinstance(op, ops.Check) or is_returned or views.depends_on_sizes(op):
            continue
        if _decodes(op, decoded):
            # Each reader gets its own copy of the decoding, so a long one is better left to a kernel.
            lengths[op.result] = 1 + sum(lengths.get(operand, 0) for operand in op.operands)
            if lengths[op.result] <= _LONGEST_DECODING and usual(layout_of(op.result).span) <= most_elements:
                decoded.add(op.result)
        elif not isinstance(op, Compute) or not _expands(op):
            elements, work = folding.cost(op)
            if elements > most_elements or work > max(work_left, _NEGLIGIBLE_WORK):
                continue
            work_left -= work
            known.add(op.result)
            folded += [operand for operand in op.operands if operand in decoded]
    # What a constant is computed from, such as the terms of a weight's column sums, is constant too.
    for value in folded:
        if value in decoded:
            decoded.remove(value)
            known.add(value)
            folded += value.owner.operands
    for scale in [x for op in body if _widens_scales(op, known, decoded) for x in _with_views(op.result)]:
        known.remove(scale)
        decoded.add(scale)
    readers = (op for op in body if isinstance(op, ops.Where | ops.Sort))
    for reader in (op for op in readers if op.result not in known and op.result not in decoded):
        known.difference_update(*map(_positions_behind, reader.operands))
    return known, decoded


def _widens_scales(op: ir.OpView, known: set[ir.Value], decoded: set[ir.Value]) -> bool:
    """In f32, the scales of blocks of 32 would add a ninth to the bytes of a 4-bit weight."""
    if not isinstance(op, ops.Cast) or op.result not in known or layout_of(op.input).span == 1:
        return False
    is_widening = op.dtype == dtypes.F32 and dtypes.is_half(dtype_of(op.input))
    readers = (reader for reader, _ in views.readers(op.result))
    return (
        is_widening
        and all(isinstance(x, ops.Binary) and x.result in decoded for x in readers)
        and known.issuperset(_with_views(op.result))
    )


def _with_views(value: ir.Value) -> set[ir.Value]:
    return set(
        reachable([value], lambda x: (use.owner.result for use in x.uses if isinstance(use.owner, View)))
    )


def _positions_behind(operand: ir.Value) -> list[ir.Value]:
    """An iota and its views, if one op reads them, as in an argmax. It counts faster than it loads."""
    base, chain = views.trace(operand)
    is_private = isinstance(base.owner, ops.Iota) and len(list(views.readers(base))) == 1
    return [base, *(view.result for view in chain)] if is_private else []


def _decodes(op: Op, decoded: set[ir.Value]) -> bool:
    if widens_codes(op) and layout_of(op.input).span > _LARGEST_WIDENED:
        return True
    narrows = isinstance(op, ops.Cast) and op.dtype.itemsize == 1
    return isinstance(op, View | Map) and not narrows and any(operand in decoded for operand in op.operands)


def _expands(op: Compute) -> bool:
    stored = sum(layout_of(operand).span for operand in op.operands)
    # Padding a weight to whole blocks or vectors adds little.
    return layout_of(op.result).size > max(stored * (2 if isinstance(op, ops.Pad) else 1), _LARGEST_EXPANSION)
