"""Ranks a GEMM's schedules, from the sizes of the problem and of the chip.

The rates were fitted to f16 timings on an H100, as docs/kernels.md describes. Other chips borrow them.
"""

import math
from typing import NamedTuple

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.gemm import thin
from stridewise.codegen.templates.gemm.outer import outer_bytes, outer_registers
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.split import Split, splits
from stridewise.codegen.templates.gemm.staging import Staging
from stridewise.codegen.templates.gemm.thin import Thin
from stridewise.codegen.templates.gemm.tiling import RESERVED_BYTES, shared_bytes, tilings
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.outer_products import lane_block
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, Factor
from stridewise.codegen.variants import Option, by_work
from stridewise.support.sizes import Point
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction, Target

Schedule = Tiling | Split | Thin


class _Rates(NamedTuple):
    """Nanoseconds for each of these."""

    # What one workgroup takes however idle its compute unit is: to start, and for a trip to memory.
    start: float
    trip: float
    # The same for a K tile row loaded and a result stored, by 128 threads.
    issue: float
    finish: float
    # What workgroups on one compute unit queue for: a K tile row, one result's K tile of products, a result.
    load: float
    multiply: float
    store: float


_SPLIT_RATES = _Rates(1200, 180, 1.7, 0.01, 1.8, 0.002, 0.08)
_WAVE_RATES = _Rates(210, 370, 2.4, 0.2, 2.1, 0.015, 0.26)
_WARPGROUP_RATES = _Rates(1200, 260, 0.47, 0.0, 1.5, 0.0, 0.11)
# Where a warpgroup's factor passes through registers.
_LOADING_RATES = _Rates(600, 400, 1.5, 0.05, 1.8, 0.004, 0.15)
# For a lane with a block of 8 × 8.
_OUTER_RATES = _Rates(600, 500, 2.4, 0.1, 1.0, 0.17, 0.2)
_THIN_RATES = _Rates(1000, 400, 1.0, 0.01, 1.8, 0.4, 0.3)
# Nanoseconds for a persistent GEMM: to start, to store a result, for one result's K tile of products, and for
# a K tile row to leave the cache that all compute units share, and to enter one of them.
_TMA_START, _TMA_STORE, _TMA_MULTIPLY, _TMA_FETCH, _TMA_RECEIVE = 870, 0.11, 0.015, 1.4, 1.0
# What a K tile of products costs without matrix cores, and how much more a row costs that loads piecemeal.
_MULTIPLY_ADD = 0.25
_PIECEMEAL = 4
# A compute unit's room for workgroups.
_UNIT_REGISTERS, _UNIT_THREADS = 64 << 10, 2048


class _Workgroup(NamedTuple):
    rates: _Rates
    threads: int
    trips: float
    k_tiles: float
    shared_bytes: int
    # For each thread.
    registers: int
    partial_tiles: int = 1


def schedule_options(fused: FusedFunction, problem: Problem, operand: str) -> list[Option[Schedule]]:
    target = fused.builder.target
    instruction = target.instruction(operand)
    schedules: list[Schedule] = [
        *tilings(fused, problem, operand),
        *splits(problem, instruction, target),
        *thin.thin_schedules(problem, instruction, target),
    ]
    wgmma = target.warpgroup_instructions.get(operand)
    stagings = [Staging.of(fused, x, wgmma) for x in (problem.left, problem.right)] if wgmma else []

    def costs(point: Point) -> list[float]:
        sized, turned = problem.at(point), thin.oriented(problem).at(point)
        return [
            _thin_cost(each, turned, instruction, target)
            if isinstance(each, Thin)
            else _cost(each, sized, stagings, instruction, target)
            for each in schedules
        ]

    rows, columns, depth = problem.left.rows, problem.right.rows, problem.depth
    elements = problem.batch * (rows * columns + (rows + columns) * depth)
    return by_work(schedules, costs, problem.batch * rows * columns * depth, elements)


def _cost(
    schedule: Tiling | Split,
    problem: Problem,
    stagings: list[Staging],
    instruction: MatrixInstruction,
    target: Target,
) -> float:
    if isinstance(schedule, Tiling) and schedule.stager == "tma":
        return _persistent_cost(schedule, problem, instruction, target)
    group = _workgroup(schedule, problem, stagings, instruction, target)
    sides = ((schedule.rows, problem.left), (schedule.columns, problem.right))
    loads = group.k_tiles * sum(rows * _load_cost(factor, schedule, instruction) for rows, factor in sides)
    return _unit_time(schedule, group, loads, problem, target)


