"""Ranks the schedules of a matrix-vector product. Times are in nanoseconds, and none was fitted to timings."""

from collections.abc import Callable
from typing import Any

from stridewise.codegen.templates.gemm import limits
from stridewise.codegen.templates.gemm.cost import Schedule, rates_of
from stridewise.codegen.templates.matvec.schedule import MOST_ROWS, Matvec, VectorProduct
from stridewise.codegen.variants import Option
from stridewise.support.sizes import is_fixed, usual
from stridewise.targets.target import Rates, Target

# A trip to memory while it is busy, one to the L2 cache, and what a workgroup takes to start and to end.
_TRIP, _CACHED_TRIP, _START = 800, 300, 600
# Bytes of the memory's bandwidth for each compute unit, where the chip's record does not give it.
_BANDWIDTH_OF_A_UNIT = 23
# A thread's instructions: whatever it does, for each load, and for an activation that is staged or normalised.
_FIXED, _FOR_A_LOAD, _FOR_STAGING, _FOR_A_NORM = 100, 2, 1.5, 6
_SPARE_REGISTERS = 40
# What is left of the cost of a byte that the compute unit has read before.
_REREADING = 0.3
_SMALLEST_FLOAT_WEIGHT = 1 << 20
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
    size = weights.factor.rows * weights.factor.depth
    if rows != 1 or size < _SMALLEST_FLOAT_WEIGHT or not is_fixed(product.problem.batch):
        return others()
    own, ((rest, _),) = _ranked(product), others()
    return [Option([*own[:_AHEAD_OF_THE_OTHERS], *rest, *own[_AHEAD_OF_THE_OTHERS:]])]


def _ranked(product: VectorProduct) -> list[Matvec]:
    target = product.weights.fused.builder.target
    schedules = dict.fromkeys(product.schedules())
    return sorted(schedules, key=lambda each: _time(product, each, target, rates_of(target)))


def _time(product: VectorProduct, schedule: Matvec, target: Target, rates: Rates) -> float:
    problem, weights, multiplier = product.problem, product.weights, product.multiplier(schedule)
    rows = problem.left.rows if is_fixed(problem.left.rows) else MOST_ROWS // 2
    tiles = max(usual(problem.batch), 1) * -(-problem.right.rows // schedule.columns)
    per_unit = -(-tiles * -(-rows // schedule.rows) // target.compute_units)
    vectors, trips = len(product.vectors(schedule)), product.trips(schedule)
    weight_bytes = schedule.columns * vectors * (weights.vector_bytes + 2 * weights.narrow_loads)
    bandwidth = target.bandwidth or _BANDWIDTH_OF_A_UNIT * target.compute_units

    elements = schedule.rows * vectors * weights.width
    row_bytes = elements * weights.operand.itemsize
    own_rows, own_columns, own_vectors = multiplier.share
    lane_vectors = schedule.waves * target.wave_size * trips * schedule.unrolled * own_vectors
    lane_bytes = lane_vectors * own_rows * weights.width * weights.operand.itemsize
    cached = weight_bytes + row_bytes * (1 + (per_unit - 1) * _REREADING) / per_unit
    cached += 0 if schedule.staged else lane_bytes * _REREADING
    shared = schedule.staged * (row_bytes + lane_bytes)

    registers = schedule.unrolled * product.loading_registers(multiplier, schedule.staged)
    registers += multiplier.sum_registers + _SPARE_REGISTERS
    resident = limits.resident_workgroups(schedule.waves, registers, product.shared_bytes(schedule), target)
    alone = _START + trips * _TRIP + _CACHED_TRIP * (schedule.staged + product.has_norm) / 2
    issuing = _instructions(product, schedule, target, lane_vectors, elements) / rates.lanes / rates.gigahertz
    side_by_side = (
        tiles * weight_bytes / bandwidth,
        per_unit * issuing,
        per_unit * cached / rates.cache_reads / rates.gigahertz,
        per_unit * shared / rates.shared_reads / rates.gigahertz,
        max(per_unit / resident, 1) * (alone + issuing),
    )
    # Nothing is left to load while the last workgroups multiply for the last time.
    return limits.overlapped(side_by_side, 3) + issuing / trips * min(resident, per_unit) ** 0.5


def _instructions(
    product: VectorProduct, schedule: Matvec, target: Target, lane_vectors: int, elements: int
) -> float:
    """Of all a workgroup's lanes, which take so many vectors of each of their columns."""
    weights, multiplier = product.weights, product.multiplier(schedule)
    (rows, columns, _), form = multiplier.share, multiplier.form
    loads = columns * (1 + weights.narrow_loads) + rows * weights.width / form.piece
    each = columns * weights.width * multiplier.instructions + _FOR_A_LOAD * loads
    if not schedule.staged:
        each += (
            rows * weights.width * (form.is_paired / 2 + 2 * form.has_sums + product.has_norm * _FOR_A_NORM)
        )
    shuffles = multiplier.sum_registers * max(schedule.lanes.bit_length() - 1, 1)
    fixed = _FIXED * (1 + product.has_norm * schedule.rows / 2) + 3 * shuffles
    preparing = schedule.staged * (_FOR_STAGING + 2 * form.has_sums) + product.has_norm * _FOR_A_NORM
    return lane_vectors * each + schedule.waves * target.wave_size * fixed + elements * preparing
