"""Ranks a window's patches by what they ask of a compute unit: instructions, cache lines, and waiting.

The rates were fitted to timings on an H100, as docs/kernels.md describes. Other chips borrow them.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stridewise.codegen.templates.window.patches import (
    THREADS,
    Patch,
    input_trip,
    patches,
    stored_run,
    weight_trip,
)
from stridewise.codegen.templates.window.problem import Problem
from stridewise.codegen.variants import Option, by_work
from stridewise.support.sizes import Point, usual
from stridewise.targets.target import Target

_SECTOR_BYTES, _LINE_BYTES, _WAVE = 32, 128, 32
# Instructions: to find a thread's place, around each load and each store, and for a result's epilogue
# and each of its shuffles.
_SETUP, _LOAD, _STORE, _FINISH, _SHUFFLE = 60, 4, 6, 3, 4
# A compute unit's clocks: for an instruction, a line of its own cache, and a sector read from or written to
# the shared one.
_ISSUE, _LINE, _READ, _WRITE = 0.25, 1.0, 1.0, 2.0
# A wave's clocks however idle its compute unit is: for a trip to memory, and for an instruction.
_TRIP, _DEPENDENT = 500, 3.0
_UNIT_REGISTERS, _UNIT_THREADS = 64 << 10, 2048


class _Demand(NamedTuple):
    """Of 32 threads."""

    trips: float
    instructions: float
    lines: float
    sectors_read: float
    sectors_written: float
    # For each thread.
    registers: float


def schedule_options(problem: Problem, target: Target) -> list[Option[Patch]]:
    candidates = list(patches(problem))
    demand = _Demand(*np.array([_demand(problem, patch) for patch in candidates]).T)
    sides = np.array([patch.sides for patch in candidates], float)

    splits = [patch.split for patch in candidates]

    def costs(point: Point) -> list[float]:
        counts = np.ceil([max(point(axis.results), 1) for axis in problem.axes] / sides)
        return list(_clocks(demand, counts.prod(1) * splits, target.compute_units))

    results = math.prod(axis.results for axis in problem.axes)
    return by_work(candidates, costs, results, results)


def _clocks(demand: _Demand, threads: np.ndarray, compute_units: int) -> np.ndarray:
    """The busiest compute unit's time, which is a little over the longest of what overlaps there."""
    workgroups = np.ceil(threads / THREADS / compute_units)
    resident = np.minimum(_UNIT_REGISTERS // demand.registers, _UNIT_THREADS) // THREADS
    alone = _TRIP * (demand.trips + 1) + _DEPENDENT * demand.instructions
    queued = (
        _ISSUE * demand.instructions,
        _LINE * demand.lines,
        _READ * demand.sectors_read + _WRITE * demand.sectors_written,
    )
    waiting = alone * np.maximum(workgroups / np.maximum(resident, 1), 1)
    return np.sqrt(waiting**2 + sum((workgroups * THREADS / _WAVE * each) ** 2 for each in queued))


def _demand(problem: Problem, patch: Patch) -> _Demand:
    sides, unrolled, axes = patch.sides, patch.unrolled, problem.axes
    x, weight = input_trip(problem, sides, unrolled), weight_trip(problem, sides, unrolled)
    results, run = math.prod(sides), stored_run(problem, sides)
    trips = math.prod(-(-usual(axis.steps) // taps) for axis, taps in zip(axes, unrolled)) / patch.split
    products = results * math.prod(usual(axis.steps) for axis in axes) / patch.split

    words = -(-x.run * problem.input.itemsize // 4)
    each_trip = x.loads * (_LOAD + words * any(axis.is_padded for axis in axes)) + weight.loads
    each_trip += (x.elements + weight.elements) * (problem.input.itemsize < 4)
    instructions = _SETUP + products + trips * each_trip + results * _FINISH + results // run * _STORE
    instructions += results * _SHUFFLE * math.log2(patch.split)

    wave, workgroup = _spread(problem, patch, _WAVE), _spread(problem, patch, THREADS)
    stride, sharing, size = (
        [usual(getattr(a, name)) for a in axes] for name in ("stride", "sharing", "size")
    )
    moved = [
        (-(-n * side // max(share, side)), max(side // max(share, 1), 1) * step * nbytes)
        for n, side, share, step, nbytes in zip(wave, sides, sharing, stride, problem.input.strides)
    ]
    moved.append((patch.split, unrolled[1] * problem.input.strides[1]) if problem.weight else (1, 0))
    lines = x.loads * _touched(x.run * problem.input.itemsize, moved, _LINE_BYTES)
    if problem.weight:
        moved = [
            (wave[1], sides[1] * problem.weight.strides[0]),
            (patch.split, unrolled[1] * problem.weight.strides[1]),
        ]
        lines += weight.loads * _touched(weight.run * problem.weight.itemsize, moved, _LINE_BYTES)
    reach = [
        min((n * side - 1) // max(share, 1) * step + (usual(axis.taps) - 1) * axis.dilation + 1, whole)
        for n, side, share, step, axis, whole in zip(workgroup, sides, sharing, stride, axes, size)
    ]
    read = _touched(problem.input.itemsize, zip(reach, problem.input.strides), _SECTOR_BYTES)
    moved = [(n, side * nbytes) for n, side, nbytes in zip(wave, sides, problem.result.strides)]
    written = results // run * _touched(run * problem.result.itemsize, moved, _SECTOR_BYTES)
    registers = 24 + results + min(x.loads * words + weight.elements, 96)
    return _Demand(trips, instructions, trips * lines, read * _WAVE / THREADS, written, registers)


def _spread(problem: Problem, patch: Patch, threads: float) -> list[float]:
    """Over how many patches along each axis so many neighbouring threads lie."""
    spread, threads = [1.0] * len(problem.axes), threads / patch.split
    for axis, count, _ in reversed(patch.grid(problem)):
        taken = min(max(usual(count), 1), threads)
        spread[axis] *= taken
        threads /= taken
    return spread


def _touched(nbytes: float, repeats: Iterable[tuple[float, float]], granule: int) -> float:
    """How many granules of memory hold an access, repeated by each (count, distance in bytes)."""
    runs = 1.0
    for count, distance in sorted(repeats, key=lambda repeat: repeat[1]):
        if distance <= max(nbytes, granule):
            nbytes += (count - 1) * distance
        else:
            runs *= count
    return runs * max(math.ceil(nbytes / granule), 1)
