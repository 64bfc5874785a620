"""How indices pass through views, and from a kernel's iteration space to each of its outputs."""

from stridewise.codegen.emit.index import ZERO, Indices, flatten, unflatten
from stridewise.dialects import ops
from stridewise.dialects.layout import Layout, Shape, inverse, regrouped
from stridewise.dialects.op import View
from stridewise.dialects.tensor_type import shape_of
from stridewise.passes.analysis.placement import Placement
from stridewise.support.strided import moves


def operand_index(view: View, index: Indices) -> Indices:
    """Where in its operand a view finds the element at an index."""
    shape = shape_of(view.input)
    if 0 in shape:
        return (ZERO,) * len(shape)
    if isinstance(view, ops.Transpose):
        return _permuted(index, inverse(view.permutation))
    if isinstance(view, ops.Slice):
        return tuple(at * step + start for at, start, step in zip(index, view.starts, view.steps))
    if isinstance(view, ops.Broadcast):
        return tuple(at if moves(size) else ZERO for at, size in zip(index[len(index) - len(shape) :], shape))
    return _reshaped(index, view.shape, shape)


def placed_index(placement: Placement, index: Indices) -> Indices:
    """Which element of a value belongs to a point of the iteration space."""
    source = placement.points
    if source.is_empty:
        return (ZERO,) * len(placement.shape)
    for target in placement.numberings:
        if source != target:
            # Both number the same elements, so with their axes in order, one is a reshape of the other.
            old, new = source.order, target.order
            shapes = source.transpose(old).shape, target.transpose(new).shape
            index = _permuted(_reshaped(_permuted(index, old), *shapes), inverse(new))
        source = Layout.dense(target.shape)
    return index


def _permuted(index: Indices, order: Shape) -> Indices:
    return tuple(index[axis] for axis in order)


def _reshaped(index: Indices, old: Shape, new: Shape) -> Indices:
    """Axes are regrouped in the smallest runs that have equal sizes, so the others keep their indices."""
    runs = regrouped(old, new)
    return tuple(at for a, b in runs for at in unflatten(flatten(index[a], old[a]), new[b]))
