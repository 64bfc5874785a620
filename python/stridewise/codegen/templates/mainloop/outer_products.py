"""The multiplier for f32 without matrix cores: each lane adds outer products to its own block of results.

Its tiles have K down their rows, so one read gives a lane four rows or four columns at one k. A block of
8 × 8 then needs 16 registers of operands, which lie in different banks of the register file.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.index import Index, unflatten
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.mainloop.loop import MainLoop, Tiling
from stridewise.codegen.templates.mainloop.multipliers import swapped
from stridewise.codegen.templates.mainloop.tiles import K_TILE_VECTORS, SharedTile
from stridewise.support import dtypes
from stridewise.targets.primitives import compute_by_now

# Elements in a vector, and so the side of a lane's smallest block.
SIDE = 4
# How many lanes lie side by side. They cover a row of a K tile.
LANES_ACROSS = K_TILE_VECTORS


def lane_block(tiling: Tiling, wave_size: int) -> tuple[int, int]:
    """How many rows and columns of results a lane has."""
    rows, columns = tiling.rows // tiling.row_waves, tiling.columns // tiling.column_waves
    return rows * LANES_ACROSS // wave_size, columns // LANES_ACROSS


def lane_corner(lane: Any) -> tuple[Any, Any]:
    """Where a lane's first block lies among its wave's."""
    # NVIDIA serves a read in half the time if each four lanes ask for only two vectors.
    upper, right, lower, left = lane // 16, lane // 4 % 4, lane // 2 % 2, lane % 2
    return (upper * 2 + lower) * SIDE, (right * 2 + left) * SIDE


def block_swizzle(k: Index) -> Index:
    """Spreads the lanes that write transposed blocks. Those that read all read one row."""
    return k // SIDE % K_TILE_VECTORS


class OuterMultiplier:
    """The sums are a vector for each of a lane's rows and runs of columns."""

    def __init__(self, loop: MainLoop, tiling: Tiling) -> None:
        wave_size = loop.target.wave_size
        waves = tiling.slices, tiling.row_waves, tiling.column_waves
        self.slice, wave_row, wave_column = unflatten(loop.thread // wave_size, waves)
        self._slices = tiling.slices
        self._builder, self._lane = loop.builder, loop.thread % wave_size
        row, column = lane_corner(self._lane)
        height, width = tiling.rows // tiling.row_waves, tiling.columns // tiling.column_waves
        top, leftmost = wave_row * height + row, wave_column * width + column
        self._tops = [top + n for n in range(0, height, wave_size // LANES_ACROSS * SIDE)]
        self._lefts = [leftmost + n for n in range(0, width, LANES_ACROSS * SIDE)]

    def zeros(self) -> list[Vec]:
        return [Vec.constant(0, dtypes.F32).spread(SIDE)] * (len(self._tops) * SIDE * len(self._lefts))

    def multiply(
        self, left: SharedTile, right: SharedTile, sums: list[Vec], meanwhile: Callable[[], None]
    ) -> list[Vec]:
        """Adds leftᵀ × right, over this wave's slice of the rows."""
        depth = left.rows // self._slices
        meanwhile()
        return self.add_rows(left, right, self.slice * depth, depth, sums)

    def add_rows(
        self, left: SharedTile, right: SharedTile, first: Index, depth: int, sums: list[Vec]
    ) -> list[Vec]:
        """Adds the outer products of `depth` rows of the tiles. Reads run one k ahead."""

        def read(k: int) -> list[list[Vec]]:
            sides = (left, self._tops), (right, self._lefts)
            return [[tile.read(first + k, x // SIDE) for x in starts] for tile, starts in sides]

        following = read(0)
        for k in range(depth):
            (rows, columns), following = following, read(k + 1) if k + 1 < depth else []
            pairs = itertools.product([vector[n] for vector in rows for n in range(SIDE)], columns)
            sums = [b.intrinsic("fma", a, total) for (a, b), total in zip(pairs, sums, strict=True)]
        # Sunk into the branches of masked stores, the sums would keep all their operands in registers.
        compute_by_now([total.value for total in sums])
        return sums

    def results(self, sums: list[Vec], run: int) -> Iterator[tuple[Index, Index, Vec]]:
        places = ((top + n, left) for top in self._tops for n in range(SIDE) for left in self._lefts)
        for (row, left), values in zip(places, sums, strict=True):
            # Stored as they are, the sums would be tied to the same banks of registers as their columns.
            values += 0.0
            for start in range(0, SIDE, run):
                yield row, left + start + element_number(run), values.part(start, run)

    def results_along_rows(self, sums: list[Vec], run: int) -> Iterator[tuple[Index, Index, Vec]]:
        """As `results`, for stores as short as `run`. Lanes swap those, so that a wave's lie side by side."""
        count = SIDE // run
        # These bits of a lane's number choose its columns furthest apart, and will choose among the runs.
        bits = range(5 - count.bit_length(), 4)
        high, low = self._lane // (1 << bits.start), self._lane % (1 << bits.start)
        before, after = (lane_corner(lane)[1] for lane in (self._lane, low))
        shift = after - before + high % count * run
        places = ((top + n, left) for top in self._tops for n in range(SIDE) for left in self._lefts)
        for (row, left), values in zip(places, sums, strict=True):
            runs = [values.part(start, run) for start in range(0, SIDE, run)]
            for n, each in enumerate(swapped(self._builder, self._lane, runs, bits)):
                yield row, left + shift + n * LANES_ACROSS * run + element_number(run), each
