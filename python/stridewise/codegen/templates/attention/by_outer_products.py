"""The main loop for f32 without matrix cores, in which each lane adds outer products to a block of results.

Every tile has its sum's axis down the rows. So queries and keys are transposed as they are staged, and values
are not. The weights pass through the memory that held the keys.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from stridewise.codegen.emit.index import ZERO, Index
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.attention.workgroup import Workgroup
from stridewise.codegen.templates.mainloop.loop import MainLoop, Step, Tiling
from stridewise.codegen.templates.mainloop.multipliers import Multiplier, Tile
from stridewise.codegen.templates.mainloop.outer_products import (
    LANES_ACROSS,
    SIDE,
    OuterMultiplier,
    block_swizzle,
    lane_corner,
)
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, SharedTile, Transfer
from stridewise.support import dtypes
from stridewise.support.sizes import greatest
from stridewise.targets.primitives import compute_by_now

# Elements in a row of a K tile.
_PANEL = LANES_ACROSS * SIDE
_MOST_ROWS_UNROLLED = 16
_WAVES, _ROWS_FOR_A_LANE = 4, (8, 4)
_REGISTERS_FOR_A_ROW, _OTHER_REGISTERS = 4, 24


def outer_tilings(problem: AttentionProblem) -> Iterator[Tiling]:
    """For a problem that fills the chip. Larger blocks take fewer reads for each product."""
    target, instruction = problem.fused.builder.target, problem.instruction
    if instruction.on_matrix_cores or instruction.operand != dtypes.F32:
        return
    threads = _WAVES * target.wave_size
    for columns, block_rows in itertools.product(problem.widths()[:2], _ROWS_FOR_A_LANE):
        rows = threads // LANES_ACROSS * block_rows
        tiling = Tiling(rows, columns, _WAVES, 1, multiplier="outer")
        # A tile that is mostly padding costs more than the reads that it saves.
        is_filled = 2 * greatest(problem.q.rows) > rows
        spare = min(target.registers_for(instruction, _WAVES), 255) - _registers(tiling, block_rows)
        loads = (problem.k_tiles * _PANEL + tiling.columns) * _PANEL // threads
        if is_filled and _shared_bytes(problem, tiling) <= target.tile_bytes and spare >= loads // 2:
            yield replace(tiling, loads_early=spare >= loads)


def attend_by_outer_products(problem: AttentionProblem, tiling: Tiling) -> None:
    own = _OuterWorkgroup(problem, tiling)
    loop, scoring, mixing, head = own.loop, own.scoring, own.mixing, problem.k_tiles * _PANEL
    assert isinstance(scoring, _Blocks)
    query_tile, value_tile = _tile(loop, head, tiling.rows), _tile(loop, own.keys, tiling.columns)
    key_tile = replace(own.key_tile, rows=head)
    weight_tile = SharedTile(key_tile.memory, own.keys, tiling.rows // _PANEL, _weight_swizzle)
    q, k, v = (factor.transposed() for factor in (problem.q, problem.k, problem.v))

    def transfers(step: Index) -> list[Transfer]:
        return [
            Transfer(key_tile, k, own.batch, ZERO, own.first_key(step)),
            Transfer(value_tile, v, own.batch, own.first_key(step), own.first_column),
        ]

    def attend(step: Step, carried: list[Vec]) -> list[Vec]:
        mixed, state = own.parts(carried)
        own.scores.preload(step.number)
        products = scoring.add_rows(query_tile, key_tile, -(-problem.q.depth // SIDE) * SIDE, scoring.zeros())
        weights, mixed, state = own.softmax.advance(state, products, step.number, mixed)
        # Otherwise the rows' sums wait until after the product, and keep the weights in registers.
        compute_by_now([x.value for x in state])
        loop.builder.barrier()
        for key, query, vector in scoring.transposed(weights):
            weight_tile.write(key, query, vector, SIDE)
        loop.builder.barrier()
        return mixing.multiply(weight_tile, value_tile, mixed, step.prefetch) + state

    stager = ThreadStager(loop, transfers, [Transfer(query_tile, q, own.batch, ZERO, own.first_row)])
    own.store(loop.run(stager, own.start(), attend, peel=False))


def _registers(tiling: Tiling, block_rows: int) -> int:
    """A lane's, apart from the loads: scores, sums, two sets of operands, and each row's state."""
    scores, sums = SIDE, tiling.columns // LANES_ACROSS
    return block_rows * (scores + sums + _REGISTERS_FOR_A_ROW) + 2 * (block_rows + sums) + _OTHER_REGISTERS


def _shared_bytes(problem: AttentionProblem, tiling: Tiling) -> int:
    queries = problem.k_tiles * tiling.rows
    return (queries + _key_tile_rows(problem, tiling) + tiling.columns) * K_TILE_BYTES


def _key_tile_rows(problem: AttentionProblem, tiling: Tiling) -> int:
    """With room for the weights."""
    return max(problem.k_tiles * _PANEL, tiling.rows)


def _tile(loop: MainLoop, rows: int, columns: int) -> SharedTile:
    return replace(loop.tile(rows, columns // _PANEL), swizzle=block_swizzle)


def _weight_swizzle(key: Index) -> Index:
    """Eight lanes that write together have four runs of keys, and two neighbouring vectors of queries."""
    return key // SIDE % 4 * 2


class _OuterWorkgroup(Workgroup):
    def _prepare_products(self) -> tuple[SharedTile, Multiplier, Multiplier]:
        key_tile = _tile(self.loop, _key_tile_rows(self.problem, self.tiling), self.keys)
        return key_tile, _Blocks(self.loop, self.keys), _Blocks(self.loop, self.tiling.columns)


class _Blocks(Multiplier):
    """Outer products as the softmax sees them: a fragment is four columns of one of a lane's rows."""

    def __init__(self, loop: MainLoop, columns: int) -> None:
        tiling, wave_size = loop.tiling, loop.target.wave_size
        self._outer = OuterMultiplier(loop, replace(tiling, columns=columns))
        layout = replace(loop.instruction, columns=_PANEL, results=lambda lane: [lane_corner(lane)])
        height = tiling.rows // tiling.waves
        strips = range(0, height, wave_size // LANES_ACROSS * SIDE)
        tops = [loop.thread // wave_size * height + strip + n for strip in strips for n in range(SIDE)]
        lefts = [ZERO + n for n in range(0, columns, _PANEL)]
        super().__init__(loop.builder, layout, loop.thread % wave_size, tops, lefts)

    def multiply(self, left: Tile, right: Tile, sums: list[Vec], meanwhile: Callable[[], None]) -> list[Vec]:
        assert isinstance(left, SharedTile) and isinstance(right, SharedTile)
        meanwhile()
        return self.add_rows(left, right, left.rows, sums)

    def add_rows(self, left: SharedTile, right: SharedTile, depth: int, sums: list[Vec]) -> list[Vec]:
        """In a loop, since all the multiply-adds of a step would not fit in the instruction cache."""
        unrolled = math.gcd(depth, _MOST_ROWS_UNROLLED)

        def add(number: Index, sums: list[Vec]) -> list[Vec]:
            return self._outer.add_rows(left, right, number * unrolled, unrolled, sums)

        return self.builder.loop(depth // unrolled, sums, add)

    def finish(self, sums: list[Vec]) -> list[Vec]:
        return sums

    def transposed(self, rows: list[Vec]) -> Iterator[tuple[Index, Index, Vec]]:
        """From a vector for each row, vectors down the columns, as (column, first row, values)."""
        ((row, column),) = self.instruction.results(self.lane)
        columns = [left + column + n for left in self.lefts for n in range(SIDE)]
        for start in range(0, len(rows), SIDE):
            for position, own in enumerate(columns):
                yield own, self.tops[start] + row, Vec.join([x[position] for x in rows[start : start + SIDE]])
