"""Waves that divide K add their partial tiles in shared memory, in a fixed order."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stridewise.codegen.emit.builder import KernelBuilder, element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes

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
        builder, (batch, top, leftmost) = fused.builder, corner
        builder.barrier()
        for row, column, width, exists in self._runs(builder, problem):
            with builder.only_where(exists):
                parts = (memory.load(self._offset(n, row, column), width) for n in range(self.tiles))
                problem.store(
                    fused, batch, [(top + row, leftmost + column, functools.reduce(operator.add, parts))]
                )

    def preload(self, fused: FusedFunction, problem: Problem, corner: Indices) -> None:
        """Issues the epilogue's loads. Waiting for them last would be much of a short kernel's time."""
        (batch, top, leftmost), dtype = corner, dtypes.computed_in(dtype_of(fused.anchors[0].result))
        row, column, width, _ = next(self._runs(fused.builder, problem))
        with fused.rehearsing():
            problem.prepare_store(
                fused, batch, top + row, leftmost + column, Vec.constant(0, dtype).spread(width)
            )

    def _runs(self, builder: KernelBuilder, problem: Problem) -> Iterator[tuple[Index, Index, int, Mask]]:
        """A thread's results: the row, each element's column, their number, and whether it has them."""
        size = self.rows * self.columns
        fitting = (n for n in (1, 2, _PADDING) if self.columns % n == 0 and n <= size // builder.threads)
        width = max(problem.least_run, *fitting, 1)
        for first in range(0, size, builder.threads * width):
            flat = builder.thread * width + first + element_number(width)
            row, column = unflatten(flat, (self.rows, self.columns))
            yield row, column, width, within(flat, size)

    def _offset(self, tile: Index | int, row: Index, column: Index) -> Index:
        return (row + tile * self.rows) * (self.columns + _PADDING) + column
