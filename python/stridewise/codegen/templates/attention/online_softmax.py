"""The running softmax of an attention."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from mlir import ir
from mlir.dialects import llvm

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.index import Index
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.attention.results import Results
from stridewise.codegen.templates.attention.scores import Scores
from stridewise.codegen.templates.mainloop.multipliers import Multiplier
from stridewise.dialects import module as modules
from stridewise.passes.widen_attention import F16_PEAK_WEIGHT
from stridewise.support import dtypes

_LOG2_E = 1 / math.log(2)
# How many times a weight may double before its row is rescaled.
_HEADROOM = 4
# Beyond this, a rounded multiple of the reference is too far off to subtract in its place.
_LARGEST_MODERATE_SCORE = 256


class Update(NamedTuple):
    state: list[Vec]
    # A vector for each row.
    weights: list[Vec]
    sums: list[Vec]
    # Whether the fragments of earlier weights times V are now on another scale, and what corrects them.
    has_moved: Vec
    rescale: Callable[[list[Vec]], list[Vec]]


class OnlineSoftmax:
    """One lane's view of a strip of queries.

    Its state is each row's reference, then each row's sum, then whether each row has seen a key. The
    reference is a score near the row's peak. It moves only when a weight would grow too large, which is rare.
    """

    def __init__(self, problem: AttentionProblem, scoring: Multiplier, scores: Scores) -> None:
        self._problem, self._fused, self._scoring, self._scores = problem, problem.fused, scoring, scores
        self._rows = scores.rows
        # Where subnormal weights are flushed, all the normal ones are needed. A piece gives its true peak.
        self._headroom = 0 if problem.instruction.flushing or problem.op.pieces else _HEADROOM
        # The logarithm of the reference's weight. The sum grows with the weights, so the result is the same.
        self._doublings = math.log2(F16_PEAK_WEIGHT if problem.operand == "f16" else 1) - self._headroom

    def start(self) -> list[Vec]:
        starts = (-math.inf, dtypes.F32), (0, dtypes.F32), (False, dtypes.BOOL)
        return [Vec.constant(*start) for start in starts for _ in self._rows]

    def update(self, state: list[Vec], products: list[Vec], step: Index) -> Update:
        """Takes in fragments of Q Kᵀ, while the product that `rescale` must correct may still be running."""
        builder, (olds, old_sums, seen) = self._fused.builder, self._parts(state)
        rows, unit, seen = self._scores.of(products, step, seen)
        peaks = [self._across_row(row.fold(_larger), _larger) * unit for row in rows]
        moves, references, shifts = self._moved(olds, peaks)

        def subtracted() -> list[Vec]:
            differences = [row * unit - shift for row, shift in zip(rows, shifts)]
            return [Vec.constant(1, dtypes.F32), *differences, *[Vec.constant(0, dtypes.F32)] * len(rows)]

        is_large = _any(list(map(_is_large, shifts)))
        factor, *terms = builder.rarely(is_large, [unit, *rows, *shifts], subtracted)
        weights = [self._weights(row, factor, shift) for row, shift in zip(terms, terms[len(rows) :])]
        decays = self._decays(olds, shifts)
        sums = [old * decay + row.fold(Vec.__add__) for old, decay, row in zip(old_sums, decays, weights)]
        rescale = functools.partial(self._rescaled, decays)
        return Update(references + sums + seen, weights, sums, _any(moves), rescale)

    def advance(
        self, state: list[Vec], products: list[Vec], step: Index, mixed: list[Vec]
    ) -> tuple[list[Vec], list[Vec], list[Vec]]:
        """As `update`, given finished fragments of weights times V. Gives the weights, those, and the state.

        Each lane looks only at its own scores. Shuffles and rescaling wait until one finds a score too high.
        """
        builder, (olds, sums, seen) = self._fused.builder, self._parts(state)
        rows, unit, seen = self._scores.of(products, step, seen, expects_plain=True)
        peaks, count = list(map(_peak, rows)), len(rows)

        def moved() -> list[Vec]:
            _, references, shifts = self._moved(olds, [self._across_row(x, _larger) * unit for x in peaks])
            decays, are_large = self._decays(olds, shifts), list(map(_is_large, shifts))

            def subtracted() -> list[Vec]:
                differences = [(row * unit - shift) * (1 / unit) for row, shift in zip(rows, shifts)]
                return list(map(where, are_large, differences, rows))

            return [
                *builder.rarely_by_element(builder.in_any_lane(_any(are_large)), rows, subtracted),
                *(where(large, 0, shift) for large, shift in zip(are_large, shifts)),
                *references,
                *(total * decay for total, decay in zip(sums, decays)),
                *self._rescaled(decays, mixed),
            ]

        # A row that has no reference yet has -inf, which is large.
        excesses = (peak.intrinsic("fma", unit, -old) for peak, old in zip(peaks, olds))
        is_due = _any([x > self._headroom / _LOG2_E for x in excesses] + list(map(_is_large, olds)))
        found = builder.rarely_by_element(
            builder.in_any_lane(is_due), [*rows, *olds, *olds, *sums, *mixed], moved
        )
        rows, shifts, references, sums = self._parts(found[: 4 * count])
        weights = [self._weights(row, unit, shift) for row, shift in zip(rows, shifts)]
        sums = [total + _sum(row) for total, row in zip(sums, weights)]
        return weights, found[4 * count :], references + sums + seen

    def store(self, state: list[Vec], results: Results, mixed: list[Vec]) -> None:
        """Normalises fragments of weights times V, unless they are a piece's, and stores them."""
        op, (references, sums, seen) = self._problem.op, self._parts(state)
        totals, unit = [self._across_row(part, Vec.__add__) for part in sums], 2**-self._doublings
        seen = [self._across_row(x, operator.or_) for x in seen]
        counts = [self._scores.sees_a_key(row, x) for row, x in zip(self._rows, seen)]
        if op.pieces:
            results.store_columns([x * unit for x in mixed])
            for number, values in enumerate([references, [x * unit for x in totals], counts]):
                results.store_for_each_row(number, [x.to(dtypes.F32) for x in values])
            return
        counts = [count & (total > 0) for count, total in zip(counts, totals)] if op.nan_to_zero else counts
        # Only a row of -inf has no weight: any other has its reference's, or NaN.
        scales = [where(x.equals(0), 0, 1 / x) if op.masked_to_zero else 1 / x for x in totals]
        fragments = zip(mixed, self._by_fragment(scales, len(mixed)), self._by_fragment(counts, len(mixed)))
        results.store_columns([where(counted, x * scale, 0) for x, scale, counted in fragments])
        if op.log_sum_exp:
            logarithms = [mathlib.log(total * unit) + x for total, x in zip(totals, references)]
            results.store_for_each_row(
                0, [where(count, x, -math.inf) for count, x in zip(counts, logarithms)]
            )

    def weigher(self, state: list[Vec]) -> Callable[[list[Vec], Index], list[Vec]]:
        """Given the final state: from a step's fragments of Q Kᵀ to what the op makes of their weights."""
        op, fused, (references, sums, seen) = self._problem.op, self._fused, self._parts(state)
        shifts = [where(reference > -math.inf, reference, 0) for reference in references]
        totals = [self._across_row(part, Vec.__add__) for part in sums]
        counts = [
            self._scores.sees_a_key(row, self._across_row(x, operator.or_))
            for row, x in zip(self._rows, seen)
        ]
        if op.nan_to_zero or op.masked_to_zero:
            counts = [count & (x > 0 if op.nan_to_zero else x.differs(0)) for count, x in zip(counts, totals)]
        zero, one = (Vec.constant(x, dtypes.F32) for x in (0, 1))

        def weighed(row: Vec, shift: Vec, scale: Vec, counted: Vec) -> Vec:
            weights = where(counted, self._weights(row - shift, one, zero) * scale, 0)
            with fused.builder.forgetting():
                fused.assume(op.weight_function.arguments[0], (), weights)
                return fused.value_at(modules.returned(op.weight_function)[0], (), row.width).spread(
                    row.width
                )

        def weigh(products: list[Vec], step: Index) -> list[Vec]:
            rows, unit, _ = self._scores.of(products, step, seen)
            return list(map(weighed, (row * unit for row in rows), shifts, scales, counts))

        scales = [1 / total for total in totals]
        return weigh

    def _moved(self, olds: list[Vec], peaks: list[Vec]) -> tuple[list[Vec], list[Vec], list[Vec]]:
        """For each row: whether its reference moves, its new one, and what to subtract from its scores."""
        moves = [peak > old + self._headroom / _LOG2_E for peak, old in zip(peaks, olds)]
        references = [where(moved, peak, old) for moved, peak, old in zip(moves, peaks, olds)]
        # While every score so far is -inf, the weights are zero and not NaN.
        return moves, references, [where(reference > -math.inf, reference, 0) for reference in references]

    def _weights(self, row: Vec, factor: Vec, shift: Vec) -> Vec:
        """Of the scores row × factor - shift."""
        exponents = row.intrinsic("fma", factor * _LOG2_E, shift.intrinsic("fma", -_LOG2_E, self._doublings))
        return self._exp2(exponents)

    def _decays(self, olds: list[Vec], shifts: list[Vec]) -> list[Vec]:
        return [self._exp2((old - shift) * _LOG2_E) for old, shift in zip(olds, shifts)]

    def _rescaled(self, decays: list[Vec], mixed: list[Vec]) -> list[Vec]:
        return [x * decay for x, decay in zip(mixed, self._by_fragment(decays, len(mixed)))]

    def _parts(self, state: list[Vec]) -> list[list[Vec]]:
        return [state[start : start + len(self._rows)] for start in range(0, len(state), len(self._rows))]

    def _exp2(self, x: Vec) -> Vec:
        """A weight too small to be a normal f32 may as well be zero."""
        name = self._fused.builder.target.backend.flushing_exp2
        return Vec.join([x[n].intrinsic(name) for n in range(x.width)])

    def _by_fragment(self, values: list[Vec], fragments: int) -> list[Vec]:
        """A value for each row, laid out like each of so many fragments."""
        instruction, tops = self._scoring.instruction, self._scoring.tops
        of_row, runs = dict(zip(self._rows, values)), instruction.results(self._scoring.lane)
        strips = [Vec.join([of_row[top + row].spread(instruction.run) for row, _ in runs]) for top in tops]
        return [strip for strip in strips for _ in range(fragments // len(tops))]

    def _across_row(self, value: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        builder, results = self._fused.builder, self._scoring.instruction.results
        for bit in range(builder.target.wave_size.bit_length() - 1):
            if [row for row, _ in results(1 << bit)] == [row for row, _ in results(0)]:
                value = combine(value, builder.shuffle_xor(value, 1 << bit))
        return value


def _any(conditions: list[Vec]) -> Vec:
    return functools.reduce(operator.or_, conditions)


def _is_large(reference: Vec) -> Vec:
    return abs(reference) > _LARGEST_MODERATE_SCORE


def _sum(row: Vec) -> Vec:
    """Two at a time, which is one instruction on CDNA."""
    pairs = [row.part(start, 2) for start in range(0, row.width, 2)]
    return functools.reduce(Vec.__add__, pairs).fold(Vec.__add__)


def _peak(row: Vec) -> Vec:
    """Any number if the row holds a NaN, which still reaches the row's sum through its weight.

    Otherwise LLVM spends an instruction on quieting each score. In a chain, it takes two with each maximum.
    """
    no_nans = ir.Attribute.parse("#llvm.fastmath<nnan>")
    scores = [row[n].value for n in range(row.width)]
    peak = functools.reduce(functools.partial(llvm.intr_maxnum, fastmath_flags=no_nans), scores)
    return Vec(llvm.freeze(peak), dtypes.F32)


def _larger(a: Vec, b: Vec) -> Vec:
    """It may skip a NaN, which still reaches the row's sum through its weight."""
    return a.intrinsic("maxnum", b)
