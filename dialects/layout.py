"""Layout algebra: sizes and strides, and what each view does to them.

A view gets the strides that NumPy would give it. A changing size is taken to be greater than 1.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stridewise.support import limits, sizes
from stridewise.support.cached import cached_property
from stridewise.support.sizes import Int
from stridewise.support.strided import Strided, compare_strides, dense_strides, moves

Shape = tuple[Int, ...]
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Layout(Strided):
    shape: Shape
    strides: Shape

    def __post_init__(self) -> None:
        require_addressable(self.shape)
        if max(map(abs, sizes.usual(self.strides)), default=0) > limits.ELEMENTS.most:
            raise limits.ELEMENTS.refusal(f"strides {self.strides} are too large")

    @staticmethod
    def dense(shape: Sequence[Int], order: Sequence[int] | None = None) -> "Layout":
        """A layout without gaps. `order` lists the axes from outermost to innermost."""
        return Layout(tuple(shape), dense_strides([1 if size == 0 else size for size in shape], order))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def order(self) -> Axes:
        """The axes from outermost in memory to innermost. Those that do not move count as outermost."""
        steps = {a: abs(step) for a, (size, step) in enumerate(self._axes()) if moves(size) and step != 0}
        key = functools.cmp_to_key(compare_strides)
        moving = sorted(steps, key=lambda axis: key(steps[axis]), reverse=True)
        return (*(axis for axis in range(self.rank) if axis not in steps), *moving)

    @property
    def repeated_axes(self) -> Axes:
        return tuple(axis for axis, (size, stride) in enumerate(self._axes()) if moves(size) and stride == 0)

    @property
    def distinct_size(self) -> Int:
        """How many addresses its elements have, or more if windows of a changing size overlap."""
        count = math.prod(size for axis, size in enumerate(self.shape) if axis not in self.repeated_axes)
        return min(count, self.span) if self.is_fixed else count

    @property
    def has_negative_stride(self) -> bool:
        return self.origin != 0

    @property
    def kind(self) -> str:
        """A word for people."""
        if self.is_dense:
            return "dense"
        if self.repeated_axes:
            return "broadcast"
        if self.has_negative_stride:
            return "reversed"
        if self.rank > 3 and self.matches(Layout.dense(self.shape, (0, *range(2, self.rank), 1))):
            return "channels-last"
        return "permuted" if self.matches(Layout.dense(self.shape, self.order)) else "strided"

    def aligned_run(self, axis: int) -> int:
        """How many elements along an axis lie together, from an offset that their number divides."""
        others = (stride for a, (size, stride) in enumerate(self._axes()) if a != axis and moves(size))
        return sizes.gcd(self.shape[axis], *others) if self.strides[axis] == 1 else 1

    def transpose(self, permutation: Sequence[int]) -> "Layout":
        return Layout(tuple(self.shape[a] for a in permutation), tuple(self.strides[a] for a in permutation))

    def broadcast(self, shape: Shape) -> "Layout":
        kept = (0 if size == 1 else stride for size, stride in self._axes())
        return Layout(shape, (*[0] * (len(shape) - self.rank), *kept))

    def slice(self, shape: Shape, steps: Sequence[int]) -> "Layout":
        return Layout(shape, tuple(stride * step for stride, step in zip(self.strides, steps)))

    def reshape(self, shape: Shape) -> "Layout | None":
        """The reshaped layout, or None where that would need a copy."""
        if math.prod(shape) != self.size:
            return None
        if shape == self.shape:
            return self
        if self.is_dense:
            return Layout.dense(shape)
        old = [(size, stride) for size, stride in self._axes() if size != 1]
        strides: list[Int] = []
        for before, after in regrouped([size for size, _ in old], shape):
            run = old[before]
            if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(run)):
                return None
            # An axis of size 1 goes with the run after it.
            if run:
                strides += [step * run[-1][1] for step in dense_strides(shape[len(strides) : after.stop])]
        return Layout(shape, (*strides, *strides[-1:] * (len(shape) - len(strides))))


def regrouped(old: Sequence[Int], new: Sequence[Int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of old and of new axes that hold the same elements, of which there are some."""
    old_end = new_end = 0
    while new_end < len(new):
        old_start, new_start, have, want = old_end, new_end, 1, new[new_end]
        new_end += 1
        while have != want:
            if sizes.quotient(have, want) is None:
                have, old_end = have * old[old_end], old_end + 1
            else:
                want, new_end = want * new[new_end], new_end + 1
        yield slice(old_start, old_end), slice(new_start, new_end)


def require_addressable(shape: Shape) -> None:
    limits.RANK.check(len(shape), "a shape of {} axes is too large")
    if math.prod(max(size, 1) for size in sizes.usual(shape)) > limits.ELEMENTS.most:
        raise limits.ELEMENTS.refusal(f"shape {shape} is too large")


def inverse(permutation: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
