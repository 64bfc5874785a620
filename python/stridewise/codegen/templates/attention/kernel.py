"""softmax(score(Q Kᵀ)) V on any chip, without the scores ever reaching memory.

Each wave owns a strip of queries. The main loop walks the keys, as many in a step as a K tile has elements.
"""

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.attention.online_softmax import OnlineSoftmax
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.attention.tiling import tiling_options
from stridewise.codegen.templates.mainloop.loop import MainLoop, Step
from stridewise.codegen.templates.mainloop.multipliers import Tile, WaveMultiplier
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, GlobalTile, Transfer, reordered

_MOST_QUERY_VECTORS_KEPT = 8


def emit_attention(fused: FusedFunction) -> None:
    problem, builder, target = AttentionProblem(fused), fused.builder, fused.builder.target
    q, k, v, tiling = problem.q, problem.k, problem.v, fused.choose(*tiling_options(problem))
    blocks = problem.batch, -(-q.rows // tiling.rows), -(-v.rows // tiling.columns)
    (batch, down, across), thread = builder.launch_tiles(blocks, tiling.waves * target.wave_size)
    first_query, first_column = down * tiling.rows, across * tiling.columns
    instruction = target.instruction(problem.operand)
    keys = K_TILE_BYTES // instruction.operand.itemsize

    loop = MainLoop(fused, tiling, problem.operand, thread, steps=-(-k.rows // keys), lag=0)
    key_tile = loop.tile(keys, -(-q.depth // keys))
    value_tile = loop.tile(keys, tiling.columns // keys) if loop.wgmma else loop.tile(tiling.columns, 1)
    scoring, mixing = loop.multiplier(keys), loop.multiplier(tiling.columns, takes_results=True)
    softmax = OnlineSoftmax(problem, scoring, batch, first_query)
    # In this order, a lane's scores are whole vectors of keys, as it wants them for the second product.
    key_order = scoring.interleaving(key_tile.width) if instruction.chains and not loop.wgmma else ()

    def transfers(step: Index) -> list[Transfer]:
        values = Transfer(value_tile, v, batch, first_column, step * keys)
        if loop.wgmma:
            values = Transfer(value_tile, v.transposed(), batch, step * keys, first_column)
        return [Transfer(key_tile, k, batch, step * keys, ZERO, key_order), values]

    queries: Tile
    if isinstance(scoring, WaveMultiplier):
        vectors = -(-q.depth // key_tile.width)
        queries = GlobalTile(fused, q, instruction.operand, batch, first_query, ZERO, vectors)
        in_a_step = len(instruction.vectors(0)) * len(instruction.left_rows(0))
        if keeps_queries := -(-vectors // instruction.vectors_deep) * in_a_step <= _MOST_QUERY_VECTORS_KEPT:
            scoring.preload(queries)
        stager = ThreadStager(loop, transfers)
    else:
        queries, keeps_queries = loop.tile(tiling.rows, key_tile.k_tiles, staged=False), True
        stager = ThreadStager(loop, transfers, once=[Transfer(queries, q, batch, first_query, ZERO)])

    def score(step: Step) -> list[Vec]:
        staged = key_tile.stage(step.stage)
        if keeps_queries:
            return scoring.multiply(queries, staged, scoring.zeros(), step.prefetch)

        def add(n: Index, sums: list[Vec]) -> list[Vec]:
            return scoring.multiply(queries.k_tile(n), staged.k_tile(n), sums, lambda: None)

        step.prefetch()
        # Unless the queries load in a loop of their own, LLVM keeps them in registers anyway.
        return builder.loop(staged.k_tiles, scoring.zeros(), add)

    def attend(step: Step, carried: list[Vec]) -> list[Vec]:
        mixed, state = carried[: len(mixing.lefts)], carried[len(mixing.lefts) :]
        state, weights, decay = softmax.update(
            state,
            scoring.finish(score(step)),
            lambda column: step.number * keys + reordered(column, key_order),
        )
        mixed = mixing.multiply_results(weights, value_tile.stage(step.stage), [x * decay for x in mixed])
        return mixed + state

    # Peeled, only the last step has to mask the keys past the end.
    carried = loop.run(stager, mixing.zeros() + softmax.start(), attend, peel=True)
    mixed, state = carried[: len(mixing.lefts)], carried[len(mixing.lefts) :]
    softmax.store(state, mixing, mixing.finish(mixed), first_column)
