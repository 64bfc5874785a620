"""Ranks the schedules of a matrix-vector product. Times are estimates, in nanoseconds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from stridewise.codegen.templates.gemm import limits
from stridewise.codegen.templates.gemm.cost import Schedule, rates_of
from stridewise.codegen.templates.gemm.matvec.schedule import MOST_ROWS, Matvec, VectorProduct
from stridewise.codegen.templates.gemm.matvec.sweep import division
from stridewise.codegen.variants import Option
from stridewise.support.sizes import is_fixed, usual
from stridewise.targets.target import Target

# A trip to memory while it is busy, one to the L2 cache, and what a workgroup takes to start and to end.
_TRIP, _CACHED_TRIP, _START = 1200, 300, 600
# Bytes of the memory's bandwidth for each compute unit, where the chip's record does not give it.
_BANDWIDTH_OF_A_UNIT = 23
# A thread's instructions: at either end, for a load, for a shuffle, and for each activation.
_FIXED, _FOR_A_LOAD, _FOR_A_SHUFFLE, _FOR_STAGING, _FOR_A_NORM = 50, 2, 4, 1, 3
_CLOCKS_ALONE, _SPARE_REGISTERS = 3, 16
# What is left of the cost of a byte that the compute unit has read before.
_REREADING = 0.3
# On matrix cores, a wave's load takes a short run from each of many columns.
_SHORT_RUNS = 1.15
_SMALLEST_FLOAT_WEIGHT, _SHORTEST_FLOAT_SUM = 1 << 20, 512
# So that tuning also tries the other templates.
_AHEAD_OF_THE_OTHERS = 4


def with_matvec(product: VectorProduct, others: Callable[[], list[Option[Schedule]]]) -> list[Option[Any]]:
    """A product's options, given those of the other templates."""
    rows, weights = product.problem.left.rows, product.weights
    if product.has_norm or (weights.codes and is_fixed(rows)):
        return [Option(_ranked(product))]
    if weights.codes:
        return [Option(_ranked(product), (rows <= MOST_ROWS,)), *others()]
    # The others have been timed, and do as well with a small weight, or with rows to fill a matrix.
    depth = weights.factor.depth
    is_large = depth >= _SHORTEST_FLOAT_SUM and weights.factor.rows * depth >= _SMALLEST_FLOAT_WEIGHT
    if rows != 1 or not is_large or not is_fixed(product.problem.batch):
        return others()
    own, ((rest, _),) = _ranked(product), others()
    return [Option([*own[:_AHEAD_OF_THE_OTHERS], *rest, *own[_AHEAD_OF_THE_OTHERS:]])]


def _ranked(product: VectorProduct) -> list[Matvec]:
    target = product.weights.fused.builder.target
    return sorted(dict.fromkeys(product.schedules()), key=lambda each: _time(product, each, target))


class _Workgroup(NamedTuple):
    """What one has to do, and what it takes of its compute unit."""

    # A thread's instructions: before the first trip, in all trips, and after the last.
    preparing: float
    multiplying: float
    finishing: float
    # How often it waits for the activations before the first trip.
    waits: int
    # Of weights, of activations, and of all its lanes' reads of those.
    weight_bytes: int
    row_bytes: int
    read_bytes: int
    registers: int


def _time(product: VectorProduct, schedule: Matvec, target: Target) -> float:
    problem, group, rates = product.problem, _workgroup(product, schedule, target), rates_of(target)
    rows = problem.left.rows if is_fixed(problem.left.rows) else MOST_ROWS // 2
    tiles = max(usual(problem.batch), 1) * -(-problem.right.rows // schedule.columns)
    count, trips = tiles * -(-rows // schedule.rows), product.trips(schedule)
    per_unit = -(-count // target.compute_units)
    shared_bytes = product.shared_bytes(schedule)
    resident = min(
        limits.resident_workgroups(schedule.waves, group.registers, shared_bytes, target), per_unit
    )
    memory = tiles * group.weight_bytes / (target.bandwidth or _BANDWIDTH_OF_A_UNIT * target.compute_units)
    memory *= 1 if schedule.lanes else _SHORT_RUNS

    def issuing(instructions: float, workgroups: float) -> float:
        """A wave on its own waits for each result, and several wait for each other."""
        queued = workgroups * schedule.waves * target.wave_size / rates.lanes
        return instructions * math.hypot(_CLOCKS_ALONE, queued) / rates.gigahertz

    instructions = group.preparing + group.multiplying + group.finishing
    alone = _START + group.waits * _CACHED_TRIP + trips * _TRIP + issuing(instructions, 0)
    cached = per_unit * group.weight_bytes + group.row_bytes
    cached += _REREADING * per_unit * (group.row_bytes if schedule.staged else group.read_bytes)
    side_by_side = (
        memory,
        issuing(instructions, per_unit),
        cached / rates.cache_reads / rates.gigahertz,
        schedule.staged * per_unit * group.read_bytes / rates.shared_reads / rates.gigahertz,
        (per_unit / resident + math.ceil(per_unit / resident)) / 2 * alone,
    )
    # Memory is idle at the start, once the first loads have come, and while the last are multiplied.
    head = _START + group.waits * _CACHED_TRIP + issuing(group.preparing, resident)
    turns = trips * per_unit / resident
    first_loads = memory / turns
    tail = issuing(group.multiplying / trips + group.finishing, max(resident / math.sqrt(turns), 1))
    return limits.overlapped(side_by_side, 3) + head**2 / (head + first_loads) + tail


def _workgroup(product: VectorProduct, schedule: Matvec, target: Target) -> _Workgroup:
    weights, multiplier = product.weights, product.multiplier(schedule)
    (rows, columns, own_vectors), form = multiplier.share, multiplier.form
    threads, vectors = schedule.waves * target.wave_size, len(product.vectors(schedule))
    taken, itemsize = product.trips(schedule) * schedule.unrolled * own_vectors, weights.operand.itemsize

    loads = columns * (1 + weights.narrow_loads) + rows * weights.width / form.piece
    each = columns * weights.width * multiplier.instructions + _FOR_A_LOAD * loads
    for_an_element = form.is_paired / 2 + form.has_sums + product.has_norm * _FOR_A_NORM
    each += 0 if schedule.staged else rows * weights.width * for_an_element
    shuffles = multiplier.sum_registers * max(schedule.lanes.bit_length() - 1, 1)

    sweeps, unrolled = division(vectors * weights.width, form.chunk, threads, schedule.rows)
    elements, passes = schedule.rows * unrolled * form.chunk, schedule.staged + product.has_norm
    preparing = (
        sweeps
        * elements
        * (schedule.staged * (_FOR_STAGING + for_an_element) + product.has_norm * _FOR_A_NORM)
    )
    held = bool(passes) * elements * (1 + product.has_norm) * itemsize // 4
    working = (
        multiplier.sum_registers + (rows + bool(weights.codes) * columns / 4) * weights.width * itemsize // 4
    )
    in_flight = schedule.unrolled * product.loading_registers(multiplier, schedule.staged)
    return _Workgroup(
        preparing + _FIXED * (1 + product.has_norm * schedule.rows),
        taken * each,
        _FIXED + _FOR_A_SHUFFLE * shuffles + 2 * schedule.slices,
        max(sweeps * passes, 1),
        schedule.columns * vectors * (weights.vector_bytes + 2 * weights.narrow_loads),
        schedule.rows * vectors * weights.width * itemsize,
        threads * taken * rows * weights.width * itemsize,
        in_flight + max(held, int(working)) + _SPARE_REGISTERS,
    )
