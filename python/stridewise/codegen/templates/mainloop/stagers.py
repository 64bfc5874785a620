"""The stagers in which a workgroup's threads fill each stage: through registers, or by async copies."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stridewise.codegen.emit.builder import KernelBuilder, element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, Variable, as_index, unflatten, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.mainloop.loop import MainLoop
from stridewise.codegen.templates.mainloop.tiles import (
    K_TILE_VECTORS,
    Factor,
    SharedTile,
    Transfer,
    load_factor,
)
from stridewise.support import dtypes
from stridewise.support.sizes import divisor, known, possible
from stridewise.targets.target import VECTOR_BYTES

# Writes what was loaded to shared memory, and so waits for the loads.
_Write = Callable[[], None]


class ThreadStager:
    """A factor that must be computed, converted or transposed goes through registers, whatever the tiling."""

    def __init__(
        self, loop: MainLoop, transfers: Callable[[Index], list[Transfer]], once: Sequence[Transfer] = ()
    ) -> None:
        """Starts on the first steps' `transfers`, and on the tiles that are filled only `once`."""
        self.loop, self.fused, self._transfers = loop, loop.fused, transfers
        self._copier = loop.target.async_copy if loop.tiling.stager == "async" else None
        self._ahead = loop.tiling.ahead(loop.steps, loop.lag)
        self._writes: list[_Write] = []
        first_steps = [
            [*once, *self._staged(ZERO)],
            *(self._staged(as_index(n)) for n in range(1, self._ahead)),
        ]
        # Weights go first: they can be copied before the kernel ahead of this one has finished.
        for each in first_steps:
            self._start_copies([x for x in each if self.fused.is_constant(x.factor.value)])
        for each in first_steps:
            self._start_copies([x for x in each if not self.fused.is_constant(x.factor.value)])
            if self._copier:
                self._copier.commit_group()
            for write in self._start_loads(
                sorted(each, key=lambda x: not self.fused.is_constant(x.factor.value))
            ):
                write()

    def acquire(self, step: Index) -> Index:
        if self._copier:
            self._copier.wait_group(self._ahead - 1)
        if self.loop.wgmma:
            self.loop.wgmma.publish()
        # With a stage to spare, this barrier also says that every wave has finished with that one.
        self.loop.builder.barrier()
        return step % self.loop.tiling.stages

    def prefetch(self, step: Index) -> None:
        if self.loop.tiling.stages > 1:
            self._copy_group(step + self._ahead)
        # Loads past the last step need no branch: they are clamped, and nothing reads their stage.
        later = self._staged(step + self._ahead)
        self._writes = self._start_loads(later) if self.loop.tiling.loads_early else []
        if self._writes or (later and not self._copier):
            self.loop.target.backend.scheduling_barrier()

    def release(self, step: Index) -> None:
        if self.loop.tiling.stages == 1 and possible(step.low + 1 < self.loop.steps):
            self.loop.builder.barrier()
            self._copy_group(step + 1)
        for write in self._writes or self._start_loads(self._staged(step + self._ahead)):
            write()

    def _staged(self, step: Index) -> list[Transfer]:
        wanted = self._transfers(step) if possible(step.low < self.loop.steps) else []
        return [each._replace(tile=each.tile.stage(step % self.loop.tiling.stages)) for each in wanted]

    def _copy_group(self, step: Index) -> None:
        """Even an empty group counts, so that every step waits alike."""
        if self._copier:
            beyond = step - self.loop.taken
            with self.loop.builder.only_where((beyond,) if possible(beyond.high >= 0) else ()):
                self._start_copies(self._staged(step))
            self._copier.commit_group()

    def _start_copies(self, transfers: list[Transfer]) -> None:
        for transfer in filter(self._is_copied, transfers):
            self._copy(transfer)

    def _start_loads(self, transfers: list[Transfer]) -> list[_Write]:
        return [self._load(transfer) for transfer in transfers if not self._is_copied(transfer)]

    def _is_copied(self, transfer: Transfer) -> bool:
        """A tile holds the same factor in every step, so it is asked about once."""
        memory = transfer.tile.memory
        ask = functools.partial(can_be_copied, self.fused, transfer.factor, memory.dtype)
        return bool(self._copier) and self.fused.builder.once((can_be_copied, memory), ask)

    def _copy(self, transfer: Transfer) -> None:
        assert self._copier
        builder, tile, factor = self.fused.builder, transfer.tile, transfer.factor
        shape = tile.k_tiles, tile.rows, K_TILE_VECTORS
        for first in range(0, math.prod(shape), builder.threads):
            k_tile, row, vector = unflatten(builder.thread + first, shape)
            k = transfer.first_k + (k_tile * K_TILE_VECTORS + vector) * tile.width
            source = transfer.source_row(row)
            index, inside = factor.locate(transfer.batch, source, k)
            found = self.fused.padded_place_of(factor.value, index)
            assert found
            # Rows past the edge are not read: they would all ask for one line of the cache, and queue for it.
            inside += found[2] + within(k, factor.depth) + within(source, factor.rows)
            nbytes = self.fused.select(inside, Vec.constant(VECTOR_BYTES, dtypes.I32), 0, 1)
            # Swizzling the source instead would have a wave read out of order, which slows cp.async.
            destination = tile.k_tile(k_tile).pointer(row, vector ^ tile.swizzle(row))
            self._copier.start(destination, found[0].address(found[1], tile.width), nbytes.value)

    def _load(self, transfer: Transfer) -> _Write:
        builder, tile, factor = self.fused.builder, transfer.tile, transfer.factor
        # Each thread takes blocks of `height` rows by `width` elements, in as few loads as it can.
        filled = _filled_vectors(transfer)
        share = max(tile.rows * filled * tile.width // builder.threads, tile.width)
        height = 1 if factor.contiguous_in_k else math.gcd(factor.contiguous_rows, tile.width, share // 2)
        width = math.gcd(tile.width, share // height)
        # Neighbouring threads follow memory down the rows: all of them where they load single elements.
        lanes = 1 if factor.contiguous_in_k else _writers_down(tile, height) if height > 1 else tile.rows
        if height > 1 and factor.contiguous_rows % tile.width:
            # Short loads from many lines would cost more than conflicts among the banks.
            lanes = math.gcd(tile.rows // height, 4 * tile.width // height)
        across = min(filled, K_TILE_VECTORS) * tile.width // width
        blocks = (-(-filled // K_TILE_VECTORS), tile.rows // height // lanes, across, lanes)

        def load(row: Index, k: Index, count: int) -> Callable[[np.dtype], Vec]:
            place = transfer.source_row(row), transfer.first_k + k
            return load_factor(self.fused, factor, transfer.batch, *place, count)

        pending = []
        for (k_tile, down, block, lane), mask in _shares(builder, blocks):
            row, k = (down * lanes + lane) * height, (k_tile * across + block) * width
            if height == 1:
                loads = [load(row, k + element_number(width), width)]
            else:
                loads = [load(row + element_number(height), k + n, height) for n in range(width)]
            pending.append((row, k, loads, mask))

        def write() -> None:
            for row, k, loads, mask in pending:
                loaded = [finish(tile.memory.dtype) for finish in loads]
                vectors = loaded if height == 1 else [Vec.join([x[n] for x in loaded]) for n in range(height)]
                with builder.only_where(mask):
                    for n, vector in enumerate(vectors):
                        tile.write(row + n, k, vector, width)
            for (row, empty), mask in _shares(builder, (tile.rows, tile.vectors - filled)):
                with builder.only_where(mask):
                    zero = Vec.constant(0, tile.memory.dtype)
                    tile.write(row, (filled + empty) * tile.width, zero, tile.width)

        return write


def _shares(builder: KernelBuilder, shape: Sequence[int]) -> Iterator[tuple[Indices, Mask]]:
    """This thread's places in a space that the workgroup's threads take in turn."""
    for first in range(0, math.prod(shape), builder.threads):
        yield unflatten(builder.thread + first, shape), within(builder.thread + first, math.prod(shape))


def _filled_vectors(transfer: Transfer) -> int:
    """How many vectors of each row are loaded. A sum may end so early in a tile that most are zeros."""
    tile, rest = transfer.tile, transfer.factor.depth - transfer.first_k.constant
    enough = (n for n in (1, 2, 4) if n < tile.vectors and known(rest <= n * tile.width))
    return tile.vectors if transfer.first_k.terms else next(enough, tile.vectors)


def _writers_down(tile: SharedTile, height: int) -> int:
    """How many of the eight lanes that write together can go down the rows, and stay in different banks."""

    def is_spread(lanes: int) -> bool:
        swizzles = [tile.swizzle(as_index(lane * height)).constant for lane in range(lanes)]
        return len({x ^ vector for x in swizzles for vector in range(8 // lanes)}) == 8

    return next(lanes for lanes in (8, 4, 2, 1) if tile.rows // height % lanes == 0 and is_spread(lanes))


def can_be_copied(fused: FusedFunction, factor: Factor, dtype: np.dtype) -> bool:
    """Whether a factor lies in memory in this type, as aligned vectors along K."""
    return fused.builder.once((factor, dtype), lambda: _lies_in_vectors(fused, factor, dtype))


def _lies_in_vectors(fused: FusedFunction, factor: Factor, dtype: np.dtype) -> bool:
    width = VECTOR_BYTES // dtype.itemsize
    batch, row, vector = (Index({Variable(-100 - n, 1 << 24): 1}) for n in range(3))
    index, mask = factor.locate(batch, row, vector * width + element_number(width))
    found = fused.padded_place_of(factor.value, index)
    if found is None or divisor(factor.depth) % width or any(bound.varies for bound in mask + found[2]):
        return False
    memory, offset, _ = found
    return memory.dtype == dtype and memory.is_one_vector(offset, width)
