"""A GEMM in which a workgroup computes a tile of the result, from tiles of the factors in shared memory."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.large_tiles import large_tilings
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.staging import Staging
from stridewise.codegen.templates.mainloop.interleaving import run_interleaved
from stridewise.codegen.templates.mainloop.loop import MainLoop, Stager, Step, Tiling
from stridewise.codegen.templates.mainloop.multipliers import WaveMultiplier
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import (
    K_TILE_VECTORS,
    Factor,
    RowOrder,
    SharedTile,
    Transfer,
    bank_swizzle,
    depth_swizzle,
    transposing_swizzle,
)
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.support.sizes import divisor, known, usual
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction

# Of 16-bit results. Gates take more columns for each result.
_COLUMNS_IN_A_VECTOR, _LONGEST_RUN = 8, 16
# With no more in each, the lanes that share a row of results cannot fill a sector of memory.
_NARROW_STORE_BYTES = 4
# For its sums and the epilogue's operands.
_REGISTERS_OF_A_SHORT_KERNEL = 80


def emit_tiled(fused: FusedFunction, problem: Problem, operand: str, tiling: Tiling) -> None:
    (batch, down, across), thread = fused.builder.launch_tiles(
        problem.blocks(tiling.rows, tiling.columns), tiling.waves * fused.builder.target.wave_size
    )
    corner = batch, down * tiling.rows, across * tiling.columns
    product = TileProduct(fused, problem, operand, tiling, thread)
    stager = ThreadStager(product.loop, functools.partial(product.transfers, corner))
    if tiling in large_tilings(fused, problem, operand):
        assert isinstance(product.multiplier, WaveMultiplier)
        sums = run_interleaved(product.loop, stager, product.multiplier, product.left, product.right)
    else:
        product.preload_if_short(corner)
        sums = product.accumulate(stager)
    product.store(corner, product.multiplier.finish(sums))


class TileProduct:
    """The work for one tile of the result, whose corner is a (batch, row, column)."""

    def __init__(
        self, fused: FusedFunction, problem: Problem, operand: str, tiling: Tiling, thread: Index
    ) -> None:
        instruction = fused.builder.target.instruction(operand)
        steps, lag = self._steps(problem, tiling, instruction)
        wgmma = fused.builder.target.warpgroup_instructions.get(operand)
        self.promotes = (
            tiling.multiplier == "warpgroup" and wgmma is not None and wgmma.promotes(problem.depth)
        )
        self.problem = problem
        self.loop = MainLoop(fused, tiling, operand, thread, steps, 0 if self.promotes else lag)
        self._operand = operand
        self._depth = tiling.k_tiles * K_TILE_VECTORS * VECTOR_BYTES // instruction.operand.itemsize
        self.left, self.right = self._tiles()
        self.multiplier = self.loop.multiplier(tiling.columns, promotes=self.promotes)
        run, nbytes = self._stores()
        self._is_narrow = nbytes <= _NARROW_STORE_BYTES and run <= self.multiplier.instruction.run
        self._run, self._order = (run, ()) if self._is_narrow else self._runs(run)

    def transfers(self, corner: Indices, step: Index) -> list[Transfer]:
        (batch, top, leftmost), k = corner, step * self._depth
        sides = (
            (self.left, self.problem.left, top, ()),
            (self.right, self.problem.right, leftmost, self._order),
        )
        return [
            Transfer(tile, factor.transposed(), batch, k, first)
            if tile.is_transposed
            else Transfer(tile, factor, batch, first, k, order)
            for tile, factor, first, order in sides
        ]

    def accumulate(self, stager: Stager) -> list[Vec]:
        def add(step: Step, sums: list[Vec]) -> list[Vec]:
            left, right = self.left.stage(step.stage), self.right.stage(step.stage)
            return self.multiplier.multiply(left, right, sums, step.prefetch)

        # Loads into registers have no branch to skip them in the last step.
        peel = self.loop.tiling.stager == "registers"
        return self.loop.run(stager, self.multiplier.zeros(), add, peel=peel)

    def preload(self, corner: Indices, registers: int) -> None:
        """Has the epilogue's operands arrive during the main loop, in so many registers at most."""
        if not (self._is_narrow or self.promotes):
            points = [
                (row, column, x.width) for row, column, x in self._results(corner, self.multiplier.zeros())
            ]
            self.problem.preload(self.loop.fused, corner[0], points, registers)

    def preload_if_short(self, corner: Indices) -> None:
        """With small tiles on an idle chip, waiting for them last would be much of the kernel's time."""
        builder, tiling = self.loop.builder, self.loop.tiling
        if builder.is_one_round:
            self.preload(
                corner, _REGISTERS_OF_A_SHORT_KERNEL - tiling.rows * tiling.columns // builder.threads
            )

    def store(self, corner: Indices, sums: list[Vec]) -> None:
        if not (self._order or self._is_narrow):
            sums = self.multiplier.exchanged(sums, self._run)
        self.problem.store(self.loop.fused, corner[0], self._results(corner, sums))

    def _results(self, corner: Indices, sums: list[Vec]) -> Iterator[tuple[Index, Index, Vec]]:
        results = self.multiplier.results_along_rows if self._is_narrow else self.multiplier.results
        found = list(results(sums, self._run))
        if self.loop.instruction.operand.itemsize == 1 and not self._is_narrow:
            # Codes have several scales and offsets for each column, which would not all fit in registers.
            found.sort(key=lambda each: each[1].constant)
        return ((corner[1] + row, corner[2] + column, values) for row, column, values in found)

    def _steps(self, problem: Problem, tiling: Tiling, instruction: MatrixInstruction) -> tuple[int, int]:
        """And by how many the products lag."""
        steps = -(-problem.k_tiles(instruction) // tiling.k_tiles)
        return steps, tiling.lag(steps)

    def _stores(self) -> tuple[int, int]:
        return _stored_run(self.loop.fused, self.problem)

    def _tiles(self) -> Iterator[SharedTile]:
        problem, tiling = self.problem, self.loop.tiling
        return map(self._tile, (problem.left, problem.right), (tiling.rows, tiling.columns))

    def _tile(self, factor: Factor, rows: int) -> SharedTile:
        loop, instruction, k_tiles = self.loop, self.loop.instruction, self.loop.tiling.k_tiles
        width = VECTOR_BYTES // instruction.operand.itemsize
        if self._is_transposed(factor, rows):
            tile = replace(loop.tile(self._depth, rows * k_tiles // self._depth), is_transposed=True)
            return replace(tile, swizzle=depth_swizzle) if tile.swizzle is bank_swizzle else tile
        tile = loop.tile(rows, k_tiles)
        if loop.wgmma:
            return tile
        enough = (n for n in (1, 2, 4) if n >= instruction.vectors_deep and known(factor.depth <= n * width))
        # A transposed tile is always read in full.
        sides = (self.problem.left, loop.tiling.rows), (self.problem.right, loop.tiling.columns)
        is_whole = any(self._is_transposed(*side) for side in sides)
        swizzle = tile.swizzle if factor.contiguous_in_k or width < 8 else transposing_swizzle
        return replace(tile, used_vectors=None if is_whole else next(enough, None), swizzle=swizzle)

    def _is_transposed(self, factor: Factor, rows: int) -> bool:
        return Staging.of(self.loop.fused, factor, self._operand).is_transposed(self.loop.tiling, rows)

    def _runs(self, run: int) -> tuple[int, RowOrder]:
        """How many consecutive columns a thread can store, and the order of rows that gives it those.

        With no order, lanes exchange their results.
        """
        problem, multiplier, right = self.problem, self.multiplier, self.problem.right
        order = multiplier.interleaving(run)
        # Rows that load along K come in any order for nothing.
        is_free = right.contiguous_in_k and not self.right.is_transposed
        if self.loop.tiling.stager == "tma":
            # The order takes a tile map's spare axes, and its groups cannot cross the edge.
            group, tiling = math.prod(n for n, _ in order), self.loop.tiling
            is_free &= (
                problem.batch == 1
                and math.gcd(divisor(right.rows), tiling.columns // tiling.cluster) % group == 0
            )
        if is_free:
            return run, order
        is_needed = problem.least_run > multiplier.instruction.run
        if (run >= _COLUMNS_IN_A_VECTOR or is_needed) and multiplier.exchanges(_COLUMNS_IN_A_VECTOR):
            return _COLUMNS_IN_A_VECTOR, ()
        return problem.least_run, multiplier.interleaving(problem.least_run)


def _stored_run(fused: FusedFunction, problem: Problem) -> tuple[int, int]:
    """How many consecutive columns one store can take, and in how many bytes."""
    output = max(fused.outputs, key=lambda each: usual(layout_of(each).span))
    layout, itemsize = layout_of(output), dtype_of(output).itemsize
    aligned = layout.aligned_run(layout.order[-1]) if layout.rank else 1
    most = math.gcd(aligned, VECTOR_BYTES // itemsize, _COLUMNS_IN_A_VECTOR) * problem.least_run
    run = math.gcd(divisor(problem.right.rows), most, _LONGEST_RUN)
    return run, run // problem.least_run * itemsize
