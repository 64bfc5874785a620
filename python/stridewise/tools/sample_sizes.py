"""The sizes at which to try a ranged program, where the user has not chosen them all."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from stridewise.runtime.plan import TensorSpec, spec_at
from stridewise.support import sizes
from stridewise.support.sizes import Dim, Point, Refused, Requirement

# By dimension.
Values = dict[str, int]

# How far a size may move to meet a requirement, in steps of its `multiple_of`.
_FURTHEST = 1024
_LARGE_TRIALS = 32
# As shares of the way from the least sizes, through the usual ones, to the greatest.
_SWEEP = (0, 0.25, 0.5, 0.75, 1)
_FIRST_ODD = 3


def sized(specs: Mapping[str, TensorSpec], values: Values) -> dict[str, TensorSpec]:
    point = Point(values)
    return {name: spec_at(spec, point) for name, spec in specs.items()}


def spell(values: Values) -> str:
    return ", ".join(f"{name}={size}" for name, size in values.items())


class Sampler:
    """It leaves the `chosen` sizes alone, and moves the others to where the requirements hold."""

    def __init__(self, dims: Sequence[Dim], requirements: Sequence[Requirement], chosen: Values) -> None:
        self._dims, self._requirements, self._chosen = dims, requirements, chosen
        self._free = [dim for dim in dims if dim.name not in chosen]

    def usual(self) -> Values:
        """If no sizes nearby will do, a run says why."""
        wanted = self._part_way(0.5)
        return self._nearest(wanted) or wanted

    def sweep(self) -> list[Values]:
        return self._accepted(map(self._part_way, _SWEEP))

    def awkward(self, cost: Callable[[Values], int], affordable: int) -> list[Values]:
        """The least, the usual, primes, and the greatest that cost at most `affordable`."""
        shares = (1 - n / _LARGE_TRIALS / 2 for n in range(_LARGE_TRIALS))
        trials = filter(None, (self._nearest(self._part_way(share)) for share in shares))
        large = itertools.islice((each for each in trials if _costs_at_most(cost, each, affordable)), 1)
        return self._accepted([self._part_way(0), self._part_way(0.5), self._primes(), *large])

    def _accepted(self, wanted: Iterable[Values]) -> list[Values]:
        distinct = {tuple(each.values()): each for each in filter(None, map(self._nearest, wanted))}
        return list(distinct.values()) or [self.usual()]

    def _with(self, free: Values) -> Values:
        return {dim.name: (self._chosen | free)[dim.name] for dim in self._dims}

    def _part_way(self, share: float) -> Values:
        free = self._free
        return self._with({x.name: sizes.part_way(x, share, x.greatest) if share else x.least for x in free})

    def _primes(self) -> Values:
        """Another one for each dimension, so that mixing two up shows. They count multiples."""
        found: Values = {}
        for dim in self._free:
            step = dim.multiple_of
            low, middle, high = (size // step for size in (dim.least, dim.usual, dim.greatest))
            below = range(middle - 1, max(low, _FIRST_ODD) - 1, -1)
            counts = itertools.chain(below, range(max(middle + 1, _FIRST_ODD), high + 1))
            primes = (n * step for n in counts if _is_prime(n) and n * step not in found.values())
            found[dim.name] = next(primes, dim.usual)
        return self._with(found)

    def _nearest(self, values: Values) -> Values | None:
        """Meets one requirement after another, keeping those before it."""
        conditions = [condition for condition, _ in self._requirements]
        for n, condition in enumerate(conditions):
            if not Point(values)(condition):
                moves = self._moves(values, [dim for dim in sizes.dims_of(condition) if dim in self._free])
                found = next((x for x in moves if all(map(Point(x), reversed(conditions[: n + 1])))), None)
                if found is None:
                    return None
                values = found
        return values

    def _moves(self, values: Values, dims: Sequence[Dim]) -> Iterator[Values]:
        groups = [[dim] for dim in dims] + [list(dims)] * (len(dims) > 1)
        for steps, sign, group in itertools.product(range(1, _FURTHEST), (1, -1), groups):
            moved = {
                dim.name: _within(dim, values[dim.name] + sign * steps * dim.multiple_of) for dim in group
            }
            yield values | moved


def _within(dim: Dim, size: int) -> int:
    return min(max(size, dim.least), dim.greatest)


def _costs_at_most(cost: Callable[[Values], int], values: Values, most: int) -> bool:
    try:
        return cost(values) <= most
    except Refused:
        return False


def _is_prime(n: int) -> bool:
    return all(n % factor for factor in range(2, math.isqrt(n) + 1))
