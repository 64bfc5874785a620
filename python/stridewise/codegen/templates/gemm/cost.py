"""Ranks a GEMM's schedules, from the sizes of the problem and of the chip.

The rates were fitted to timings on Hopper GPUs, as docs/kernels.md describes. On another chip, a tiled
product on matrix cores goes by that chip's own peak rates, and the rest are scaled by them.
"""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.templates.gemm import limits, thin
from stridewise.codegen.templates.gemm.halo import Halo, Sliding
from stridewise.codegen.templates.gemm.halo_tiling import halos
from stridewise.codegen.templates.gemm.halo_tiling import registers as halo_registers
from stridewise.codegen.templates.gemm.large_tiles import large_tilings
from stridewise.codegen.templates.gemm.outer import outer_bytes, outer_registers, step_depth
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.split import Split, splits
from stridewise.codegen.templates.gemm.staging import Staging
from stridewise.codegen.templates.gemm.thin import Thin
from stridewise.codegen.templates.gemm.tiling import tilings
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.outer_products import lane_block
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, K_TILE_VECTORS
from stridewise.codegen.variants import Option, by_work
from stridewise.dialects.tensor_type import layout_of
from stridewise.support.sizes import Point
from stridewise.targets.target import SIMDS_PER_UNIT, VECTOR_BYTES, MatrixInstruction, Rates, Target

Schedule = Tiling | Split | Thin | Halo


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
_COPYING_WAVE_RATES = _Rates(210, 370, 1.0, 0.1, 0.8, 0.015, 0.15)
_WARPGROUP_RATES = _Rates(1200, 260, 0.47, 0.0, 1.5, 0.0, 0.11)
_HALO_RATES = _Rates(1500, 200, 0.0, 0.04, 0.68, 0.0077, 0.115)
# With a halo: how many columns' time a wgmma takes to read its left operand, what a short row pays for the
# rest of its cache line, and how much more a result costs that is stored alone.
_LEFT_READS, _SHORT_ROWS, _SHORT_STORES = 70, 0.74, 3
# How much more an implicit GEMM pays for a row of pixels, by their alignment: it spans several cache lines.
_SCATTERED = {128: 0, 64: 0.4, 32: 1.1, 16: 1.1}
# How much longer than its traffic says a halo's loop takes without wgmma.
_HALO_BY_WAVES = 1.15
# Where a warpgroup's factor passes through registers.
_LOADING_RATES = _Rates(600, 400, 1.5, 0.05, 1.8, 0.004, 0.15)
# For a lane with a block of 8 × 8.
_OUTER_RATES = _Rates(380, 260, 1.9, 0.07, 0.41, 0.18, 0.07)
_THIN_RATES = _Rates(500, 250, 1.4, 0.01, 2.0, 0.3, 0.12)
# What a launch waits for at its end, which a split on matrix cores does not: a thin kernel's shuffles, and
# the operands of a recurrent cell. They show only in kernels of a few microseconds.
_THIN_TAIL, _GATES_TAIL = 900, 700
# The share of an outer product's time that goes to reading operands, and what a row costs to read again.
_OUTER_READS, _THIN_REREADS = 0.16, 0.37
# Nanoseconds for a persistent GEMM: to start, to store a result, for one result's K tile of products, and for
# a K tile row to leave the cache that all compute units share, and to enter one of them.
_TMA_START, _TMA_STORE, _TMA_MULTIPLY, _TMA_FETCH, _TMA_RECEIVE = 870, 0.11, 0.015, 1.3, 1.0
# What a K tile of products costs without matrix cores, and how much more a row costs that loads piecemeal.
_MULTIPLY_ADD = 0.25
_PIECEMEAL = 4
# The same for a row that a split transposes.
_IN_BLOCKS = 1.35
# The power that times overlap with, and what it gains by interleaving, by more stages than one, by copies,
# and with each doubling of the waves on a SIMD.
_OVERLAP = 1.4, 0.8, 0.2, 0.4, 0.5
# To busy memory. Copies that run so far ahead are waited for only once, and more stages gain nothing.
_LONGEST_TRIP = 1200
# The chip that all these were fitted on.
_FITTED = Rates(1.75, 39, {}, lanes=128, shared_reads=128, shared_writes=128)


class _Workgroup(NamedTuple):
    rates: _Rates
    trips: float
    k_tiles: float
    # For each K tile, weighted by how they load.
    rows_loaded: float
    shared_bytes: int
    # For each thread.
    registers: int
    partial_tiles: int = 1


