"""Runs NumPy code on a large array part by part, so that it uses every core and stays in their caches."""

import contextvars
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
    first = arrays[0]
    wanted = first.size // _ELEMENTS_IN_A_PART
    if wanted < _FEWEST_PARTS or not (axes := list(axes)):
        return function(*arrays)
    axis = max(axes, key=lambda each: (min(first.shape[each], _FEWEST_PARTS), abs(first.strides[each])))
    parts = zip(*(np.array_split(x, min(wanted, first.shape[axis]), axis) for x in arrays))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        # NumPy keeps its handling of errors in the context.
        running = [threads.submit(contextvars.copy_context().run, function, *part) for part in parts]
    return np.concatenate([each.result() for each in running], axis)
