"""The main loop in which each wave multiplies for itself, from operands in its registers."""

from dataclasses import replace

from stridewise.codegen.emit.index import ZERO, Index
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.attention.wave_products import StripMultiplier
from stridewise.codegen.templates.attention.wave_tilings import Footprint
from stridewise.codegen.templates.attention.workgroup import Workgroup
from stridewise.codegen.templates.mainloop.loop import Step, Tiling
from stridewise.codegen.templates.mainloop.multipliers import Multiplier
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import (
    K_TILE_VECTORS,
    GlobalTile,
    SharedTile,
    Transfer,
    depth_swizzle,
)


def attend_by_waves(problem: AttentionProblem, tiling: Tiling) -> None:
    own, footprint = _WaveWorkgroup(problem, tiling), Footprint(problem, tiling)
    loop, scoring, mixing, instruction = own.loop, own.scoring, own.mixing, own.loop.instruction
    assert isinstance(scoring, StripMultiplier) and isinstance(mixing, StripMultiplier)
    if footprint.registers < loop.target.registers_for(instruction, tiling.waves):
        loop.builder.annotate(loop.target.backend.occupancy_attributes(footprint.waves_on_a_simd))
    value_tile = loop.tile(*footprint.value_tile)
    if problem.transposes_values:
        value_tile = replace(value_tile, swizzle=depth_swizzle, is_transposed=True)
    vectors = -(-problem.q.depth // own.key_tile.width)
    unstaged = GlobalTile(
        problem.fused, problem.q, instruction.operand, own.batch, own.first_row, ZERO, vectors
    )
    if footprint.keeps_queries:
        scoring.preload(unstaged)
    once = [] if footprint.keeps_queries or footprint.reloads_queries else [own.query_transfer()]
    queries = once[0].tile if once else unstaged

    def transfers(step: Index) -> list[Transfer]:
        keys, first_key = own.key_transfer(step), own.first_key(step)
        if not value_tile.is_transposed:
            return [keys, Transfer(value_tile, problem.v, own.batch, own.first_column, first_key)]
        # A read with an order of k of its own deals out rows as the scores' columns were dealt out.
        order = own.key_order if instruction.read_shared else ()
        return [
            keys,
            Transfer(value_tile, problem.v_by_key, own.batch, first_key, own.first_column, order),
        ]

    def score(step: Step) -> list[Vec]:
        staged = own.key_tile.stage(step.stage)
        own.scores.preload(step.number)
        step.prefetch()
        if footprint.keeps_queries:
            return scoring.multiply(queries, staged, scoring.zeros(), lambda: None)

        def add(n: Index, sums: list[Vec]) -> list[Vec]:
            return scoring.multiply(queries.k_tile(n), staged.k_tile(n), sums, lambda: None)

        if isinstance(queries, GlobalTile):
            # Unless the queries load in a loop of their own, LLVM keeps them in registers after all.
            return loop.builder.loop(staged.k_tiles, scoring.zeros(), add)
        # Multiply-adds would be too many to unroll.
        looped = 0 if instruction.on_matrix_cores else vectors // K_TILE_VECTORS
        sums, rest = loop.builder.loop(looped, scoring.zeros(), add), vectors - looped * K_TILE_VECTORS
        left, right = (replace(x, start=x.start + looped, used_vectors=rest) for x in (queries, staged))
        return scoring.multiply(left, right, sums, lambda: None) if rest else sums

    def attend(step: Step, carried: list[Vec]) -> list[Vec]:
        mixed, state = own.parts(carried)
        weights, mixed, state = own.softmax.advance(state, scoring.finish(score(step)), step.number, mixed)
        return mixing.mix(weights, value_tile.stage(step.stage), mixed) + state

    if not problem.op.weigh:
        own.store(loop.run(ThreadStager(loop, transfers, once), own.start(), attend, peel=own.is_unrolled))
        return

    # A weight can be quantised only once its row's sum is known, so the keys are walked twice.
    def measure(step: Step, state: list[Vec]) -> list[Vec]:
        return own.softmax.advance(state, scoring.finish(score(step)), step.number, [])[2]

    def mix(step: Step, mixed: list[Vec]) -> list[Vec]:
        weights = weigh(scoring.finish(score(step)), step.number)
        return mixing.mix(weights, value_tile.stage(step.stage), mixed)

    stager = ThreadStager(loop, lambda step: [own.key_transfer(step)], once)
    weigh = own.softmax.weigher(loop.run(stager, own.softmax.start(), measure, peel=False))
    stager.drain()
    loop.builder.barrier()
    stager = ThreadStager(loop, transfers)
    mixed = loop.run(stager, mixing.zeros(), mix, peel=False)
    stager.drain()
    own.results.store_columns(mixing.finish(mixed))


class _WaveWorkgroup(Workgroup):
    def _prepare_products(self) -> tuple[SharedTile, Multiplier, Multiplier]:
        (key_tile, scoring, mixing), loop = super()._prepare_products(), self.loop
        exchange = None
        if not loop.instruction.on_matrix_cores:
            # Four rows write two vectors each at once, and eight rows read one.
            tile = loop.tile(self.tiling.rows, 1, staged=False)
            exchange = replace(tile, swizzle=lambda row: row % 4 * 2 + row // 4 % 2)
        lefts = mixing.lefts[
            : self.problem.multiplied_columns(self.tiling.columns) // loop.instruction.columns
        ]
        # The weights are already scaled clear of the subnormals.
        for_weights = replace(StripMultiplier(**vars(mixing)), lefts=lefts, left_scale=1, exchange=exchange)
        return key_tile, StripMultiplier(**vars(scoring)), for_weights