class _Times(NamedTuple):
    """Of one workgroup. They depend on the depth of the sum, and not on how many workgroups there are."""

    rows: int
    columns: int
    resident: int
    # What it takes on an idle compute unit, and what it takes from the others on a busy one.
    alone: float
    queued: float
    tail: float


def schedule_options(fused: FusedFunction, problem: Problem, operand: str) -> list[Option[Schedule]]:
    target = fused.builder.target
    instruction = target.instruction(operand)
    schedules: list[Schedule] = [
        *tilings(fused, problem, operand),
        *splits(problem, instruction, target),
        *thin.thin_schedules(problem, instruction, target),
    ]
    sliding = Sliding.of(fused, problem, operand)
    blocks = list(dict.fromkeys(halos(sliding, operand, target))) if sliding else []
    schedules += blocks
    layouts = [layout_of(x.value) for x in (problem.left, problem.right)]
    # A convolution reads each pixel for several taps, but only once from memory.
    extents = [(x.size, x.span) for x in layouts]
    persistent = [(n, x) for n, x in enumerate(schedules) if isinstance(x, Tiling) and x.stager == "tma"]
    tables: dict[tuple[int, bool, bool], np.ndarray] = {}

    def costs(point: Point) -> list[float]:
        sized = problem.at(point)
        if (key := (sized.depth, sized.left.rows == 1, sized.right.rows == 1)) not in tables:
            tables[key] = np.array(list(_times(fused, problem, sized, operand, schedules))).T
        rows, columns, resident, alone, queued, tail = tables[key]
        down, across = np.ceil(sized.left.rows / rows), np.ceil(sized.right.rows / columns)
        if sliding and blocks:
            images = sliding.at(point)
            (across if sliding.is_turned else down)[-len(blocks) :] = [
                math.prod(images.blocks(x)) for x in blocks
            ]
        per_unit = np.ceil(sized.batch * down * across / target.compute_units)
        # The busiest compute unit's time is near the longer of its waiting and its queueing.
        found = np.hypot(np.ceil(per_unit / resident) * alone, per_unit * queued)
        for number, tiling in persistent:
            found[number] = _persistent_cost(tiling, sized, instruction, target)
        found += tail
        if target.bandwidth:
            nbytes = [max(min(map(point, each)), 0) * instruction.operand.itemsize for each in extents]
            found = limits.overlapped((found, limits.memory_time(down, across, resident, nbytes, target)), 4)
        return found.tolist()

    rows, columns, depth = problem.left.rows, problem.right.rows, problem.depth
    elements = problem.batch * (rows * columns + (rows + columns) * depth)
    return by_work(schedules, costs, problem.batch * rows * columns * depth, elements, fused.frequency)


def _times(
    fused: FusedFunction, problem: Problem, sized: Problem, operand: str, schedules: list[Schedule]
) -> Iterator[_Times]:
    target = fused.builder.target
    instruction, slowdowns = target.instruction(operand), _slowdowns(target)
    stagings = [Staging.of(fused, x, operand) for x in (problem.left, problem.right)]
    large, is_turned = set(large_tilings(fused, problem, operand)), thin.oriented(problem) is not problem
    has_own_rates = target.rates and instruction.on_matrix_cores
    gates_tail = _GATES_TAIL * bool(fused.gates and len(fused.inputs) > 2)
    sliding = Sliding.of(fused, problem, operand)
    for x in schedules:
        sides, tail, k_tile = (x.rows, x.columns), gates_tail * isinstance(x, Tiling), None
        if isinstance(x, Thin):
            group = _thin(x, sized.transposed() if is_turned else sized, instruction, target)
            sides, tail = sides[::-1] if is_turned else sides, _THIN_TAIL * instruction.on_matrix_cores
        elif isinstance(x, Split):
            group = _split(x, sized, instruction, target)
            if has_own_rates:
                loading = group.rates.load * slowdowns.load * group.rows_loaded
                k_tile = math.hypot(loading, limits.matrix_time(x.rows * x.columns, operand, target))
        elif isinstance(x, Halo):
            assert sliding
            group, sides = _halo(x, sliding, instruction, target), sides[::-1] if sliding.is_turned else sides
        elif x.multiplier == "outer":
            group = _outer(x, sized, instruction, target)
        else:
            group = _tiled(x, sized, stagings, operand, target)
            if sliding:
                pixels = x.columns if sliding.is_turned else x.rows
                alignment = math.gcd(sliding.channels * instruction.operand.itemsize, K_TILE_BYTES)
                group = group._replace(rows_loaded=group.rows_loaded + pixels * _SCATTERED[alignment])
        resident = limits.resident_workgroups(x.waves, group.registers, group.shared_bytes, target)
        if has_own_rates and isinstance(x, Tiling):
            busy = limits.k_tile_times(x, x.rows + x.columns, group.rows_loaded, operand, target)
            k_tile = limits.overlapped(busy, _overlap(x, x in large, resident))
        elif has_own_rates and sliding and isinstance(x, Halo):
            busy = limits.k_tile_times(
                x.tiling, sliding.rows_for_a_tap(x), group.rows_loaded, operand, target
            )
            k_tile = limits.overlapped(busy, _overlap(x.tiling, False, resident)) * _HALO_BY_WAVES
        rates, products = _Rates(*map(operator.mul, group.rates, slowdowns)), x.rows * x.columns
        results, loads = products * group.partial_tiles, group.k_tiles * group.rows_loaded
        issuing = (rates.issue * loads + rates.finish * results) * 128 / (x.waves * target.wave_size)
        k_tile = k_tile or rates.load * group.rows_loaded + rates.multiply * products
        alone = rates.start + rates.trip * group.trips + issuing
        yield _Times(*sides, resident, alone, group.k_tiles * k_tile + rates.store * results, tail)


