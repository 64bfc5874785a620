"""The main loop with wgmma, which multiplies tiles in shared memory in the background.

Two warpgroups can take turns: one multiplies while the other does its softmax. A turn scores a tile of keys,
and multiplies the weights of the step before by their values. A stage then holds those earlier values, and
one more step ends the loop.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from mlir import ir

from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.attention.problem import AttentionProblem
from stridewise.codegen.templates.attention.tiling import STAGES_FOR_TURNS
from stridewise.codegen.templates.attention.workgroup import Workgroup
from stridewise.codegen.templates.mainloop.loop import MainLoop, Step, Tiling
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import Factor, Transfer
from stridewise.support import dtypes, sizes
from stridewise.targets.wgmma import SharedOperand, Wgmma

# The elements in a row of a K tile.
_WIDTH = 64


def attend_by_warpgroups(problem: AttentionProblem, tiling: Tiling) -> None:
    steps = problem.key_tiles(tiling.k_tiles * _WIDTH)
    takes_turns = tiling.rows > Wgmma.rows and tiling.stages == STAGES_FOR_TURNS <= sizes.greatest(steps)
    lag = int(takes_turns)
    own = Workgroup(problem, tiling, extra_steps=lag)
    loop, wgmma = own.loop, own.loop.wgmma
    assert wgmma
    value_tile = loop.tile(own.keys, -(-tiling.columns // _WIDTH))
    queries = own.query_transfer()

    def transfers(step: Index) -> list[Transfer]:
        keys, values = own.key_transfer(step), problem.v.transposed()
        if takes_turns:
            keys, values = (
                keys._replace(factor=_only_if(keys.factor, step - own.tiles.count)),
                _only_if(values, -1 * step),
            )
        first_key = own.first_key(step - lag)
        return [keys, Transfer(value_tile, values, own.batch, first_key, own.first_column, own.key_order)]

    def fragments(sums: list[ir.Value]) -> list[Vec]:
        scalars, size = [Vec(x, dtypes.F32) for x in sums], wgmma.results_per_lane
        return [Vec.join(scalars[start : start + size]) for start in range(0, len(scalars), size)]

    def awaited(started: list[Vec], in_flight: int = 0) -> list[Vec]:
        return fragments(wgmma.wait_group(_scalars(started), in_flight))

    def start_scoring(step: Step) -> list[Vec]:
        staged = own.key_tile.stage(step.stage)
        sums: list[ir.Value] = []
        for n in range(staged.k_tiles):
            factors = queries.tile.k_tile(n).pointer(own.scoring.tops[0]), staged.k_tile(n).pointer(0)
            left, right = map(SharedOperand, factors)
            sums = wgmma.multiply(left, right, sums or own.keys // 2, problem.q.depth - n * _WIDTH)
        return fragments(sums)

    def start_mixing(step: Step, weights: list[Vec], mixed: list[Vec]) -> list[Vec]:
        """One group of products for each K tile of the values."""
        runs = [
            row.part(at, wgmma.run).value for at in range(0, weights[0].width, wgmma.run) for row in weights
        ]
        staged, sums, started = value_tile.stage(step.stage), _scalars(mixed), []
        for n in range(staged.k_tiles):
            share = sums[n * _WIDTH // 2 :][: _WIDTH // 2]
            started += wgmma.multiply_results(runs, staged.k_tile(n).pointer(0), share)
        return fragments(started)

    def attend(step: Step, carried: list[Vec]) -> list[Vec]:
        earlier, state = own.parts(carried[2 * lag :])
        own.scores.preload(step.number)
        products = start_scoring(step)
        mixed = start_mixing(step, carried[:2], earlier) if turns else earlier
        if turns:
            turns.hand_over()
        step.prefetch()
        update = own.softmax.update(state, awaited(products, lag * value_tile.k_tiles), step.number)
        if turns:
            wgmma.wait_no_sooner_than(functools.reduce(Vec.__add__, update.sums).value)
            mixed = awaited(mixed)
        rescaled = loop.builder.rarely(update.has_moved, mixed, lambda: update.rescale(mixed))
        weights = [row.to(wgmma.operand) for row in update.weights]
        return (
            weights + rescaled if turns else awaited(start_mixing(step, weights, rescaled))
        ) + update.state

    def drain(step: Step, carried: list[Vec]) -> list[Vec]:
        mixed, state = own.parts(carried[2:])
        return awaited(start_mixing(step, carried[:2], mixed)) + state

    stager = ThreadStager(loop, transfers, once=[queries])
    turns = _Turns(loop, wgmma, stager) if takes_turns else None
    start = [Vec.constant(0, wgmma.operand).spread(own.keys // 4)] * 2 * lag + own.start()
    if not turns:
        own.store(loop.run(stager, start, attend, peel=own.is_unrolled))
        return
    with turns.taken():
        carried = loop.run(turns, start, attend, peel=True, last=drain)
    own.store(carried)


class _Turns:
    """A warpgroup waits for its turn before its products, and gives it away as soon as they are issued.

    The turn also says that the giver's copies have arrived, and that it has left the stage before. So the
    second warpgroup, whose turn comes later, may copy its share a step further ahead than the first. No
    factor may pass through registers.
    """

    def __init__(self, loop: MainLoop, wgmma: Wgmma, stager: ThreadStager) -> None:
        self._loop, self._wgmma, self._stager = loop, wgmma, stager
        self._own, self.release = loop.builder.thread // wgmma.threads, stager.release

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        self._stager.acquire(ZERO)
        with self._loop.builder.only_where(within(self._own - 1, 1)):
            self.hand_over()
        yield
        with self._loop.builder.only_where(within(self._own, 1)):
            self.hand_over()

    def acquire(self, step: Index) -> Index:
        assert self._loop.target.async_copy
        self._loop.target.async_copy.wait_group(0)
        self._wgmma.publish()
        self._wgmma.await_turn(self._number().value)
        return step % self._loop.tiling.stages

    def prefetch(self, step: Index) -> None:
        self._stager.prefetch(step + self._own - 1)

    def hand_over(self) -> None:
        self._wgmma.give_turn((1 - self._number()).value)

    def _number(self) -> Vec:
        return self._loop.builder.emit(self._own).to(dtypes.I32)


def _scalars(vectors: list[Vec]) -> list[ir.Value]:
    return [x[n].value for x in vectors for n in range(x.width)]


def _only_if(factor: Factor, bound: Index) -> Factor:
    """All zeros, and not read, unless the bound is negative."""

    def locate(*at: Index) -> tuple[Indices, Mask]:
        index, inside = factor.locate(*at)
        return index, (*inside, bound)

    return replace(factor, locate=locate)
