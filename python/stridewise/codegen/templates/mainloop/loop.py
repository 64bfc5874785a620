"""The main loop, and the record that chooses its tiles, its stager and its multiplier."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from mlir import ir

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, as_index
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.mainloop.multipliers import (
    Multiplier,
    PromotingMultiplier,
    WarpgroupMultiplier,
    WaveMultiplier,
)
from stridewise.codegen.templates.mainloop.tiles import (
    K_TILE_BYTES,
    SharedTile,
    bank_swizzle,
    hardware_swizzle,
)
from stridewise.support import sizes
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction


@dataclass(frozen=True)
class Tiling:
    """A workgroup's tile of the result, and how its main loop gets and multiplies the factors."""

    rows: int
    columns: int
    row_waves: int
    column_waves: int
    # How far along K one step goes.
    k_tiles: int = 1
    # How many steps' tiles shared memory holds.
    stages: int = 1
    stager: Literal["registers", "async", "tma"] = "registers"
    multiplier: Literal["wave", "warpgroup", "outer"] = "wave"
    # Whether there are the registers to load one step's tiles during another's products.
    loads_early: bool = True
    # With TMA, how many workgroups share each tile of the right factor.
    cluster: int = 1
    # With outer products, how many sets of waves divide each step's depth, and add their sums at the end.
    slices: int = 1

    @property
    def waves(self) -> int:
        return self.row_waves * self.column_waves * self.slices

    @property
    def shared_bytes(self) -> int:
        """Of a GEMM's stages."""
        return self.stages * self.k_tiles * (self.rows + self.columns) * K_TILE_BYTES

    def fragments(self, instruction: MatrixInstruction) -> tuple[int, int]:
        """How many of an instruction's results a wave has, down and across."""
        return (
            self.rows // self.row_waves // instruction.rows,
            self.columns // self.column_waves // instruction.columns,
        )

    def lag(self, steps: int) -> int:
        """Given stages to spare, a GEMM leaves one to the wgmma that still runs from the step before."""
        spare = self.stages > 1 if self.stager == "tma" else 4 <= self.stages < sizes.greatest(steps)
        return int(spare and self.multiplier == "warpgroup")

    def ahead(self, steps: int, lag: int) -> int:
        """How many steps the threads' loads run ahead of the products."""
        most = sizes.greatest(steps)
        return most if self.stages >= most else max(self.stages - 1 - lag, 1)


class Stager(Protocol):
    """Fills a ring of stages in shared memory."""

    def acquire(self, step: Index) -> Index:
        """Waits until a step's tiles can be read, and gives their stage."""

    def prefetch(self, step: Index) -> None:
        """Starts on a later step's tiles, while this one's are multiplied."""

    def release(self, step: Index) -> None:
        """Ends a step, so that a stage can be filled again."""


class Step(NamedTuple):
    number: Index
    stage: Index
    # Starts the loads of a later step. The loop's body calls it once, through its first product.
    prefetch: Callable[[], None]


Body = Callable[[Step, list[Vec]], list[Vec]]


class MainLoop:
    def __init__(
        self, fused: FusedFunction, tiling: Tiling, operand: str, thread: Index, steps: int, lag: int
    ) -> None:
        self.fused, self.builder, self.target = fused, fused.builder, fused.builder.target
        # A sum of nothing takes one step, in which all is masked.
        self.tiling, self.thread, self.steps, self.lag = tiling, thread, sizes.maximum(steps, 1), lag
        # How many of them this workgroup takes. A template may lower it, to one at least, before staging.
        self.taken = as_index(self.steps)
        self.instruction = self.target.instruction(operand)
        self.copier = self.target.async_copy if tiling.stager == "async" else None
        self.wgmma = self.target.warpgroup_instructions[operand] if tiling.multiplier == "warpgroup" else None

    def tile(self, rows: int, k_tiles: int, *, staged: bool = True, at: ir.Value | None = None) -> SharedTile:
        """One for every stage, or a single one. Its memory is new, unless it is to start `at` a pointer."""
        memory = self._memory((self.tiling.stages if staged else 1) * k_tiles * rows * K_TILE_BYTES, at)
        swizzle = hardware_swizzle if self.wgmma or self.tiling.stager == "tma" else bank_swizzle
        return SharedTile(memory, rows, k_tiles, swizzle)

    def short_tile(self, rows: int, vectors: int, padding: int) -> SharedTile:
        """One for every stage, with so many vectors in a row. If they are padded, they need no swizzle."""
        memory = self._memory(self.tiling.stages * rows * (vectors + padding) * VECTOR_BYTES, None)
        swizzle = (lambda _: ZERO) if padding else functools.partial(hardware_swizzle, row_vectors=vectors)
        return SharedTile(memory, rows, 1, swizzle, row_vectors=vectors, padding=padding)

    def multiplier(self, columns: int, *, promotes: bool = False) -> Multiplier:
        """For a product with the tile's rows."""
        tiling, instruction = self.tiling, self.wgmma or self.instruction
        threads = self.wgmma.threads if self.wgmma else self.target.wave_size
        group, lane = self.thread // threads, self.thread % threads
        height = tiling.rows * threads // (tiling.row_waves * self.target.wave_size)
        width = columns // tiling.column_waves
        tops = [group // tiling.column_waves * height + n for n in range(0, height, instruction.rows)]
        lefts = [group % tiling.column_waves * width + n for n in range(0, width, instruction.columns)]
        if self.wgmma:
            kind = PromotingMultiplier if promotes else WarpgroupMultiplier
            return kind(self.builder, self.wgmma, lane, tops, lefts, self.lag)
        return WaveMultiplier(self.builder, self.instruction, lane, tops, lefts)

    def run(
        self, stager: Stager, start: list[Vec], body: Body, *, peel: bool, last: Body | None = None
    ) -> list[Vec]:
        """Carries values through every step. With `peel`, the last has code of its own, by default `body`."""

        def step(number: Index, carried: list[Vec], body: Body = body) -> list[Vec]:
            stage = stager.acquire(number)
            carried = body(Step(number, stage, functools.partial(stager.prefetch, number)), carried)
            stager.release(number)
            return carried

        carried = self.builder.loop(self.taken - int(peel), start, step)
        return step(self.taken - 1, carried, last or body) if peel else carried

    def _memory(self, nbytes: int, at: ir.Value | None) -> Memory:
        dtype = self.instruction.operand
        pointer, mark = at or self.builder.tile_memory(nbytes), self.copier.mark_read if self.copier else None
        return Memory(self.builder, pointer, dtype, nbytes // dtype.itemsize, mark_load=mark)
