"""What a model takes for granted of changing sizes. Each run tests it on the host, before any launch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mlir import ir

from stridewise.dialects import locations, ops, ranges
from stridewise.dialects.building.tensor import Tensor, build, building
from stridewise.dialects.op import require, undecided_rules
from stridewise.errors import Error
from stridewise.support import sizes
from stridewise.support.limits import Limit
from stridewise.support.sizes import Int, Requirement, Truth, Undecided

if TYPE_CHECKING:
    from stridewise.dialects.building.builder import Builder


def assume(g: "Builder", condition: Truth, reason: str) -> None:
    """Refuses with `reason` now if the condition cannot hold, and otherwise each run in which it does not."""
    require(sizes.possible(condition), reason)
    if not sizes.known(condition):
        with building(g):
            required = Requirement(condition, locations.describe(ir.Location.current) + reason)
            ranges.add_requirements(ir.InsertionPoint.current.block.owner, [required])


def shaped(g: "Builder", x: Tensor, shape: Sequence[Int | None], reason: str) -> Tensor:
    """As `fitted`, but refuses another shape with `reason`."""
    require(len(shape) == x.ndim, reason)
    for have, want in zip(x.shape, shape):
        assume(g, want is None or sizes.equal(have, want), reason)
    return fitted(g, x, shape)


def keep_within(g: "Builder", limit: Limit, amount: Int, what: str) -> None:
    """`Limit.check`, for an amount that may change."""
    limit.check(sizes.bounds(amount)[0], what)
    assume(g, amount <= limit.most, str(limit.refusal(what.replace("{}", str(amount)))))


def assume_equal(g: "Builder", a: Sequence[Int], b: Sequence[Int], reason: str) -> None:
    require(len(a) == len(b), reason)
    for x, y in zip(a, b):
        assume(g, sizes.equal(x, y), reason)


@contextlib.contextmanager
def on_trial(g: "Builder", *, may_assume: bool) -> Iterator[None]:
    """For ops that some runs do not need. If building them fails, what they assumed is forgotten."""
    with building(g):
        graph = ir.InsertionPoint.current.block.owner
    before = ranges.requirements(graph)
    try:
        with undecided_rules() as rules:
            yield
        added = [*ranges.requirements(graph)[len(before) :], *rules]
        if added and not may_assume:
            raise Undecided(f"whether {added[0].condition}", sizes.dims_of(added[0].condition))
    except Error:
        if ranges.REQUIRES in graph.attributes:
            del graph.attributes[ranges.REQUIRES]
        ranges.add_requirements(graph, before)
        raise


def stretch(g: "Builder", x: Tensor, axis: int, start: Int, end: Int) -> Tensor:
    """A slice of one axis, which is required to lie within it where another would be clamped."""
    starts = tuple(start if each == axis else 0 for each in range(x.ndim))
    shape = (*x.shape[:axis], end - start, *x.shape[axis + 1 :])
    return build(g, ops.Slice, x, starts=starts, steps=(1,) * x.ndim, shape=shape)


def fitted(g: "Builder", x: Tensor, shape: Sequence[Int | None]) -> Tensor:
    """A view that spells its changing sizes as `shape` does, which they must equal. None matches any size.

    Where the two cannot be equal, `x` stays as it is, for its user to refuse.
    """
    wanted = tuple(have if want is None else want for have, want in zip(x.shape, shape))
    conditions = [sizes.equal(have, want) for have, want in zip(x.shape, wanted)]
    if len(shape) != x.ndim or wanted == x.shape or not all(map(sizes.possible, conditions)):
        return x
    for condition in conditions:
        assume(g, condition, f"shapes {x.shape} and {wanted} must be equal")
    return build(g, ops.Slice, x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=wanted)
