"""The tilings that take the interleaved main loop. They may use all of a chip's LDS and registers."""

import itertools
from collections.abc import Iterator
from typing import Any

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Variable
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.staging import Staging
from stridewise.codegen.templates.mainloop.interleaving import slots_ahead
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_VECTORS, Factor
from stridewise.support.sizes import greatest
from stridewise.targets.target import MatrixInstruction, Target

# (rows, columns, waves along the rows, waves along the columns)
_SHAPES = [
    (256, 256, 2, 4),
    (256, 256, 4, 4),
    (512, 128, 4, 2),
    (128, 512, 1, 8),
    (256, 192, 4, 2),
    (192, 256, 2, 4),
    (256, 192, 2, 2),
    (192, 256, 2, 2),
    (384, 128, 4, 2),
    (128, 384, 2, 4),
    (256, 128, 4, 2),
    (128, 256, 2, 4),
    (256, 128, 8, 2),
    (256, 64, 4, 1),
    (64, 256, 1, 4),
    (128, 128, 2, 2),
]
# With more sums, LLVM may move some between registers in every step.
_MOST_THREADS, _MOST_SUMS = 512, 192
# The loop starts by multiplying zeros and ends by loading them, which a shorter sum does not repay.
_FEWEST_STEPS = 4
# For the addresses in LDS, and what the epilogue keeps.
_SPARE_REGISTERS = 16


def large_tilings(fused: FusedFunction, problem: Problem, operand: str) -> list[Tiling]:
    return fused.builder.once((large_tilings, problem), lambda: list(_tilings(fused, problem, operand)))


def _tilings(fused: FusedFunction, problem: Problem, operand: str) -> Iterator[Tiling]:
    target, factors = fused.builder.target, (problem.left, problem.right)
    instruction = target.instruction(operand)
    steps, (height, width) = greatest(problem.k_tiles(instruction)), (greatest(x.rows) for x in factors)
    if not _can_interleave(instruction, target) or steps < _FEWEST_STEPS:
        return
    shapes = [x for x in _SHAPES if x[0] < 2 * height and x[1] < 2 * width]
    # What a factor that is computed as it loads would need in registers is unknown.
    if not shapes or not all(_lies_in_vectors(fused, x, instruction) for x in factors):
        return
    stagings = [Staging.of(fused, x, operand) for x in factors]
    addresses = [_address_registers(x) for x in factors]
    ways: list[dict[str, Any]] = [{"stages": 1}, {"stages": 2}]
    if target.async_copy and any(map(any, stagings)):
        ways += [{"stages": n, "stager": "async"} for n in range(2, target.async_copy.most_stages + 1)]
    for shape, way in itertools.product(shapes, ways):
        tiling = Tiling(*shape, **way)
        sides = zip(stagings, addresses, (tiling.rows, tiling.columns))
        loads = sum(side * (n + 4 * (not x.is_copied(tiling, side))) for x, n, side in sides)
        if _fits(tiling, loads, instruction, target):
            yield tiling


def _lies_in_vectors(fused: FusedFunction, factor: Factor, instruction: MatrixInstruction) -> bool:
    as_it_lies = factor if factor.contiguous_in_k else factor.transposed()
    return can_be_copied(fused, as_it_lies, instruction.operand)


def _can_interleave(instruction: MatrixInstruction, target: Target) -> bool:
    # To flush is to branch around every product. Sums in a file of their own are copied out in every step.
    is_hindered = instruction.flushing or (target.capacity and target.capacity.sum_registers)
    return bool(target.rates) and instruction.on_matrix_cores and not is_hindered


def _address_registers(factor: Factor) -> int:
    """For each vector that a thread loads: its offset, its padded coordinates, and one to transpose it."""
    _, mask = factor.locate(*(Index({Variable(-100 - n, 1 << 24): 1}) for n in range(3)))
    return 1 + -(-len(mask) // 2) + (not factor.contiguous_in_k)


def _fits(tiling: Tiling, loads: int, instruction: MatrixInstruction, target: Target) -> bool:
    """`loads` are the registers that one vector of every row takes while it loads."""
    threads = tiling.waves * target.wave_size
    sums = tiling.rows * tiling.columns // threads
    if threads > _MOST_THREADS or sums > _MOST_SUMS or tiling.shared_bytes > target.tile_bytes:
        return False
    rows, columns = tiling.fragments(instruction)
    lefts, rights = slots_ahead(instruction, rows) + 1, 2 * columns
    vectors = lefts * instruction.left_vectors + rights * instruction.right_vectors
    # ptxas reads operands no further ahead than its registers allow.
    operands = vectors * (4 if target.capacity else 3)
    needed = sums + loads * K_TILE_VECTORS // threads + operands + _SPARE_REGISTERS
    return needed <= target.registers_for(instruction, tiling.waves)
