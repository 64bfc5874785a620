"""Runs the operators whose results have as many elements as the data decides.

Kernels write each result at its largest, and the host reads back one number: how much of it counts.
"""

import math
from collections.abc import Mapping, Sequence

from stridewise.sessions import values
from stridewise.sessions.functions import Functions
from stridewise.sessions.values import Array, require


def nonzero(run: Functions, attributes: Mapping[str, int], x: Array) -> list[Array]:
    return _trimmed(run, run("counting.nonzero", {"x": x}), [1])


def compress(run: Functions, attributes: Mapping[str, int], x: Array, condition: Array) -> list[Array]:
    given = attributes.get("axis")
    axis = 0 if given is None else values.axis(given, len(x.shape))
    return _trimmed(run, run("counting.compress", {"x": x, "condition": condition}, axis=given), [axis])


def unique(run: Functions, attributes: Mapping[str, int], x: Array) -> list[Array]:
    given, is_sorted = attributes.get("axis"), bool(attributes.get("sorted", 1))
    axis = 0 if given is None else values.axis(given, len(x.shape))
    results = run("counting.unique", {"x": x}, axis=given, is_sorted=is_sorted)
    return _trimmed(run, results, [axis, 0, None, 0])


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


def _trimmed(run: Functions, results: Mapping[str, Array], axes: Sequence[int | None]) -> list[Array]:
    count = int(values.single(results["count"], "the count"))
    arrays = [results[f"result{n}"] for n in range(len(axes))]
    return [array if axis is None else run.leading(array, count, axis) for array, axis in zip(arrays, axes)]
