"""Gives an element of a tensor as an expression of the changing sizes, by following the ops behind it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import elementwise, interpreter, ops
from stridewise.dialects.layout import Shape, inverse
from stridewise.dialects.op import Op
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.frontends.onnx import float_sizes
from stridewise.frontends.onnx.float_sizes import Inexpressible, Needs, Ratio
from stridewise.support import dtypes, limits, sizes
from stridewise.support.sizes import Dim, Int, Size, Truth

# A bool that changes is a size that is 0 or 1.
Element = bool | int | float | Size | Ratio
_DEEPEST, _LONGEST_REDUCTION = 100, 64


class Progression(NamedTuple):
    """Integers that grow by a fixed step along each axis."""

    first: Int
    steps: tuple[int, ...]


class SizeArithmetic:
    def __init__(self, table: Callable[[ir.Value], np.ndarray | None]) -> None:
        """`table` gives the values that need no following. An array of objects may hold sizes."""
        self._table = table
        self._found: dict[tuple[ir.Value, Shape], tuple[Element, tuple[Truth, ...]] | None] = {}
        # For each element that is being followed, the conditions that it rests on.
        self._pending: list[dict[Truth, None]] = []

    def elements(self, value: ir.Value) -> tuple[np.ndarray, list[Truth]] | None:
        """An array of objects, and the conditions under which it is right. The shape must be fixed."""
        array, self._pending = np.empty(shape_of(value), object), [{}]
        try:
            for index in np.ndindex(array.shape):
                array[index] = self._at(value, index)
        except Inexpressible:
            return None
        return array, list(self._pending[0])

    def progression(self, value: ir.Value) -> Progression | None:
        """Of integers. It follows one element whose indices are dimensions of their own."""
        index, self._pending = _any_index(shape_of(value)), [{}]
        try:
            element = self._at(value, index)
        except Inexpressible:
            return None
        origin = {dim.name: 0 for dim in sizes.dims_of(index)}
        first = sizes.Point(origin)(element)
        steps = tuple(
            sizes.Point(origin | {dim.name: 1 for dim in sizes.dims_of(i)})(element) - first for i in index
        )
        is_linear = sizes.is_fixed(steps) and element == first + sum(map(operator.mul, index, steps))
        return Progression(first, steps) if is_linear and not self._pending[0] else None

    def _needs(self, condition: Truth) -> None:
        # One that the usual sizes break would refuse a model that is valid.
        if not sizes.usual(condition):
            raise Inexpressible
        if not sizes.known(condition):
            self._pending[-1][condition] = None

    def _at(self, value: ir.Value, index: Sequence[Int]) -> Any:
        key = value, tuple(index)
        if key not in self._found:
            self._pending.append({})
            try:
                self._found[key] = self._follow(*key), tuple(self._pending[-1])
            except Inexpressible:
                self._found[key] = None
            finally:
                self._pending.pop()
        if (found := self._found[key]) is None:
            raise Inexpressible
        self._pending[-1].update(dict.fromkeys(found[1]))
        return found[0]

    def _follow(self, value: ir.Value, index: Shape) -> Element:
        array = self._table(value)
        if array is not None and (array.size == 1 or (array.size and sizes.is_fixed(index))):
            element = array.item() if array.size == 1 else array.item(index)
            is_real = isinstance(element, Size) and dtypes.is_float(dtype_of(value))
            return float_sizes.of_size(element, dtype_of(value), self._needs) if is_real else element
        if array is not None and array.size and array.dtype.kind == "i":
            return _interpolated(array, index)
        op = value.owner
        if not isinstance(op, Op) or len(self._pending) > _DEEPEST:
            raise Inexpressible
        match op:
            case ops.Size():
                return _converted(op.value, dtypes.I64, op.dtype, self._needs)
            case ops.Iota():
                return _converted(index[op.axis], dtypes.I64, op.dtype, self._needs)
            case ops.Where():
                condition, x, y = (functools.partial(self._at, each, index) for each in op.operands)
                if not isinstance(taken := condition(), Size):
                    return x() if taken else y()
                if dtypes.is_float(dtype_of(value)):
                    raise Inexpressible
                return y() + taken * (x() - y())
            case ops.Cast() | ops.Elementwise():
                operands = [self._at(each, index) for each in op.operands]
                if not any(isinstance(x, Size | Ratio) for x in operands):
                    return interpreter.evaluate(
                        op, [np.array(x, dtype_of(op.input)) for x in operands]
                    ).item()
                if isinstance(op, ops.Cast):
                    return _converted(operands[0], dtype_of(op.input), op.dtype, self._needs)
                return _applied(op.kind, operands, dtype_of(op.input), self._needs)
            case ops.Reduce():
                return self._reduced(op, index)
        return self._at(*self._source(op, index))

    def _source(self, op: Op, index: Shape) -> tuple[ir.Value, Sequence[Int]]:
        """Where an op that only moves elements takes this one from."""
        if not op.operands:
            raise Inexpressible
        shape = shape_of(op.input)
        match op:
            case ops.Contiguous():
                return op.input, index
            case ops.Transpose():
                return op.input, [index[axis] for axis in inverse(op.permutation)]
            case ops.Broadcast():
                return op.input, [0 if n == 1 else i for i, n in zip(index[len(index) - len(shape) :], shape)]
            case ops.Slice():
                return op.input, [start + i * step for i, start, step in zip(index, op.starts, op.steps)]
            case ops.Reshape() if [n for n in shape if n != 1] == [n for n in op.shape if n != 1]:
                moving = (i for i, size in zip(index, op.shape) if size != 1)
                return op.input, [0 if size == 1 else next(moving) for size in shape]
            case ops.Reshape():
                flat = sum(i * math.prod(op.shape[axis + 1 :]) for axis, i in enumerate(index))
                digits = []
                for size in reversed(shape[1:]):
                    flat, digit = divmod(flat, size)
                    digits.append(digit)
                return op.input, [flat, *reversed(digits)][: len(shape)]
            case ops.Concat():
                if _decided(index[op.axis] < shape[op.axis]):
                    return op.input, index
                return op.operands[1], [i - shape[a] * (a == op.axis) for a, i in enumerate(index)]
            case ops.Pad():
                inner = [i - low for i, low in zip(index, op.low)]
                is_inside = all(_decided(i >= 0) and _decided(i < size) for i, size in zip(inner, shape))
                return (op.input, inner) if is_inside else (op.operands[1], ())
            case ops.Gather():
                end = op.axis + len(shape_of(op.operands[1]))
                at = self._at(op.operands[1], index[op.axis : end])
                at += shape[op.axis] * _decided(at < 0)
                self._needs(at >= 0)
                self._needs(at < shape[op.axis])
                return op.input, (*index[: op.axis], at, *index[end:])
        raise Inexpressible

    def _reduced(self, op: ops.Reduce, index: Shape) -> Element:
        row, dtype = [shape_of(op.input)[axis] for axis in op.axes], dtype_of(op.input)
        if not (sizes.is_fixed(row) and 0 < math.prod(row) <= _LONGEST_REDUCTION):
            return self._sum_of_equals(op, index)
        places = (dict(zip(op.axes, place)) for place in np.ndindex(*row))
        terms = [self._at(op.input, [place.get(a, i) for a, i in enumerate(index)]) for place in places]
        kind = elementwise.COMBINERS[op.kind]
        return functools.reduce(lambda a, b: _applied(kind, [a, b], dtype, self._needs), terms)

    def _sum_of_equals(self, op: ops.Reduce, index: Shape) -> Element:
        """As of a mask of ones, which gives a decoder its length."""
        shape, dtype = shape_of(op.input), dtype_of(op.input)
        anywhere = _any_index(shape)
        if op.kind != "sum" or not dtypes.is_integer(dtype):
            raise Inexpressible
        self._pending.append({})
        try:
            term = self._at(op.input, [anywhere[a] if a in op.axes else i for a, i in enumerate(index)])
        finally:
            conditions = self._pending.pop()
        if conditions or isinstance(term, Size):
            raise Inexpressible
        return _applied("multiply", [term, math.prod(shape[axis] for axis in op.axes)], dtype, self._needs)


def _any_index(shape: Shape) -> list[Int]:
    """Each of its places is a dimension of its own."""
    greatest = (min(sizes.bounds(size)[1], limits.ELEMENTS.most) - 1 for size in shape)
    return [Dim(f"(index {axis})", 0, last) if last > 0 else 0 for axis, last in enumerate(greatest)]


def _interpolated(table: np.ndarray, index: Shape) -> Int:
    """An element at a place that changes, if the table is evenly spaced."""
    first = table.item(0)
    steps = [table.take(min(size - 1, 1), axis).item(0) - first for axis, size in enumerate(table.shape)]
    if not all(np.all(np.diff(table.astype(object), axis=a) == step) for a, step in enumerate(steps)):
        raise Inexpressible
    return first + sum(map(operator.mul, index, steps))


def _decided(condition: Truth) -> bool:
    if sizes.possible(condition) and not sizes.known(condition):
        raise Inexpressible
    return sizes.known(condition)


def _is_positive(x: Int) -> Int:
    return sizes.minimum(sizes.maximum(x, 0), 1)


def _is_nonzero(x: Int) -> Int:
    return _is_positive(x) + _is_positive(-x) if sizes.possible(sizes.equal(x, 0)) else 1


def _truncate_divide(a: Int, b: Int) -> Int:
    """For a positive divisor."""
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


# From the difference of the operands.
_COMPARISONS: dict[str, Callable[[Int], Int]] = {
    "equal": lambda x: 1 - _is_nonzero(x),
    "not_equal": _is_nonzero,
    "greater": _is_positive,
    "greater_equal": lambda x: _is_positive(x + 1),
    "less": lambda x: _is_positive(-x),
    "less_equal": lambda x: _is_positive(1 - x),
}
_ON_INTEGERS: dict[str, Callable[..., Int]] = {
    "negative": lambda a: -a,
    "abs": abs,
    "sign": lambda a: _is_positive(a) - _is_positive(-a),
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
}
_DIVISIONS: dict[str, Callable[[Int, Int], Int]] = {
    "truncate_divide": _truncate_divide,
    "remainder": lambda a, b: a % b,
    "fmod": lambda a, b: a - _truncate_divide(a, b) * b,
}
_ON_BOOLS: dict[str, Callable[..., Int]] = {
    "invert": lambda a: 1 - a,
    "bitwise_xor": lambda a, b: abs(a - b),
    **dict.fromkeys(("bitwise_and", "minimum"), sizes.minimum),
    **dict.fromkeys(("bitwise_or", "maximum"), sizes.maximum),
}
_ROUNDINGS = {"floor": float_sizes.floor, "ceil": float_sizes.ceil, "rint": float_sizes.nearest}


def _applied(kind: str, operands: Sequence[Any], dtype: np.dtype, needs: Needs) -> Element:
    if dtypes.is_float(dtype):
        return _applied_to_floats(kind, operands, dtype, needs)
    a, b = ([x if isinstance(x, Size) else int(x) for x in operands] * 2)[:2]
    if kind in _COMPARISONS:
        return _COMPARISONS[kind](a - b)
    if kind in _DIVISIONS:
        sign = -1 if sizes.known(b < 0) else 1
        needs(b * sign > 0)
        result = _DIVISIONS[kind](a * sign, b * sign) * (1 if kind == "truncate_divide" else sign)
    elif kind == "power" and isinstance(b, int) and 0 <= b <= 4:
        result = math.prod([a] * b)
    elif function := (_ON_BOOLS if dtype == dtypes.BOOL else _ON_INTEGERS).get(kind):
        result = function(*(a, b)[: len(operands)])
    else:
        raise Inexpressible
    return result if dtype == dtypes.BOOL else _converted(result, dtypes.I64, dtype, needs)


def _applied_to_floats(kind: str, operands: Sequence[Any], dtype: np.dtype, needs: Needs) -> Element:
    if kind in _ROUNDINGS:
        return _converted(_ROUNDINGS[kind](operands[0]), dtypes.I64, dtype, needs)
    if kind in ("isnan", "isinf"):
        return False
    if kind == "negative":
        return float_sizes.negated(operands[0])
    if len(operands) != 2:
        raise Inexpressible
    if kind in _COMPARISONS:
        return _COMPARISONS[kind](float_sizes.difference(*operands))
    result = float_sizes.combined(kind, operands[0], operands[1], dtype, needs)
    if not sizes.is_fixed((result.top, result.bottom)):
        return result
    if result.roundings > 1:
        raise Inexpressible
    return np.array(result.top / result.bottom, dtype).item()


def _converted(x: Int | Ratio, old: np.dtype, new: np.dtype, needs: Needs) -> Element:
    if new == dtypes.BOOL:
        return _is_nonzero(float_sizes.difference(x, 0) if isinstance(x, Ratio) else x)
    if dtypes.is_float(new):
        if isinstance(x, Ratio):
            return float_sizes.converted(x, old, new, needs)
        return float_sizes.of_size(x, new, needs) if isinstance(x, Size) else np.array(x).astype(new).item()
    whole = float_sizes.truncated(x) if isinstance(x, Ratio) else x
    lowest, highest = dtypes.integer_range(new)
    # No tensor has so many elements that its size would pass 64 bits.
    if new != dtypes.I64 or not lowest <= sizes.usual(whole) <= highest:
        needs(whole >= lowest)
        needs(whole <= highest)
    return whole
