"""The tiled GEMM in exact f32, on chips that have no matrix instruction for it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, as_index
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.partials import Partials
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.mainloop.loop import MainLoop, Step, Tiling
from stridewise.codegen.templates.mainloop.outer_products import (
    SIDE,
    OuterMultiplier,
    block_swizzle,
    lane_block,
)
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, Transfer
from stridewise.support import dtypes
from stridewise.support.sizes import divisor, known
from stridewise.targets.target import MatrixInstruction, Target

# Elements in a row of a K tile.
_PANEL = K_TILE_BYTES // dtypes.F32.itemsize
# (rows, columns, waves along the rows, waves along the columns, K tiles, slices)
_SHAPES = [
    (128, 128, 4, 2, 1, 1),
    (128, 128, 2, 2, 1, 1),
    (128, 32, 4, 1, 1, 1),
    (64, 64, 2, 2, 1, 1),
    (64, 64, 2, 1, 2, 4),
    (64, 32, 2, 1, 2, 4),
    (32, 64, 1, 1, 2, 4),
    (32, 32, 1, 1, 2, 4),
    (32, 32, 1, 1, 4, 8),
]
# In a block of more than 8 × 8, LLVM pairs few of the multiply-adds that RDNA could issue together.
_MOST_SUMS = 64
# For indices, masks and the epilogue.
_SPARE_REGISTERS = 30


def outer_tilings(problem: Problem, instruction: MatrixInstruction, target: Target) -> Iterator[Tiling]:
    if instruction.on_matrix_cores or instruction.operand != dtypes.F32:
        return
    # A step is so long that a second stage, which saves one barrier, gains nothing.
    for rows, columns, down, across, k_tiles, slices in _SHAPES:
        tiling = Tiling(rows, columns, down, across, k_tiles, multiplier="outer", slices=slices)
        registers = target.registers_for(instruction, tiling.waves)
        fits = (
            outer_bytes(tiling) <= target.tile_bytes and outer_registers(tiling, problem, target) <= registers
        )
        if fits and math.prod(lane_block(tiling, target.wave_size)) <= _MOST_SUMS:
            yield tiling


def step_depth(tiling: Tiling, problem: Problem) -> int:
    """A short sum takes a shallower tile."""
    enough = (n for n in (4, 8, 16) if n >= SIDE * tiling.slices and known(problem.depth <= n))
    return next(enough, tiling.k_tiles * _PANEL)


def outer_bytes(tiling: Tiling) -> int:
    """The slices' partial tiles reuse the stages' memory."""
    stages = tiling.stages * tiling.k_tiles * (tiling.rows + tiling.columns) * K_TILE_BYTES
    return max(stages, _partials(tiling).size * dtypes.F32.itemsize if tiling.slices > 1 else 0)


def outer_registers(tiling: Tiling, problem: Problem, target: Target) -> int:
    rows, columns = lane_block(tiling, target.wave_size)
    in_flight = 0
    for factor, side in ((problem.left, tiling.rows), (problem.right, tiling.columns)):
        # An element that loads alone has an address too.
        each = 1 if max(factor.contiguous_depth, factor.contiguous_rows) % SIDE == 0 else 3
        in_flight += each * side * tiling.k_tiles * _PANEL // (tiling.waves * target.wave_size)
    return rows * columns + 2 * (rows + columns) + in_flight + _SPARE_REGISTERS


def emit_outer(fused: FusedFunction, problem: Problem, operand: str, tiling: Tiling) -> None:
    builder, target = fused.builder, fused.builder.target
    (batch, down, across), thread = builder.launch_tiles(
        problem.blocks(tiling.rows, tiling.columns), tiling.waves * target.wave_size
    )
    top, leftmost, whole = down * tiling.rows, across * tiling.columns, tiling.k_tiles * _PANEL
    depth = step_depth(tiling, problem)
    loop = MainLoop(fused, tiling, operand, thread, -(-problem.depth // depth), lag=0)
    nbytes = outer_bytes(tiling)
    memory = Memory(builder, builder.tile_memory(nbytes), dtypes.F32, nbytes // dtypes.F32.itemsize)
    left, right = (
        replace(
            loop.tile(depth, side // _PANEL, at=memory.address(as_index(start), SIDE)), swizzle=block_swizzle
        )
        for side, start in ((tiling.rows, 0), (tiling.columns, tiling.stages * whole * tiling.rows))
    )
    multiplier = OuterMultiplier(loop, tiling)

    def transfers(step: Index) -> list[Transfer]:
        sides = (left, problem.left, top), (right, problem.right, leftmost)
        return [
            Transfer(tile, factor.transposed(), batch, step * depth, first) for tile, factor, first in sides
        ]

    def add(step: Step, sums: list[Vec]) -> list[Vec]:
        return multiplier.multiply(left.stage(step.stage), right.stage(step.stage), sums, step.prefetch)

    sums = loop.run(ThreadStager(loop, transfers), multiplier.zeros(), add, peel=True)
    if tiling.slices == 1:
        # A run that could cross the edge would be stored element by element.
        run = math.gcd(divisor(problem.right.rows), SIDE)
        results = multiplier.results(sums, run) if run == SIDE else multiplier.results_along_rows(sums, run)
        return problem.store(fused, batch, ((top + row, leftmost + column, x) for row, column, x in results))
    builder.barrier()
    _partials(tiling).write(memory, multiplier.slice, multiplier.results(sums, SIDE))
    return _partials(tiling).store_sum(fused, memory, problem, (batch, top, leftmost))


def _partials(tiling: Tiling) -> Partials:
    return Partials(tiling.slices, tiling.rows, tiling.columns)
