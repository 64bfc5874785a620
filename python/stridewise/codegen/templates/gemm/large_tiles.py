"""The tilings that take the interleaved main loop. They may use all of a chip's LDS and registers."""

import itertools
from collections.abc import Iterator

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Variable
from stridewise.codegen.templates.gemm.problems import Problem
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
    (384, 128, 4, 2),
    (128, 384, 2, 4),
    (256, 128, 4, 2),
    (128, 256, 2, 4),
    (256, 128, 8, 2),
    (256, 64, 4, 1),
    (64, 256, 1, 4),
    (128, 128, 2, 2),
]
_MOST_THREADS, _MOST_SUMS = 512, 128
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
    along_k = [bool(shapes) and can_be_copied(fused, x, instruction.operand) for x in factors]
    if not shapes or not all(
        copies or can_be_copied(fused, x.transposed(), instruction.operand)
        for x, copies in zip(factors, along_k)
    ):
        return
    ways: list[tuple[int, bool]] = [(1, False), (2, False)]
    if (copier := target.async_copy) and any(along_k):
        ways += [(stages, True) for stages in range(2, copier.most_stages + 1)]
    addresses = [_address_registers(x) for x in factors]
    for shape, (stages, is_async) in itertools.product(shapes, ways):
        tiling = Tiling(*shape, stages=stages, stager="async" if is_async else "registers")
        per_vector = [
            n + 4 * (not (is_async and copies)) + (not copies) for n, copies in zip(addresses, along_k)
        ]
        if _fits(tiling, per_vector, instruction, target):
            yield tiling


def _can_interleave(instruction: MatrixInstruction, target: Target) -> bool:
    # To flush is to branch around every product. Sums in a file of their own are copied out in every step.
    is_hindered = instruction.flushing or (target.capacity and target.capacity.sum_registers)
    return bool(target.rates) and instruction.on_matrix_cores and not is_hindered


def _address_registers(factor: Factor) -> int:
    """For each vector that a thread loads: its offset, and a coordinate for each axis that is padded."""
    _, mask = factor.locate(*(Index({Variable(-100 - n, 1 << 24): 1}) for n in range(3)))
    return 1 + -(-len(mask) // 2)


def _fits(tiling: Tiling, per_vector: list[int], instruction: MatrixInstruction, target: Target) -> bool:
    threads = tiling.waves * target.wave_size
    sums = tiling.rows * tiling.columns // threads
    if threads > _MOST_THREADS or sums > _MOST_SUMS or tiling.shared_bytes > target.tile_bytes:
        return False
    rows, columns = tiling.fragments(instruction)
    loads = sum(
        n * side * K_TILE_VECTORS // threads for n, side in zip(per_vector, (tiling.rows, tiling.columns))
    )
    vectors = (
        slots_ahead(instruction, rows) + 1
    ) * instruction.left_vectors + 2 * columns * instruction.right_vectors
    if target.capacity is None:
        # ptxas reads operands no further ahead than its registers allow.
        vectors -= vectors // 4
    available = target.registers_for(instruction, tiling.waves)
    return sums + loads + 4 * vectors + _SPARE_REGISTERS <= min(available, 256)
