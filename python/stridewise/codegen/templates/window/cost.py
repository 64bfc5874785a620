"""Ranks a window's patches by what they ask of a compute unit: instructions, cache lines, and waiting.

The rates were fitted to timings on an NVIDIA GPU, as docs/kernels.md describes. Other chips borrow them.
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
from stridewise.targets.target import LINE_BYTES, SECTOR_BYTES, Target

_LANES = 32
# Instructions: to find a thread's place, around a load and a store, and for a result and each shuffle of it.
_SETUP, _LOAD, _STORE, _FINISH, _SHUFFLE = 10, 2, 2.4, 1, 1
# A compute unit's clocks: for an instruction, a line of its own cache, a sector from the shared cache, a line
# written there, and a byte of memory.
_ISSUE, _LINE, _READ, _WRITE, _BYTE = 0.29, 1.0, 0.6, 3.7, 0.05
# A wave's clocks however idle its compute unit is: to start, for a trip, a load and an instruction.
_START, _TRIP, _WAIT, _DEPENDENT = 1200, 280, 35, 1.3
_UNIT_REGISTERS, _UNIT_THREADS = 64 << 10, 2048


class _Demand(NamedTuple):
    """Of `_LANES` threads, in clocks."""

    alone: float
    issuing: float
    own_cache: float
    shared_cache: float
    # For each thread.
    registers: float


def schedule_options(problem: Problem, target: Target) -> list[Option[Patch]]:
    candidates = list(patches(problem))
    demand = _Demand(*np.array([_demand(problem, patch) for patch in candidates]).T)
    sides, splits = np.array([each.sides for each in candidates], float), [each.split for each in candidates]
    results = math.prod(axis.results for axis in problem.axes)
    given = math.prod(axis.size for axis in problem.axes)

    def costs(point: Point) -> list[float]:
        counts = np.ceil([max(point(axis.results), 1) for axis in problem.axes] / sides)
        workgroups = np.ceil(counts.prod(1) * splits / THREADS / target.compute_units)
        nbytes = point(given) * problem.input.itemsize + point(results) * problem.result.itemsize
        return list(_clocks(demand, workgroups, nbytes / target.compute_units))

    return by_work(candidates, costs, results, results + given)


def _clocks(demand: _Demand, workgroups: np.ndarray, nbytes: float) -> np.ndarray:
    """The busiest compute unit's time, which is a little over the longest of what overlaps there."""
    resident = np.minimum(_UNIT_REGISTERS / demand.registers, _UNIT_THREADS) / THREADS
    waiting = demand.alone * np.maximum(workgroups / resident, 1)
    queued = workgroups * THREADS / _LANES * np.array([demand.issuing, demand.own_cache, demand.shared_cache])
    return _START + np.sqrt(waiting**2 + (queued**2).sum(0) + (_BYTE * nbytes) ** 2)


def _demand(problem: Problem, patch: Patch) -> _Demand:
    sides, unrolled, axes = patch.sides, patch.unrolled, problem.axes
    x, weight = input_trip(problem, sides, unrolled), weight_trip(problem, sides, unrolled)
    results, run = math.prod(sides), stored_run(problem, sides)
    steps = [-(-usual(axis.steps) // (patch.split if n == 1 else 1)) for n, axis in enumerate(axes)]
    trips = math.prod(-(-count // taps) for count, taps in zip(steps, unrolled))
    # A trip for the taps that are left over is only part of one.
    whole_trips = math.prod(steps) / math.prod(unrolled)

    words = -(-x.run * problem.input.itemsize // 4)
    each_trip = x.loads * (_LOAD + words * any(axis.is_padded for axis in axes)) + weight.loads
    each_trip += (x.elements + weight.elements) * (problem.input.itemsize < 4)
    each_result = math.prod(steps) + _FINISH + _STORE / run + _SHUFFLE * math.log2(patch.split)
    instructions = _SETUP + whole_trips * each_trip + results * each_result

    wave = _spread(problem, patch, _LANES)
    lines = x.loads * _input_lines(problem, patch, wave, x.run)
    if stored := problem.weight:
        moves = [(wave[1], sides[1] * stored.strides[0]), (patch.split, unrolled[1] * stored.strides[1])]
        lines += weight.loads * _touched(weight.run * stored.itemsize, moves, LINE_BYTES)
    moves = [(count, side * nbytes) for count, side, nbytes in zip(wave, sides, problem.result.strides)]
    written = results // run * _touched(run * problem.result.itemsize, moves, LINE_BYTES)
    return _Demand(
        _TRIP * (trips + 1) + _WAIT * whole_trips * (x.loads + weight.loads) + _DEPENDENT * instructions,
        _ISSUE * instructions,
        _LINE * whole_trips * lines,
        _READ * _sectors_read(problem, patch) * _LANES / THREADS + _WRITE * written,
        24 + results + min(0.6 * (x.loads * words + weight.elements), 96),
    )


def _input_lines(problem: Problem, patch: Patch, wave: list[float], run: int) -> float:
    """That one of a wave's loads touches."""
    moves = [(float(patch.split), patch.unrolled[1] * problem.input.strides[1])] if patch.split > 1 else []
    for count, side, axis, nbytes in zip(wave, patch.sides, problem.axes, problem.input.strides):
        sharing = max(usual(axis.sharing), 1)
        step = max(side // sharing, 1) * usual(axis.stride)
        moves.append((math.ceil(count * side / max(sharing, side)), step * nbytes))
    return _touched(run * problem.input.itemsize, moves, LINE_BYTES)


def _sectors_read(problem: Problem, patch: Patch) -> float:
    """By a workgroup, if it reads each just once."""
    reach = []
    for count, side, axis in zip(_spread(problem, patch, THREADS), patch.sides, problem.axes):
        last = (count * side - 1) // max(usual(axis.sharing), 1) * usual(axis.stride)
        reach.append(min(last + (usual(axis.taps) - 1) * axis.dilation + 1, usual(axis.size)))
    return _touched(problem.input.itemsize, zip(reach, problem.input.strides), SECTOR_BYTES)


def _spread(problem: Problem, patch: Patch, threads: float) -> list[float]:
    """Over how many patches along each axis so many neighbouring threads lie."""
    spread, threads = [1.0] * len(problem.axes), threads / patch.split
    for axis, count, _ in reversed(patch.grid(problem)):
        taken = min(max(usual(count), 1), threads)
        spread[axis] *= taken
        threads /= taken
    return spread


def _touched(nbytes: float, moves: Iterable[tuple[float, float]], granule: int) -> float:
    """How many granules of memory hold an access, repeated by each (count, distance in bytes)."""
    runs = 1.0
    for count, distance in sorted(moves, key=lambda move: move[1]):
        if distance <= max(nbytes, granule):
            nbytes += (count - 1) * distance
        else:
            runs *= count
    return runs * max(math.ceil(nbytes / granule), 1)
