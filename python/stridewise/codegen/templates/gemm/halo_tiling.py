"""The blocks that a sliding convolution can have on a chip."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from stridewise.codegen.templates.gemm.halo import Halo, Sliding
from stridewise.codegen.templates.gemm.limits import RESERVED_BYTES
from stridewise.codegen.templates.mainloop.multipliers import promoted_columns
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction, Target
from stridewise.targets.wgmma import ROWS_TOGETHER, Wgmma

_COLUMNS = (16, 32, 48, 64, 96, 128, 160)
# (rows, warpgroups)
_WARPGROUP_SHAPES = ((64, 1), (128, 1), (128, 2), (256, 2), (256, 4), (512, 4))
# (rows, waves along the rows, waves along the columns)
_WAVE_SHAPES = ((64, 4, 1), (64, 2, 2), (128, 4, 1), (128, 2, 2), (256, 4, 1), (256, 8, 1), (256, 4, 2))
_MOST_STAGES, _MOST_WASTE = 8, 1.35
# Every tap is unrolled, so this bounds a step's code.
_MOST_PRODUCTS = 640
# For indices, masks and the epilogue.
_SPARE_REGISTERS = 40


def halos(sliding: Sliding, operand: str, target: Target) -> Iterator[Halo]:
    instruction, wgmma = target.instruction(operand), target.warpgroup_instructions.get(operand)
    itemsize, filters = instruction.operand.itemsize, sliding.filters
    depths = _least_wasteful((2, 4, 8), sliding.channels * itemsize // VECTOR_BYTES)
    for columns, vectors in itertools.product(_least_wasteful(_COLUMNS, filters), depths):
        steps = sliding.steps(vectors, itemsize)
        for halo in (
            _by_warpgroups(columns, vectors, wgmma, target) if wgmma else _by_waves(columns, vectors, target)
        ):
            halo = replace(halo, line=1) if sliding.is_a_sequence else halo
            if _fits(sliding, halo, instruction, target):
                yield from (replace(halo, stages=n) for n in _stages(sliding, halo, steps, target))


def registers(sliding: Sliding, halo: Halo, instruction: MatrixInstruction, target: Target) -> int:
    """A lane's, by estimate."""
    threads = halo.waves * target.wave_size
    pixels, weights = (-(-rows * halo.vectors // threads) for rows in sliding.tile_rows(halo))
    # A pixel has an address and a mask of its own.
    loads = 2 * pixels + (4 * (pixels + weights) if halo.stager == "registers" else 0)
    down, across = halo.tiling.fragments(instruction)
    vectors = (down * instruction.left_vectors + across * instruction.right_vectors) * (
        halo.multiplier == "wave"
    )
    wgmma = target.warpgroup_instructions.get(instruction.operand_name)
    if wgmma and wgmma.promotes(sliding.taps * sliding.channels):
        loads += promoted_columns(halo.columns) // 2
    return halo.rows * halo.columns // threads + loads + 4 * vectors + _SPARE_REGISTERS


def _least_wasteful(choices: tuple[int, ...], total: int) -> list[int]:
    covered = {choice: -(-total // choice) * choice for choice in choices}
    return [choice for choice in choices if covered[choice] <= _MOST_WASTE * min(covered.values())]


def _by_warpgroups(columns: int, vectors: int, wgmma: Wgmma, target: Target) -> Iterator[Halo]:
    for rows, warpgroups in _WARPGROUP_SHAPES:
        waves = warpgroups * wgmma.threads // target.wave_size
        yield Halo(rows, columns, waves, 1, ROWS_TOGETHER, vectors, 1, "async", "warpgroup")


def _by_waves(columns: int, vectors: int, target: Target) -> Iterator[Halo]:
    # Loads straight to LDS cannot leave padding between rows.
    copies = target.async_copy and not target.async_copy.from_buffers
    for (rows, *waves), line in itertools.product(_WAVE_SHAPES, (8, 16)):
        yield Halo(
            rows, columns, waves[0], waves[1], line, vectors, 1, "async" if copies else "registers", "wave"
        )


def _fits(sliding: Sliding, halo: Halo, instruction: MatrixInstruction, target: Target) -> bool:
    if halo.multiplier == "wave":
        down, across = halo.tiling.fragments(instruction)
        products = down * across * sliding.taps * halo.vectors // instruction.vectors_deep
        is_whole = down * instruction.rows * halo.row_waves == halo.rows
        is_whole &= across * instruction.columns * halo.column_waves == halo.columns
        if not is_whole or halo.vectors % instruction.vectors_deep or products > _MOST_PRODUCTS:
            return False
    return registers(sliding, halo, instruction, target) <= target.registers_for(instruction, halo.waves)


def _stages(sliding: Sliding, halo: Halo, steps: int, target: Target) -> list[int]:
    """As many as leave room for one, two or four workgroups on a compute unit."""
    most = min(steps, _MOST_STAGES if halo.stager == "async" else 2)
    room = ((target.tile_bytes // n - RESERVED_BYTES) // sliding.stage_bytes(halo) for n in (1, 2, 4))
    fewest = min(steps, 2) if halo.stager == "async" else 1
    return sorted({min(stages, most) for stages in room if stages >= fewest})
