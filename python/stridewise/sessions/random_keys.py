"""Draws the keys that kernels hash into random numbers."""

import secrets
from typing import NamedTuple

import numpy as np

from stridewise.support import forking


class Draw(NamedTuple):
    """A random node, by the name of its first output."""

    node: str
    seed: int | None


class RandomKeys:
    def __init__(self) -> None:
        self._seeded: dict[Draw, np.random.Generator] = {}

    def draw(self, draw: Draw) -> np.ndarray:
        """A node with a seed has a sequence of its own, which is the same in every session."""
        if draw.seed is None:
            return np.array(secrets.randbits(64), np.uint64)
        if draw not in self._seeded:
            generator = np.random.default_rng(draw.seed)
            forking.reopened(generator.bit_generator.lock)
            self._seeded.setdefault(draw, generator)
        return np.asarray(self._seeded[draw].integers(1 << 64, dtype=np.uint64))
