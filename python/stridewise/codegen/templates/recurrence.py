"""A workgroup takes all the steps of one row of a recurrence, and keeps the weights all that time.

A few neighbouring lanes share a unit, and divide its sums. Only the first state passes between threads.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from stridewise.codegen.emit.builder import KernelBuilder, element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import ZERO, Index, as_index, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.variants import Option
from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of
from stridewise.support import dtypes
from stridewise.targets.target import Target

_MOST_SHARERS, _MOST_THREADS, _VECTOR = 4, 512, 4
# For addresses and the cell's arithmetic.
_OTHER_REGISTERS = 32


@dataclass(frozen=True)
class Cells:
    # How many lanes share a unit.
    sharers: int
    # How many vectors of each gate's weights a lane keeps in registers, and how many in shared memory.
    # It loads any others again in each step.
    resident: int
    staged: int


def emit_recurrence(fused: FusedFunction) -> None:
    (op,), builder = fused.anchors, fused.builder
    schedule = fused.choose(Option(list(_schedules(op, builder.target))))
    count, *outer, units = shape_of(op.input)
    sharers, width = schedule.sharers, _width(units, schedule.sharers)
    block, thread = builder.launch(math.prod(outer), _threads(units, sharers, builder.target))
    row, unit, part = unflatten(block, outer), thread // sharers, thread % sharers
    vectors, is_first = units // (sharers * width), within(unit, units) + within(part, 1)
    # Steps take turns with its halves, so that one barrier is enough.
    hidden = Memory.shared(builder, dtypes.F32, 2 * units)

    def depths(vector: Index) -> Index:
        return (vector * sharers + part) * width + element_number(width)

    def weights(vector: Index) -> list[Vec]:
        places = ((*row[:-1], depths(vector), unit + gate * units) for gate in range(op.gates))
        return [fused.value_at(op.weight, place, width).widened() for place in places]

    def elements(step: Index) -> list[Vec]:
        return [fused.value_at(x, (step, *row, unit + first)) for x, first in op.cell_operands]

    def record(step: Index, states: list[Vec]) -> None:
        for number, state in enumerate(states):
            with fused.at_point(op.result, state):
                fused.store((step, as_index(number), *row, unit), mask=is_first)

    def publish(step: Index, states: list[Vec]) -> None:
        hidden.store(step % 2 * units + unit, states[0], mask=is_first)
        if not op.last_only:
            record(step, states)
        builder.barrier()

    def advance(step: Index, carried: list[Vec]) -> list[Vec]:
        def add(vector: Index, own: list[Vec], sums: list[Vec]) -> list[Vec]:
            seen = hidden.load(step % 2 * units + depths(vector), width)
            return [
                functools.reduce(
                    lambda total, n: seen[n].intrinsic("fma", gate[n], total), range(width), start
                )
                for gate, start in zip(own, sums)
            ]

        # They arrive while this step is computed.
        following = elements(step + 1)
        sums = [Vec.constant(0, dtypes.F32)] * op.gates
        for vector, own in enumerate(resident):
            sums = add(as_index(vector), own, sums)
        first, rest = len(resident), len(resident) + schedule.staged
        sums = builder.loop(schedule.staged, sums, lambda n, sums: add(first + n, stash.read(n), sums))
        sums = builder.loop(vectors - rest, sums, lambda n, sums: add(rest + n, weights(rest + n), sums))
        for bit in range(sharers.bit_length() - 1):
            sums = [total + builder.shuffle_xor(total, 1 << bit) for total in sums]
        states = _cell(fused, op, sums + carried)
        publish(step + 1, states)
        return states + following

    resident = [weights(as_index(vector)) for vector in range(schedule.resident)]
    stash = _Stash(builder, schedule.staged, op.gates, width)
    builder.repeat(schedule.staged, lambda n: stash.write(n, weights(len(resident) + n)))
    initial = [fused.value_at(op.input, (as_index(n), *row, unit)).widened() for n in range(count)]
    publish(ZERO, initial)
    last = builder.loop(op.steps, initial + elements(ZERO), advance)[:count]
    if op.last_only:
        record(ZERO, last)


class _Stash:
    """Vectors in shared memory, of which each thread reads only those that it wrote."""

    def __init__(self, builder: KernelBuilder, count: int, gates: int, width: int) -> None:
        self._builder, self._gates, self._width = builder, gates, width
        if size := count * gates * builder.threads * width:
            self._memory = Memory(builder, builder.tile_memory(size * dtypes.F32.itemsize), dtypes.F32, size)

    def write(self, number: Index, vectors: list[Vec]) -> None:
        for place, vector in zip(self._places(number), vectors, strict=True):
            self._memory.store(place, vector, self._width)

    def read(self, number: Index) -> list[Vec]:
        return [self._memory.load(place, self._width) for place in self._places(number)]

    def _places(self, number: Index) -> Iterator[Index]:
        for gate in range(self._gates):
            vector = (number * self._gates + gate) * self._builder.threads + self._builder.thread
            yield vector * self._width + element_number(self._width)


def _cell(fused: FusedFunction, op: ops.Recurrence, arguments: list[Vec]) -> list[Vec]:
    with fused.builder.forgetting():
        for argument, known in zip(op.cell_function.arguments, arguments, strict=True):
            fused.assume(argument, (), known)
        return [fused.value_at(state, ()).widened() for state in modules.returned(op.cell_function)]


def _schedules(op: ops.Recurrence, target: Target) -> Iterator[Cells]:
    """Each keeps fewer weights than the last, in case that one spills."""
    sharers = math.gcd(op.units, _MOST_SHARERS, 1 << (_MOST_THREADS // op.units).bit_length() - 1)
    waves, width = _threads(op.units, sharers, target) // target.wave_size, _width(op.units, sharers)
    vectors, each = op.units // (sharers * width), op.gates * width
    # A step holds its cell's arguments, and loads those of the next.
    needed = _OTHER_REGISTERS + len(op.cell_function.arguments) + len(op.cell_operands)
    fitting = (target.registers_for(target.instruction("f32"), waves) - needed) // each
    # Weights that are read again pass through registers too.
    most = vectors if fitting >= vectors else max(fitting - 1, 0)
    room = (target.tile_bytes // dtypes.F32.itemsize - 2 * op.units) // (each * waves * target.wave_size)
    for resident in dict.fromkeys([most, most * 3 // 4, most // 2, 0]):
        yield Cells(sharers, resident, min(vectors - resident, room))


def _threads(units: int, sharers: int, target: Target) -> int:
    return -(-units * sharers // target.wave_size) * target.wave_size


def _width(units: int, sharers: int) -> int:
    return math.gcd(units // sharers, _VECTOR)
