"""Whether a long axis is better cut into pieces. Times are in nanoseconds.

Passes do not know the chip, so these are round figures for a large one. A small chip is full either way, and
loses only a launch or two.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from stridewise.dialects.ops import KEYS_IN_A_RUN
from stridewise.support import sizes
from stridewise.support.sizes import Int
from stridewise.targets.target import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES

T = TypeVar("T")

LAUNCH = 3000
# In bytes for each nanosecond: of the whole chip's memory, and of one compute unit's reads from the cache.
_BANDWIDTH, _CACHE_BANDWIDTH_OF_A_UNIT = 3000, 45
_UNITS = 128
# So many workgroups get half of the bandwidth.
_HALF_FULL = 100
_ELEMENTS_OF_A_SMALL_WORKGROUP, _ELEMENTS_IN_REGISTERS = 2048, 1 << 15
_CACHE_BYTES = 24 << 20
_COST_OF_A_CACHED_READ = 0.4
_SCAN_TRIP, _SCAN_TRIP_BYTES, _SCAN_TRIP_ELEMENTS = 1200, 16 << 10, 2048
# For a unit to store one element far from the last.
_SCATTERED_STORE = 1
# What a unit multiplies in a nanosecond, by the bytes in a factor.
_PRODUCTS_OF_A_UNIT = {1: 3000, 2: 2200, 4: 150, 8: 50}
_TILE_SIDES = (16, 32, 64, 96, 128)
# A workgroup of a product has as many bytes in flight as so many others.
_WEIGHT_OF_A_TILE = 4
# A workgroup of an attention takes as long to start and end as so many keys do.
_ATTENTION_ROWS, _KEYS_FOR_A_START = 64, 64
# One that has its unit to itself is slowed by the waits in each step.
_WAIT_FOR_A_KEY, _COST_OF_BEING_ALONE = 3.5, 1.35
_ATTENTION_PRODUCTS_OF_A_UNIT = {2: 1900, 4: 95}
# Pieces keep some neighbours from fusing, so they must be this much faster.
_LEAST_GAIN = 1.2
_SHORTEST_PIECE = 8


class Extent(NamedTuple):
    """One axis of a tensor, at the usual sizes."""

    size: int
    is_combined: bool


def piece_lengths(size: Int, multiple: int) -> Iterator[int]:
    """The lengths worth trying: powers of two, and those that leave no ragged piece."""
    whole, usual = sizes.divisor(size), sizes.usual(size)
    small = [n for n in range(1, min(math.isqrt(whole), 1 << 12) + 1) if whole % n == 0]
    lengths = {*small, *(whole // n for n in small), *(1 << n for n in range(usual.bit_length()))}
    return (n for n in sorted(lengths) if n % multiple == 0 and _SHORTEST_PIECE <= n <= usual // 2)


def cheapest(whole: float, candidates: Callable[[], dict[T, float]]) -> T | None:
    """The fastest way to split, given each one's time. None if staying whole is about as fast."""
    if whole < 2 * LAUNCH * _LEAST_GAIN or not (times := candidates()):
        return None
    best = min(times, key=times.__getitem__)
    return best if times[best] * _LEAST_GAIN < whole else None


def streaming_time(nbytes: float, workgroups: float = math.inf) -> float:
    """Of a launch that moves so many bytes."""
    return LAUNCH + nbytes / _BANDWIDTH * (1 + _HALF_FULL / max(workgroups, 1))


