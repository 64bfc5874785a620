"""The patches of results that a thread can take, and how much of the window it then unrolls."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen.templates.window.problem import Axis, Problem
from stridewise.support import sizes
from stridewise.support.sizes import Int
from stridewise.targets.target import LINE_BYTES, SECTOR_BYTES

THREADS = 128
_SIDES = (2, 4, 8, 16)
# These bound a thread's registers, and the time to compile.
_MOST_RESULTS, _MOST_STORES, _MOST_PRODUCTS, _MOST_LOADS = 64, 16, 576, 40
# So few threads have registers to spare, and only one another to hide their waits.
_FEW_THREADS, _MOST_WORDS_AT_ONCE = 1 << 16, 128
# With so many trips along the channels, a ragged last one wastes little.
_FEWEST_MASKED = 8
_SPLITS, _MOST_FILTERS_TO_SPLIT = (1, 8, 32), 16


@dataclass(frozen=True)
class Patch:
    # A thread's results along each axis.
    sides: tuple[int, ...]
    # How many taps along each axis one trip of its loop takes.
    unrolled: tuple[int, ...]
    # How many neighbouring threads lie along the problem's `across` axis. With 0, as many as it has patches.
    lanes: int = 0
    # How many neighbouring threads share a patch, and take its channels in turn.
    split: int = 1

    def counts(self, problem: Problem) -> list[Int]:
        return [-(-axis.results // side) for axis, side in zip(problem.axes, self.sides)]

    def grid(self, problem: Problem) -> list[tuple[int, Int, int]]:
        """How threads are numbered, outermost first: an axis, a count, and the patches from one to the next.

        A workgroup takes few channels of many pixels, since only those share what they read.
        """
        counts, across = self.counts(problem), problem.across
        others = [(axis, counts[axis], 1) for axis in problem.order if axis != across]
        if not self.lanes:
            return [*others, (across, counts[across], 1)]
        outer = (across, counts[across] // self.lanes, self.lanes)
        return [*others[:1], outer, *others[1:], (across, self.lanes, 1)]


class Trip(NamedTuple):
    """What a thread reads of one operand in a trip of its loop."""

    # The elements in a load.
    run: int
    loads: int
    elements: int


def patches(problem: Problem) -> Iterator[Patch]:
    """There is always one, of a single result."""
    sliding = [n for n, axis in enumerate(problem.axes) if axis.taps != 1 and not axis.is_walked]
    tiled = {problem.input.inner, problem.result.inner, *sliding[-2:], *[1] * bool(problem.weight)}
    choices = (_sides(problem, n) if n in tiled else [1] for n in range(len(problem.axes)))
    for sides in itertools.product(*choices):
        results = math.prod(sides)
        fits = results <= min(_MOST_RESULTS, _MOST_STORES * stored_run(problem, sides))
        if fits and (unrolled := _unrolled(problem, sides)):
            for each in dict.fromkeys([unrolled, _at_once(problem, sides) or unrolled]):
                for lanes, split in itertools.product(_lanes(problem, sides), _splits(problem, each)):
                    yield Patch(sides, each, lanes, split)


def stored_run(problem: Problem, sides: tuple[int, ...]) -> int:
    return math.gcd(problem.result.run, sides[problem.result.inner])


def input_trip(problem: Problem, sides: tuple[int, ...], unrolled: tuple[int, ...]) -> Trip:
    inner = problem.input.inner
    axis, side, taps = problem.axes[inner], sides[inner], unrolled[inner]
    # All that moves a trip's first element, other than a constant, must keep it aligned.
    steps = [axis.low - sizes.constant_of(axis.low), axis.is_walked]
    if axis.results != side:
        steps.append(axis.stride if (whole := axis.offset(side, 0)) == 0 else whole)
    steps += [taps * axis.dilation] if axis.steps != taps else []
    run = sizes.gcd(problem.input.run, *steps)
    offsets = list(map(_offsets, problem.axes, sides, unrolled))
    elements = math.prod(map(len, offsets))
    vectors = {(offset - sizes.constant_of(axis.low)) // run for offset in offsets[inner]}
    return Trip(run, elements // len(offsets[inner]) * len(vectors), elements)


def weight_trip(problem: Problem, sides: tuple[int, ...], unrolled: tuple[int, ...]) -> Trip:
    if problem.weight is None:
        return Trip(1, 0, 0)
    block = (sides[1], *unrolled[1:])
    run = math.gcd(problem.weight.run, block[problem.weight.inner])
    return Trip(run, math.prod(block) // run, math.prod(block))


@functools.lru_cache(1024)
def _offsets(axis: Axis, side: int, taps: int) -> frozenset[int]:
    return frozenset(axis.offset(result, tap) for result in range(side) for tap in range(taps))


def _sides(problem: Problem, n: int) -> list[int]:
    axis = problem.axes[n]
    if axis.is_walked or not sizes.is_fixed((axis.stride, axis.sharing)) or axis.sharing == 0:
        return [1]
    found = {side for side in _SIDES if side <= sizes.greatest(axis.results)}
    if sizes.is_fixed(axis.results) and axis.results:
        # As many patches, but of equal length: 14 results are twice 7.
        even = {-(-axis.results // -(-axis.results // side)) for side in _SIDES}
        found = found | even if n in (problem.input.inner, problem.result.inner) else even
    # A patch lies within one group of filters, or holds whole ones.
    return sorted({1} | {side for side in found if side % axis.sharing == 0 or axis.sharing % side == 0})


def _unrolled(problem: Problem, sides: tuple[int, ...]) -> tuple[int, ...] | None:
    """As much as fits: first for the sake of wide loads, and then where results share the most."""
    unrolled, emitted, is_ragged = [1] * len(sides), math.prod(sides), False

    def loads() -> int:
        return sum(trip(problem, sides, tuple(unrolled)).loads for trip in (input_trip, weight_trip))

    if loads() > _MOST_LOADS:
        return None
    channels = 1 if problem.weight else None
    order = sorted(range(len(sides)), key=lambda n: (n != problem.input.inner, n == channels, -sides[n], -n))
    for n in order:
        steps = problem.axes[n].steps
        is_fixed = sizes.is_fixed(steps) and steps > 0
        options = {steps, *range(2, 9), 16} if is_fixed and steps <= _MOST_PRODUCTS else {2, 4, 8}
        if n == channels == problem.input.inner and (run := sizes.gcd(problem.input.run, steps)) > 1:
            options = {run}
        for taps in sorted(options, reverse=True) if steps != 1 and not problem.axes[n].is_walked else ():
            # The taps that are left over get code of their own, which pays only where results share taps.
            is_masked = n == channels and problem.is_dense and sizes.usual(steps) >= _FEWEST_MASKED * taps
            rest = 0 if is_masked else sizes.divisor(steps) % taps
            may_be_ragged = is_fixed and taps < steps and sides[n] > 1 and n != channels and not is_ragged
            unrolled[n], products = taps, emitted * (taps + rest)
            if (not rest or may_be_ragged) and products <= _MOST_PRODUCTS and loads() <= _MOST_LOADS:
                emitted, is_ragged = products, is_ragged or bool(rest)
                break
            unrolled[n] = 1
    return tuple(unrolled)


def _at_once(problem: Problem, sides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The whole window, where a small launch would otherwise wait for memory in trip after trip."""
    taps = tuple(axis.steps for axis in problem.axes)
    if not sizes.is_fixed(taps) or any(axis.is_walked for axis in problem.axes):
        return None
    threads = math.prod(-(-axis.results // side) for axis, side in zip(problem.axes, sides))
    if not (sizes.known(threads <= _FEW_THREADS) and 0 < math.prod(sides + taps) <= _MOST_PRODUCTS):
        return None
    trips = (trip(problem, sides, taps) for trip in (input_trip, weight_trip))
    words = sum(trip.loads * -(-trip.run * problem.input.itemsize // 4) for trip in trips)
    return taps if words <= _MOST_WORDS_AT_ONCE else None


def _splits(problem: Problem, unrolled: tuple[int, ...]) -> list[int]:
    """With few filters, only the channels can give a wave whole cache lines, or a chip enough threads."""
    if not problem.is_dense or sizes.usual(problem.axes[1].results) > _MOST_FILTERS_TO_SPLIT:
        return [1]
    trips = max(-(-sizes.usual(problem.axes[1].steps) // unrolled[1]), 1)
    return sorted({min(split, 1 << (trips - 1).bit_length()) for split in _SPLITS})


def _lanes(problem: Problem, sides: tuple[int, ...]) -> list[int]:
    across, side = problem.across, sides[problem.across]
    count = -(-problem.axes[across].results // side)
    if across == len(sides) - 1 or not sizes.is_fixed(count):
        return [0]
    ends = [stored for stored in (problem.input, problem.result) if stored.inner == across]
    nbytes = side * min(stored.itemsize for stored in ends)
    # Where only one end has this axis innermost, a wave must also reach along the other's.
    wanted = [LINE_BYTES] if len(ends) == 2 else [1, SECTOR_BYTES, 2 * SECTOR_BYTES, LINE_BYTES]
    divisors = [lanes for lanes in range(1, min(count, THREADS)) if count % lanes == 0]
    return sorted({next((lanes for lanes in divisors if lanes * nbytes >= least), 0) for least in wanted})
