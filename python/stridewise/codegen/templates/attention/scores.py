"""From elements of Q Kᵀ to scores: the score function, and then the window and the length of the keys."""

import functools
import math
import operator
from typing import Any

from stridewise.codegen.emit.index import ZERO, Index, within
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.dialects import module as modules
from stridewise.support import dtypes


class RowScores:
    """For one query. Its bounds are worked out here, ahead of the main loop."""

    def __init__(self, problem: AttentionProblem, batch: Index, row: Index) -> None:
        self._problem, self._batch, self._row = problem, batch, row
        op, fused = problem.op, problem.fused
        self._score, *self._visible = modules.returned(op.score_function)
        self._length = self._keys = fused.builder.size(problem.k.rows, dtypes.I32)
        if op.lengths is not None:
            self._length = fused.value_at(op.lengths, problem.index(op.lengths, batch, row, ZERO))
        query, window = fused.builder.emit(row if problem.queries != 1 else ZERO), op.window_of_keys
        if window.first_position is not None:
            window = window._replace(first_position=fused.builder.size(window.first_position, dtypes.I32))  # type: ignore[arg-type]
        queries: Any = fused.builder.size(problem.queries, dtypes.I32)
        self._first, self._end = window.around(query.to(dtypes.I32), queries, self._length)

    def of(self, products: Vec, key: Index, seen: Vec) -> tuple[Vec, Vec]:
        """The scores of a run of keys, and whether the score function has let the row see a key by now."""
        problem, op, fused, width = self._problem, self._problem.op, self._problem.fused, products.width
        position, exists = fused.builder.emit(key, width).to(dtypes.I32), within(key, problem.k.rows)
        in_window = [] if self._first is None else [position >= self._first]
        in_window += [] if self._end is None else [position < self._end]
        in_length = [] if op.lengths is None else [position < self._length]
        with fused.builder.forgetting():
            elements = [
                fused.value_at(x, problem.index(x, self._batch, self._row, key), width)
                for x in op.score_operands
            ]
            for argument, known in zip(op.score_function.arguments, [products, *elements], strict=True):
                fused.assume(argument, (), known)
            if op.additive and in_window:
                hiding = where(_all(in_window), Vec.constant(0, dtypes.F32), -math.inf)
                scores, kept = fused.plus(self._score, hiding, width), in_length
            else:
                scores, kept = fused.value_at(self._score, (), width).widened(), in_window + in_length
            for visible in self._visible:
                shown = _all([fused.value_at(visible, (), width), *in_window, *in_length])
                seen |= fused.select(exists, shown, False, width).fold(operator.or_)
        scores = where(_all(kept), scores, -math.inf) if kept else scores
        return fused.select(exists, scores, -math.inf, width).spread(width), seen

    def sees_a_key(self, seen: Vec) -> Vec:
        """`seen` is what `of` gave last, from all the row's lanes."""
        if self._visible:
            return seen
        starts, ends = (
            [Vec.constant(0, dtypes.I32), self._first],
            [self._keys, self._length, self._end],
        )
        return _all(
            [start < end for start in starts for end in ends if start is not None and end is not None]
        )


def _all(conditions: list[Vec]) -> Vec:
    return functools.reduce(operator.and_, conditions)
