"""A decoder returns its past keys with new ones behind them. In a buffer with room, that takes no copy."""

from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.building.assumptions import stretch
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, builder_of, building, value_of
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.cleanup import erase_dead_ops, sort_topologically
from stridewise.passes.eliminate_contiguous import drop_redundant_copy, read_through_copies
from stridewise.passes.relayout import conform
from stridewise.passes.rewrite import apply_patterns, pattern
from stridewise.passes.simplify import drop_identity_view, merge_reshapes
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import dtypes
from stridewise.support.sizes import Int, divisor, known


class _Stretch(NamedTuple):
    """Consecutive rows of an input."""

    buffer: ir.BlockArgument
    start: Int
    end: Int


def update_caches(graph: func.FuncOp) -> None:
    """Where a result is an input's first rows and then new ones, updates that input, and returns it whole."""
    copies = [drop_redundant_copy, read_through_copies(set())]
    apply_patterns(graph, [take_part_of_concat, drop_identity_view, merge_reshapes, *copies])
    terminator = modules.terminator(graph)
    for position in range(len(terminator.operands)):
        concat = _before_copies(terminator.operands[position]).owner
        if isinstance(concat, ops.Concat) and (updated := _update_for(concat)):
            terminator.operands[position] = updated
            updated.owner.input.replace_all_uses_except(updated, updated.owner.operation)
    sort_topologically(graph)
    erase_dead_ops(graph)
    modules.update_signature(graph)


@pattern(ops.Slice)
def take_part_of_concat(op: ops.Slice) -> ir.Value | None:
    """Some models stack their caches in one tensor, which they take apart again."""
    concat = _before_copies(op.input).owner
    if not isinstance(concat, ops.Concat) or set(op.steps) != {1}:
        return None
    axis, skipped = concat.axis, shape_of(concat.input)[concat.axis]
    is_second = known(op.starts[axis] >= skipped)
    if not (is_second or known(op.starts[axis] + op.shape[axis] <= skipped)):
        return None
    part = concat.operands[int(is_second)]
    starts = tuple(start - skipped * (is_second and other == axis) for other, start in enumerate(op.starts))
    return conform(part if op.shape == shape_of(part) else op.rebuild([part], starts=starts), op.result.type)


def _update_for(concat: ops.Concat) -> ir.Value | None:
    axis = concat.axis
    first, *parts = _parts(concat.result, axis)
    past, rest = _stretch(first, axis), _stretch(parts[-1], axis)
    if not past or past.start != 0:
        return None
    end = shape_of(concat.result)[axis]
    # A cache of a fixed size keeps the rows after the new ones too.
    if rest and (rest.buffer, rest.end) == (past.buffer, end) and len(parts) > 1:
        parts.pop()
    if not _may_update(past, axis, parts, concat):
        return None
    g = BuilderAt(concat)
    buffer, rows = Tensor(g, past.buffer), g.concat([Tensor(g, part) for part in parts], axis)
    updated = updated_with(buffer, rows, axis, past.end)
    shown = stretch(g, updated, axis, 0, end)
    with building(g):
        same = conform(value_of(g.cast(shown, dtype_of(concat.result))), concat.result.type)
    concat.result.replace_all_uses_with(same)
    return value_of(updated)


def updated_with(buffer: Tensor, rows: Tensor, axis: int, position: Int) -> Tensor:
    """A buffer is narrower than its rows only because of `precision`, so an overflow fails the run."""
    g, may_overflow = builder_of(buffer), (rows.dtype, buffer.dtype) == (dtypes.F32, dtypes.F16)
    narrow = build(g, ops.Cast, rows, dtype=dtypes.F16, checked=True) if may_overflow else rows
    return build(g, ops.Update, buffer, g.cast(narrow, buffer.dtype), axis=axis, position=position)


def _may_update(past: _Stretch, axis: int, rows: list[ir.Value], concat: ops.Concat) -> bool:
    """Any other reader must see only rows that stay as they are, and be able to wait for the new ones."""
    buffer, end = past.buffer, past.end + sum(shape_of(part)[axis] for part in rows)
    if divisor(past.end * layout_of(buffer).strides[axis]) * dtype_of(buffer).itemsize % POINTER_ALIGNMENT:
        return False
    for use in buffer.uses:
        read = _stretch(use.owner.result, axis) if isinstance(use.owner, ops.Slice) else None
        if not (read and (known(read.end <= past.end) or known(read.start >= end))):
            return False
    # Mostly only the concatenation reads the buffer, which spares a search of all the layers before it.
    is_private = all(_only_leads_to(use.owner, concat) for use in buffer.uses)
    return is_private or all(buffer not in views.unknown_behind(part, ()) for part in rows)


def _only_leads_to(op: ir.OpView, concat: ops.Concat) -> bool:
    while (
        isinstance(op, ops.Slice | ops.Cast | ops.Concat) and op != concat and len(list(op.result.uses)) == 1
    ):
        op = next(op.result.uses).owner
    return op == concat


def _parts(value: ir.Value, axis: int) -> list[ir.Value]:
    op = _before_copies(value).owner
    if isinstance(op, ops.Concat) and op.axis == axis:
        return [part for operand in op.operands for part in _parts(operand, axis)]
    return [value]


def _stretch(value: ir.Value, axis: int) -> _Stretch | None:
    """The buffer may hold its rows in a narrower type."""
    value = _before_copies(value)
    op = value.owner.input.owner if isinstance(value.owner, ops.Cast) else value.owner
    if not (isinstance(op, ops.Slice) and isinstance(op.input, ir.BlockArgument) and set(op.steps) == {1}):
        return None
    pairs = enumerate(zip(op.shape, shape_of(op.input)))
    if any(own != whole for other, (own, whole) in pairs if other != axis):
        return None
    return _Stretch(op.input, op.starts[axis], op.starts[axis] + op.shape[axis])


def _before_copies(value: ir.Value) -> ir.Value:
    while isinstance(value.owner, ops.Contiguous):
        value = value.owner.input
    return value
