"""A GEMM in which a workgroup computes a tile of the result, from tiles of the factors in shared memory."""

import functools

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.mainloop.loop import MainLoop, Stager, Step, Tiling
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import Transfer

# This many 16-bit results fill a vector.
_COLUMNS_STORED_TOGETHER = 8


def emit_tiled(fused: FusedFunction, problem: Problem, operand: str, tiling: Tiling) -> None:
    (batch, down, across), thread = fused.builder.launch_tiles(
        problem.blocks(tiling.rows, tiling.columns), tiling.waves * fused.builder.target.wave_size
    )
    corner = batch, down * tiling.rows, across * tiling.columns
    product = TileProduct(fused, problem, operand, tiling, thread)
    sums = product.accumulate(ThreadStager(product.loop, functools.partial(product.transfers, corner)))
    product.store(corner, product.multiplier.finish(sums))


class TileProduct:
    """The work for one tile of the result, whose corner is a (batch, row, column)."""

    def __init__(
        self, fused: FusedFunction, problem: Problem, operand: str, tiling: Tiling, thread: Index
    ) -> None:
        steps = -(-problem.k_tiles(fused.builder.target.instruction(operand)) // tiling.k_tiles)
        self.problem, self.loop = problem, MainLoop(fused, tiling, operand, thread, steps, tiling.lag(steps))
        self.left = self.loop.tile(tiling.rows, tiling.k_tiles)
        self.right = self.loop.tile(tiling.columns, tiling.k_tiles)
        self.multiplier = self.loop.multiplier(tiling.columns)
        # A copy takes rows in any order for nothing, so each thread can end up with whole vectors to store.
        self.run = problem.least_run if tiling.stager == "registers" else _COLUMNS_STORED_TOGETHER

    def transfers(self, corner: Indices, step: Index) -> list[Transfer]:
        (batch, top, leftmost), k = corner, step * self.left.vectors * self.left.width
        left = Transfer(self.left, self.problem.left, batch, top, k)
        order = self.multiplier.interleaving(self.run)
        return [left, Transfer(self.right, self.problem.right, batch, leftmost, k, order)]

    def accumulate(self, stager: Stager) -> list[Vec]:
        def add(step: Step, sums: list[Vec]) -> list[Vec]:
            left, right = self.left.stage(step.stage), self.right.stage(step.stage)
            return self.multiplier.multiply(left, right, sums, step.prefetch)

        # Loads into registers have no branch to skip them in the last step.
        peel = self.loop.tiling.stager == "registers"
        return self.loop.run(stager, self.multiplier.zeros(), add, peel=peel)

    def store(self, corner: Indices, sums: list[Vec]) -> None:
        (batch, top, leftmost), results = corner, self.multiplier.results(sums, self.run)
        points = ((top + row, leftmost + column, values) for row, column, values in results)
        self.problem.store(self.loop.fused, batch, points)
