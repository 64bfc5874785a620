"""A lane's share of an attention's result, on its way through the epilogue to memory."""

from dataclasses import dataclass

from stridewise.codegen.emit.index import Index, Mask, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.attention.problem import AttentionProblem, Place
from stridewise.codegen.templates.mainloop.multipliers import Multiplier

# This many 16-bit results fill a vector.
_STORED_TOGETHER = 8


@dataclass(frozen=True)
class Results:
    problem: AttentionProblem
    place: Place
    mixing: Multiplier
    # The lane's, within its workgroup's.
    rows: list[Index]

    def store_columns(self, fragments: list[Vec]) -> None:
        mixing, columns, (_, piece, _, first) = self.mixing, self.problem.v.rows, self.place
        wanted = _STORED_TOGETHER if mixing.exchanges(_STORED_TOGETHER) else 1
        for down, across, run in mixing.results(mixing.exchanged(fragments, wanted), wanted):
            self._store(down, piece * columns + first + across, run, within(first + across, columns))

    def store_for_each_row(self, number: int, values: list[Vec]) -> None:
        """In a column after the values'. Of a row's lanes, the one with its first column does this."""
        problem, (_, piece, _, first) = self.problem, self.place
        (_, across), *_ = self.mixing.instruction.results(self.mixing.lane)
        column = piece + (problem.v.rows + number) * problem.pieces
        for row, value in zip(self.rows, values):
            self._store(row, column, value, within(first + across, 1))

    def _store(self, down: Index, column: Index, run: Vec, mask: Mask) -> None:
        problem, row = self.problem, self.place.first_row + down
        with problem.fused.at_point(problem.op.result, run):
            index = problem.index(problem.op.result, self.place.batch, row, column)
            problem.fused.store(index, run.width, within(row, problem.q.rows) + mask)
