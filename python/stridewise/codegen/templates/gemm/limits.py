"""What a chip's own capacities and peak rates allow a GEMM. Times are in nanoseconds."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, K_TILE_VECTORS
from stridewise.targets.target import NVIDIA_SIMD_REGISTERS, SIMDS_PER_UNIT, VECTOR_BYTES, Target

# Shared memory that an NVIDIA workgroup takes besides its tiles, and the waves on a compute unit there.
RESERVED_BYTES = 1024
_NVIDIA_WAVES = 64


def resident_workgroups(waves: int, registers: int, shared_bytes: int, target: Target) -> int:
    """How many a compute unit holds at once, given each lane's registers."""
    if capacity := target.capacity:
        on_a_simd = min(capacity.vector_registers // registers, capacity.waves)
        limits = [on_a_simd * SIMDS_PER_UNIT // waves, capacity.shared_bytes // max(shared_bytes, 1)]
    else:
        on_a_unit = SIMDS_PER_UNIT * NVIDIA_SIMD_REGISTERS // registers
        limits = [
            min(on_a_unit, _NVIDIA_WAVES) // waves,
            target.tile_bytes // (shared_bytes + RESERVED_BYTES),
        ]
    return max(min(limits), 1)


def matrix_time(results: int, operand: str, target: Target) -> float:
    """For one K tile of products."""
    rates = target.rates
    assert rates
    flops = 2 * results * K_TILE_BYTES // target.instruction(operand).operand.itemsize
    return flops / rates.flops[operand if operand in rates.flops else "f32"] / rates.gigahertz


def k_tile_times(
    tiling: Tiling, rows_staged: float, rows_loaded: float, operand: str, target: Target
) -> list[float]:
    """How long one K tile of a workgroup keeps the matrix cores, LDS and the path from the cache busy."""
    instruction, rates = target.instruction(operand), target.rates
    assert rates
    rows, columns = tiling.fragments(instruction)
    vectors = rows * instruction.left_vectors + columns * instruction.right_vectors
    lanes = tiling.waves * target.wave_size
    reads = lanes * vectors * VECTOR_BYTES * K_TILE_VECTORS // instruction.vectors_deep
    writes = rows_staged * K_TILE_BYTES
    return [
        matrix_time(tiling.rows * tiling.columns, operand, target),
        (reads / rates.shared_reads + writes / rates.shared_writes) / rates.gigahertz,
        rows_loaded * K_TILE_BYTES / rates.cache_reads / rates.gigahertz,
    ]


def memory_time(
    down: np.ndarray, across: np.ndarray, resident: np.ndarray, factor_bytes: list[int], target: Target
) -> np.ndarray:
    """To read the factors, for each schedule. Every patch of tiles in flight reads its own share."""
    in_flight = resident * target.compute_units
    wide = np.minimum(across, np.ceil(in_flight / np.gcd(down.astype(np.int64), target.band)))
    tall = np.clip(in_flight / wide, 1, down)
    return (factor_bytes[0] * across / wide + factor_bytes[1] * down / tall) / target.bandwidth


def overlapped(times: Iterable[Any], power: float) -> Any:
    """The time of work that goes on side by side. The higher the power, the nearer it is to the longest."""
    return sum(each**power for each in times) ** (1 / power)
