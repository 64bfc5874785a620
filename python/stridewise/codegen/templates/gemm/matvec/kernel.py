"""A workgroup takes a few columns, and its waves divide K.

A wave keeps a few steps of weights in flight, and loads each again for the next trip as soon as it has used
it. The first trip's loads come before anything that waits for an earlier kernel.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mlir.dialects import arith

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Mask, unflatten
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.matvec.activations import Activations, StagedActivations
from stridewise.codegen.templates.gemm.matvec.multipliers import Loaded, Result
from stridewise.codegen.templates.gemm.matvec.norm import Norm
from stridewise.codegen.templates.gemm.matvec.schedule import Matvec, VectorProduct
from stridewise.codegen.templates.gemm.matvec.sweep import Sweep
from stridewise.codegen.templates.gemm.matvec.weights import Pending
from stridewise.support import dtypes


class _Step(NamedTuple):
    """The registers of a step in flight: for each column, or row, and each of the lane's vectors."""

    weights: list[list[Vec]]
    activations: list[list[Vec]]

    def registers(self) -> list[Vec]:
        return [x for loaded in (*self.weights, *self.activations) for x in loaded]

    def refilled(self, registers: Iterator[Vec]) -> "_Step":
        return _Step(*([[next(registers) for _ in loaded] for loaded in part] for part in self))


def emit_matvec(fused: FusedFunction, product: VectorProduct, schedule: Matvec) -> None:
    builder, target, problem, weights = fused.builder, fused.builder.target, product.problem, product.weights
    multiplier, vectors, trips = (
        product.multiplier(schedule),
        product.vectors(schedule),
        product.trips(schedule),
    )
    counts = problem.blocks(schedule.rows, schedule.columns)
    (batch, down, across), thread = builder.launch_tiles(counts, schedule.waves * target.wave_size)
    top, leftmost = down * schedule.rows, across * schedule.columns
    wave_column, part, lane = unflatten(thread, (schedule.column_waves, schedule.slices, target.wave_size))
    wave_left = wave_column * multiplier.columns
    rows, columns, own_vectors = multiplier.places(lane)
    rows = [_at_most(builder, row, schedule.rows) for row in rows]
    columns = [_at_most(builder, leftmost + wave_left + x, problem.right.rows) for x in columns]
    norm = (
        Norm(fused, problem.left, batch, [top + n for n in range(schedule.rows)])
        if product.has_norm
        else None
    )
    kind = StagedActivations if schedule.staged else Activations
    activations = kind(fused, problem.left, multiplier.form, batch, top, norm)

    def along_k(trip: Index, step: int) -> list[Index]:
        first = ((trip * schedule.slices + part) * schedule.unrolled + step) * multiplier.vectors_deep
        return [first + vector + vectors.start for vector in own_vectors]

    def issue_weights(trip: Index, step: int) -> list[Pending]:
        return [weights.issue(batch, *at) for at in itertools.product(columns, along_k(trip, step))]

    def issue_activations(trip: Index, step: int) -> list[Pending]:
        return [activations.issue(*at) for at in itertools.product(rows, along_k(trip, step))]

    def multiply(trip: Index, step: int, loaded: _Step, sums: list[Vec]) -> list[Vec]:
        own, (of_columns, of_rows) = along_k(trip, step), map(iter, loaded)

        def unpacked(registers: list[Vec], column: Index, vector: Index) -> Loaded:
            return list(weights.runs(registers, batch, column, vector)) if weights.codes else registers[0]

        lefts = [[unpacked(next(of_columns), column, vector) for vector in own] for column in columns]
        rights = [[activations.operand(next(of_rows), row, vector) for vector in own] for row in rows]
        return multiplier.multiply(lefts, rights, sums)

    steps = range(schedule.unrolled)
    ks = range(vectors.start * weights.width, vectors.stop * weights.width)
    sweep = Sweep.of(builder, ks, multiplier.form.chunk, schedule.rows)
    first_weights = [issue_weights(ZERO, step) for step in steps]
    if norm:
        norm.preload(sweep)
    target.backend.scheduling_barrier()
    builder.await_earlier_kernels()
    schedule.partials.preload(fused, problem, (batch, top, leftmost))
    if norm:
        norm.measure(sweep)
    if isinstance(activations, StagedActivations):
        activations.stage(schedule.rows, vectors, sweep)
    first_activations = [issue_activations(ZERO, step) for step in steps]
    target.backend.scheduling_barrier()
    first = list(map(_awaited, first_weights, first_activations))

    def run_trip(number: Index, carried: list[Vec], reloads: bool) -> list[Vec]:
        registers = iter(carried)
        in_flight = [each.refilled(registers) for each in first]
        sums, later = list(registers), []
        for step in steps:
            sums = multiply(number, step, in_flight[step], sums)
            target.backend.keep_order()
            if reloads:
                later.append((issue_weights(number + 1, step), issue_activations(number + 1, step)))
                target.backend.scheduling_barrier()
        return [*(x for pending in later for x in _awaited(*pending).registers()), *sums]

    start = [*(x for each in first for x in each.registers()), *multiplier.start()]
    carried = builder.loop(trips - 1, start, functools.partial(run_trip, reloads=True))
    sums = run_trip(ZERO + trips - 1, carried, reloads=False)

    memory = Memory.shared(builder, dtypes.F32, schedule.partials.size)
    by_mask: dict[Mask, list[Result]] = {}
    for result in multiplier.results(builder, lane, sums):
        by_mask.setdefault(result[3], []).append(result)
    for mask, results in by_mask.items():
        with builder.only_where(mask):
            schedule.partials.write(memory, part, ((ZERO + r, wave_left + c, x) for r, c, x, _ in results))
    schedule.partials.store_sum(fused, memory, problem, (batch, top, leftmost))


def _awaited(*parts: list[Pending]) -> _Step:
    return _Step(*([finish() for finish in part] for part in parts))


def _at_most(builder: KernelBuilder, index: Index, size: int) -> Index:
    """Past the edge, the last one is computed again. Loads then need no check in the loop."""
    if index.high < size:
        return index
    return builder.variable(builder.emit(index).combine(arith.MinUIOp, size - 1), size)
