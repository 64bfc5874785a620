"""The main loop in which each wave multiplies for itself, from operands in its registers."""

import numpy as np

from stridewise.codegen.emit.index import ZERO, Index
from stridewise.codegen.emit.registers import U32, Vec
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.attention.tiling import keeps_queries, stages_queries
from stridewise.codegen.templates.attention.workgroup import Workgroup
from stridewise.codegen.templates.mainloop.loop import Step, Tiling
from stridewise.codegen.templates.mainloop.multipliers import WaveMultiplier
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import GlobalTile, Transfer
from stridewise.support import dtypes
from stridewise.targets.target import Target


def attend_by_waves(problem: AttentionProblem, tiling: Tiling) -> None:
    own = Workgroup(problem, tiling)
    loop, scoring, mixing, instruction = own.loop, own.scoring, own.mixing, own.loop.instruction
    assert isinstance(scoring, WaveMultiplier) and isinstance(mixing, WaveMultiplier)
    value_tile = loop.tile(tiling.columns, 1)
    once = [own.query_transfer()] if stages_queries(problem, tiling) else []
    vectors = -(-problem.q.depth // own.key_tile.width)
    unstaged = GlobalTile(
        problem.fused, problem.q, instruction.operand, own.batch, own.first_row, ZERO, vectors
    )
    if are_kept := keeps_queries(problem, tiling):
        scoring.preload(unstaged)
    queries = once[0].tile if once else unstaged

    def transfers(step: Index) -> list[Transfer]:
        values = Transfer(value_tile, problem.v, own.batch, own.first_column, own.first_key(step))
        return [own.key_transfer(step), values]

    def score(step: Step) -> list[Vec]:
        staged = own.key_tile.stage(step.stage)
        own.scores.preload(step.number)
        step.prefetch()
        if are_kept:
            return scoring.multiply(queries, staged, scoring.zeros(), lambda: None)

        def add(n: Index, sums: list[Vec]) -> list[Vec]:
            return scoring.multiply(queries.k_tile(n), staged.k_tile(n), sums, lambda: None)

        # Unless the queries load in a loop of their own, LLVM keeps them in registers anyway.
        return loop.builder.loop(staged.k_tiles, scoring.zeros(), add)

    def attend(step: Step, carried: list[Vec]) -> list[Vec]:
        mixed, state = own.parts(carried)
        weights, mixed, state = own.softmax.advance(state, scoring.finish(score(step)), step.number, mixed)
        factor = [_rounded(row, instruction.operand, loop.target) for row in weights]
        return mixing.multiply_results(factor, value_tile.stage(step.stage), mixed) + state

    own.store(loop.run(ThreadStager(loop, transfers, once), own.start(), attend, peel=own.is_unrolled))


def _rounded(weights: Vec, dtype: np.dtype, target: Target) -> Vec:
    if dtype != dtypes.BF16 or target.rounds_to_bf16:
        return weights.to(dtype)
    # To break ties to even and keep NaN would take four more instructions. The row's sum has any NaN.
    return ((weights.bits_as(U32) + (1 << 15)) >> 16).to(np.dtype(np.uint16)).bits_as(dtype)
