"""Chooses, for one compilation of a stage, which of its sizes are symbols."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from stridewise.runtime.plan import TensorSpec, spec_at
from stridewise.sessions.compiling.origins import Axes, Axis
from stridewise.sessions.versions import Elements, Inputs
from stridewise.support import sizes
from stridewise.support.sizes import UNBOUNDED, Condition, Dim, Int, Point, Requirement
from stridewise.support.strided import dense_strides

# What a compilation was for: each input's "shape", odd "strides" and deciding "elements", by such keys as
# "shape x".
Example = dict[str, list[int]]
_LONGEST_NAME = 40


class Symbols:
    """A size is a symbol if its origin says that it can change, or if it has changed between examples."""

    def __init__(
        self,
        inputs: Inputs,
        earlier: Sequence[Example],
        axes_of: Callable[[str, int], Axes],
        count_of: Callable[[str], Axis | None],
    ) -> None:
        """`count_of` says whether a single integer is a symbol from the start."""
        self._inputs, self._earlier, self._count_of = inputs, earlier, count_of
        self._given = inputs.specs()
        self.example: Example = {f"shape {name}": list(spec.shape) for name, spec in self._given.items()}
        self._dims: dict[Hashable, Dim] = {}
        # By dimension: its size in this run, and whether it is known to take others.
        self.here: dict[str, int] = {}
        self.changing: set[str] = set()
        self._replaced: dict[str, Int] = {}
        self._elements: dict[str, Elements] = {}
        self._specs = {name: self._spec(name, axes_of(name, len(x.shape))) for name, x in self._given.items()}

    def specs(self) -> dict[str, TensorSpec]:
        point = Point(self._replaced)
        return {name: spec_at(spec, point) for name, spec in self._specs.items()}

    def elements(self, name: str) -> Elements:
        if name not in self._elements:
            given = self._inputs.elements(name)
            assert given is not None
            if isinstance(given, tuple):
                self.example[f"elements {name}"] = list(given)
                given = tuple(self._element(name, n) for n in range(len(given)))
            self._elements[name] = given
        return Point(self._replaced)(self._elements[name])

    def read(self, name: str) -> np.ndarray:
        """Of objects, if any element is a symbol."""
        array, elements = self._inputs.read(name), self.elements(name)
        return array if sizes.is_fixed(elements) else np.array(elements, object).reshape(array.shape)

    @property
    def free(self) -> list[Dim]:
        return [dim for dim in self._dims.values() if dim.name not in self._replaced]

    def fix(self, dims: Iterable[Dim]) -> None:
        for dim in dims:
            self._replace(dim, self.here[dim.name])

    def broken(self, requirements: Iterable[Requirement]) -> Requirement | None:
        point = Point(self.here)
        return next((each for each in requirements if not point(each.condition)), None)

    def solve(self, requirements: Iterable[Requirement]) -> bool:
        """Replaces each symbol that an equation gives in terms of the others. False if there is none."""
        before = len(self._replaced)
        for requirement in requirements:
            condition = Point(self._replaced)(requirement.condition)
            if isinstance(condition, Condition) and condition.is_equality:
                # The later symbols go first, so that the model's own names stay.
                for dim in reversed([dim for dim in self.free if dim in sizes.dims_of(condition)]):
                    if (size := _solved(condition, dim)) is not None:
                        self._replace(dim, size)
                        break
        return len(self._replaced) > before

    def _replace(self, dim: Dim, size: Int) -> None:
        point = Point({dim.name: size})
        self._replaced = {**{name: point(each) for name, each in self._replaced.items()}, dim.name: size}
        if dim.name in self.changing:
            self.changing.update(each.name for each in sizes.dims_of(size))

    def _seen(self, key: str, position: int) -> tuple[int | None, ...]:
        """In each example, ending with this one. None where it had no such thing."""
        found = (example.get(key, ()) for example in (*self._earlier, self.example))
        return tuple(each[position] if len(each) == len(self.example[key]) else None for each in found)

    def _spec(self, name: str, axes: Axes) -> TensorSpec:
        given = self._given[name]
        shape = tuple(
            self._size(self._seen(f"shape {name}", n), x, f"{name} {n}") for n, x in enumerate(axes)
        )
        if given.is_dense:
            return TensorSpec(given.dtype, shape, dense_strides(shape))
        self.example[key := f"strides {name}"] = list(given.strides)
        is_new = any(example.get(key, self.example[key]) != self.example[key] for example in self._earlier)
        if sizes.is_fixed(shape) and not is_new:
            return given
        # From the innermost axis out, a stride steps over all that lies within it, or else is a symbol.
        strides: list[Int] = [0] * len(shape)
        within: Int = 1
        for n in sorted(range(len(shape)), key=lambda n: (abs(given.strides[n]), given.shape[n] > 1, -n)):
            if (actual := given.strides[n]) and shape[n] != 1:
                if abs(actual) != Point(self.here)(within):
                    within = self._size((abs(actual),), Axis(f"stride {n} of {name}"), "")
                strides[n], within = within if actual > 0 else -within, within * shape[n]
        return TensorSpec(given.dtype, shape, tuple(strides))

    def _element(self, name: str, position: int) -> Int:
        seen = self._seen(f"elements {name}", position)
        given, label = self.example[f"elements {name}"], f"{name} {position}"
        if given[position] >= 0:
            return self._size(seen, self._count_of(name) if len(given) == 1 else None, label)
        # A lone -1 asks for something, and is no size.
        return -self._size(tuple(-x if x is not None and x < 0 else None for x in seen), None, label)

    def _size(self, seen: tuple[int | None, ...], axis: Axis | None, label: str) -> Int:
        *_, size = taken = [each for each in seen if each is not None]
        has_changed = len(set(taken)) > 1
        if size > UNBOUNDED or not (axis or has_changed):
            return size
        axis = axis or Axis(label)
        if (key := (axis.label, seen)) not in self._dims:
            dim = self._dims[key] = _dim(
                self._unique(axis.label), axis, [x for x in taken if 0 <= x <= UNBOUNDED]
            )
            self.here[dim.name] = size
            if has_changed or axis.least == 0 or axis.greatest < UNBOUNDED:
                self.changing.add(dim.name)
            if dim.least == dim.greatest:
                self.fix([dim])
        return self._dims[key]

    def _unique(self, label: str) -> str:
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", label)[-_LONGEST_NAME:].strip("_") or "size"
        for number in range(2, len(self.here) + 2):
            if name in self.here:
                name = f"{stem}_{number}"
        return name


def _dim(name: str, axis: Axis, taken: Sequence[int]) -> Dim:
    least, greatest, step, usual = axis.least, axis.greatest, axis.multiple_of, axis.usual
    if any((size and not least <= size <= greatest) or size % step for size in taken):
        least, greatest, step = min(least, 1), UNBOUNDED, 1
    if greatest == UNBOUNDED:
        usual = max(usual, taken[-1] or max(taken))
    least = 0 if 0 in taken else least
    return Dim(name, least, greatest, usual=min(max(usual, least), greatest), multiple_of=step)


def _solved(equation: Condition, dim: Dim) -> Int | None:
    """What the dimension must be, if that is free of it, and never negative."""
    at_usual = Point({dim.name: dim.usual})(equation.slack)
    factor = sizes.quotient(equation.slack - at_usual, dim - dim.usual)
    size = sizes.quotient(factor * dim.usual - at_usual, factor) if isinstance(factor, int) else None
    return size if size is not None and sizes.known(size >= 0) else None
