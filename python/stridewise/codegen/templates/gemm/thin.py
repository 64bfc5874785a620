"""Matrix-vector products, and others with a few rows on one side, by multiply-adds.

They are bound by reading the wide factor once. Neighbouring threads read its neighbouring vectors, whichever
way it lies, and each keeps sums of its own, which are added at the end in a fixed order.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, as_index, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.gemm.partials import Partials
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.mainloop.tiles import Factor, load_factor
from stridewise.support import dtypes
from stridewise.support.sizes import greatest, is_fixed, possible, usual
from stridewise.targets.target import VECTOR_BYTES, MatrixInstruction, Target

_MOST_ROWS, _MOST_ROWS_IN_A_TILE = 16, 8
# For a thread's sums, and for what it has in flight.
_MOST_SUMS, _MOST_LOADING_REGISTERS = 32, 64
_MOST_MULTIPLY_ADDS_IN_A_TRIP = 256
_MOST_SHARED_BYTES = 32 << 10


@dataclass(frozen=True)
class Thin:
    # A workgroup's tile, of the problem as `oriented` gives it.
    rows: int
    columns: int
    waves: int
    # How many of its threads divide K, and how many elements along K each takes in a trip.
    sharers: int
    depth: int

    def trips(self, problem: Problem) -> int:
        return -(-problem.depth // (self.sharers * self.depth))


def oriented(problem: Problem) -> Problem:
    """With the thin factor on the left."""
    return problem.transposed() if usual(problem.right.rows) < usual(problem.left.rows) else problem


def lies_along_k(wide: Factor) -> bool:
    return wide.contiguous_in_k or wide.rows == 1


def load_width(wide: Factor, instruction: MatrixInstruction) -> int:
    run = wide.contiguous_depth if lies_along_k(wide) else wide.contiguous_rows
    return math.gcd(run, VECTOR_BYTES // instruction.operand.itemsize)


def thin_schedules(problem: Problem, instruction: MatrixInstruction, target: Target) -> Iterator[Thin]:
    few, wide = oriented(problem).left.rows, oriented(problem).right
    # Gates lie along the right factor's rows.
    if not possible(few <= _MOST_ROWS) or (problem.least_run > 1 and wide is not problem.right):
        return
    heights = (
        {1, 4}
        if not is_fixed(few)
        else {-(-few // -(-few // most)) for most in (4, _MOST_ROWS_IN_A_TILE) if few}
    )
    width, longest = load_width(wide, instruction), max(greatest(problem.depth), 1)
    # A load takes a register at least, and one of single elements an address too.
    registers = max(width * instruction.operand.itemsize // 4, 2)
    for rows, threads in itertools.product(sorted(heights), (256, 512)):
        if lies_along_k(wide):
            needed = 1 << (-(-longest // width) - 1).bit_length()
            sharings = sorted({min(needed, most) for most in (8, 32, 128, 256)}) if threads == 256 else []
            blocks = [(sharers, own, width) for sharers in sharings for own in (1, 2, 4)]
        else:
            blocks = [(threads // lanes, width, 1) for lanes in (2, 4, 8, 16, 32, 64, 256)]
        for sharers, own, step in blocks:
            in_a_step = (own + rows) * registers if lies_along_k(wide) else registers + rows
            most = min(
                _MOST_LOADING_REGISTERS // in_a_step, _MOST_MULTIPLY_ADDS_IN_A_TRIP // (rows * own * step)
            )
            fitting = [n for n in (1, 2, 4, 8, 16) if n <= most and n * step * sharers < 2 * longest]
            if most and rows * own * instruction.accumulator.itemsize <= 4 * _MOST_SUMS:
                columns, waves = threads // sharers * own, threads // target.wave_size
                thin = Thin(rows, columns, waves, sharers, max(fitting, default=1) * step)
                nbytes = partials(thin, wide, target).size * instruction.accumulator.itemsize
                if nbytes <= _MOST_SHARED_BYTES and columns % problem.least_run == 0:
                    yield thin


def partials(thin: Thin, wide: Factor, target: Target) -> Partials:
    """The sharers in a wave add their sums by shuffles, which leaves a tile for each wave along K."""
    return Partials(thin.sharers // _sharers_in_a_wave(thin, wide, target), thin.rows, thin.columns)


def emit_thin(fused: FusedFunction, problem: Problem, operand: str, thin: Thin) -> None:
    builder, target, problem = fused.builder, fused.builder.target, oriented(problem)
    instruction, wide, threads = target.instruction(operand), problem.right, thin.waves * target.wave_size
    (batch, down, across), thread = builder.launch_tiles(problem.blocks(thin.rows, thin.columns), threads)
    top, leftmost, groups = down * thin.rows, across * thin.columns, threads // thin.sharers
    along_k, width, own = lies_along_k(wide), load_width(wide, instruction), thin.columns // groups
    group, sharer = unflatten(thread, (groups, thin.sharers), (0, 1) if along_k else (1, 0))
    # How many consecutive k a thread takes.
    run = width if along_k else thin.depth
    tiles = partials(thin, wide, target)

    def load(factor: Factor, row: Index, k: Index, count: int) -> Callable[[np.dtype], Vec]:
        return load_factor(fused, factor, batch, row, k, count)

    def loaded(finish: Callable[[np.dtype], Vec]) -> Vec:
        # Only a matrix instruction needs fp8 in the chip's own format.
        rounded = instruction.accumulator if dtypes.is_e4m3(instruction.operand) else instruction.operand
        return finish(rounded).to(instruction.accumulator)

    def trip(number: Index, sums: list[Vec]) -> list[Vec]:
        first, column = number * thin.sharers * thin.depth + sharer * run, leftmost + group * own
        ks = [first + n * thin.sharers for n in range(0, thin.depth, run)]
        # The wide factor's loads go first, since weights need no wait.
        if along_k:
            blocks = [[load(wide, column + n, k + element_number(run), run) for n in range(own)] for k in ks]
        else:
            blocks = [[load(wide, column + element_number(own), k + n, own) for n in range(run)] for k in ks]
        lefts = [
            [load(problem.left, top + n, k + element_number(run), run) for n in range(thin.rows)] for k in ks
        ]
        if thin.trips(problem) == 1:
            tiles.preload(fused, problem, (batch, top, leftmost))
        target.backend.scheduling_barrier()
        for block, left in zip(blocks, lefts):
            vectors, rows = list(map(loaded, block)), list(map(loaded, left))
            for n in range(run):
                columns = Vec.join([vector[n] for vector in vectors]) if along_k else vectors[n]
                sums = [_multiply_add(columns, row[n], total) for row, total in zip(rows, sums)]
        return sums

    zero = Vec.constant(0, instruction.accumulator).spread(own)
    sums = builder.loop(thin.trips(problem), [zero] * thin.rows, trip)
    together = _sharers_in_a_wave(thin, wide, target)
    for bit in range(together.bit_length() - 1):
        distance = (1 if along_k else groups) << bit
        sums = [x + Vec.join([builder.shuffle_xor(x[n], distance) for n in range(own)]) for x in sums]
    memory = Memory.shared(builder, instruction.accumulator, tiles.size)
    with builder.only_where(within(sharer % together, 1)):
        results = ((as_index(n), group * own + element_number(own), x) for n, x in enumerate(sums))
        tiles.write(memory, sharer // together, results)
    tiles.store_sum(fused, memory, problem, (batch, top, leftmost))


def _sharers_in_a_wave(thin: Thin, wide: Factor, target: Target) -> int:
    if lies_along_k(wide):
        return min(thin.sharers, target.wave_size)
    return max(thin.sharers // thin.waves, 1)


def _multiply_add(a: Vec, b: Vec, total: Vec) -> Vec:
    return a.intrinsic("fma", b, total) if dtypes.is_float(total.dtype) else a * b + total
