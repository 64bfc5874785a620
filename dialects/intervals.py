"""The least and the greatest value that the elements of an integer or boolean tensor can have."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import folding, ops
from stridewise.dialects.op import Literal, Op, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.support.sizes import Int, Truth, bounds, known, maximum, minimum, possible


class Interval(NamedTuple):
    """Both ends are included. False is 0 and true is 1. An end may be a changing size."""

    low: int
    high: int


class Intervals:
    """Works each one out when it is first asked for, so the graph must not change meanwhile."""

    def __init__(self) -> None:
        # None for a value that is neither integer nor boolean.
        self._known: dict[ir.Value, Interval | None] = {}

    def of(self, value: ir.Value) -> Interval | None:
        pending = [value]
        while pending:
            current = pending.pop()
            if current in self._known:
                continue
            op, whole = current.owner, _of_type(dtype_of(current))
            if whole is None or not isinstance(op, Op) or layout_of(current).is_empty:
                self._known[current] = whole
            elif unknown := [operand for operand in op.operands if operand not in self._known]:
                pending += [current, *unknown]
            else:
                operands = [self._known[operand] for operand in op.operands]
                # Only a sort's result is known whatever a float operand holds.
                is_unknown = None in operands and not isinstance(op, ops.Sort)
                found = None if is_unknown else _derive(op, *operands)
                # Past its type's ends, a result wraps round.
                fits = found is not None and _is_within(found, whole)
                self._known[current] = found if fits else whole
        return self._known[value]


def stays_in_range(op: ops.Gather, indices: Interval | None) -> bool:
    size = shape_of(op.input)[op.axis]
    return indices is not None and _is_within(indices, Interval(-size, size - 1))


def _of_type(dtype: np.dtype) -> Interval | None:
    if dtype.kind == "b":
        return Interval(0, 1)
    return Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else None


def _is_within(inner: Interval, outer: Interval) -> bool:
    return known(outer.low <= inner.low) and known(inner.high <= outer.high)


def _least(values: Sequence[Int]) -> Int:
    """One of them if it is always the least, and otherwise a number that none is under."""
    always = (x for x in values if all(known(x <= y) for y in values))
    return next(always, min(bounds(x)[0] for x in values))


def _around(values: Sequence[Int]) -> Interval:
    return Interval(_least(values), -_least([-x for x in values]))


def _hull(*intervals: Interval) -> Interval:
    return _around([end for each in intervals for end in each])


def _at_corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    """For a function that is monotonic in each operand."""
    return _around([function(x, y) for x in a for y in b])


def _compared(function: Callable[[int, int], Truth], a: Interval, b: Interval) -> Interval:
    answers = [function(x, y) for x in a for y in b]
    return Interval(int(all(map(known, answers))), int(any(map(possible, answers))))


def _differ(a: Interval, b: Interval) -> Interval:
    return Interval(int(known(a.high < b.low) or known(b.high < a.low)), 1)


def _remainder(a: Interval, b: Interval) -> Interval | None:
    return Interval(0, b.high - 1) if known(b.low > 0) else None


def _quotient(a: Interval, b: Interval) -> Interval | None:
    return _at_corners(operator.floordiv, a, b) if known(a.low >= 0) and known(b.low > 0) else None


def _bitwise_and(a: Interval, b: Interval) -> Interval | None:
    if a == b == (1, 1):
        return a
    masks = [bounds(each.high)[1] for each in (a, b) if known(each.low >= 0)]
    return Interval(0, min(masks)) if masks else None


def _bitwise_or(a: Interval, b: Interval) -> Interval | None:
    return _at_corners(maximum, a, b) if _hull(a, b, Interval(0, 1)) == (0, 1) else None


_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": maximum,
    "minimum": minimum,
}
_COMPARISONS: dict[str, Callable[[int, int], Truth]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_BINARY: dict[str, Callable[[Interval, Interval], Interval | None]] = {
    **{kind: functools.partial(_at_corners, function) for kind, function in _MONOTONIC.items()},
    **{kind: functools.partial(_compared, function) for kind, function in _COMPARISONS.items()},
    "not_equal": _differ,
    "remainder": _remainder,
    "fmod": lambda a, b: _remainder(a, b) if known(a.low >= 0) else None,
    "truncate_divide": _quotient,
    "bitwise_and": _bitwise_and,
    "bitwise_or": _bitwise_or,
}


def _derive(op: Op, *operands: Any) -> Interval | None:
    """From the operands' intervals. None if nothing is known."""
    match op, *operands:
        case (Literal(),) if (array := folding.cheap_value(op.result)) is not None:
            return Interval(int(array.min()), int(array.max()))
        case View() | ops.Contiguous() | ops.Cast() | ops.Concat() | ops.Pad() | ops.Row(), *_:
            return _hull(*operands)
        case (ops.Iota(),):
            return Interval(0, maximum(op.shape[op.axis] - 1, 0))
        case (ops.Size(),):
            return Interval(op.value, op.value)
        case ops.Binary(), a, b if op.kind in _BINARY:
            return _BINARY[op.kind](a, b)
        case ops.Where(), condition, x, y:
            return x if condition == (1, 1) else y if condition == (0, 0) else _hull(x, y)
        case ops.Gather(), x, indices:
            return x if stays_in_range(op, indices) else _hull(x, Interval(0, 0))
        case ops.Sort(), _, order, *_:
            return order
        case ops.Reduce(), x:
            count = Interval(*bounds(math.prod(shape_of(op.input)[axis] for axis in op.axes)))
            return _combined(op.kind, x, count) if count.low > 0 else None
        case ops.Scan(), x:
            return _combined(op.kind, x, Interval(1, bounds(shape_of(op.input)[op.axis])[1]))
    return None


def _combined(kind: str, x: Interval, count: Interval) -> Interval | None:
    if kind == "sum":
        return _at_corners(operator.mul, x, count)
    return x if kind in ("max", "min") else None