def rows_time(axes: Sequence[Extent], itemsize: int, reads: int, writes: int) -> float:
    """Of the rows template, on axes that are listed from outermost in memory, with so many sweeps."""
    axes = [axis for axis in axes if axis.size > 1] or [Extent(1, is_combined=True)]
    size, length = math.prod(a.size for a in axes), math.prod(a.size for a in axes if a.is_combined)
    is_along, run = axes[-1].is_combined, 1
    while axes and axes[-1].is_combined == is_along:
        run *= axes.pop().size
    # A workgroup takes whole rows, and enough of them to fill the cache lines that it reads.
    share = max(
        length * (1 if is_along else min(run, LINE_BYTES // itemsize)), _ELEMENTS_OF_A_SMALL_WORKGROUP
    )
    is_cached = min(size, share * 2 * _UNITS) * itemsize <= _CACHE_BYTES
    # Across memory, the largest workgroup is half the size.
    is_held = share <= _ELEMENTS_IN_REGISTERS // (1 if is_along else 2)
    rereading = 0 if is_held else _COST_OF_A_CACHED_READ if is_cached else 1
    # A row that comes in short runs shares their sectors with other rows.
    waste = 1 + SECTOR_BYTES / (run * itemsize) if is_along and run < length else 1
    return streaming_time(size * itemsize * waste * (1 + (reads - 1) * rereading + writes), size / share)


def scattering_time(size: int, length: int) -> float:
    """What it adds to store rows of this length one element at a time."""
    return max(length, size / _UNITS) * _SCATTERED_STORE


def scan_time(length: int, itemsize: int) -> float:
    """Of one row along memory. Each trip waits for the last, and an odd length loads single elements."""
    in_a_trip = _SCAN_TRIP_BYTES // itemsize if length * itemsize % VECTOR_BYTES == 0 else _SCAN_TRIP_ELEMENTS
    return LAUNCH + length / in_a_trip * _SCAN_TRIP


def product_time(
    batch: int,
    rows: int,
    columns: int,
    depth: int,
    itemsize: int,
    reuse: int = 1,
    *,
    lie_along_k: bool = True,
) -> float:
    """With the best size of tile: small ones read the factors more often, and large ones leave units idle.

    Each element of the left factor that a tile loads serves so many places in the sum.
    """
    # Without matrix cores, only a thin product has the smallest.
    sides = _TILE_SIDES[itemsize >= 4 and min(rows, columns) > _TILE_SIDES[0] :]
    tiles = itertools.product(sides, sides) if lie_along_k and itemsize < 4 else zip(sides, sides)
    times = (_tiles_time(batch, rows, columns, depth, itemsize, tile, reuse) for tile in tiles)
    return max(min(times), streaming_time(batch * (rows / reuse + columns) * depth * itemsize))


def pieces_of_product_time(batch: int, rows: int, columns: int, depth: int, itemsize: int) -> float:
    """They should fill the chip with large tiles, which load factors of any layout well."""
    side = _TILE_SIDES[-1]
    tiles = batch * -(-rows // side) * -(-columns // side)
    streaming = streaming_time(batch * (rows + columns) * depth * itemsize, _WEIGHT_OF_A_TILE * tiles)
    return max(_tiles_time(batch, rows, columns, depth, itemsize, (side, side)), streaming)


def _tiles_time(
    batch: int, rows: int, columns: int, depth: int, itemsize: int, tile: tuple[int, int], reuse: int = 1
) -> float:
    rounds = -(-batch * -(-rows // tile[0]) * -(-columns // tile[1]) // _UNITS)
    down, across = min(tile[0], rows), min(tile[1], columns)
    loading = (down / reuse + across) * itemsize / _CACHE_BANDWIDTH_OF_A_UNIT
    return LAUNCH + rounds * depth * max(loading, down * across / _PRODUCTS_OF_A_UNIT[itemsize])


def attention_time(batch: int, rows: int, keys: int, width: int, itemsize: int, pieces: int) -> float:
    """`width` is that of a key and its value. A workgroup takes a tile of rows, however few there are."""
    # In f32 one run takes as long as a launch, so the piece with the most runs decides.
    run = KEYS_IN_A_RUN[itemsize]
    longest = min(-(-keys // (run * pieces)) * run, keys) if itemsize == 4 else keys / pieces
    # Where few f32 queries leave the chip idle, a workgroup takes half as many, in as much time.
    is_halved = itemsize == 4 and batch * pieces * rows < 1.5 * _UNITS * _ATTENTION_ROWS
    workgroups = batch * -(-rows // (_ATTENTION_ROWS >> is_halved)) * pieces
    products = _ATTENTION_ROWS * width / _ATTENTION_PRODUCTS_OF_A_UNIT[itemsize]
    each = max(_WAIT_FOR_A_KEY + products * _COST_OF_BEING_ALONE, -(-workgroups // _UNITS) * products)
    # Each has several tiles in flight, so two for a unit get all of the bandwidth.
    streaming = streaming_time(batch * keys * width * itemsize, 4 * min(workgroups, 2 * _UNITS))
    return max(LAUNCH + (longest + _KEYS_FOR_A_START) * each, streaming)
