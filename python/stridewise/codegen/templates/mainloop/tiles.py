"""Matrices on their way to a matrix instruction: in global memory, and as tiles in shared memory."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.codegen.emit import narrow_types
from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.support import dtypes
from stridewise.targets.target import VECTOR_BYTES

# A tile in shared memory is cut along K into K tiles, whose rows each span all 32 banks.
K_TILE_BYTES = 128
K_TILE_VECTORS = K_TILE_BYTES // VECTOR_BYTES

# A permutation of each group of rows, as a (size, stride) for each axis of the group, innermost first.
RowOrder = Sequence[tuple[int, int]]
# From (batch, row, k) to a value's index, and a mask outside which the element is zero.
Locate = Callable[[Index, Index, Index], tuple[Indices, Mask]]


@dataclass(frozen=True)
class Factor:
    """A batch of matrices, with a row for each row or column of the product, and K along it."""

    value: ir.Value
    rows: int
    depth: int
    locate: Locate
    contiguous_in_k: bool
    # How many neighbouring rows one aligned load can serve.
    contiguous_rows: int = 1
    # The same for neighbouring k.
    contiguous_depth: int = 1

    def transposed(self) -> "Factor":
        """The sum then runs down the rows, so those past the edge are zero."""

        def locate(batch: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
            index, inside = self.locate(batch, k, row)
            return index, inside + within(row, self.depth)

        runs = self.contiguous_depth, self.contiguous_rows
        return Factor(self.value, self.depth, self.rows, locate, not self.contiguous_in_k, *runs)

    def registers_per_vector(self, width: int) -> int:
        """What a vector along K costs while it loads: its data, and an address for each piece beyond one."""
        pieces = width // math.gcd(self.contiguous_depth, width)
        return 4 if pieces == 1 else max(pieces, 4) + 2 * pieces


@dataclass(frozen=True)
class Block:
    """Some of a tile's rows: from the `first`, lines of `width`, which start `pitch` apart."""

    first: int = 0
    width: int = 1
    pitch: int = 1

    def row(self, number: Index) -> Index:
        return number // self.width * self.pitch + number % self.width + self.first


