"""A wave's two products: of its queries with a tile of keys, and of its weights with a tile of values."""

import collections
import itertools
from dataclasses import dataclass

import numpy as np

from stridewise.codegen.emit.registers import U32, Vec
from stridewise.codegen.templates.mainloop.multipliers import Reader, WaveMultiplier, chunks
from stridewise.codegen.templates.mainloop.tiles import K_TILE_VECTORS, SharedTile
from stridewise.support import dtypes

# A lane's vectors of keys or values that have been read and not yet multiplied.
_VECTORS_AHEAD = 4
# With no more, LLVM's habit of reading far ahead makes a kernel spill.
_FEW_REGISTERS = 256


@dataclass
class StripMultiplier(WaveMultiplier):
    """For a wave that has few rows and all the columns, so that the right factor streams past the left."""

    # Without matrix cores, lanes swap their weights through this tile.
    exchange: SharedTile | None = None

    def mix(self, weights: list[Vec], values: SharedTile, sums: list[Vec]) -> list[Vec]:
        """Adds weights × values, given a vector of a K tile's weights for each of the lane's rows."""
        instruction, rows = self.instruction, list(map(self._rounded, weights))

        def in_place(first: int, number: int) -> list[Vec]:
            own = chunks(rows, len(rows) // len(self.tops))[number]
            return [row.part(first // instruction.vectors_deep * values.width, values.width) for row in own]

        def from_both_halves(first: int, number: int) -> list[Vec]:
            assert instruction.swap_halves
            is_low, (own,) = self.builder.emit(self.lane) < instruction.rows, in_place(first, number)
            other = Vec(instruction.swap_halves(own.value), own.dtype, own.width)
            return [is_low.choose(own, other), is_low.choose(other, own)]

        if self.exchange:
            # Such instructions give a lane one run in each fragment.
            ((row, column),), run = instruction.results(self.lane), instruction.run
            for (top, own), n in itertools.product(zip(self.tops, rows), range(rows[0].width // run)):
                self.exchange.write(top + row, column + n * instruction.columns, own.part(n * run, run), run)
            return self.multiply(self.exchange, values, sums, self.builder.barrier)
        read_values = self._reader(values, self._right_rows())
        if values.is_transposed:
            _, read_values = self.readers(values, values)
        read_weights = in_place if instruction.chains else from_both_halves
        return self._add(K_TILE_VECTORS, read_weights, read_values, sums)

    def _rounded(self, weights: Vec) -> Vec:
        dtype = self.instruction.operand
        if not dtypes.is_bf16(dtype) or self.builder.target.rounds_to_bf16:
            return weights.to(dtype)
        # To break ties to even and keep NaN would take four more instructions. The row's sum has any NaN.
        return ((weights.bits_as(U32) + (1 << 15)) >> 16).to(np.dtype(np.uint16)).bits_as(dtype)

    def _add(self, vectors: int, read_left: Reader, read_right: Reader, sums: list[Vec]) -> list[Vec]:
        instruction, target, columns = self.instruction, self.builder.target, len(self.lefts)
        if instruction.flushing or target.registers > _FEW_REGISTERS:
            return super()._add(vectors, read_left, read_right, sums)
        sums, waiting = list(sums), collections.deque[tuple[int, list[list[Vec]], list[Vec]]]()

        def multiply(column: int, left: list[list[Vec]], right: list[Vec]) -> None:
            sums[column::columns] = self.add_products(left, [right], sums[column::columns])
            target.backend.keep_order()

        for first in range(0, vectors, instruction.vectors_deep):
            left = [read_left(first, n) for n in range(len(self.tops))]
            for column in range(columns):
                waiting.append((column, left, read_right(first, column)))
                if (len(waiting) - 1) * instruction.right_vectors >= _VECTORS_AHEAD:
                    multiply(*waiting.popleft())
        for each in waiting:
            multiply(*each)
        return sums
