"""Every reader of a view walks its whole chain, and an unrolled loop can make that thousands long."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.layout import inverse
from stridewise.dialects.op import View
from stridewise.dialects.tensor_type import layout_of
from stridewise.passes.rewrite import respell

# Shorter chains stay as they were written, which is how patterns expect them.
_LONGEST_KEPT = 8


def shorten_views(graph: func.FuncOp) -> None:
    """Within a long chain, merges slices, and cuts out each stretch that ends where it began."""
    # For each view: its storage, how many elements into that it starts, and how many views lead to it.
    places: dict[ir.Value, tuple[ir.Value, int, int]] = {}
    first: dict[tuple[ir.Value, int, ir.Type], ir.Value] = {}

    def place(value: ir.Value) -> tuple[ir.Value, int, int]:
        if not isinstance(view := value.owner, View):
            return value, 0, 0
        if value not in places:
            storage, offset, depth = place(view.input)
            starts = view.starts if isinstance(view, ops.Slice) else ()
            offset += sum(start * stride for start, stride in zip(starts, layout_of(view.input).strides))
            places[value] = storage, offset, depth + 1
        return places[value]

    for view in modules.body(graph):
        if not isinstance(view, View):
            continue
        storage, offset, depth = place(view.result)
        key = storage, offset, view.result.type
        if depth > _LONGEST_KEPT and key not in first:
            with ir.InsertionPoint(view), view.location:
                first[key] = _merged_slice(view) or view.result
        same = first.setdefault(key, view.result)
        if depth > _LONGEST_KEPT and same != view.result:
            view.result.replace_all_uses_with(same)


def _merged_slice(outer: View) -> ir.Value | None:
    """One slice for a slice of a slice, even with transposes between them."""
    if not isinstance(outer, ops.Slice) or layout_of(outer.result).is_empty:
        return None
    inner, order = outer.input.owner, tuple(range(len(outer.shape)))
    while isinstance(inner, ops.Transpose):
        inner, order = inner.input.owner, tuple(inner.permutation[axis] for axis in order)
    if not isinstance(inner, ops.Slice):
        return None
    starts, steps, shape = (
        [each[a] for a in inverse(order)] for each in (outer.starts, outer.steps, outer.shape)
    )
    merged = ops.Slice.build(
        inner.input,
        starts=tuple(first + start * step for first, start, step in zip(inner.starts, starts, inner.steps)),
        steps=tuple(a * b if size != 1 else 1 for a, b, size in zip(inner.steps, steps, shape)),
        shape=tuple(shape),
    )
    if list(order) != sorted(order):
        merged = ops.Transpose.build(merged, permutation=order)
    return respell(merged, outer.result.type)
