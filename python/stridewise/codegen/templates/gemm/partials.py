"""Waves that divide K add their partial tiles in shared memory, in a fixed order."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.problems import Problem

# Each row is padded by a vector, so that a column of them covers all the banks.
_PADDING = 4


class Partials(NamedTuple):
    tiles: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.tiles * self.rows * (self.columns + _PADDING)

    def write(self, memory: Memory, tile: Index, results: Iterable[tuple[Index, Index, Vec]]) -> None:
        for row, column, values in results:
            memory.store(self._offset(tile, row, column), values, values.width)

    def store_sum(self, fused: FusedFunction, memory: Memory, problem: Problem, corner: Indices) -> None:
        """Waits for all the tiles, and runs the epilogue on their sum."""
        builder, (batch, top, leftmost), size = fused.builder, corner, self.rows * self.columns
        builder.barrier()
        width = max(
            n for n in (1, 2, _PADDING) if self.columns % n == 0 and n <= max(size // builder.threads, 1)
        )
        width = max(width, problem.least_run)
        for first in range(0, size, builder.threads * width):
            flat = builder.thread * width + first + element_number(width)
            row, column = unflatten(flat, (self.rows, self.columns))
            with builder.only_where(within(flat, size)):
                parts = (memory.load(self._offset(n, row, column), width) for n in range(self.tiles))
                problem.store(
                    fused, batch, [(top + row, leftmost + column, functools.reduce(operator.add, parts))]
                )

    def _offset(self, tile: Index | int, row: Index, column: Index) -> Index:
        return (row + tile * self.rows) * (self.columns + _PADDING) + column
