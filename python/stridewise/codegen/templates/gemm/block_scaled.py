"""A product of block-scaled fp8 or fp4 on an instruction that applies the scales itself.

Codes and scales go straight from global memory into its operands, a step ahead of their products.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, Indices, Variable, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.emit.view_indices import operand_index
from stridewise.codegen.templates.gemm.partials import Partials
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.mainloop.multipliers import chunks
from stridewise.codegen.templates.mainloop.tiles import Factor
from stridewise.codegen.variants import Option, by_work
from stridewise.dialects.tensor_type import dtype_of
from stridewise.passes.analysis.microscaling import Microscaled, microscaled_factors
from stridewise.passes.analysis.terms import Viewed
from stridewise.support import dtypes, sizes
from stridewise.targets.target import VECTOR_BYTES, ScaledOperand

# Of the instruction: its rows and columns, its depth, and how many elements share a scale.
_SIDE, _DEPTH, _BLOCK = 16, 128, 32
_SCALE_OF_ONE = 127
# A step's time is in rows loaded, and a trip to memory takes as long as so many.
_ROWS_IN_A_TRIP = 200

# Masks what has been loaded, which is what waits for it.
Pending = Callable[[], list[Vec]]


@dataclass(frozen=True)
class BlockScaled:
    # Of a wave.
    rows: int
    columns: int
    # The waves are a square with this side, or so many slices that divide K.
    side: int
    slices: int


_SCHEDULES = [BlockScaled(n, n, 2, 1) for n in (64, 32)] + [
    BlockScaled(16, 32, 1, 4),
    BlockScaled(16, 16, 1, 8),
]


class ScaledProduct(NamedTuple):
    problem: Problem
    left: Microscaled
    right: Microscaled

    @staticmethod
    def of(fused: FusedFunction, problem: Problem) -> "ScaledProduct | None":
        found = microscaled_factors(fused.anchors[0]) if fused.builder.target.scaled_multiply else []
        if not found or fused.gates or sizes.divisor(problem.depth) % _BLOCK:
            return None
        product = ScaledProduct(problem, *found[:: -1 if problem.is_turned else 1])
        batch, row, block = (Index({Variable(-100 - n, 1 << 24): 1}) for n in range(3))
        for factor, (_, scales, _) in product.sides:
            index, _ = factor.locate(batch, row, block * _BLOCK + element_number(_BLOCK))
            if scales and any(at.varies for at in _behind(scales, index)):
                return None
        return product

    @property
    def sides(self) -> list[tuple[Factor, Microscaled]]:
        return [(self.problem.left, self.left), (self.problem.right, self.right)]

    def options(self, fused: FusedFunction) -> list[Option[BlockScaled]]:
        def cost(schedule: BlockScaled, sized: Problem) -> float:
            blocks = math.prod(sized.blocks(schedule.rows * schedule.side, schedule.columns * schedule.side))
            rounds = -(-blocks // fused.builder.target.compute_units)
            loaded = (schedule.rows + schedule.columns) * schedule.side**2 * schedule.slices
            return -(-sized.depth // (_DEPTH * schedule.slices)) * math.hypot(
                _ROWS_IN_A_TRIP, rounds * loaded
            )

        problem = self.problem
        rows, columns, depth = problem.left.rows, problem.right.rows, problem.depth
        work, elements = (
            problem.batch * n for n in (rows * columns * depth, rows * columns + (rows + columns) * depth)
        )
        return by_work(_SCHEDULES, lambda at: [cost(x, problem.at(at)) for x in _SCHEDULES], work, elements)


def emit_block_scaled(fused: FusedFunction, product: ScaledProduct, schedule: BlockScaled) -> None:
    builder, problem, side = fused.builder, product.problem, schedule.side
    multiply, wave_size = builder.target.scaled_multiply, builder.target.wave_size
    assert multiply
    (batch, down, across), thread = builder.launch_tiles(
        problem.blocks(schedule.rows * side, schedule.columns * side), side**2 * schedule.slices * wave_size
    )
    own_slice, lower, later, group, lane = unflatten(
        thread, (schedule.slices, side, side, wave_size // _SIDE, _SIDE)
    )
    top, leftmost = (down * side + lower) * schedule.rows, (across * side + later) * schedule.columns
    tops, lefts = range(0, schedule.rows, _SIDE), range(0, schedule.columns, _SIDE)
    rows = [(product.sides[0], top + n) for n in tops] + [(product.sides[1], leftmost + n) for n in lefts]
    types = [dtypes.NAMES[dtype_of(scaled.codes.value)] for (_, scaled), _ in rows]

    def issue(step: Index) -> Pending:
        k = (step * schedule.slices + own_slice) * _DEPTH
        loads = [_operand(fused, *each, batch, first + lane, k, group) for each, first in rows]
        return lambda: [x for finish in loads for x in finish()]

    def add(carried: list[Vec]) -> list[Vec]:
        loaded = zip(types, chunks(carried, 2))
        operands = [ScaledOperand(name, x.value, scale.value) for name, (x, scale) in loaded]
        pairs, sums = (
            itertools.product(operands[: len(tops)], operands[len(tops) :]),
            carried[2 * len(rows) :],
        )
        return [Vec(multiply(*pair, x.value), x.dtype, x.width) for pair, x in zip(pairs, sums)]

    def step(number: Index, carried: list[Vec]) -> list[Vec]:
        following = issue(number + 1)
        builder.target.backend.scheduling_barrier()
        sums = add(carried)
        return following() + sums

    zeros = [Vec.constant(0, dtypes.F32).spread(4)] * (len(tops) * len(lefts))
    steps = sizes.maximum(-(-problem.depth // (_DEPTH * schedule.slices)), 1)
    sums = add(builder.loop(steps - 1, issue(ZERO)() + zeros, step))
    places = ((lane + n, group * 4 + m + element_number(4)) for n, m in itertools.product(tops, lefts))
    results = [(*place, x * (product.left.number * product.right.number)) for place, x in zip(places, sums)]
    if schedule.slices == 1:
        return problem.store(fused, batch, ((top + row, leftmost + column, x) for row, column, x in results))
    partials = Partials(schedule.slices, schedule.rows, schedule.columns)
    memory = Memory.shared(builder, dtypes.F32, partials.size)
    partials.write(memory, own_slice, results)
    return partials.store_sum(fused, memory, problem, (batch, top, leftmost))


def _operand(
    fused: FusedFunction,
    factor: Factor,
    scaled: Microscaled,
    batch: Index,
    row: Index,
    k: Index,
    group: Index,
) -> Pending:
    """A lane's words of codes, and the scale of its group's block, which in fp8 is not theirs."""
    codes, scales, _ = scaled

    def index(term: Viewed, at: Index) -> Indices:
        return _behind(term, factor.locate(batch, row, at)[0])

    def bytes_from(first: Index, count: int) -> Vec:
        loaded = fused.value_at(codes.value, index(codes, first + element_number(count)), count)
        return loaded.spread(count).bits_as(dtypes.U8)

    def vector(first: Index) -> Vec:
        if dtypes.bit_width(dtype_of(codes.value)) == 8:
            return bytes_from(first, VECTOR_BYTES)
        place = fused.place_of(codes.value, index(codes, first + element_number(_BLOCK)))
        if place and place[0].is_packed and place[0].is_one_vector(place[1], _BLOCK):
            start = place[1].element(0) // 2
            return place[0].viewed_as(dtypes.U8).load(start + element_number(VECTOR_BYTES), VECTOR_BYTES)
        apart = Vec.join([bytes_from(first + n, VECTOR_BYTES) for n in (0, VECTOR_BYTES)]) & 15
        return Vec.join([apart[n] | apart[n + 1] << 4 for n in range(0, _BLOCK, 2)])

    block, one = k + group * _BLOCK, Vec.constant(_SCALE_OF_ONE, dtypes.I32)
    is_fp8 = dtypes.bit_width(dtype_of(codes.value)) == 8
    firsts = [k + half + group * VECTOR_BYTES for half in (0, _DEPTH // 2)] if is_fp8 else [block]
    vectors = [vector(at).regrouped(dtypes.I32) for at in firsts]
    scale = scales and fused.value_at(scales.value, index(scales, block)).bits_as(dtypes.U8)

    def finish() -> list[Vec]:
        words = [fused.select(within(at, factor.depth), x, 0, x.width) for at, x in zip(firsts, vectors)]
        return [
            Vec.join(words),
            fused.select(within(block, factor.depth), scale.to(dtypes.I32), one, 1) if scale else one,
        ]

    return finish


def _behind(term: Viewed, index: Indices) -> Indices:
    return functools.reduce(lambda at, view: operand_index(view, at), reversed(term.views), index)