@dataclass(frozen=True)
class SharedTile:
    """Rows of 16-byte vectors in shared memory. Vector v of row r of a K tile lies at v ^ swizzle(r)."""

    memory: Memory
    rows: int
    k_tiles: int
    swizzle: Callable[[Index], Index]
    # Which of the memory's K tiles is the first.
    start: Index = ZERO
    # It holds `Factor.transposed`: K runs down the rows, and each K tile is a panel of the factor's rows.
    is_transposed: bool = False
    # How many vectors of a row are read, if a short sum leaves the others empty.
    used_vectors: int | None = None
    # How many vectors a K tile's rows have, and how many lie unused after each.
    row_vectors: int = K_TILE_VECTORS
    padding: int = 0
    # The rows that a multiplier sees.
    block: Block = Block()

    @property
    def width(self) -> int:
        return VECTOR_BYTES // self.memory.dtype.itemsize

    @property
    def vectors(self) -> int:
        return self.used_vectors or self.k_tiles * self.row_vectors

    @property
    def vectors_deep(self) -> int:
        """Along K."""
        return self.rows // self.width if self.is_transposed else self.vectors

    def stage(self, number: Index) -> "SharedTile":
        return replace(self, start=number * self.k_tiles)

    def k_tile(self, number: Index | int) -> "SharedTile":
        return replace(self, start=self.start + number, k_tiles=1)

    def pointer(self, row: Index | int, position: Index | int = 0) -> ir.Value:
        """To a place in a row, whichever vector lies there."""
        place = (self.start * self.rows + row) * (self.row_vectors + self.padding) + position
        return self.memory.address(place * self.width, self.width)

    def write(self, row: Index, k: Index, value: Vec, width: int) -> None:
        self.memory.store(self._offset(row, k) + element_number(width), value, width)

    def read(self, row: Index, vector: Index) -> Vec:
        offset = self._offset(row, vector * self.width)
        return self.memory.load(offset + element_number(self.width), self.width)

    def pointer_to(self, row: Index, k: Index) -> ir.Value:
        """To an element of the factor, whichever way the tile holds it."""
        return self.memory.address(self._offset(k, row) if self.is_transposed else self._offset(row, k), 1)

    def _offset(self, row: Index, k: Index) -> Index:
        row, vector = self.block.row(row), k // self.width
        start = ((self.start + vector // self.row_vectors) * self.rows + row) * (
            self.row_vectors + self.padding
        )
        return (start + ((vector % self.row_vectors) ^ self.swizzle(row))) * self.width + k % self.width


@dataclass(frozen=True, eq=False)
class GlobalTile:
    """Part of a factor that lanes load straight into their operands, since no other wave wants it."""

    fused: FusedFunction
    factor: Factor
    dtype: np.dtype
    batch: Index
    first_row: Index
    first_vector: Index
    vectors: int
    # For a factor that lies along its rows: how many a wave holds at once, and how many a load brings.
    # Those that come together then serve one instruction each, which leaves the rows in `order`.
    blocks: tuple[int, int] = (1, 1)

    @property
    def order(self) -> RowOrder:
        lanes, height = self.blocks
        return [(lanes, height), (height, 1)] if height > 1 else ()

    def k_tile(self, number: Index) -> "GlobalTile":
        first = self.first_vector + number * K_TILE_VECTORS
        return replace(self, first_vector=first, vectors=min(self.vectors, K_TILE_VECTORS))

    def issue(self, row: Index, vector: Index) -> Callable[[np.dtype], Vec]:
        width = VECTOR_BYTES // self.dtype.itemsize
        k, (lanes, height) = (self.first_vector + vector) * width, self.blocks
        load = functools.partial(load_factor, self.fused, self.factor, self.batch)
        if height == 1:
            place = self.first_row + row, k + element_number(width)
            return self.fused.builder.once((self, row, vector), lambda: load(*place, width))
        own = (row // lanes % height).constant
        rows = self.first_row + reordered(row - own * lanes, self.order) + element_number(height)
        block = self.fused.builder.once(
            (self, rows, vector), lambda: [load(rows, k + n, height) for n in range(width)]
        )
        return lambda dtype: Vec.join(
            [self.fused.builder.once(each, functools.partial(each, dtype))[own] for each in block]
        )

    def read(self, row: Index, vector: Index) -> Vec:
        return self.issue(row, vector)(self.dtype)


class Transfer(NamedTuple):
    """What a stager puts in a tile: the part of a factor that starts at (first_row, first_k)."""

    tile: SharedTile
    factor: Factor
    batch: Index
    first_row: Index
    first_k: Index
    order: RowOrder = ()

    def source_row(self, row: Index) -> Index:
        return self.first_row + reordered(row, self.order)


def reordered(row: Index, order: RowOrder) -> Index:
    within_group, group = ZERO, 1
    for size, stride in order:
        within_group, group = within_group + row // group % size * stride, group * size
    return row // group * group + within_group


def hardware_swizzle(row: Index, row_vectors: int = K_TILE_VECTORS) -> Index:
    """The one that TMA writes and wgmma reads."""
    return row // (K_TILE_VECTORS // row_vectors) % row_vectors


def bank_swizzle(row: Index) -> Index:
    """Spreads the rows that any chip reads together over all the banks.

    The low three bits serve eight consecutive rows, and NVIDIA's two rows of four vectors. The fourth serves
    chips that have 64 banks, and instructions that interleave their rows.
    """
    return (row % 2 * 4 + row // 2 % 4) ^ (row // 8 % 2 * 6)


def transposing_swizzle(row: Index) -> Index:
    """As `bank_swizzle` for a reader. It also spreads four rows that lie eight apart, for their writers."""
    return bank_swizzle(row) ^ (row // 16 % 2 * 2)


def depth_swizzle(k: Index) -> Index:
    """For a transposed tile. It spreads one vector of eight rows, and two of rows 0 to 3 and 8 to 11."""
    return (k % 8) ^ (k // 8 % 2 * 4)


def load_factor(
    fused: FusedFunction, factor: Factor, batch: Index, row: Index, k: Index, width: int
) -> Callable[[np.dtype], Vec]:
    """Issues a load, and gives the function that converts and masks it, which is what waits for it."""
    index, inside = factor.locate(batch, row, k)
    inside += within(k, factor.depth)
    # Rows past the edge only reach products that are never used, but on a chip that flushes they would
    # also have a say in how the others are summed.
    exists = inside + within(row, factor.rows)
    if any(x.flushing for x in fused.builder.target.matrix_instructions.values()):
        inside = exists
    masked = _load_from_buffer(fused, factor.value, index, width, inside)
    loaded = masked or fused.value_at(factor.value, index, width)

    def finish(dtype: np.dtype) -> Vec:
        if dtype == dtypes.F16:
            fused.overflows.watch_factor(factor.value, loaded, width, exists)
        operand = _as_operand(loaded, dtype)
        return operand if masked else fused.select(inside, operand, 0, width).spread(width)

    return finish


def _as_operand(loaded: Vec, dtype: np.dtype) -> Vec:
    """An instruction that takes one fp8 for the other has a `scale`, which undoes the halving."""
    is_other_fp8 = dtypes.is_e4m3(dtype) and loaded.dtype != dtype
    return narrow_types.halved_as_fnuz(loaded) if is_other_fp8 else loaded.to(dtype)


def _load_from_buffer(
    fused: FusedFunction, value: ir.Value, index: Indices, width: int, mask: Mask
) -> Vec | None:
    """If it is one vector in memory, the hardware's check of bounds can do the clamping and the masking."""
    found = fused.padded_place_of(value, index) if fused.builder.target.buffer_loads else None
    if found is None:
        return None
    memory, offset, unpadded = found
    mask += unpadded
    if not 4 <= width * memory.dtype.itemsize <= VECTOR_BYTES or any(bound.varies for bound in mask):
        return None
    is_checked = memory.is_one_vector(offset, width) and memory.is_buffer()
    return memory.load_or_zero(offset, width, mask) if is_checked else None
