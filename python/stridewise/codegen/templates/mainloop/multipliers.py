"""Multipliers add the products of tiles to sums in registers: a wave at a time, or a warpgroup at a time.

The sums are a list of fragments, row by row. A fragment is one lane's share of an instruction's results.
"""

import abc
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mlir import ir

from stridewise.codegen.emit.builder import KernelBuilder, element_number
from stridewise.codegen.emit.index import Index, as_index, dot
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates import subnormals
from stridewise.codegen.templates.mainloop.tiles import (
    K_TILE_BYTES,
    K_TILE_VECTORS,
    GlobalTile,
    RowOrder,
    SharedTile,
)
from stridewise.targets.primitives import compute_by_now
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction, SharedRead
from stridewise.targets.wgmma import ROWS_TOGETHER, SharedOperand, Wgmma

Tile = SharedTile | GlobalTile
Pairs = Sequence[tuple[Tile, Tile]]
# Each doubling takes a shuffle for every two results.
_MOST_ROWS_SWAPPED = 8
# Their products take 64 registers beside the sums.
_MOST_PROMOTED_COLUMNS = 128
# From a first vector along K, and the number of one of the wave's operands, to a lane's part of that one.
Reader = Callable[[int, int], list[Vec]]


@dataclass
class Multiplier(abc.ABC):
    builder: KernelBuilder
    instruction: MatrixInstruction | Wgmma
    # The thread's number in its wave or warpgroup, and where that one's fragments start in the tile.
    lane: Index
    tops: list[Index]
    lefts: list[Index]

    @abc.abstractmethod
    def multiply(self, left: Tile, right: Tile, sums: list[Vec], meanwhile: Callable[[], None]) -> list[Vec]:
        """Adds left × rightᵀ. `meanwhile` starts loads, wherever they overlap the products best."""

    def multiply_all(self, pairs: Pairs, sums: list[Vec], meanwhile: Callable[[], None]) -> list[Vec]:
        """The same for several pairs of tiles."""
        for number, (left, right) in enumerate(pairs):
            sums = self.multiply(left, right, sums, (lambda: None) if number else meanwhile)
        return sums

    @abc.abstractmethod
    def finish(self, sums: list[Vec]) -> list[Vec]:
        """The true sums, which the fragments need not hold until now."""

    def zeros(self) -> list[Vec]:
        zero = Vec.constant(0, self.instruction.accumulator).spread(self.instruction.results_per_lane)
        return [zero] * (len(self.tops) * len(self.lefts))

    def interleaving(self, wanted: int) -> RowOrder:
        """The order of the right factor's rows that gives a lane up to `wanted` consecutive columns."""
        run, count = self.instruction.run, self._fragments_in_a_run(wanted)
        return [(run, 1), (self.instruction.columns // run, run * count), (count, run)] if count > 1 else ()

    def results(self, sums: list[Vec], wanted: int = 1) -> Iterator[tuple[Index, Index, Vec]]:
        """Runs of columns as (row, column of each element, values), if that `interleaving` was used."""
        run, count = self.instruction.run, self._fragments_in_a_run(wanted)
        for top, fragments in zip(self.tops, chunks(sums, len(self.lefts))):
            for number, (row, column) in enumerate(self.instruction.results(self.lane)):
                for left, neighbours in zip(self.lefts[::count], chunks(fragments, count)):
                    values = Vec.join([fragment.part(number * run, run) for fragment in neighbours])
                    yield top + row, left + column * count + element_number(values.width), values

    def exchanges(self, wanted: int) -> bool:
        """Whether as many neighbouring lanes share a row as a run has fragments to swap."""
        last = self.instruction.results(self._fragments_in_a_run(wanted) - 1)[0]
        return last == (0, self.instruction.columns - self.instruction.run)

    def exchanged(self, sums: list[Vec], wanted: int) -> list[Vec]:
        """The sums that an `interleaving` would have given."""
        bits = range(self._fragments_in_a_run(wanted).bit_length() - 1)
        return swapped(self.builder, self.lane, sums, bits)

    def results_along_rows(self, sums: list[Vec], run: int) -> Iterator[tuple[Index, Index, Vec]]:
        """As `results`, for stores as short as `run`. Lanes swap those, so that a wave's lie side by side."""
        instruction, starts = self.instruction, range(0, self.instruction.run, run)
        offsets = [n * instruction.columns + start for n in range(len(self.lefts)) for start in starts]
        # Each of these bits of a lane's number chooses a row, and will choose among the offsets instead.
        bits = [bit for bit in range(5) if instruction.results(1 << bit)[0][0]]
        bits = bits[: math.gcd(len(offsets), _MOST_ROWS_SWAPPED).bit_length() - 1]
        chosen = [self.lane // (1 << bit) % 2 for bit in bits]
        own, group = dot(chosen, [offsets[1 << n] for n in range(len(bits))]), 1 << len(bits)
        for top, fragments in zip(self.tops, chunks(sums, len(self.lefts))):
            for number in range(len(instruction.results(0))):
                runs = [x.part(number * instruction.run + start, run) for x in fragments for start in starts]
                for n, values in enumerate(swapped(self.builder, self.lane, runs, bits)):
                    source = sum((n >> place & 1) << bit for place, bit in enumerate(bits))
                    row, column = instruction.results(self._with_bits(bits, source))[number]
                    column += self.lefts[0] + offsets[n - n % group] + own
                    yield top + row, column + element_number(run), values

    def _with_bits(self, bits: Sequence[int], value: int) -> Index:
        """The lane's number, with these neighbouring bits of it replaced."""
        if not bits:
            return self.lane
        low, high = 1 << bits[0], 2 << bits[-1]
        return self.lane // high * high + value + self.lane % low

    def _fragments_in_a_run(self, wanted: int) -> int:
        return math.gcd(len(self.lefts), max(wanted // self.instruction.run, 1))


@dataclass
class WaveMultiplier(Multiplier):
    """Each lane reads its operands into registers: multiply-adds, MFMA, WMMA and mma.sync."""

    instruction: MatrixInstruction
    # What the left factor is scaled by, where the instruction flushes subnormals.
    left_scale: int = subnormals.SCALE

    def preload(self, left: GlobalTile, right: GlobalTile | None = None) -> None:
        """Issues all of the tiles' loads now. The right one's go first, since weights need no wait."""
        steps = range(0, left.vectors, self.instruction.vectors_deep)
        vectors = [vector for first in steps for vector in self._vectors(first)]
        for tile, operands in ((right, self._right_rows()), (left, self._left_rows())):
            if tile:
                for row, vector in itertools.product(itertools.chain(*operands), vectors):
                    tile.issue(row, vector)

    def multiply(self, left: Tile, right: Tile, sums: list[Vec], meanwhile: Callable[[], None]) -> list[Vec]:
        meanwhile()
        vectors = left.vectors_deep if isinstance(left, SharedTile) else left.vectors
        return self._add(vectors, *self.readers(left, right), sums)

    def readers(self, left: Tile, right: Tile) -> tuple[Reader, Reader]:
        instruction = self.instruction
        # The factors must agree on the order of k.
        plain = (
            instruction.read_shared
            if isinstance(left, SharedTile) and isinstance(right, SharedTile)
            else None
        )

        def reader(tile: Tile, starts: list[Index], rows: int, lane_rows: list[list[Index]]) -> Reader:
            if isinstance(tile, SharedTile) and (
                read := instruction.read_transposed if tile.is_transposed else plain
            ):
                return partial(self._read_shared, read, tile, starts, rows)
            return self._reader(tile, lane_rows)

        return (
            reader(left, self.tops, instruction.rows, self._left_rows()),
            reader(right, self.lefts, instruction.columns, self._right_rows()),
        )

    def finish(self, sums: list[Vec]) -> list[Vec]:
        if not self.instruction.flushing:
            return sums if (scale := self.instruction.scale) == 1 else [total * scale for total in sums]
        return [total * (1 / (self.left_scale * subnormals.SCALE)) for total in sums]

    def _left_rows(self) -> list[list[Index]]:
        return [[top + row for row in self.instruction.left_rows(self.lane)] for top in self.tops]

    def _right_rows(self) -> list[list[Index]]:
        return [[left + row for row in self.instruction.right_rows(self.lane)] for left in self.lefts]

    def _vectors(self, first: int) -> list[Index]:
        return [as_index(vector) + first for vector in self.instruction.vectors(self.lane)]

    def _reader(self, tile: Tile, operands: list[list[Index]]) -> Reader:
        return lambda first, n: [
            tile.read(row, vector) for row in operands[n] for vector in self._vectors(first)
        ]

    def _read_shared(
        self, read: SharedRead, tile: SharedTile, starts: list[Index], rows: int, first: int, n: int
    ) -> list[Vec]:
        found = read(lambda row, k: tile.pointer_to(starts[n] + row, k + first * tile.width), self.lane, rows)
        return [Vec(x, tile.memory.dtype, tile.width) for x in found]

    def _add(self, vectors: int, read_left: Reader, read_right: Reader, sums: list[Vec]) -> list[Vec]:
        add_step = self.add_products
        if flushing := self.instruction.flushing:
            add_step = partial(
                subnormals.add_scaled_products, self.builder, flushing, add_step, self.left_scale
            )
        for first in range(0, vectors, self.instruction.vectors_deep):
            left = [read_left(first, n) for n in range(len(self.tops))]
            sums = add_step(left, [read_right(first, n) for n in range(len(self.lefts))], sums)
        return sums

    def add_products(self, left: list[list[Vec]], right: list[list[Vec]], sums: list[Vec]) -> list[Vec]:
        multiply = self.instruction.multiply
        return [
            Vec(multiply([x.value for x in a], [x.value for x in b], c.value), c.dtype, c.width)
            for (a, b), c in zip(itertools.product(left, right), sums, strict=True)
        ]


@dataclass
class WarpgroupMultiplier(Multiplier):
    """wgmma reads the tiles where they lie in shared memory, and runs in the background."""

    instruction: Wgmma
    # How many steps' products `multiply` leaves running.
    lag: int = 0

    def multiply(self, left: Tile, right: Tile, sums: list[Vec], meanwhile: Callable[[], None]) -> list[Vec]:
        return self.multiply_all([(left, right)], sums, meanwhile)

    def multiply_all(self, pairs: Pairs, sums: list[Vec], meanwhile: Callable[[], None]) -> list[Vec]:
        strips, groups = [_scalars(fragments) for fragments in chunks(sums, len(self.lefts))], 0
        for number, (left, right) in enumerate(pairs):
            assert isinstance(left, SharedTile) and isinstance(right, SharedTile)
            for n, top in enumerate(self.tops):
                for factors in zip(_operands(left, top), _operands(right, self.lefts[0]), strict=True):
                    strips[n], groups = self.instruction.multiply(*factors, strips[n]), groups + 1
            # Only a few products can wait in line, so after more pairs it would be late.
            if number == 0:
                meanwhile()
        return self._await([scalar for strip in strips for scalar in strip], self.lag * groups)

    def finish(self, sums: list[Vec]) -> list[Vec]:
        return self._await(_scalars(sums), 0) if self.lag else sums

    def _await(self, scalars: list[ir.Value], in_flight: int) -> list[Vec]:
        awaited = self.instruction.wait_group(scalars, in_flight)
        sums = [Vec(each, self.instruction.accumulator) for each in awaited]
        return [Vec.join(fragment) for fragment in chunks(sums, self.instruction.results_per_lane)]


@dataclass
class PromotingMultiplier(WarpgroupMultiplier):
    """Each step's products start from zero, a few columns at a time, and then join the sums in f32."""

    def multiply_all(self, pairs: Pairs, sums: list[Vec], meanwhile: Callable[[], None]) -> list[Vec]:
        count = promoted_columns(len(self.lefts) * self.instruction.columns) // self.instruction.columns
        pieces, totals = itertools.product(self.tops, self.lefts[::count]), list[Vec]()
        for (top, leftmost), fragments in zip(pieces, chunks(sums, count), strict=True):
            piece: Any = count * self.instruction.results_per_lane
            for left, right in pairs:
                assert isinstance(left, SharedTile) and isinstance(right, SharedTile)
                for factors in zip(_operands(left, top), _operands(right, leftmost), strict=True):
                    piece = self.instruction.multiply(*factors, piece)
            if not totals:
                meanwhile()
            added = [a + b for a, b in zip(fragments, self._await(piece, 0), strict=True)]
            compute_by_now(_scalars(added))
            totals += added
        return totals


def swapped(builder: KernelBuilder, lane: Index, values: list[Vec], lane_bits: Sequence[int]) -> list[Vec]:
    """Transposes: these bits of a lane's number change places with the lowest of a value's position."""
    values = list(values)
    for place, bit in enumerate(lane_bits):
        is_low, step = builder.emit(lane // (1 << bit) % 2).equals(0), 1 << place
        for low in (n for n in range(len(values)) if not n & step):
            a, b = values[low], values[low + step]
            sent = is_low.choose(b, a)
            got = Vec.join([builder.shuffle_xor(sent[n], 1 << bit) for n in range(sent.width)])
            values[low], values[low + step] = is_low.choose(a, got), is_low.choose(got, b)
    return values


def promoted_columns(columns: int) -> int:
    return columns if columns <= _MOST_PROMOTED_COLUMNS else columns // 2


def _operands(tile: SharedTile, first_row: Index) -> list[SharedOperand]:
    """For each K tile's depth, the factor from one of its rows on."""
    if not tile.is_transposed:
        row_bytes, block = tile.row_vectors * VECTOR_BYTES, replace(tile.block, first=0)
        assert block.width == block.pitch or block.width == ROWS_TOGETHER
        apart = block.row(as_index(ROWS_TOGETHER)).constant * row_bytes
        pointers = (tile.k_tile(n).pointer(block.row(first_row)) for n in range(tile.k_tiles))
        return [SharedOperand(each, 0, row_bytes, apart, tile.block.first * row_bytes) for each in pointers]
    side = K_TILE_VECTORS * tile.width
    panel = tile.k_tile(first_row // side)
    return [SharedOperand(panel.pointer(k), tile.rows * K_TILE_BYTES) for k in range(0, tile.rows, side)]


def chunks(values: list[Vec], size: int) -> list[list[Vec]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _scalars(fragments: list[Vec]) -> list[ir.Value]:
    return [fragment[n].value for fragment in fragments for n in range(fragment.width)]