def _overlap(tiling: Tiling, is_interleaved: bool, resident: int) -> float:
    """How well products, LDS and loads go on side by side, as a power for `overlapped`."""
    doublings = math.log2(resident * tiling.waves / SIMDS_PER_UNIT)
    helps = 1, is_interleaved, tiling.stages > 1, tiling.stager == "async", doublings
    return max(sum(map(operator.mul, helps, _OVERLAP)), 1)


def rates_of(target: Target) -> Rates:
    return target.rates or _FITTED


def _slowdowns(target: Target) -> _Rates:
    """How many times longer this chip takes than the fitted one. Trips to memory are taken to be as long."""
    own = rates_of(target)
    clock = _FITTED.gigahertz / own.gigahertz
    cache = clock * _FITTED.cache_reads / own.cache_reads
    return _Rates(1, 1, clock, clock, cache, clock * _FITTED.lanes / own.lanes, cache)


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


def _tiled(
    tiling: Tiling, problem: Problem, stagings: list[Staging], operand: str, target: Target
) -> _Workgroup:
    instruction = target.instruction(operand)
    steps, threads = -(-problem.k_tiles(instruction) // tiling.k_tiles), tiling.waves * target.wave_size
    sides = zip(stagings, (tiling.rows, tiling.columns))
    loaded = sum(side for staging, side in sides if not staging.is_copied(tiling, side))
    if tiling.multiplier == "warpgroup":
        rates, spare = (_LOADING_RATES, 64) if loaded else (_WARPGROUP_RATES, 40)
    else:
        # With one factor copied, it is between the two.
        share = loaded / (tiling.rows + tiling.columns)
        pairs = zip(_WAVE_RATES, _COPYING_WAVE_RATES)
        rates, spare = _Rates(*(a * share + b * (1 - share) for a, b in pairs)), 64
    if not instruction.on_matrix_cores:
        rates = rates._replace(multiply=_MULTIPLY_ADD)
    # Registers hold one step's loads, however many stages there are.
    ahead = 1 if loaded else tiling.ahead(steps, tiling.lag(steps))
    registers = (
        tiling.rows * tiling.columns + loaded * tiling.k_tiles * K_TILE_BYTES // 4
    ) // threads + spare
    trips = steps / ahead
    if target.rates and instruction.on_matrix_cores and not loaded:
        step = limits.matrix_time(tiling.rows * tiling.columns, operand, target) * tiling.k_tiles
        trips = 1 if ahead * step >= _LONGEST_TRIP else trips
    loads = _tile_loads(tiling, problem, instruction)
    return _Workgroup(rates, trips, steps * tiling.k_tiles, loads, tiling.shared_bytes, registers)


def _halo(halo: Halo, sliding: Sliding, instruction: MatrixInstruction, target: Target) -> _Workgroup:
    steps = sliding.steps(halo.vectors, instruction.operand.itemsize)
    rates = _COPYING_WAVE_RATES if halo.stager == "async" else _WAVE_RATES
    if halo.multiplier == "warpgroup":
        rates = _HALO_RATES._replace(multiply=_HALO_RATES.multiply * (1 + _LEFT_READS / halo.columns))
    if sliding.is_turned:
        rates = rates._replace(store=rates.store * _SHORT_STORES)
    ahead = halo.tiling.ahead(steps, 0) if halo.stager == "async" else 1
    k_tiles = steps * sliding.taps * halo.vectors / K_TILE_VECTORS
    loads = sliding.rows_for_a_tap(halo) * (1 + _SHORT_ROWS * (K_TILE_VECTORS / halo.vectors - 1))
    nbytes, registers = (
        halo.stages * sliding.stage_bytes(halo),
        halo_registers(sliding, halo, instruction, target),
    )
    return _Workgroup(rates, steps / ahead, k_tiles, loads, nbytes, registers)


def _outer(tiling: Tiling, problem: Problem, instruction: MatrixInstruction, target: Target) -> _Workgroup:
    depth = step_depth(tiling, problem)
    steps = -(-problem.depth // depth)
    # A smaller block reads more operands for each product.
    reads = sum(4 / side for side in lane_block(tiling, target.wave_size))
    rates = _OUTER_RATES._replace(multiply=_OUTER_RATES.multiply * (1 + _OUTER_READS * (reads - 1)))
    k_tiles, loads = (
        steps * depth * instruction.operand.itemsize / K_TILE_BYTES,
        _tile_loads(tiling, problem, instruction),
    )
    registers = outer_registers(tiling, problem, target)
    return _Workgroup(rates, steps, k_tiles, loads, outer_bytes(tiling), registers, tiling.slices)


def _split(split: Split, problem: Problem, instruction: MatrixInstruction, target: Target) -> _Workgroup:
    trips, in_flight = (
        split.trips(problem, instruction),
        split.unrolled * instruction.vectors_deep * VECTOR_BYTES,
    )
    registers = (
        split.rows * split.columns + in_flight * (split.rows + split.columns) // 4
    ) // target.wave_size + 24
    sides = zip(
        (problem.left, problem.right), (split.rows, split.columns), split.blocks(problem, instruction)
    )
    loads = sum(
        side * _load_cost(max(x.contiguous_depth, height), instruction, height > 1)
        for x, side, (_, height) in sides
    )
    rates = _SPLIT_RATES
    if not instruction.on_matrix_cores:
        # A wave's load then takes a single vector from each row.
        rates, loads = rates._replace(multiply=_MULTIPLY_ADD), loads * _PIECEMEAL
    k_tiles = trips * split.waves * in_flight / K_TILE_BYTES
    return _Workgroup(rates, trips, k_tiles, loads, split.shared_bytes(instruction), registers, split.waves)


def _thin(schedule: Thin, problem: Problem, instruction: MatrixInstruction, target: Target) -> _Workgroup:
    wide, itemsize, trips = problem.right, instruction.operand.itemsize, schedule.trips(problem)
    nbytes, groups = (
        thin.load_width(wide, instruction) * itemsize,
        schedule.waves * target.wave_size // schedule.sharers,
    )
    together = nbytes * (schedule.sharers if thin.lies_along_k(wide) else groups)
    # Narrow loads each take an instruction, and short runs of them waste part of a cache line.
    waste = max(1, _PIECEMEAL / nbytes) * max(1, K_TILE_BYTES / together) ** 0.5
    # Each group of threads reads the thin factor again, from the nearest cache.
    loads = schedule.columns * waste + groups * schedule.rows * _THIN_REREADS
    rates, tiles = (
        _THIN_RATES._replace(multiply=_THIN_RATES.multiply / itemsize),
        thin.partials(schedule, wide, target),
    )
    k_tiles = trips * schedule.sharers * schedule.depth * itemsize / K_TILE_BYTES
    return _Workgroup(
        rates, trips, k_tiles, loads, tiles.size * instruction.accumulator.itemsize, 64, tiles.tiles
    )


def _tile_loads(tiling: Tiling, problem: Problem, instruction: MatrixInstruction) -> float:
    sides = (tiling.rows, problem.left), (tiling.columns, problem.right)
    return sum(
        side * _load_cost(max(x.contiguous_depth, x.contiguous_rows), instruction) for side, x in sides
    )


def _load_cost(run: int, instruction: MatrixInstruction, in_blocks: bool = False) -> float:
    """Of a row that loads in such runs. A split's blocks may be short, since a wave's lie side by side."""
    nbytes = math.gcd(run * instruction.operand.itemsize, VECTOR_BYTES)
    if in_blocks:
        return _IN_BLOCKS * math.sqrt(VECTOR_BYTES / nbytes)
    return 1 if nbytes == VECTOR_BYTES else _PIECEMEAL
