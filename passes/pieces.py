"""Cuts an axis into pieces of a fixed length, of which the last may be ragged. Only their number changes."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import Builder
from stridewise.dialects.building.tensor import Tensor, build, builder_of, value_of, widened
from stridewise.dialects.layout import Axes, Layout, Shape, inverse
from stridewise.dialects.op import View
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.passes.analysis.split_cost import Extent, piece_lengths
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int, usual

_VECTOR = 8


def is_ragged(size: Int, length: int) -> bool:
    return sizes.divisor(size) % length != 0


def before_widening(operand: ir.Value) -> tuple[list[View], ir.Value]:
    """What an operand is a view of, and by which views, if it was only widened to be computed with."""
    base, chain = views.trace(operand)
    cast = base.owner
    widens = isinstance(cast, ops.Cast) and cast.dtype == dtypes.computed_in(dtype_of(cast.input))
    return (chain, cast.input) if widens and views.derive(chain, layout_of(cast.input)) else ([], operand)


def in_pieces(x: Tensor, axis: int, length: int, fill: float) -> Tensor:
    """An axis becomes two: the piece, and the place in it. No kernel stores the padding that this may add."""
    g, size = builder_of(x), x.shape[axis]
    before, count, after = x.shape[:axis], -(-size // length), x.shape[axis + 1 :]
    if is_ragged(size, length):
        layout = Layout.dense((*before, count * length, *after), layout_of(value_of(x)).order)
        high = tuple(count * length - size if a == axis else 0 for a in range(x.ndim))
        x = build(g, ops.Pad, x, g.constant(fill, x.dtype), low=(0,) * x.ndim, high=high, layout=layout)
    return g.reshape(x, (*before, count, length, *after))


@dataclass(frozen=True)
class Rows:
    """An operand's axes as it is stored, outermost first, with neighbours that act as one merged."""

    order: Axes
    shape: Shape
    combined: Axes

    @staticmethod
    def of(layout: Layout, axes: Axes) -> "Rows":
        shape: list[Int] = []
        kinds: list[bool] = []
        step: Int = 0
        for axis in (axis for axis in layout.order if layout.shape[axis] != 1):
            size, stride = layout.shape[axis], layout.strides[axis]
            if kinds[-1:] == [axis in axes] and step == size * stride:
                shape[-1] *= size
            else:
                shape.append(size)
                kinds.append(axis in axes)
            step = stride
        return Rows(layout.order, tuple(shape), tuple(itertools.compress(range(len(kinds)), kinds)))

    @property
    def length(self) -> Int:
        return math.prod(self.shape[axis] for axis in self.combined)

    @property
    def extents(self) -> list[Extent]:
        return _extents(self.shape, self.combined)

    def read(self, g: Builder, operand: ir.Value) -> Tensor:
        """In f32 at least. Each kernel reads through a cast of its own, so that no wide copy is stored."""
        x = Tensor(g, views.replay(*before_widening(operand)))
        return widened(g.reshape(g.transpose(x, self.order), self.shape))

    def restored(self, x: Tensor, like: ir.Value) -> ir.Value:
        """A result with the axes, type and layout of the op's own."""
        g, wanted = builder_of(x), layout_of(like)
        x = g.reshape(g.cast(x, dtype_of(like)), [wanted.shape[axis] for axis in self.order])
        return value_of(g.layout_like(g.transpose(x, inverse(self.order)), Tensor(g, like)))

    def cuts(self) -> Iterator["Cut"]:
        last = len(self.shape) - 1
        for axis in self.combined:
            size, later = self.shape[axis], tuple(a for a in self.combined if a > axis)
            lengths: list[Int] = [*piece_lengths(size, _VECTOR if axis == last else 1)]
            # A short innermost run, such as a group's channels, can wait for the merge.
            for inner in {later, later[:-1]} if last in later else [later]:
                is_divided = inner != later or axis != self.combined[0]
                yield from (Cut(self, axis, length, inner) for length in lengths + [size] * is_divided)


@dataclass(frozen=True)
class Cut:
    """A piece is a stretch of one axis, and the whole of some that lie inside it."""

    rows: Rows
    axis: int
    length: Int
    inner: Axes

    @property
    def is_ragged(self) -> bool:
        return self.length != self._size and is_ragged(self._size, self.length)

    @property
    def count(self) -> Int:
        return 1 if self.length == self._size else -(-self._size // self.length)

    @property
    def shape(self) -> Shape:
        return (*self.rows.shape[: self.axis], self.count, self.length, *self.rows.shape[self.axis + 1 :])

    @property
    def within(self) -> Axes:
        """The axes of `shape` that a piece spans."""
        return tuple(axis + 1 for axis in (self.axis, *self.inner))

    @property
    def between(self) -> Axes:
        return tuple(axis + (axis > self.axis) for axis in self.rows.combined if axis not in self.inner)

    @property
    def extents(self) -> tuple[list[Extent], list[Extent]]:
        """Of the pieces, and of their results."""
        results = [1 if axis in self.within else size for axis, size in enumerate(self.shape)]
        return _extents(self.shape, self.within), _extents(tuple(results), self.between)

    def pieces(self, x: Tensor, fill: float) -> Tensor:
        if not self.is_ragged:
            return builder_of(x).reshape(x, self.shape)
        return in_pieces(x, self.axis, self.length, fill)

    def elements(self, x: Tensor) -> Tensor:
        """How many each piece has without its padding, in the type of `x`."""
        g, inner = builder_of(x), math.prod(self.rows.shape[axis] for axis in self.inner)
        if not self.is_ragged:
            return g.constant(self.length * inner, x.dtype)
        each = [self.count if axis == self.axis else 1 for axis in range(len(self.shape))]
        left = self._size - g.iota(each, self.axis) * self.length
        return g.cast(g.minimum(left, self.length) * inner, x.dtype)

    def per_row(self, merged: Tensor) -> Tensor:
        """In a shape that broadcasts against the rows."""
        return builder_of(merged).reshape(merged, merged.shape[: self.axis] + merged.shape[self.axis + 1 :])

    @property
    def _size(self) -> Int:
        return self.rows.shape[self.axis]


def _extents(shape: Shape, combined: Axes) -> list[Extent]:
    return [Extent(usual(size), axis in combined) for axis, size in enumerate(shape)]
