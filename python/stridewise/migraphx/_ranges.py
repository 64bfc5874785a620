"""`dynamic_dimension`, to and from the sizes of a graph."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from stridewise.migraphx._refusals import Refusal
from stridewise.support import sizes
from stridewise.support.binding import axis_name
from stridewise.support.sizes import UNBOUNDED, Dim, Int

# A dimension's name ends with its optimals, so that a plain .swx file keeps them.
_OPTIMALS = re.compile(r" \{(\d+(?:, \d+)*)\}$")


@dataclass(eq=False, repr=False)
class dynamic_dimension:
    min: int = 0
    max: int = 0
    optimals: set[int] = field(default_factory=set)

    def is_fixed(self) -> bool:
        return self.min == self.max

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, dynamic_dimension) or (self.min, self.max) != (other.min, other.max):
            return False
        return self.is_fixed() or set(self.optimals) == set(other.optimals)

    def __repr__(self) -> str:
        return str(self.min) if self.is_fixed() else f"[{self.min}..{self.max}]"


def checked(dimension: object) -> dynamic_dimension:
    if not isinstance(dimension, dynamic_dimension):
        raise TypeError(f"a dimension's range is a shape.dynamic_dimension, not {dimension!r}")
    if not 0 <= dimension.min <= dimension.max:
        raise Refusal(f"a dimension cannot range from {dimension.min} to {dimension.max}")
    return dimension


def as_size(dimension: dynamic_dimension, name: str) -> Int:
    """Kernels are chosen for the largest of the optimals."""
    if checked(dimension).is_fixed():
        return dimension.min
    least, greatest = dimension.min, min(dimension.max, UNBOUNDED)
    optimals = sorted(dimension.optimals)
    usual = max((size for size in optimals if least <= size <= greatest), default=None)
    listed = f" {{{', '.join(map(str, optimals))}}}" if optimals else ""
    return Dim(name + listed, least, greatest, usual=usual)


def range_of(size: Int) -> dynamic_dimension:
    dims = sizes.dims_of(size)
    listed = _OPTIMALS.search(dims[0].name) if dims == (size,) else None
    least, greatest = sizes.bounds(size)
    return dynamic_dimension(
        max(least, 0), greatest, set(map(int, listed[1].split(","))) if listed else set()
    )


class Symbols:
    """Axes of different inputs are one dimension if the model gives them one name, and the user one range."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, Int] = {}
        self._names: set[str] = set()

    def shape(self, input: str, dimensions: list[dynamic_dimension], names: list[str]) -> list[Int]:
        found = []
        for axis, each in enumerate(map(checked, dimensions)):
            name = names[axis] if axis < len(names) and names[axis] not in names[:axis] else ""
            key = name or (input, axis), each.min, each.max, frozenset(each.optimals)
            if key not in self._sizes:
                name = name if name and name not in self._names else axis_name(input, axis)
                self._names.add(name)
                self._sizes[key] = as_size(each, name)
            found.append(self._sizes[key])
        return found
