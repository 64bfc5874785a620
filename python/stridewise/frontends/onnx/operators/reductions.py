"""Reductions and running sums."""

import functools
import math
from collections.abc import Callable

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.compositions import pad_or_crop, position_of
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.views import along
from stridewise.frontends.onnx.registry import Ints, operator, rounded_once
from stridewise.support import dtypes
from stridewise.support.sizes import maximum

# Reduces the given axes to size 1.
_Reduction = Callable[[Graph, Tensor, Ints], Tensor]


def reduced(kind: str, g: Graph, x: Tensor, axes: Ints) -> Tensor:
    return g.reduce(kind, x, axes, keepdims=True) if axes else x


total = functools.partial(reduced, "sum")


def _mean(g: Graph, x: Tensor, axes: Ints) -> Tensor:
    if dtypes.is_float(x.dtype):
        return g.mean(x, axes, keepdims=True) if axes else x
    count = maximum(math.prod(x.shape[a] for a in axes), 1)
    if x.dtype.itemsize < 8:
        return g.cast(g.truncate_divide(total(g, g.cast(x, "i64"), axes), count), x.dtype)
    # The sum could wrap, so the quotients and the remainders are summed apart.
    rests = x % count
    rest = total(g, rests, axes)
    floors = g.truncate_divide(x, count) - g.cast((x < 0) & (rests > 0), x.dtype)
    floor = total(g, floors, axes) + g.truncate_divide(rest, count)
    return floor + g.cast((floor < 0) & (rest % count > 0), x.dtype)


def _real(g: Graph, x: Tensor) -> Tensor:
    return x if dtypes.is_float(x.dtype) else g.cast(x, dtypes.F64)


@rounded_once
def _sum_of_squares(g: Graph, x: Tensor, axes: Ints) -> Tensor:
    return total(g, x * x, axes)


@rounded_once
def _euclidean_norm(g: Graph, x: Tensor, axes: Ints) -> Tensor:
    root = g.sqrt(_sum_of_squares(g, _real(g, x), axes))
    if dtypes.is_float(x.dtype):
        return root
    # A root can fall on the wrong side of a whole number. Squares that wrap still tell which side is right.
    nearest = g.cast(g.rint(root), "u64")
    excess = _sum_of_squares(g, g.cast(x, "u64"), axes) - nearest * nearest
    return nearest - g.cast(g.cast(excess, "i64") < 0, "u64")


@rounded_once
def _log_sum(g: Graph, x: Tensor, axes: Ints) -> Tensor:
    return g.log(total(g, _real(g, x), axes))


@rounded_once
def _log_sum_exp(g: Graph, x: Tensor, axes: Ints) -> Tensor:
    x = _real(g, x)
    largest = reduced("max", g, x, axes)
    shift = g.where(g.isinf(largest), 0, largest)
    return _log_sum(g, g.exp(x - shift), axes) + shift


def _reduce(
    reduction: _Reduction,
    g: Graph,
    x: Tensor,
    axes: Ints = (),
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Tensor:
    axes = tuple(sorted(set(arguments.axes(axes if axes or noop_with_empty_axes else None, x.ndim))))
    result = reduction(g, x, axes)
    return result if keepdims else g.reshape(result, [n for a, n in enumerate(x.shape) if a not in axes])


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda g, x, axes: total(g, abs(x), axes),
    "ReduceL2": _euclidean_norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": functools.partial(reduced, "max"),
    "ReduceMean": _mean,
    "ReduceMin": functools.partial(reduced, "min"),
    "ReduceProd": functools.partial(reduced, "prod"),
    "ReduceSum": total,
    "ReduceSumSquare": _sum_of_squares,
}
for _name, _reduction in _REDUCTIONS.items():
    operator(_name, ranged=True)(functools.partial(_reduce, _reduction))


def index_of_extreme(
    kind: str, g: Graph, x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Tensor:
    axis = arguments.axis(axis, x.ndim)
    assume(g, x.shape[axis] > 0, f"axis {axis} is empty")
    return position_of(g, reduced(kind, g, x, (axis,)), x, axis, bool(keepdims), select_last_index)


def _accumulate(
    kind: str, g: Graph, x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    axis = arguments.axis(axis, x.ndim)
    direction = along(axis, slice(None, None, -1 if reverse else 1))
    x = x[direction]
    if exclusive:
        x = pad_or_crop(g, x, [(1, -1) if a == axis else (0, 0) for a in range(x.ndim)], int(kind == "prod"))
    return g.scan(kind, x, axis)[direction]


operator("ArgMax", ranged=True)(functools.partial(index_of_extreme, "max"))
operator("ArgMin", ranged=True)(functools.partial(index_of_extreme, "min"))
operator("CumSum", ranged=True)(functools.partial(_accumulate, "sum"))
operator("CumProd", ranged=True)(functools.partial(_accumulate, "prod"))
