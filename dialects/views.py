"""Following values through views, to the storage that they read and to the ops that read them."""

from collections.abc import Container, Iterator, Sequence

import numpy as np
from mlir import ir

from stridewise.dialects import ops
from stridewise.dialects.layout import Layout, inverse
from stridewise.dialects.op import Compute, Looping, Op, View
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.support import sizes
from stridewise.support.graphs import postorder
from stridewise.support.sizes import Int


def trace(value: ir.Value) -> tuple[ir.Value, list[View]]:
    """The value that owns this one's storage, and the views that lead from it to here."""
    views = []
    while isinstance(owner := value.owner, View):
        views.append(owner)
        value = owner.input
    return value, views[::-1]


def storage(value: ir.Value) -> ir.Value:
    return trace(value)[0]


def first_element(value: ir.Value) -> Int:
    """How many elements past the lowest address of its storage a value starts."""
    base, views = trace(value)
    slices = (view for view in views if isinstance(view, ops.Slice))
    skipped = (start * stride for s in slices for start, stride in zip(s.starts, layout_of(s.input).strides))
    return layout_of(base).origin + sum(skipped)


def unknown_behind(value: ir.Value, known: Container[ir.Value]) -> list[ir.Value]:
    """A value and those that it is computed from, operands first, as far back as the known ones."""

    def operands(x: ir.Value) -> list[ir.Value]:
        return [] if isinstance(x, ir.BlockArgument) else [y for y in x.owner.operands if y not in known]

    return [] if value in known else postorder([value], operands)


def readers(value: ir.Value) -> Iterator[tuple[ir.OpView, int]]:
    """Each op, other than a view, that reads this value's storage through it, and at which operand."""
    pending = [value]
    while pending:
        for use in pending.pop().uses:
            if isinstance(user := use.owner, View):
                pending.append(user.result)
            else:
                yield user, use.operand_number


def enclosures(body: Sequence[ir.OpView]) -> dict[ir.Value, tuple[ir.Value, Int]]:
    """For each value stored inside a concatenation or an updated input: that, and its offset in elements."""
    found: dict[ir.Value, tuple[ir.Value, Int]] = {}
    for op in reversed(body):
        if isinstance(op, ops.Concat) and op.in_place:
            outermost, offset = found.get(op.result, (op.result, 0))
            skipped = shape_of(op.input)[op.axis] * layout_of(op.result).strides[op.axis]
            for position, operand in enumerate(op.operands):
                found[storage(operand)] = outermost, offset + position * skipped
        elif isinstance(op, ops.Update):
            found[op.result] = op.input, 0
            found[op.operands[1]] = op.input, op.position * layout_of(op.input).strides[op.axis]
    return found


def derive(views: Sequence[View], layout: Layout) -> Layout | None:
    """What the views make of another layout, or None if one of them would need a copy."""
    derived: Layout | None = layout
    for view in views:
        derived = derived and view.derive(derived)
    return derived


def underive(views: Sequence[View], layout: Layout) -> Layout | None:
    """The layout that the views turn into this one, if they are one-to-one and there is one."""
    source: Layout | None = layout
    for view in reversed(views):
        if source and isinstance(view, ops.Transpose):
            source = source.transpose(inverse(view.permutation))
        else:
            source = source.reshape(shape_of(view.input)) if source and only_reshapes(view) else None
    return source


def only_reshapes(op: ir.OpView) -> bool:
    """Whether a view keeps every element, in order. A broadcast does if it only adds axes of size 1."""
    is_view = isinstance(op, ops.Reshape | ops.Broadcast)
    return is_view and layout_of(op.input).size == layout_of(op.result).size


def replay(views: Sequence[View], value: ir.Value) -> ir.Value:
    """Builds the same views of another value."""
    for view in views:
        value = view.rebuild([value])
    return value


def before_copy(value: ir.Value) -> ir.Value | None:
    """For a copy or a view of one, builds the same views of its operand, unless they would need a copy."""
    base, chain = trace(value)
    if isinstance(copy := base.owner, ops.Contiguous) and derive(chain, layout_of(copy.input)) is not None:
        return replay(chain, copy.input)
    return None


def without_repeats(value: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Builds a view that keeps one element of each of these broadcast axes."""
    if not axes:
        return value
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape_of(value)))
    return ops.Slice.build(value, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=shape)


def uniform_constant(value: ir.Value) -> float | int | None:
    """The number that every element equals, if the value is a view of such a constant."""
    constant = storage(value).owner
    if not isinstance(constant, ops.Constant):
        return None
    data = constant.value.reshape(-1)
    bits = data.view(f"u{data.itemsize}")
    return data[0].item() if data.size and bits[0] == bits[-1] and np.all(bits == bits[0]) else None


def is_fixed(value: ir.Value) -> bool:
    """Whether it has the same elements of its storage at all sizes."""
    layout = layout_of(value)
    steps = [stride for size, stride in zip(layout.shape, layout.strides) if size != 1]
    return sizes.is_fixed((layout.shape, steps)) and sizes.is_fixed(first_element(value))


def depends_on_sizes(op: Op) -> bool:
    """Whether what an op stores would differ between sizes, even if its operands were constant."""
    if not isinstance(op, Compute):
        # No loop is folded. Views are folded at the usual sizes, so an axis must have an element there.
        changing = [size for size in shape_of(op.result) if not sizes.is_fixed(size)]
        return isinstance(op, Looping) or 0 in sizes.usual(changing)
    return bool(op.changing_parameters) or not all(map(is_fixed, (op.result, *op.operands)))


def uniform_size(value: ir.Value) -> Int | None:
    """The size that every element equals, if the value is a view of one."""
    return op.value if isinstance(op := storage(value).owner, ops.Size) else None
