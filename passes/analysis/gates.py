"""A product's columns may be a few equal parts that meet element by element, as an LSTM's or SwiGLU's do.

If each thread holds the same columns of every part, what joins them is the product's epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import Pointwise
from stridewise.dialects.tensor_type import shape_of
from stridewise.passes.analysis import windows
from stridewise.support.graphs import reachable
from stridewise.support.sizes import is_fixed

# Every matrix instruction can give a lane this many consecutive columns.
MOST_GATES = 4
_MOST_OPS_BETWEEN = 24


@dataclass(frozen=True)
class Gates:
    count: int
    # How many columns each has, and their axis, counted from the end.
    size: int
    axis: int
    # Whether they take turns along it, rather than follow each other.
    are_interleaved: bool

    def shape_of_one(self, whole: Shape) -> Shape:
        return tuple(self.size if a == len(whole) + self.axis else size for a, size in enumerate(whole))


# For each view that takes a gate, the gates and its number among them.
GateViews = dict[ops.Slice, tuple[Gates, int]]


def gate_of(product: ir.OpView, view: ir.OpView) -> tuple[Gates, int] | None:
    """Which gate a view takes, of a value whose columns are the product's."""
    is_dense_conv = isinstance(product, ops.Conv) and product.groups == 1 and not windows.is_direct(product)
    if not (isinstance(view, ops.Slice) and (is_dense_conv or isinstance(product, ops.Matmul))):
        return None
    result, whole = shape_of(product.result), shape_of(view.input)
    axis = 1 - len(result) if is_dense_conv else -1
    if whole[axis:] != result[axis:] or not is_fixed((whole[axis], view.shape[axis], view.starts)):
        return None
    size, start, step = view.shape[axis], view.starts[axis], view.steps[axis]
    if size < 2 or whole[axis] % size or not 1 < (count := whole[axis] // size) <= MOST_GATES:
        return None
    gates = Gates(count, size, axis, step > 1)
    number, rest = divmod(start, 1 if gates.are_interleaved else size)
    others = {pair for a, pair in enumerate(zip(view.starts, view.steps)) if a != len(whole) + axis}
    is_gate = step in (1, count) and not rest and others <= {(0, 1)}
    return (gates, number) if is_gate and view.shape == gates.shape_of_one(whole) else None


def gate_views(kernel: func.FuncOp) -> GateViews:
    """In a fused kernel, they are the only slices of what depends on a product."""
    body = modules.body(kernel)
    products = [op for op in body if isinstance(op, ops.Matmul | ops.Conv)]
    later = reachable(
        [op.result for op in products], lambda x: (y for use in x.uses for y in use.owner.results)
    )
    return {op: found for op in body if op.result in later and (found := gate_of(products[0], op))}


def gates_worth_fusing(product: ir.OpView, view: ir.OpView) -> Gates | None:
    """Those that the view takes one of, if it and its siblings take all, and they meet."""
    if (own := gate_of(product, view)) is None:
        return None
    siblings = ((gate_of(product, use.owner), use.owner) for use in view.input.uses)
    parts = {found[1]: each.result for found, each in siblings if found and found[0] == own[0]}
    return own[0] if len(parts) == own[0].count and meet(list(parts.values())) else None


def meet(parts: Sequence[ir.Value]) -> bool:
    """Whether only pointwise ops read them, and some op soon depends on all. A GRU has a product between."""
    if not all(isinstance(reader, Pointwise) for part in parts for reader, _ in views.readers(part)):
        return False
    return bool(set.intersection(*map(_soon_reached, parts)))


def _soon_reached(value: ir.Value) -> set[ir.Value]:
    found = [value]
    for each in found:
        readers = (op for op, _ in views.readers(each) if isinstance(op, Pointwise | ops.Matmul))
        found += [op.result for op in dict.fromkeys(readers) if op.result not in found]
        if len(found) > _MOST_OPS_BETWEEN:
            break
    return set(found)
