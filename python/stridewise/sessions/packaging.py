"""The edges of a run: strings become codes and back, and the rows that a ZipMap is given become dicts."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import Error
from stridewise.sessions import values
from stridewise.sessions.values import Value


class Coding(NamedTuple):
    # The model's own strings, numbered in order.
    codes: Mapping[str, int]
    # The outputs that hold codes, and those that stand for a list of dicts, with its keys.
    strings: Collection[str]
    maps: Mapping[str, list[int | str]]


class Packaging:
    """For one run, since a string that the model does not know gets a code for that run alone."""

    def __init__(self, coding: Coding) -> None:
        self._coding = coding
        self._unknown: dict[str, int] = {}

    def codes(self, feed: Any, label: str) -> np.ndarray:
        array = np.array(feed, object) if isinstance(feed, list | tuple | str) else feed
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "OSUT":
            raise Error(f"{label} must be a NumPy array of strings")
        # As in ONNX Runtime, any other object stands for its text, such as "nan" for a missing value.
        words = (x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x) for x in array.flat)
        return np.fromiter(map(self._code, words), np.int64, array.size).reshape(array.shape)

    def applies_to(self, name: str) -> bool:
        return name in self._coding.strings or name in self._coding.maps

    def packed(self, name: str, value: Value) -> np.ndarray | list[dict[int | str, float]]:
        array = np.asarray(values.as_tensor(value, f'"{name}"'))
        if name in self._coding.maps:
            return _dicts(self._coding.maps[name], array)
        words = np.array(list(itertools.chain(self._coding.codes, self._unknown)), object)
        return words[array.ravel()].reshape(array.shape)

    def _code(self, word: str) -> int:
        known = self._coding.codes
        return (
            known[word] if word in known else self._unknown.setdefault(word, len(known) + len(self._unknown))
        )


def _dicts(keys: list[Any], scores: np.ndarray) -> list[dict[int | str, float]]:
    """With their keys in order, as ONNX Runtime gives them."""
    if scores.ndim not in (1, 2) or scores.shape[-1] != len(keys):
        raise Error(f"a ZipMap has {len(keys)} labels, which do not fit scores of shape {scores.shape}")
    return [dict(sorted(zip(keys, row))) for row in np.atleast_2d(scores).tolist()]
