"""The main loop for large tiles, which leave a SIMD too few waves to hide each other's waits.

So each wave hides its own. A step is cut into slots, each with one left operand and a row of products. A slot
reads its operands, issues a share of the loads, and then multiplies those of an earlier slot. The last few
products of a step are left for the next one, to run while its first reads are under way.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stridewise.codegen.emit.index import Index
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.mainloop.loop import MainLoop
from stridewise.codegen.templates.mainloop.multipliers import WaveMultiplier, chunks
from stridewise.codegen.templates.mainloop.stagers import ThreadStager
from stridewise.codegen.templates.mainloop.tiles import SharedTile
from stridewise.targets.target import MatrixInstruction

# A lane's left operands that have been read and not yet multiplied.
_VECTORS_AHEAD = 4


class _Slot(NamedTuple):
    # Which of the wave's rows of fragments it adds to.
    row: int
    left: list[Vec]
    right: list[list[Vec]]


def slots_ahead(instruction: MatrixInstruction, rows: int) -> int:
    """How far reads run ahead of products, in a wave with so many rows of fragments."""
    return max(min(_VECTORS_AHEAD // instruction.left_vectors, rows // 2), 1)


def run_interleaved(
    loop: MainLoop, stager: ThreadStager, multiplier: WaveMultiplier, left: SharedTile, right: SharedTile
) -> list[Vec]:
    """The sums of left × rightᵀ over every step."""
    instruction, rows, columns = multiplier.instruction, len(multiplier.tops), len(multiplier.lefts)
    depths = range(0, left.vectors_deep, instruction.vectors_deep)
    slots, ahead = len(depths) * rows, slots_ahead(instruction, rows)
    # With one stage, the others run while it is written.
    left_over = ahead if loop.tiling.stages > 1 else max(ahead // 2, 1)

    def unpacked(carried: list[Vec]) -> tuple[list[list[Vec]], list[_Slot]]:
        sums, operands = carried[: rows * columns], carried[rows * columns :]
        count = left_over * instruction.left_vectors
        lefts = chunks(operands[:count], instruction.left_vectors)
        rights = chunks(operands[count:], instruction.right_vectors)
        return chunks(sums, columns), [_Slot(rows - left_over + n, x, rights) for n, x in enumerate(lefts)]

    def multiply(sums: list[list[Vec]], slot: _Slot) -> None:
        sums[slot.row] = multiplier.add_products([slot.left], slot.right, sums[slot.row])

    def step(number: Index, carried: list[Vec]) -> list[Vec]:
        sums, waiting = unpacked(carried)
        stage = stager.acquire(number)
        loads, writes = stager.in_pieces(number)
        # Loads that the next step needs go early, and their writes late.
        loading, writing = slots if stager.runs_far_ahead else max(slots // 3, 1), max(slots // 4, 1)
        read_left, read_right = multiplier.readers(left.stage(stage), right.stage(stage))
        loop.target.backend.keep_order()
        for slot in range(slots):
            depth, row = depths[slot // rows], slot % rows
            rights = waiting[-1].right if row else [read_right(depth, n) for n in range(columns)]
            waiting.append(_Slot(row, read_left(depth, row), rights))
            _do_share(loads, slot, loading)
            if loop.tiling.stages > 1:
                _do_share(writes, slot - (slots - writing), writing)
            if len(waiting) > ahead:
                multiply(sums, waiting.pop(0))
            loop.target.backend.keep_order()
        if loop.tiling.stages == 1:
            loop.builder.barrier()
            parts = max(ahead - left_over, 1)
            for part in range(parts):
                _do_share(writes, part, parts)
                if len(waiting) > left_over:
                    multiply(sums, waiting.pop(0))
                loop.target.backend.keep_order()
        return [x for part in (*sums, *(slot.left for slot in waiting), *waiting[-1].right) for x in part]

    # The first step has only zeros left over for it.
    zero = Vec.constant(0, instruction.operand).spread(left.width)
    operands = left_over * instruction.left_vectors + columns * instruction.right_vectors
    sums, waiting = unpacked(loop.builder.loop(loop.taken, multiplier.zeros() + [zero] * operands, step))
    for slot in waiting:
        multiply(sums, slot)
    stager.drain()
    return [fragment for row in sums for fragment in row]


def _do_share(work: Sequence[Callable[[], object]], part: int, parts: int) -> None:
    if 0 <= part < parts:
        for piece in work[-(-part * len(work) // parts) : -(-(part + 1) * len(work) // parts)]:
            piece()
