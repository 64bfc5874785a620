"""Which addresses a shape and its strides cover. It counts in elements."""

import functools
import math
from collections.abc import Sequence

from stridewise.support import sizes
from stridewise.support.sizes import Int, known

Ints = tuple[Int, ...]


def moves(size: Int) -> bool:
    """Whether an axis may have several elements."""
    return size not in (0, 1)


def dense_strides(shape: Sequence[Int], order: Sequence[int] | None = None) -> Ints:
    """`order` lists the axes from outermost to innermost."""
    strides: list[Int] = [0] * len(shape)
    step: Int = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def compare_strides(a: Int, b: Int) -> int:
    """Of two that are not negative. Exact where one is a multiple of the other, as in a dense layout."""
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return sizes.usual(a - b)
    if sizes.quotient(a, b) is not None or sizes.quotient(b, a) is not None:
        return 1 if a != 0 and (b == 0 or sizes.quotient(a, b) is not None) else -1
    return sizes.bounds(a)[1] - sizes.bounds(b)[1]


class Strided:
    """What the compiler's `Layout` and the runtime's `TensorSpec` share."""

    shape: Ints
    strides: Ints

    @property
    def size(self) -> Int:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        """For all sizes."""
        return 0 in self.shape

    @property
    def is_fixed(self) -> bool:
        return sizes.is_fixed(self.shape + self.strides)

    @property
    def span(self) -> Int:
        """From the lowest address to the highest. At sizes that leave no element, it may be anything."""
        return 0 if self.is_empty else 1 + sum((size - 1) * abs(stride) for size, stride in self._axes())

    @property
    def origin(self) -> Int:
        """From the lowest address to the first element. Zero unless a stride is negative."""
        backwards = ((size - 1) * sizes.maximum(-stride, 0) for size, stride in self._axes())
        return 0 if self.is_empty else sum(backwards)

    @property
    def is_dense(self) -> bool:
        return self._steps_by(dense_strides(self.shape))

    @property
    def may_overlap(self) -> bool:
        """False if each axis steps over all that lies within it, which proves the addresses distinct."""
        if self.is_empty or self.is_dense or self._is_dense_in_some_order():
            return False
        return not all(known(stride >= within) for stride, _, within in self.nesting())

    @property
    def is_gapless(self) -> bool:
        """Whether every address of the span is known to belong to an element."""
        return self.is_empty or all(known(stride <= within) for stride, _, within in self.nesting())

    def matches(self, other: "Strided") -> bool:
        """Whether both put every element at the same address."""
        return self.shape == other.shape and self._steps_by(other.strides)

    def nesting(self) -> list[tuple[Int, Int, Int]]:
        """Each axis with several elements, innermost first: its absolute stride, size and inner span."""
        axes: list[tuple[Int, Int, Int]] = []
        within: Int = 1
        moving = ((abs(stride), size) for size, stride in self._axes() if moves(size))
        for stride, size in sorted(moving, key=_INNERMOST_FIRST):
            axes.append((stride, size, within))
            within += (size - 1) * stride
        return axes

    def _is_dense_in_some_order(self) -> bool:
        """It needs no bounds, so it also holds of sizes that only a requirement keeps from being negative."""
        left = {stride: size for size, stride in self._axes() if size != 1}
        step: Int = 1
        for _ in range(len(self.shape) - self.shape.count(1)):
            if step not in left:
                return False
            step *= left.pop(step)
        return True

    def _steps_by(self, strides: Ints) -> bool:
        """A stride that is never stepped along does not count."""
        return self.is_empty or all(n == 1 or x == y for n, x, y in zip(self.shape, self.strides, strides))

    def _axes(self) -> list[tuple[Int, Int]]:
        return list(zip(self.shape, self.strides))


_INNERMOST_FIRST = functools.cmp_to_key(
    lambda a, b: compare_strides(a[0], b[0]) or sizes.usual(a[1] - b[1])  # type: ignore[index]
)