def _thin_cost(schedule: Thin, problem: Problem, instruction: MatrixInstruction, target: Target) -> float:
    """All of a wave's threads read the same few rows of the thin factor, from the nearest cache."""
    wide, itemsize, trips = problem.right, instruction.operand.itemsize, schedule.trips(problem)
    k_tiles = trips * schedule.sharers * schedule.depth * itemsize / K_TILE_BYTES
    nbytes = thin.load_width(wide, instruction) * itemsize
    threads = schedule.waves * target.wave_size
    together = nbytes * (schedule.sharers if thin.lies_along_k(wide) else threads // schedule.sharers)
    # Narrow loads each take an instruction, and short runs of them waste part of a cache line.
    waste = max(1, _PIECEMEAL / nbytes) * max(1, K_TILE_BYTES / together) ** 0.5
    rates = _THIN_RATES._replace(multiply=_THIN_RATES.multiply * 2 / itemsize)
    tiles = thin.partials(schedule, wide, target)
    group = _Workgroup(
        rates, threads, trips, k_tiles, tiles.size * instruction.accumulator.itemsize, 64, tiles.tiles
    )
    own = schedule.columns * schedule.sharers // threads
    loads = k_tiles * schedule.columns * (waste + schedule.rows / own / 4)
    return _unit_time(schedule, group, loads, problem, target)


def _unit_time(
    schedule: Schedule, group: _Workgroup, loads: float, problem: Problem, target: Target
) -> float:
    """The busiest compute unit's time, which is near the longer of its waiting and its queueing."""
    rates, results = group.rates, schedule.rows * schedule.columns * group.partial_tiles
    products = group.k_tiles * schedule.rows * schedule.columns
    per_unit = -(-math.prod(problem.blocks(schedule.rows, schedule.columns)) // target.compute_units)
    # Only the chip that the rates were fitted on is taken at its word for its shared memory.
    room = target.tile_bytes if target.tma else 2 * target.shared_bytes
    resident = min(
        room // (group.shared_bytes + RESERVED_BYTES),
        _UNIT_REGISTERS * target.wave_size // 32 // (group.threads * group.registers),
        _UNIT_THREADS // group.threads,
    )
    alone = (
        rates.start
        + rates.trip * group.trips
        + (rates.issue * loads + rates.finish * results) * 128 / group.threads
    )
    queued = rates.load * loads + rates.multiply * products + rates.store * results
    return math.hypot(-(-per_unit // max(resident, 1)) * alone, per_unit * queued)


def _persistent_cost(
    schedule: Tiling, problem: Problem, instruction: MatrixInstruction, target: Target
) -> float:
    """Multiplying, fetching and receiving overlap, so their time is a little over the longest."""
    k_tiles, tall = problem.k_tiles(instruction), schedule.rows * schedule.cluster
    blocks = problem.blocks(tall, schedule.columns)
    tiles_per_unit = math.prod(blocks) * schedule.cluster / target.compute_units
    rounds, results = math.ceil(tiles_per_unit), schedule.rows * schedule.columns
    overlapping = (
        _TMA_MULTIPLY * rounds * results,
        _TMA_FETCH * tiles_per_unit * (schedule.rows + schedule.columns / schedule.cluster),
        _TMA_RECEIVE * rounds * (schedule.rows + schedule.columns),
    )
    return _TMA_START + _TMA_STORE * rounds * results + k_tiles * sum(t**4 for t in overlapping) ** 0.25


def _workgroup(
    schedule: Tiling | Split,
    problem: Problem,
    stagings: list[Staging],
    instruction: MatrixInstruction,
    target: Target,
) -> _Workgroup:
    def of_waves(rates: _Rates) -> _Rates:
        return rates if instruction.on_matrix_cores else rates._replace(multiply=_MULTIPLY_ADD)

    results, rows = schedule.rows * schedule.columns, schedule.rows + schedule.columns
    threads = schedule.waves * target.wave_size
    if isinstance(schedule, Split):
        trips = schedule.trips(problem, instruction)
        in_flight = schedule.unrolled * instruction.vectors_deep * VECTOR_BYTES
        registers = (results + in_flight * rows // 4) // target.wave_size + 24
        k_tiles_loaded = trips * schedule.waves * in_flight / K_TILE_BYTES
        nbytes = schedule.shared_bytes(instruction)
        return _Workgroup(
            of_waves(_SPLIT_RATES), threads, trips, k_tiles_loaded, nbytes, registers, schedule.waves
        )
    steps, nbytes = -(-problem.k_tiles(instruction) // schedule.k_tiles), shared_bytes(schedule)
    if schedule.multiplier == "outer":
        # A smaller block reads more operands for each product.
        reads = sum(4 / side for side in lane_block(schedule, target.wave_size))
        rates = _OUTER_RATES._replace(
            multiply=_OUTER_RATES.multiply * (0.7 + 0.3 * reads) * (1.03 - 0.015 * schedule.stages)
        )
        registers, depth = (
            outer_registers(schedule, problem, target),
            min(steps * schedule.k_tiles, max(problem.depth / 32, schedule.slices / 8)),
        )
        return _Workgroup(rates, threads, steps, depth, outer_bytes(schedule), registers, schedule.slices)
    if schedule.multiplier == "warpgroup":
        rates, ahead = _WARPGROUP_RATES, schedule.ahead(steps, schedule.lag(steps))
        registers = results // threads + 40
        sides = zip(stagings, (schedule.rows, schedule.columns))
        if loaded := sum(side for staging, side in sides if not staging.is_copied(schedule, side)):
            rates, ahead = _LOADING_RATES, 1
            registers += loaded * K_TILE_BYTES // 4 // threads + 24
    else:
        # Nothing has measured what more stages gain here, so they only count for their shared memory.
        rates, ahead = of_waves(_WAVE_RATES), 1
        registers = (results + nbytes // schedule.stages // 4) // threads + 64
    return _Workgroup(rates, threads, steps / ahead, steps * schedule.k_tiles, nbytes, registers)


def _load_cost(factor: Factor, schedule: Tiling | Split, instruction: MatrixInstruction) -> int:
    """Only a tile in shared memory can be loaded along the rows and then transposed."""
    run = max(factor.contiguous_depth, factor.contiguous_rows if isinstance(schedule, Tiling) else 1)
    return 1 if run * instruction.operand.itemsize % VECTOR_BYTES == 0 else _PIECEMEAL
