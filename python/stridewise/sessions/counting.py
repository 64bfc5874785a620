"""Runs the operators whose results have as many elements as the data decides.

One program marks what is selected and counts it. The host reads that number back, and gives it as a size to
a second program, which writes results of just that size.
"""

import math
from collections.abc import Mapping

from stridewise.sessions import values
from stridewise.sessions.functions import Functions
from stridewise.sessions.values import Array, require


def nonzero(run: Functions, attributes: Mapping[str, int], x: Array) -> list[Array]:
    marks, count = _counted(run("counting.mark", {"x": x}))
    return [run("counting.nonzero", marks, sizes=count)["y"]]


def compress(run: Functions, attributes: Mapping[str, int], x: Array, condition: Array) -> list[Array]:
    require(len(condition.shape) == 1, f'"condition" must be a vector, not of shape {condition.shape}')
    axis = attributes.get("axis")
    length = math.prod(x.shape) if axis is None else x.shape[values.axis(axis, len(x.shape))]
    reached = values.leading(condition, min(length, condition.shape[0]))
    marks, count = _counted(run("counting.mark", {"x": reached}))
    return [run("counting.compress", {"x": x, **marks}, sizes=count, axis=axis)["y"]]


def unique(run: Functions, attributes: Mapping[str, int], x: Array) -> list[Array]:
    axis, is_sorted = attributes.get("axis"), bool(attributes.get("sorted", 1))
    marks, count = _counted(run("counting.mark_unique", {"x": x}, axis=axis))
    results = run("counting.unique", {"x": x, **marks}, sizes=count, axis=axis, is_sorted=is_sorted)
    return [results[name] for name in ("y", "indices", "inverse", "counts")]


def range_(
    run: Functions, attributes: Mapping[str, int], start: Array, limit: Array, delta: Array
) -> list[Array]:
    """Of floats, which cannot be sizes themselves."""
    bounds = {"start": start, "limit": limit, "delta": delta}
    first, last, step = (values.single(x, f'"{name}"') for name, x in bounds.items())
    require(step != 0, '"delta" is zero')
    count = (last - first) / step
    require(math.isfinite(count), f"it cannot go from {first} to {last} in steps of {step}")
    scalars = {"start": values.reshaped(start, ()), "delta": values.reshaped(delta, ())}
    return [run("counting.range_", scalars, sizes={"count": max(math.ceil(count), 0)})["y"]]


def _counted(results: dict[str, Array]) -> tuple[dict[str, Array], dict[str, int]]:
    """The arrays and the size that the second program takes."""
    count = int(values.single(results.pop("count"), "the count"))
    return results, {"count": count}
