"""A norm in front of a product. Each workgroup takes its statistics for itself, while its weights load."""

import functools
import operator
from collections.abc import Callable, Sequence

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, as_index, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.matvec.codes import Part
from stridewise.codegen.templates.gemm.matvec.sweep import Sweep
from stridewise.codegen.templates.mainloop.tiles import Factor
from stridewise.dialects import ops
from stridewise.dialects.op import Op, View
from stridewise.support import dtypes


class Norm:
    def __init__(self, fused: FusedFunction, factor: Factor, batch: Index, rows: Sequence[Index]) -> None:
        self._fused, self._factor, self._batch, self._rows = fused, factor, batch, rows
        found = _norm_behind(Part(factor.value))
        assert found
        self._op, self._input = found.value.owner, Part(found.value.owner.input, found.path)
        self._means: list[Vec] = []
        self._scales: list[Vec] = []

    def preload(self, sweep: Sweep) -> None:
        """The scale and the bias would otherwise be fetched only once the statistics are known."""
        if sweep.trips == 1:
            self._fused.anchor_values[self._op.result] = lambda *_: Vec.constant(0, dtypes.F32)
            with self._fused.rehearsing():
                for row in self._rows:
                    for k in sweep.chunks(as_index(0)):
                        self._fused.value_at(self._factor.value, self._index(row, k), sweep.width)

    def measure(self, sweep: Sweep) -> None:
        if self._op.centered:
            self._means = self._averages(sweep, lambda x: x)
        variances = self._averages(sweep, lambda x: x * x)
        self._scales = [1 / mathlib.sqrt(variance + self._op.epsilon) for variance in variances]

    def select(self, number: int) -> None:
        """What is read of the norm from now on lies in this one of the rows."""
        self._fused.anchor_values[self._op.result] = lambda index, width: (
            self._deviation(number, index, width) * self._scales[number]
        )

    def _deviation(self, number: int, index: Indices, width: int) -> Vec:
        x = self._fused.value_at(self._op.input, index, width).widened()
        return x - self._means[number] if self._means else x

    def _averages(self, sweep: Sweep, term: Callable[[Vec], Vec]) -> list[Vec]:
        """For each row, of something of its deviations."""
        fused, depth, width = self._fused, self._factor.depth, sweep.width

        def add(trip: Index, totals: list[Vec]) -> list[Vec]:
            for k in sweep.chunks(trip):
                for n, row in enumerate(self._rows):
                    x = term(self._deviation(n, self._input.at(self._index(row, k)), width))
                    inside = within(k, depth)
                    if any(bound.varies for bound in inside):
                        x, inside = fused.select(inside, x, 0, width), ()
                    totals[n] += fused.select(inside, x.spread(width).fold(operator.add), 0, 1)
            return totals

        totals = fused.builder.loop(sweep.trips, [Vec.constant(0, dtypes.F32)] * len(self._rows), add)
        return [total * (1 / depth) for total in _over_the_workgroup(fused.builder, totals)]

    def _index(self, row: Index, k: Index) -> Indices:
        return self._factor.locate(self._batch, row, k)[0]


def _norm_behind(part: Part) -> Part | None:
    op = part.value.owner
    if isinstance(op, ops.Layernorm):
        return part
    path = (*part.path, op) if isinstance(op, View) else part.path
    operands = op.operands if isinstance(op, Op) else ()
    return next(filter(None, (_norm_behind(Part(x, path)) for x in operands)), None)


def _over_the_workgroup(builder: KernelBuilder, totals: list[Vec]) -> list[Vec]:
    """Every thread gets the sums."""
    wave_size = builder.target.wave_size
    for bit in range(wave_size.bit_length() - 1):
        totals = [x + builder.shuffle_xor(x, 1 << bit) for x in totals]
    if (waves := builder.threads // wave_size) == 1:
        return totals
    memory = Memory.shared(builder, dtypes.F32, len(totals) * waves)
    with builder.only_where(within(builder.thread % wave_size, 1)):
        for n, total in enumerate(totals):
            memory.store(builder.thread // wave_size + n * waves, total)
    builder.barrier()
    return [
        functools.reduce(operator.add, (memory.load(as_index(n * waves + wave)) for wave in range(waves)))
        for n in range(len(totals))
    ]
