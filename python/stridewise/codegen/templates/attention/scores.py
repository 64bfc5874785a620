"""From elements of Q Kᵀ to scores: the score function, and then the window and the length of the keys."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from stridewise.codegen.emit.index import Index, within
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.templates.attention.key_range import KeyTiles, Limits
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.mainloop.multipliers import Multiplier
from stridewise.dialects import module as modules
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes


class TileScores(NamedTuple):
    # A vector for each of a lane's rows. The scores are these times `unit`, which is positive.
    rows: list[Vec]
    unit: Vec
    # For each row, whether the score function has let it see a key by now.
    seen: list[Vec]


class Scores:
    """One lane's, which come in runs of `run` keys. Its rows' limits are worked out ahead of the loop."""

    def __init__(
        self,
        problem: AttentionProblem,
        scoring: Multiplier,
        run: int,
        tiles: KeyTiles,
        batch: Index,
        first_row: Index,
    ) -> None:
        self._problem, self._scoring, self._run, self._tiles = problem, scoring, run, tiles
        self._batch, self._first_row = batch, first_row
        op, form = problem.op, problem.form
        results = scoring.instruction.results(scoring.lane)
        self.rows = list(dict.fromkeys(top + row for top in scoring.tops for row, _ in results))
        self._limits = {row: Limits.of(problem, batch, first_row + row) for row in self.rows}
        self._score, *self._visible = modules.returned(op.score_function)
        self._ranged = [mask for n, mask in enumerate(form.masks) if n in (op.ranged_masks or ())]
        is_bare = len(self._ranged) == len(form.masks) and problem.fused.rounded.isdisjoint(form.path)
        # If a plain tile's scores are only scaled, the softmax does that along with its own scaling.
        self._scale = form.scale if is_bare and (self._ranged or not self._visible) else None

    def preload(self, step: Index) -> None:
        """Starts to load the biases that come from far away, so that they arrive during the first product."""
        problem, ranged = self._problem, {x for mask in self._ranged for x in mask.arguments}
        for x, argument in zip(problem.op.score_operands, problem.op.score_function.arguments[1:]):
            if problem.is_loaded_in_full(x) and argument not in ranged:
                for row, key, run in self._runs(self._scoring.zeros(), step):
                    problem.fused.value_at(
                        x, problem.index(x, self._batch, self._first_row + row, key), run.width
                    )

    def of(
        self, products: list[Vec], step: Index, seen: list[Vec], *, expects_plain: bool = False
    ) -> TileScores:
        """With `expects_plain`, the masks' code is kept off the usual path."""

        def tile(is_plain: bool) -> list[Vec]:
            scale = self._scale if is_plain else None
            by_row: dict[Index, list[Vec]] = {row: [] for row in self.rows}
            sees = dict(zip(self.rows, seen))
            for row, key, run in self._runs(products, step):
                scores, shown = (run, None) if scale else self._run_of(run, row, key, is_plain)
                by_row[row].append(scores)
                if self._visible:
                    sees[row] = Vec.constant(True, dtypes.BOOL) if shown is None else sees[row] | shown
            return [Vec.constant(scale or 1, dtypes.F32), *map(Vec.join, by_row.values()), *sees.values()]

        if not self._tiles.may_be_plain or (is_plain := self._tiles.is_plain(step)) is None:
            unit, *results = tile(self._tiles.may_be_plain)
        elif expects_plain and self._scale:
            unit, *results = self._problem.fused.builder.rarely_by_element(
                ~is_plain, tile(True), lambda: tile(False)
            )
        else:
            zero, width = Vec.constant(0, dtypes.F32), sum(x.width for x in products) // len(self.rows)
            like = [zero, *[zero.spread(width)] * len(self.rows), *seen]
            sides = (functools.partial(tile, side) for side in (True, False))
            unit, *results = self._problem.fused.builder.branch(is_plain, like, *sides)
        return TileScores(results[: len(self.rows)], unit, results[len(self.rows) :])

    def sees_a_key(self, row: Index, seen: Vec) -> Vec:
        """`seen` is what `of` gave last, from all the row's lanes."""
        if self._visible:
            return seen
        first, end, length = self._limits[row]
        keys = self._problem.fused.builder.size(self._problem.k.rows, dtypes.I32)
        starts, ends = [Vec.constant(0, dtypes.I32), first], [keys, length, end]
        return _all([start < end for start in filter(None, starts) for end in filter(None, ends)])

    def _runs(self, products: list[Vec], step: Index) -> Iterator[tuple[Index, Index, Vec]]:
        first_key = self._tiles.number(step) * self._tiles.keys
        return (
            (row, first_key + column, run) for row, column, run in self._scoring.results(products, self._run)
        )

    def _run_of(self, products: Vec, row: Index, key: Index, is_plain: bool) -> tuple[Vec, Vec | None]:
        """The scores of a run of keys, and whether the row sees any of them, if that is in doubt."""
        problem, op, fused, width = self._problem, self._problem.op, self._problem.fused, products.width
        first, end, length = Limits(None, None, None) if is_plain else self._limits[row]
        # Counted from the lane's first key, positions are constants, and take no registers.
        origin, shown = key.element(0) - key.element(0).constant, None
        positions = fused.builder.emit(key - origin, width)

        def is_before(limit: Vec) -> Vec:
            return positions < limit - fused.builder.emit(origin).to(dtypes.I32)

        in_window = ([~is_before(first)] if first else []) + ([is_before(end)] if end else [])
        in_length = [is_before(length)] if length else []
        if not is_plain and within(key, problem.k.rows):
            left = fused.builder.emit(problem.k.rows - origin)
            in_length.append(positions.to(left.dtype) < left)
        with fused.builder.forgetting():
            for mask in self._ranged if is_plain else ():
                fused.assume(mask.value, (), Vec.constant(mask.keeping, dtype_of(mask.value)))
            place = self._batch, self._first_row + row, key
            elements = [fused.value_at(x, problem.index(x, *place), width) for x in op.score_operands]
            for argument, known in zip(op.score_function.arguments, [products, *elements], strict=True):
                fused.assume(argument, (), known)
            if op.additive and in_window:
                hiding = where(_all(in_window), Vec.constant(0, dtypes.F32), -math.inf)
                scores, kept = fused.plus(self._score, hiding, width), in_length
            else:
                scores, kept = fused.value_at(self._score, (), width).widened(), in_window + in_length
            for visible in () if is_plain and self._ranged else self._visible:
                shown = _all([fused.value_at(visible, (), width), *in_window, *in_length])
        scores = where(_all(kept), scores, -math.inf) if kept else scores
        return scores.spread(width), shown and shown.fold(operator.or_)


def _all(conditions: list[Vec]) -> Vec:
    return functools.reduce(operator.and_, conditions)
