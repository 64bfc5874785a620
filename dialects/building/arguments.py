"""Turns the many ways in which NumPy lets one write shapes, axes and indices into one way each."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.dialects.layout import Axes, Shape
from stridewise.errors import Error
from stridewise.support.sizes import Dim, Int, Size, bounds, equal, known, maximum, minimum, possible


def integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if np.iterable(values) else [values]))
    except TypeError:
        raise Error(f"{what} must be integers, not {values!r}") from None


def sizes(values: Any, what: str) -> Shape:
    """Integers, which may change."""

    def size(x: Any) -> Int:
        if isinstance(x, Dim) and x.least == x.greatest:
            return x.least
        return x if isinstance(x, Size) else operator.index(x)

    try:
        return tuple(map(size, values if np.iterable(values) else [values]))
    except TypeError:
        raise Error(f"{what} must be integers, not {values!r}") from None


def _converted(kind: Callable[[Any], Any], expected: str, value: Any, what: str) -> Any:
    try:
        return kind(value)
    except (OverflowError, TypeError, ValueError):
        raise Error(f"{what} must be {expected}, not {value!r}") from None


integer = functools.partial(_converted, int, "an integer")
real = functools.partial(_converted, float, "a number")
flag = functools.partial(_converted, bool, "True or False")


def text(value: Any, what: str) -> str:
    # A lone surrogate is in no encoding.
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise Error(f"{what} must be a string of characters, not {value!r}")
    return value


def shape(given: Any) -> Shape:
    result = sizes(given, "sizes")
    if not all(possible(size >= 0) for size in result):
        raise Error(f"shape {result} has a negative size")
    if any(bounds(size)[0] >= 1 << 63 for size in result):
        raise Error(f"shape {result} is too large: each size must fit in 64 bits")
    return result


def reshaped(old: Shape, given: Any) -> Shape:
    """The new shape, with a -1 filled in. It may have the old one's elements for only some sizes."""
    new = sizes(given, "sizes")
    rest = math.prod(size for size in new if size != -1)
    if new.count(-1) == 1 and possible(rest > 0) and possible(equal(math.prod(old) % rest, 0)):
        new = tuple(math.prod(old) // rest if size == -1 else size for size in new)
    if not (possible(equal(math.prod(new), math.prod(old))) and all(possible(size >= 0) for size in new)):
        raise Error(f"cannot reshape {old} to {new}")
    return new


def axis(given: Any, rank: int) -> int:
    (position,) = integers([given], "axes")
    if not -rank <= position < rank:
        raise Error(f"axis {position} is out of range for a tensor of rank {rank}")
    return position % rank


def axes(given: Any, rank: int) -> Axes:
    """Ascending. None means every axis."""
    return tuple(range(rank) if given is None else sorted(axis(a, rank) for a in integers(given, "axes")))


def per_axis(given: Any, count: int) -> tuple[int, ...]:
    """One integer for each axis, or one for all."""
    return integers(given if np.iterable(given) else [given] * count, "window sizes and steps")


def padding(widths: Any, count: int) -> tuple[Shape, Shape]:
    """The amounts before and after each axis, from any spelling that `np.pad` takes."""
    try:
        pairs = np.broadcast_to(widths, (count, 2)) if count else np.zeros((0, 2), int)
    except ValueError:
        raise Error(f"padding {widths!r} is not a (before, after) pair for each of {count} axes") from None
    return sizes(pairs[:, 0], "padding"), sizes(pairs[:, 1], "padding")


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    """Only a fixed 1 is broadcast. Sizes that are spelled differently must be equal."""
    listed, result = list(shapes), []
    for column in itertools.zip_longest(*map(reversed, listed), fillvalue=1):
        others = [size for size in column if size != 1] or [1]
        result.append(simplest(others))
        if not all(possible(equal(size, result[-1])) for size in others):
            raise Error(f"shapes {' and '.join(map(str, listed))} do not broadcast together")
    return tuple(reversed(result))


def simplest(spellings: Iterable[Int]) -> Int:
    """Of sizes that must be equal."""
    return min(spellings, key=lambda size: isinstance(size, Size) and len(str(size)))


class Run(NamedTuple):
    """The elements that an index takes from one axis."""

    start: Int
    step: int
    length: Int


def run_of(key: Any, size: Int) -> Run:
    """Raises what indexing a list would."""
    if not isinstance(key, slice):
        at = key if isinstance(key, Size) else operator.index(key)
        if not (possible(at >= -size) and possible(at < size)):
            raise IndexError("index out of range")
        return Run(_from_start(at, size), 1, 1)
    step = 1 if key.step is None else operator.index(key.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Int) -> Int:
        if given is None:
            return default
        at = given if isinstance(given, Size) else operator.index(given)
        return maximum(minimum(_from_start(at, size), high), low)

    start, stop = bound(key.start, low if step > 0 else high), bound(key.stop, high if step > 0 else low)
    length = maximum(-((start - stop if step > 0 else stop - start) // abs(step)), 0)
    # A step past the axis takes one element, and could overflow a stride.
    if known(abs(step) > size):
        step = 1 if isinstance(length, int) else step // abs(step)
    return Run(0, 1, 0) if length == 0 else Run(start, step, length)


def _from_start(at: Int, size: Int) -> Int:
    """A negative position counts from the end."""
    return at + size * (1 if known(at < 0) else minimum(maximum(-at, 0), 1))


def basic_index(key: Any, sizes: Sequence[Int]) -> tuple[list[Run], Shape]:
    """The run that an index takes from each axis, and the shape once axes are dropped and added."""
    entries = list(key) if isinstance(key, tuple | list) else [key]
    if not any(entry is Ellipsis for entry in entries):
        entries.append(Ellipsis)
    spare = len(sizes) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if spare < 0:
        raise Error(f"index {key!r} has too many entries for shape {tuple(sizes)}")
    at = next(n for n, entry in enumerate(entries) if entry is Ellipsis)
    entries[at : at + 1] = [slice(None)] * spare
    runs: list[Run] = []
    result: list[Int] = []
    for entry in entries:
        if entry is None:
            result.append(1)
            continue
        try:
            runs.append(run_of(entry, sizes[len(runs)]))
        except (IndexError, TypeError, ValueError) as error:
            raise Error(f"cannot index shape {tuple(sizes)} with {key!r}: {error}") from None
        if isinstance(entry, slice):
            result.append(runs[-1].length)
    return runs, tuple(result)
