"""The stager in which one producer thread fills the stages by TMA, and mbarriers replace barriers."""

import math
from typing import NamedTuple

import numpy as np
from mlir import ir

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Mask, Variable, as_index, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.templates.mainloop.loop import MainLoop
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, Factor, Transfer
from stridewise.runtime.plan import TILE_MAP_ITEMSIZE, TileMap
from stridewise.support import dtypes, sizes
from stridewise.support.strided import moves

# A tile's corner, which may lie past the edge, has 32-bit coordinates.
_LARGEST_SIDE = 1 << 30


class Matrices(NamedTuple):
    """Where a factor lies in an argument, in elements."""

    argument: int
    offset: int
    # From a row to the next, and from a matrix to the next.
    pitch: int
    stride: int


class _Axis(NamedTuple):
    """Of a tile map, with how much of it one copy takes, and from where."""

    size: int
    stride: int
    box: int
    start: Index


class Mbarriers:
    """A ring of mbarriers. Its nth use is mbarrier n % count, in that one's phase n // count."""

    def __init__(self, builder: KernelBuilder, count: int, arrivals: int) -> None:
        assert builder.target.tma
        self._builder, self._tma, self._count = builder, builder.target.tma, count
        # Indexed as words, the ring would have LLVM do its division in 64 bits, in every step.
        self._memory = Memory(builder, builder.tile_memory(8 * count), dtypes.U8, 8 * count)
        with builder.only_where(within(builder.thread, 1)):
            for number in range(count):
                self._tma.init_mbarrier(self.pointer(as_index(number)), arrivals)

    def pointer(self, use: Index) -> ir.Value:
        return self._memory.address(use % self._count * 8, 8)

    def wait(self, use: Index) -> None:
        """Until that use has had its arrivals. Those of the round before the first count as done."""
        self._tma.wait(self.pointer(use), _word(self._builder, use // self._count % 2))

    def arrive(self, use: Index, rank: Index, mask: Mask) -> None:
        self._tma.arrive(self.pointer(use), _word(self._builder, rank), self._builder.holds(mask).value)


class TmaStager:
    """The steps of a persistent kernel are numbered on from one tile of the result to the next."""

    def __init__(self, loop: MainLoop, rank: Index, batches: int) -> None:
        self.loop, self._tiling, self._rank, self._batches = loop, loop.tiling, rank, batches
        self._full = Mbarriers(loop.builder, loop.tiling.stages, 1)
        self._empty = Mbarriers(loop.builder, loop.tiling.stages, loop.tiling.waves * loop.tiling.cluster)
        # How many steps came before the current tile's.
        self.earlier = ZERO

    def fill(self, step: Index, own: Transfer, multicast: Transfer) -> None:
        """The producer's part. Each workgroup of the cluster fetches a share of `multicast`, for them all."""
        builder, tma, use = self.loop.builder, self.loop.target.tma, self.earlier + step
        assert tma and self._tiling.k_tiles == 1
        self._empty.wait(use - self._tiling.stages)
        full = self._full.pointer(use)
        tma.arrive_and_expect(full, (self._tiling.rows + self._tiling.columns) * K_TILE_BYTES)
        for transfer, sharers in ((own, 1), (multicast, self._tiling.cluster)):
            tile, factor, batch, first_row, first_k, order = transfer
            matrices = as_matrices(self.loop.fused, factor, tile.memory.dtype, self._batches)
            assert matrices
            # The order of the rows becomes more axes of the map, and so does a batch.
            share, group = tile.rows // sharers, math.prod(size for size, _ in order)
            first = self._rank % sharers * share
            axes = [_Axis(size, stride * matrices.pitch, size, ZERO) for size, stride in order]
            top = (first_row + first) // group
            axes.append(_Axis(factor.rows // group, group * matrices.pitch, share // group, top))
            axes += [_Axis(self._batches, matrices.stride, 1, batch)] if matrices.stride != 0 else []
            shape, strides, box, corner = zip(*axes)
            # A map counts in 16 bits, whatever the type.
            packed = TILE_MAP_ITEMSIZE // tile.memory.dtype.itemsize
            strides, panel = tuple(x // packed for x in strides), K_TILE_BYTES // TILE_MAP_ITEMSIZE
            place = matrices.argument, matrices.offset // packed
            tiles = builder.tile_map(
                TileMap(*place, (1, *strides), (factor.depth // packed, *shape), (panel, *box))
            )
            for n in range(tile.k_tiles):
                words = [_word(builder, x) for x in (first_k // packed + n * panel, *corner)]
                destination = tile.stage(use % self._tiling.stages).k_tile(n).pointer(first)
                tma.copy(destination, tiles, words, full, sharers)

    def acquire(self, step: Index) -> Index:
        self._full.wait(self.earlier + step)
        return (self.earlier + step) % self._tiling.stages

    def prefetch(self, step: Index) -> None:
        """The producer runs ahead by itself."""

    def release(self, step: Index) -> None:
        """Each wave tells every workgroup of the cluster, since they all write into this one's stage."""
        done, lane = step - self.loop.lag, self.loop.thread % self.loop.target.wave_size
        wanted = within(done, self.loop.steps) + within(lane, self._tiling.cluster)
        self._empty.arrive(self.earlier + done, lane, wanted)


def as_matrices(fused: FusedFunction, factor: Factor, dtype: np.dtype, batches: int) -> Matrices | None:
    """If a factor can be copied, and its rows and its matrices are evenly spaced."""
    if not (can_be_copied(fused, factor, dtype) and moves(factor.rows) and moves(factor.depth)):
        return None
    sides = factor.rows, factor.depth, batches
    row, k, batch = (Variable(-100 - n, side) for n, side in enumerate(sides))
    index, mask = factor.locate(*(Index({each: 1}) for each in (batch, row, k)))
    found = fused.place_of(factor.value, index)
    # Where indices are narrow, the launch has the condition that a changing side fits.
    unbounded = [x for x in sides if sizes.is_fixed(x) or fused.builder.has_wide_indices]
    if found is None or mask or any(sizes.possible(side > _LARGEST_SIDE) for side in unbounded):
        return None
    memory, offset = found
    pitch, stride = offset.terms.get(row, 0), offset.terms.get(batch, 0)
    is_plain = offset == Index({row: pitch, k: 1, batch: stride}, offset.constant)
    if not (is_plain and sizes.known(pitch >= factor.depth) and sizes.known(stride >= 0)):
        return None
    return Matrices(fused.builder.pointers.index(memory.pointer), offset.constant, pitch, stride)


def _word(builder: KernelBuilder, index: Index) -> ir.Value:
    return builder.emit(index).to(dtypes.I32).value
