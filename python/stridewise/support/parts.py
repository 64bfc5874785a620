"""Runs NumPy code on large arrays in parts: on every core, in their caches, and once for what repeats."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_ELEMENTS_IN_A_PART = 1 << 18
_FEWEST_PARTS = 8


def in_parts(
    function: Callable[..., np.ndarray], arrays: Sequence[np.ndarray], axes: Iterable[int]
) -> np.ndarray:
    """`function(*arrays)`, where each place along these axes of theirs and its own is independent."""
    return once(functools.partial(_on_threads, function, axes := list(axes)), arrays, axes)


def once(
    function: Callable[..., np.ndarray], arrays: Sequence[np.ndarray], axes: Iterable[int]
) -> np.ndarray:
    """The same on one thread. Along an axis that they all repeat, the result repeats too."""
    shape = arrays[0].shape
    repeated = [axis for axis in axes if shape[axis] > 1 and not any(x.strides[axis] for x in arrays)]
    if not repeated:
        return function(*arrays)
    first = tuple(slice(1 if axis in repeated else None) for axis in range(max(repeated) + 1))
    result = function(*(x[first] for x in arrays))
    return np.broadcast_to(
        result, [shape[n] if n in repeated else size for n, size in enumerate(result.shape)]
    )


def without_repeats(x: np.ndarray, axes: int) -> np.ndarray:
    """Along so many of its first axes."""
    return x[(*(slice(None if stride else 1) for stride in x.strides[:axes]), ...)]


def as_repeating(x: np.ndarray) -> np.ndarray:
    """As a view of its first entry, if all have the same bits."""
    first = x[0].tobytes()
    return np.broadcast_to(x[:1].copy(), x.shape) if all(each.tobytes() == first for each in x[1:]) else x


def _on_threads(function: Callable[..., np.ndarray], axes: Sequence[int], *arrays: np.ndarray) -> np.ndarray:
    first = arrays[0]
    wanted = first.size // _ELEMENTS_IN_A_PART
    if wanted < _FEWEST_PARTS or not axes:
        return function(*arrays)
    axis = max(axes, key=lambda each: (min(first.shape[each], _FEWEST_PARTS), abs(first.strides[each])))
    parts = zip(*(np.array_split(x, min(wanted, first.shape[axis]), axis) for x in arrays))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        # NumPy keeps its handling of errors in the context.
        running = [threads.submit(contextvars.copy_context().run, function, *part) for part in parts]
    return np.concatenate([each.result() for each in running], axis)
