"""Split-K for products with too few results to fill the chip, down to one row.

The waves of a workgroup share one small tile and divide K. No operand is then read twice, so each goes
straight from global memory into the instruction. The partial tiles are added in a fixed order.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, as_index
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.partials import Partials
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.mainloop.multipliers import WaveMultiplier
from stridewise.codegen.templates.mainloop.tiles import Factor, GlobalTile, reordered
from stridewise.support.sizes import greatest
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction, Target

_SIDES = (16, 32, 64)
_MOST_SHARED_BYTES = 36 << 10
_MOST_SCALAR_REGISTERS = 64


@dataclass(frozen=True)
class Split:
    rows: int
    columns: int
    waves: int
    # How many steps along K a wave has in flight at once.
    unrolled: int

    @property
    def partials(self) -> Partials:
        return Partials(self.waves, self.rows, self.columns)

    def shared_bytes(self, instruction: MatrixInstruction) -> int:
        return self.partials.size * instruction.accumulator.itemsize

    def blocks(self, problem: Problem, instruction: MatrixInstruction) -> list[tuple[int, int]]:
        """For each factor's `GlobalTile`."""

        def of(factor: Factor, side: int, lanes: int) -> tuple[int, int]:
            if factor.contiguous_in_k or not instruction.on_matrix_cores:
                return 1, 1
            return lanes, math.gcd(
                side // lanes, factor.contiguous_rows, VECTOR_BYTES // instruction.operand.itemsize
            )

        left_lanes = instruction.rows // len(instruction.left_rows(0))
        return [of(problem.left, self.rows, left_lanes), of(problem.right, self.columns, instruction.columns)]

    def trips(self, problem: Problem, instruction: MatrixInstruction) -> int:
        return -(-problem.depth // (self.waves * self.unrolled * _step_depth(instruction)))


def splits(problem: Problem, instruction: MatrixInstruction, target: Target) -> Iterator[Split]:
    """The splits that fit the chip, each unrolled as far as its registers allow."""
    width = VECTOR_BYTES // instruction.operand.itemsize
    for rows, columns, waves in itertools.product(_SIDES, _SIDES, (4, 8)):
        sums = rows * columns * instruction.accumulator.itemsize // 4 // target.wave_size
        step = 0
        left, right = Split(rows, columns, waves, 1).blocks(problem, instruction)
        for factor, side, size, lane_rows, (_, height) in (
            (problem.left, rows, instruction.rows, instruction.left_rows(0), left),
            (problem.right, columns, instruction.columns, instruction.right_rows(0), right),
        ):
            # Each load of a block has an address, which its rows share.
            registers = 4 + 2 * width // height if height > 1 else factor.registers_per_vector(width)
            step += side // size * len(lane_rows) * len(instruction.vectors(0)) * registers
        most = min((min(target.registers_for(instruction, waves), 256) * 5 // 8 - sums) // step, 6)
        if 1 in (problem.left.rows, problem.right.rows) and len(instruction.vectors(0)) > 1:
            # All lanes may load the same elements, which LLVM keeps in scalar registers, up to one in each.
            most = min(most, _MOST_SCALAR_REGISTERS // _step_depth(instruction))
        steps = -(-greatest(problem.depth) // (waves * _step_depth(instruction)))
        if most > 0 and greatest(problem.depth) >= waves * _step_depth(instruction):
            trips = -(-steps // most)
            split = Split(rows, columns, waves, -(-steps // trips))
            if split.shared_bytes(instruction) <= _MOST_SHARED_BYTES:
                yield split


def emit_split(fused: FusedFunction, problem: Problem, operand: str, split: Split) -> None:
    builder, target = fused.builder, fused.builder.target
    instruction, wave_size = target.instruction(operand), target.wave_size
    (batch, row_block, column_block), thread = builder.launch_tiles(
        problem.blocks(split.rows, split.columns), split.waves * wave_size
    )
    top, leftmost = row_block * split.rows, column_block * split.columns
    lane, wave = thread % wave_size, thread // wave_size
    tops = [as_index(row) for row in range(0, split.rows, instruction.rows)]
    lefts = [as_index(column) for column in range(0, split.columns, instruction.columns)]
    multiplier = WaveMultiplier(builder, instruction, lane, tops, lefts)
    vectors, trips = split.unrolled * instruction.vectors_deep, split.trips(problem, instruction)
    sides = zip((problem.left, problem.right), (top, leftmost), split.blocks(problem, instruction))
    tiles = [
        GlobalTile(fused, x, instruction.operand, batch, start, ZERO, vectors, blocks)
        for x, start, blocks in sides
    ]

    def trip(number: Index, sums: list[Vec]) -> list[Vec]:
        first = (number * split.waves + wave) * vectors
        left, right = (replace(tile, first_vector=first) for tile in tiles)
        multiplier.preload(left, right)
        if trips == 1:
            split.partials.preload(fused, problem, (batch, top, leftmost))
        return multiplier.multiply(left, right, sums, target.backend.scheduling_barrier)

    sums = builder.loop(trips, multiplier.zeros(), trip)

    memory = Memory.shared(builder, instruction.accumulator, split.partials.size)
    results = multiplier.results(multiplier.finish(sums))
    in_order = (
        (reordered(row, tiles[0].order), reordered(column, tiles[1].order), x) for row, column, x in results
    )
    split.partials.write(memory, wave, in_order)
    split.partials.store_sum(fused, memory, problem, (batch, top, leftmost))


def _step_depth(instruction: MatrixInstruction) -> int:
    return instruction.vectors_deep * VECTOR_BYTES // instruction.operand.itemsize
