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
    Factor,
    SharedTile,
    Transfer,
    load_factor,
)
from stridewise.support import dtypes
from stridewise.support.sizes import divisor, known, possible
from stridewise.targets.target import VECTOR_BYTES

# Emits a copy, a load, or the write to shared memory that waits for a load.
Piece = Callable[[], object]


class ThreadStager:
    """A factor that must be computed, converted or transposed goes through registers, whatever the tiling."""

    def __init__(
        self, loop: MainLoop, transfers: Callable[[Index], list[Transfer]], once: Sequence[Transfer] = ()
    ) -> None:
        """Starts on the first steps' `transfers`, and on the tiles that are filled only `once`."""
        self.loop, self.fused, self._transfers = loop, loop.fused, transfers
        self._copier = loop.copier
        self._ahead = loop.tiling.ahead(loop.steps, loop.lag)
        self._writes: list[Piece] = []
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
        # Loads past the last step need no branch: they are clamped or masked, and nothing reads their stage.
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

    def in_pieces(self, step: Index) -> tuple[list[Piece], list[Piece]]:
        """The loads of `prefetch` and the writes of `release`, for a loop that puts them among its products.

        Copies past the last step are masked rather than skipped, so it must `drain` them.
        """
        later = self._staged(step + self._ahead)
        loads, writes = self._through_registers(later)
        return loads + self._copies(later) + ([self._copier.commit_group] if self._copier else []), writes

    @property
    def runs_far_ahead(self) -> bool:
        """Whether what starts in one step is not needed in the next."""
        return self._ahead > 1 and not self._through_registers(self._staged(ZERO))[0]

    def drain(self) -> None:
        if self._copier:
            self._copier.wait_group(0)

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
        for copy in self._copies(transfers):
            copy()

    def _start_loads(self, transfers: list[Transfer]) -> list[Piece]:
        """Gives their writes."""
        loads, writes = self._through_registers(transfers)
        for load in loads:
            load()
        return writes

    def _copies(self, transfers: list[Transfer]) -> list[Piece]:
        threads = self.loop.builder.threads
        return [
            functools.partial(self._copy_share, each, first)
            for each in filter(self._is_copied, transfers)
            for first in range(0, each.tile.k_tiles * each.tile.rows * each.tile.row_vectors, threads)
        ]

    def _through_registers(self, transfers: list[Transfer]) -> tuple[list[Piece], list[Piece]]:
        found = [self._loads_and_writes(each) for each in transfers if not self._is_copied(each)]
        return [x for loads, _ in found for x in loads], [x for _, writes in found for x in writes]

    def _is_copied(self, transfer: Transfer) -> bool:
        """A tile holds the same factor in every step, so it is asked about once."""
        fused, factor, memory = self.fused, transfer.factor, transfer.tile.memory

        def ask() -> bool:
            assert self._copier
            if not can_be_copied(fused, factor, memory.dtype):
                return False
            found = fused.padded_place_of(factor.value, factor.locate(ZERO, ZERO, ZERO)[0])
            return not self._copier.from_buffers or bool(found and found[0].is_buffer())

        return bool(self._copier) and fused.builder.once((can_be_copied, memory), ask)

    def _copy_share(self, transfer: Transfer, first: int) -> None:
        """A vector for each thread, from the tile's `first` on, as far as it goes."""
        builder, tile = self.fused.builder, transfer.tile
        with builder.only_where(within(builder.thread + first, tile.k_tiles * tile.rows * tile.row_vectors)):
            self._copy(transfer, first)

    def _copy(self, transfer: Transfer, first: int) -> None:
        assert self._copier
        builder, tile, factor = self.fused.builder, transfer.tile, transfer.factor
        k_tile, row, vector = unflatten(builder.thread + first, (tile.k_tiles, tile.rows, tile.row_vectors))
        if self._copier.from_buffers:
            # The destinations are consecutive, so it is the sources that must be swizzled.
            vector ^= tile.swizzle(row)
        k = transfer.first_k + (k_tile * tile.row_vectors + vector) * tile.width
        source = transfer.source_row(row)
        index, inside = factor.locate(transfer.batch, source, k)
        found = self.fused.padded_place_of(factor.value, index)
        assert found
        memory, offset, unpadded = found
        inside += unpadded + within(k, factor.depth)
        if self._copier.from_buffers:
            destination = tile.pointer(0, self._wave() * builder.target.wave_size + first)
            self._copier.start(destination, *memory.in_buffer(offset, inside))
            return
        # Rows past the edge are not read: they would all ask for one line of the cache, and queue for it.
        inside += within(source, factor.rows)
        whole = Vec.constant(VECTOR_BYTES, dtypes.I32)
        # Beside wgmma, which leaves the threads idle, the number of comparisons does not matter.
        holds = builder.holds if self.loop.wgmma else builder.holds_by_ranges
        nbytes = holds(inside).choose(whole, 0) if inside else whole
        # Swizzling the source instead would have a wave read out of order, which slows cp.async.
        destination = tile.k_tile(k_tile).pointer(row, vector ^ tile.swizzle(row))
        self._copier.start(destination, memory.address(offset, tile.width), nbytes.value)

    def _wave(self) -> Index:
        """Its number, in a scalar register."""
        builder, target = self.loop.builder, self.loop.target

        def read() -> Index:
            number = target.backend.uniform(builder.emit(builder.thread // target.wave_size).value)
            return builder.variable(Vec(number, dtypes.I32), builder.threads // target.wave_size)

        return builder.once("wave", read)

    def _loads_and_writes(self, transfer: Transfer) -> tuple[list[Piece], list[Piece]]:
        builder, tile, factor = self.fused.builder, transfer.tile, transfer.factor
        # Each thread takes blocks of `height` rows by `width` elements, in as few loads as it can.
        filled = _filled_vectors(transfer)
        share = max(tile.rows * filled * tile.width // builder.threads, tile.width)
        height = 1 if factor.contiguous_in_k else math.gcd(factor.contiguous_rows, tile.width, share // 2)
        width = tile.width if factor.contiguous_in_k else math.gcd(tile.width, share // height)
        # Neighbouring threads follow memory down the rows: all of them where they load single elements.
        lanes = 1 if factor.contiguous_in_k else _writers_down(tile, height) if height > 1 else tile.rows
        if height > 1 and factor.contiguous_rows % tile.width:
            # Short loads from many lines would cost more than conflicts among the banks.
            lanes = math.gcd(tile.rows // height, 4 * tile.width // height)
        across = min(filled, tile.row_vectors) * tile.width // width
        blocks = (-(-filled // tile.row_vectors), tile.rows // height // lanes, across, lanes)

        pending: dict[tuple[Index, Index], list[Callable[[np.dtype], Vec]]] = {}

        def issue(row: Index, k: Index, count: int) -> Callable[[np.dtype], Vec]:
            place = transfer.source_row(row), transfer.first_k + k
            return load_factor(self.fused, factor, transfer.batch, *place, count)

        def load(row: Index, k: Index) -> None:
            if height == 1:
                pending[row, k] = [issue(row, k + element_number(width), width)]
            else:
                pending[row, k] = [issue(row + element_number(height), k + n, height) for n in range(width)]

        def write(row: Index, k: Index, mask: Mask) -> None:
            loaded = [finish(tile.memory.dtype) for finish in pending[row, k]]
            vectors = loaded if height == 1 else [Vec.join([x[n] for x in loaded]) for n in range(height)]
            with builder.only_where(mask):
                for n, vector in enumerate(vectors):
                    tile.write(row + n, k, vector, width)

        def clear(row: Index, empty: Index, mask: Mask) -> None:
            with builder.only_where(mask):
                tile.write(row, (filled + empty) * tile.width, Vec.constant(0, tile.memory.dtype), tile.width)

        loads: list[Piece] = []
        writes: list[Piece] = []
        for (k_tile, down, block, lane), mask in _shares(builder, blocks):
            row, k = (down * lanes + lane) * height, (k_tile * across + block) * width
            loads.append(functools.partial(load, row, k))
            writes.append(functools.partial(write, row, k, mask))
        empties = _shares(builder, (tile.rows, tile.vectors - filled))
        return loads, writes + [functools.partial(clear, row, empty, mask) for (row, empty), mask in empties]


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
