"""Conditions that only some sizes meet, and which are therefore tested for each run."""

from collections.abc import Iterable
from typing import NamedTuple

from stridewise.errors import Error
from stridewise.support.sizes.algebra import Point, Truth, dims_of, possible


class Requirement(NamedTuple):
    condition: Truth
    # What is wrong where it fails.
    reason: str


class Refused(Error):
    """A program or a graph does not take these sizes."""


def check(requirements: Iterable[Requirement], point: Point) -> None:
    for condition, reason in requirements:
        if not possible(point(condition)):
            given = " and ".join(f"{dim} is {point(dim)}" for dim in dims_of(condition))
            raise Refused(f"{reason}; the model needs {condition}, but {given}")
