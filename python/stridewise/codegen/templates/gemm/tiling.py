"""The tilings that a product can have on a chip, for each stager and multiplier."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.gemm.large_tiles import large_tilings
from stridewise.codegen.templates.gemm.limits import RESERVED_BYTES
from stridewise.codegen.templates.gemm.outer import outer_tilings
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.staging import Staging
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.tiles import K_TILE_VECTORS, Factor
from stridewise.codegen.templates.mainloop.tma_stager import as_matrices
from stridewise.support.sizes import divisor, greatest, is_fixed, usual
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction, Target
from stridewise.targets.wgmma import Wgmma

# (rows, columns, waves along the rows, waves along the columns)
_SHAPES = [
    (128, 128, 2, 2),
    (128, 128, 4, 2),
    (128, 64, 2, 2),
    (64, 128, 2, 2),
    (64, 64, 2, 2),
    (64, 32, 2, 2),
    (32, 64, 2, 2),
    (32, 32, 2, 2),
    (64, 16, 4, 1),
    (16, 64, 1, 4),
]
# Every chip has room for two such stages.
_MOST_STAGE_BYTES = 32 << 10
# With more, each thread takes so few k that a wave no longer reads whole cache lines.
_MOST_TRANSPOSING_THREADS = 256
_MOST_ACCUMULATOR_BYTES = 256
# For indices, masks and the epilogue.
_SPARE_REGISTERS = 48

_WARPGROUP_COLUMNS = (16, 32, 64, 96, 128, 160, 192, 256)
# With more, the sums would leave too few registers to load through.
_MOST_LOADED_COLUMNS = 128
_MOST_ASYNC_STAGES, _MOST_TMA_STAGES = 12, 8
# So short a sum leaves nothing to overlap within a workgroup. Only its neighbours can hide its waits.
_SHORT_SUM_STEPS, _LARGEST_SHORT_SUM_TILE = 2, 64 * 128
# One consumer warpgroup's rows and columns.
_TMA_SHAPES = ((64, 256), (128, 128), (64, 192), (64, 160), (64, 128), (128, 64))
# A shorter sum is bound by memory, where many small workgroups do better.
_LEAST_TMA_DEPTH = 200
# Even one round of tiles then repays a cluster.
_LONG_SUM = 2048


def tilings(fused: FusedFunction, problem: Problem, operand: str) -> Iterator[Tiling]:
    target, factors = fused.builder.target, (problem.left, problem.right)
    instruction, wgmma = target.instruction(operand), target.warpgroup_instructions.get(operand)
    through_registers = register_tilings(problem, instruction, target)
    yield from through_registers
    yield from outer_tilings(problem, instruction, target)
    steps = greatest(problem.k_tiles(instruction))
    left, right = (Staging.of(fused, x, operand) for x in factors)
    if not wgmma:
        copying = list(_async_tilings(through_registers, steps, target)) if any(left + right) else []
        yield from copying
        yield from (x for x in large_tilings(fused, problem, operand) if x not in through_registers + copying)
        return
    yield from _warpgroup_tilings(steps, left, right, wgmma, target)
    copied = (
        x if staging.copies else x.transposed() for x, staging in zip(factors, (left, right)) if any(staging)
    )
    matrices = [as_matrices(fused, x, wgmma.operand, problem.batch) for x in copied]
    is_long = is_fixed(problem.depth) and problem.depth >= _LEAST_TMA_DEPTH
    if target.tma and is_long and len(matrices) == len(factors) and all(matrices):
        candidates = _tma_tilings(problem, wgmma, target)
        yield from (x for x in candidates if left.is_copied(x, x.rows) and right.is_copied(x, x.columns))


def register_tilings(problem: Problem, instruction: MatrixInstruction, target: Target) -> list[Tiling]:
    """There is always one. A second stage saves a barrier in each step."""
    candidates = (Tiling(*shape, k_tiles) for shape in _SHAPES for k_tiles in (1, 2, 3, 4))
    single = [tiling for tiling in candidates if _fits(tiling, problem, instruction, target)]
    double = [replace(x, stages=2) for x in single if x.k_tiles < greatest(problem.k_tiles(instruction))]
    return single + double or [_leanest(instruction)]


def _stages_that_fit(tiling: Tiling, target: Target, workgroups: int = 1) -> int:
    return (target.tile_bytes // workgroups - RESERVED_BYTES) // tiling.shared_bytes


def _async_tilings(through_registers: list[Tiling], steps: int, target: Target) -> Iterator[Tiling]:
    assert target.async_copy
    for tiling in through_registers:
        if tiling.k_tiles == tiling.stages == 1:
            most = min(steps, _stages_that_fit(tiling, target), target.async_copy.most_stages)
            yield from (replace(tiling, stages=stages, stager="async") for stages in range(2, most + 1))


def _warpgroup_tilings(
    steps: int, left: Staging, right: Staging, wgmma: Wgmma, target: Target
) -> Iterator[Tiling]:
    for warpgroups, columns in itertools.product((1, 2), _WARPGROUP_COLUMNS):
        rows, waves = warpgroups * wgmma.rows, warpgroups * wgmma.threads // target.wave_size
        is_too_large = steps <= _SHORT_SUM_STEPS and rows * columns > _LARGEST_SHORT_SUM_TILE
        if not is_too_large and columns * K_TILE_VECTORS % (waves * target.wave_size) == 0:
            tiling = Tiling(rows, columns, waves, 1, stager="async", multiplier="warpgroup")
            copied = left.is_copied(tiling, rows), right.is_copied(tiling, columns)
            if not all(copied):
                # Registers hold one step's loads, so more stages would gain nothing.
                if columns <= _MOST_LOADED_COLUMNS or (copied[1] and warpgroups > 1):
                    yield replace(
                        tiling, stages=min(max(steps, 1), 2), stager="async" if any(copied) else "registers"
                    )
                continue
            # As deep as leaves room for one, two or four workgroups on a compute unit.
            room = (_stages_that_fit(tiling, target, workgroups) for workgroups in (1, 2, 4))
            depths = {min(stages, steps, _MOST_ASYNC_STAGES) for stages in room if stages >= min(steps, 3)}
            yield from (replace(tiling, stages=stages) for stages in sorted(depths))


def _tma_tilings(problem: Problem, wgmma: Wgmma, target: Target) -> Iterator[Tiling]:
    for (rows, columns), warpgroups, cluster in itertools.product(_TMA_SHAPES, (1, 2), (1, 2)):
        # One warpgroup multiplies while the other adds, so they cannot take turns with whole tiles.
        if warpgroups == 1 and wgmma.promotes(problem.depth):
            continue
        waves = warpgroups * wgmma.threads // target.wave_size
        tiling = Tiling(rows * warpgroups, columns, waves, 1, stager="tma", multiplier="warpgroup")
        # A cluster moves at the pace of its slower workgroup, which pays only when it goes on for long.
        tiles = greatest(math.prod(problem.blocks(tiling.rows * cluster, columns))) * cluster
        is_long = tiles > target.compute_units or usual(problem.depth) >= _LONG_SUM
        if cluster == 1 or (is_long and target.compute_units >= cluster):
            stages = min(_stages_that_fit(tiling, target), _MOST_TMA_STAGES)
            yield replace(tiling, stages=stages, cluster=cluster)


def _leanest(instruction: MatrixInstruction) -> Tiling:
    """Each wave has one instruction's results, and each thread loads as little as a tile allows."""
    side = 32
    return Tiling(side, side, side // instruction.rows, side // instruction.columns)


def _fits(tiling: Tiling, problem: Problem, instruction: MatrixInstruction, target: Target) -> bool:
    threads = tiling.waves * target.wave_size
    transposes = not (problem.left.contiguous_in_k and problem.right.contiguous_in_k)
    return (
        not _would_spill(tiling, problem, instruction, target)
        and (threads <= _MOST_TRANSPOSING_THREADS or not transposes)
        and tiling.rows % (tiling.row_waves * instruction.rows) == 0
        and tiling.columns % (tiling.column_waves * instruction.columns) == 0
        and min(tiling.rows, tiling.columns) * tiling.k_tiles * K_TILE_VECTORS % threads == 0
        and tiling.shared_bytes <= _MOST_STAGE_BYTES
        and tiling.rows * tiling.columns * instruction.accumulator.itemsize
        <= _MOST_ACCUMULATOR_BYTES * threads * (2 if instruction.on_matrix_cores else 1)
    )


def _would_spill(tiling: Tiling, problem: Problem, instruction: MatrixInstruction, target: Target) -> bool:
    """Counts a lane's registers, unless it is the driver that allocates them."""
    threads, itemsize = tiling.waves * target.wave_size, instruction.operand.itemsize

    def in_flight(factor: Factor, rows: int) -> int:
        along_k = factor.contiguous_in_k and divisor(factor.depth) * itemsize % VECTOR_BYTES == 0
        # An element may take a register until it is narrowed. One that loads alone has an address too.
        each = 1 if along_k or (factor.contiguous_rows > 1 and not factor.contiguous_in_k) else 3
        # A vector of wider elements takes as many, with its address and a convolution's coordinates.
        registers = max(each * VECTOR_BYTES // min(itemsize, 4), 8)
        return registers * rows * tiling.k_tiles * K_TILE_VECTORS // threads

    loads = in_flight(problem.left, tiling.rows) + in_flight(problem.right, tiling.columns)
    sums = tiling.rows * tiling.columns * instruction.accumulator.itemsize // 4 // threads
    down, across = tiling.fragments(instruction)
    left, right = down * len(instruction.left_rows(0)), across * len(instruction.right_rows(0))
    operands = (left + right) * len(instruction.vectors(0)) * VECTOR_BYTES // 4
    # A transposed tile is swizzled so that each of a lane's rows needs addresses of its own.
    addresses = left * (not problem.left.contiguous_in_k) + right * (not problem.right.contiguous_in_k)
    needed = loads + sums + operands + 3 * addresses * (not instruction.on_matrix_cores) + _SPARE_REGISTERS
    return target.capacity is not None and needed > target.registers_for(instruction, tiling.waves)
