"""The stager in which one producer thread fills the stages by TMA, and mbarriers replace barriers."""

import math

import numpy as np
from mlir import ir

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Mask, Variable, as_index, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.templates.mainloop.loop import MainLoop
from stridewise.codegen.templates.mainloop.stagers import can_be_copied
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, Factor, Transfer
from stridewise.runtime.plan import TileMap
from stridewise.support import dtypes, sizes
from stridewise.support.strided import moves

# A tile's corner, which may lie past the edge, has 32-bit coordinates.
_LARGEST_SIDE = 1 << 30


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

    def __init__(self, loop: MainLoop, rank: Index) -> None:
        self.loop, self._tiling, self._rank = loop, loop.tiling, rank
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
        tma.arrive_and_expect(full, (own.tile.rows + multicast.tile.rows) * K_TILE_BYTES)
        for transfer, sharers in ((own, 1), (multicast, self._tiling.cluster)):
            tile, factor, _, first_row, first_k, order = transfer
            # The order of the rows becomes more axes of the map.
            sizes, share = [size for size, _ in order], tile.rows // sharers
            group, first = math.prod(sizes), self._rank % sharers * share
            matrix = as_matrix(self.loop.fused, factor, tile.memory.dtype)
            assert matrix
            argument, offset, pitch = matrix
            strides = (1, *(stride * pitch for _, stride in order), group * pitch)
            shape = (factor.depth, *sizes, factor.rows // group)
            box = (tile.vectors * tile.width, *sizes, share // group)
            tiles = builder.tile_map(TileMap(argument, offset, strides, shape, box))
            corner = first_k, *[ZERO] * len(order), (first_row + first) // group
            destination = tile.stage(use % self._tiling.stages).pointer(first)
            tma.copy(destination, tiles, [_word(builder, n) for n in corner], full, sharers)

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


def as_matrix(fused: FusedFunction, factor: Factor, dtype: np.dtype) -> tuple[int, int, int] | None:
    """(argument, offset, row pitch) of a factor with no batch, if it can be copied and has such a pitch."""
    if not (can_be_copied(fused, factor, dtype) and moves(factor.rows) and moves(factor.depth)):
        return None
    row, k = Variable(-100, factor.rows), Variable(-101, factor.depth)
    index, mask = factor.locate(ZERO, Index({row: 1}), Index({k: 1}))
    found = fused.place_of(factor.value, index)
    # Where indices are narrow, the launch has the condition that a changing side fits.
    sides = [x for x in (factor.rows, factor.depth) if sizes.is_fixed(x) or fused.builder.has_wide_indices]
    if found is None or mask or any(sizes.possible(side > _LARGEST_SIDE) for side in sides):
        return None
    memory, offset = found
    pitch = offset.terms.get(row, 0)
    is_plain = offset.terms == {row: pitch, k: 1} and sizes.known(pitch >= factor.depth)
    return (fused.builder.pointers.index(memory.pointer), offset.constant, pitch) if is_plain else None


def _word(builder: KernelBuilder, index: Index) -> ir.Value:
    return builder.emit(index).to(dtypes.I32).value
