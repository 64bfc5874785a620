"""One workgroup's share of an attention: a tile of queries, its tiles of keys, and some columns of values."""

from stridewise.codegen.emit.index import ZERO, Index, as_index, unflatten
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.attention.key_range import KeyTiles
from stridewise.codegen.templates.attention.online_softmax import OnlineSoftmax
from stridewise.codegen.templates.attention.problem import AttentionProblem, Place
from stridewise.codegen.templates.attention.results import Results
from stridewise.codegen.templates.attention.scores import Scores
from stridewise.codegen.templates.mainloop.loop import MainLoop, Tiling
from stridewise.codegen.templates.mainloop.multipliers import Multiplier
from stridewise.codegen.templates.mainloop.tiles import SharedTile, Transfer
from stridewise.support import sizes


class Workgroup:
    def __init__(self, problem: AttentionProblem, tiling: Tiling, extra_steps: int = 0) -> None:
        """Its loop takes a step for each tile of keys, and then the extra ones."""
        self.problem, self.tiling, fused = problem, tiling, problem.fused
        place, thread = _launch(problem, tiling)
        self.batch, _, self.first_row, self.first_column = place
        self.keys = tiling.k_tiles * problem.keys_in_a_k_tile
        self.tiles = KeyTiles(problem, place, tiling.rows, self.keys, thread)
        steps = problem.key_tiles(self.keys) + extra_steps
        self.loop = loop = MainLoop(fused, tiling, problem.operand, thread, steps, lag=0)
        loop.taken = self.tiles.count + extra_steps
        self.key_tile, self.scoring, self.mixing = self._prepare_products()
        # In this order a lane's scores are whole vectors of keys, as masks are loaded and weights multiplied.
        run = self.key_tile.width if problem.instruction.chains else 1
        self.key_order = self.scoring.interleaving(run)
        self.scores = Scores(problem, self.scoring, run, self.tiles, self.batch, self.first_row)
        self.softmax = OnlineSoftmax(problem, self.scoring, self.scores)
        self.results = Results(problem, place, self.mixing, self.scores.rows)

    @property
    def is_unrolled(self) -> bool:
        """Two steps need no loop, and the second then loads nothing."""
        return self.loop.taken == as_index(2)

    def first_key(self, step: Index) -> Index:
        return self.tiles.number(step) * self.keys

    def query_transfer(self) -> Transfer:
        """Into a tile that this allocates."""
        tile = self.loop.tile(self.tiling.rows, self.problem.k_tiles, staged=False)
        return Transfer(tile, self.problem.q, self.batch, self.first_row, ZERO)

    def key_transfer(self, step: Index) -> Transfer:
        return Transfer(self.key_tile, self.problem.k, self.batch, self.first_key(step), ZERO, self.key_order)

    def start(self) -> list[Vec]:
        """What the loop carries: the fragments of weights times V, and the softmax's state."""
        return self.mixing.zeros() + self.softmax.start()

    def parts(self, carried: list[Vec]) -> tuple[list[Vec], list[Vec]]:
        fragments = len(self.mixing.tops) * len(self.mixing.lefts)
        return carried[:fragments], carried[fragments:]

    def store(self, carried: list[Vec]) -> None:
        (mixed, state), loop = self.parts(carried), self.loop
        if loop.copier and loop.taken.terms and (loop.wgmma or self.tiling.stages > 2):
            # The first copies started before it was known that their steps would be taken.
            loop.copier.wait_group(0)
        self.softmax.store(state, self.results, self.mixing.finish(mixed))

    def _prepare_products(self) -> tuple[SharedTile, Multiplier, Multiplier]:
        """The tile of keys, and the multipliers that make scores and that mix values."""
        key_tile, multiplier = self.loop.tile(self.keys, self.problem.k_tiles), self.loop.multiplier
        return key_tile, multiplier(self.keys), multiplier(self.tiling.columns)


def _launch(problem: AttentionProblem, tiling: Tiling) -> tuple[Place, Index]:
    """Under a causal mask the last queries take longest, so they go first and the short ones fill the gaps.

    That is done for a few heads at a time, whose keys then stay in the cache.
    """
    op, builder, target = problem.op, problem.fused.builder, problem.fused.builder.target
    down, across = -(-problem.q.rows // tiling.rows), -(-problem.v.rows // tiling.columns)
    batches, threads = problem.batch * problem.pieces, tiling.waves * target.wave_size
    if op.window_of_keys.after is None and not any(map(problem.varies_by_row, op.key_ranges)):
        (batch, row, column), thread = builder.launch_tiles((batches, down, across), threads)
    else:
        wanted = -(-2 * target.compute_units // target.chiplets // max(sizes.usual(down * across), 1))
        heads = max(n for n in range(1, wanted + 1) if sizes.divisor(batches) % n == 0)
        (section, number, _), thread = builder.launch_tiles(
            (batches // heads, down * heads * across, 1), threads
        )
        from_last, head, column = unflatten(number, (down, heads, across))
        batch, row = section * heads + head, down - 1 - from_last
    return Place(
        batch // problem.pieces, batch % problem.pieces, row * tiling.rows, column * tiling.columns
    ), thread
