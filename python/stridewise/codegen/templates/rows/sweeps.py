"""A thread's part of its rows: visiting it, and combining what the threads of a row have found."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, Mask, as_index, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.templates.rows.division import divide, walked_layout
from stridewise.dialects.layout import Axes, Layout
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes

# A thread reads up to this many waves' results for itself. More are shared out among its wave.
_MOST_WAVES_READ = 8

Combine = Callable[[Vec, Vec], Vec]


class Place(NamedTuple):
    """One vector of the iteration space."""

    at: Indices
    width: int
    # Which of its elements lie within their row's length.
    inside: Mask


class Rows:
    def __init__(self, fused: FusedFunction, operand: Layout, axes: Axes) -> None:
        layout = walked_layout(fused, operand, axes)
        self.fused, self.builder, self._shape = fused, fused.builder, layout.shape
        self._along = [axis for axis in layout.order if axis in axes]
        across = [axis for axis in layout.order if axis not in axes]
        self.length = math.prod(layout.shape[axis] for axis in axes)
        self._count = math.prod(layout.shape[axis] for axis in across)
        self.division = division = divide(fused, layout, axes)
        # How many rows a thread works on at once, and so how wide their statistics are.
        self.abreast = 1 if division.is_along else division.width
        groups = division.threads // division.members
        block, self._thread = self.builder.launch(
            -(-(self._count // self.abreast) // groups), division.threads
        )
        # This thread's number among those of its row.
        self.member = self._thread // division.spacing % division.members
        self._reach = division.spacing * division.members
        group = self._thread // self._reach * division.spacing + self._thread % division.spacing
        self._row = (block * groups + group) * self.abreast + element_number(self.abreast)
        self.row_exists = within(self._row, self._count)
        if division.is_peeled:
            # As one term, it is sure to cancel in the offset of a vector.
            self._row = self.builder.variable(self.builder.emit(self._row), self._row.high + 1)
        self.row_index = unflatten(self._row, self._shape, across)
        self._exchange: ir.Value | None = None

    def read(self, value: ir.Value, place: Place) -> Vec:
        return self.fused.value_at(value, place.at, place.width).widened()

    def place(self, number: Index) -> Place:
        """A row's vector of this number."""
        width = self.division.width
        if self.division.is_peeled:
            return self.builder.once((self, number), lambda: self._aligned_place(number))
        position = number * width + element_number(width) if self.division.is_along else number
        return Place(self._at(position), width, within(position, self.length))

    def sweep(self, start: list[Vec], visit: Callable[[list[Place], list[Vec]], list[Vec]]) -> list[Vec]:
        """Visits this thread's part of the row, as many vectors at a time as should be in flight."""
        members, unrolled = self.division.members, self.division.unrolled

        def trip(number: Index, carried: list[Vec]) -> list[Vec]:
            numbers = ((number * unrolled + n) * members + self.member for n in range(unrolled))
            return visit(list(map(self.place, numbers)), carried)

        if self.division.is_peeled:
            start = visit(self.builder.once(self, self._ends), start)
        return self.builder.loop(self.division.trips, start, trip)

    def gathered(self, places: Sequence[Place], values: Sequence[Vec], combine: Combine, start: Vec) -> Vec:
        """Combines a value at each place, into one for each of the thread's rows."""
        parts = []
        for place, value in zip(places, values):
            if self.division.is_along and any(bound.varies for bound in place.inside):
                parts.append(self.fused.select(place.inside, value, start, place.width).fold(combine))
            else:
                part = value.spread(place.width).fold(combine) if self.division.is_along else value
                parts.append(self.fused.select(place.inside, part, start, 1))
        return _in_pairs(parts, combine)

    def among_members(self, total: Vec, combine: Combine) -> Vec:
        """Combines a value over the threads of a row, all of which get the result."""
        spacing, in_a_wave = self.division.spacing, self.members_in_a_wave
        total = self._shuffled(total.spread(self.abreast), combine, in_a_wave)
        if (waves := self.division.members // in_a_wave) == 1:
            return total
        sharing = 1 if waves <= _MOST_WAVES_READ else min(waves, in_a_wave)
        of_wave, own = self.exchanged(total), self._thread // spacing % sharing
        total = _in_pairs([of_wave(own + first) for first in range(0, waves, sharing)], combine)
        return self._shuffled(total, combine, sharing)

    @property
    def members_in_a_wave(self) -> int:
        return min(max(self.builder.target.wave_size // self.division.spacing, 1), self.division.members)

    def from_member(self, x: Vec, bits: int) -> Vec:
        """The value of the thread, in this wave and row, whose number differs by these bits."""
        distance = bits * self.division.spacing
        return Vec.join([self.builder.shuffle_xor(x[n], distance) for n in range(x.width)])

    def exchanged(self, total: Vec, *, repeatedly: bool = False) -> Callable[[Index], Vec]:
        """Gives what each wave of this row holds, by its number. A wave's members must agree."""
        spacing, in_a_wave, width = self.division.spacing, self.members_in_a_wave, total.width
        slots, waves = self.division.threads // in_a_wave * width, self.division.members // in_a_wave
        # Vectors take so much room that all exchanges share theirs.
        if self._exchange is None or width == 1:
            itemsize = max(dtypes.computed_in(dtype_of(op.input)).itemsize for op in self.fused.anchors)
            self._exchange = self.builder.shared_memory(slots * max(itemsize, total.dtype.itemsize, 4))
        else:
            repeatedly = True
        if repeatedly:
            self.builder.barrier()
        memory = Memory(self.builder, self._exchange, total.dtype, slots)

        def slot(wave: Index) -> Index:
            first = (self._thread // self._reach * waves + wave) * spacing + self._thread % spacing
            return first * width + element_number(width)

        memory.store(slot(self.member // in_a_wave), total, width, within(self.member % in_a_wave, 1))
        self.builder.barrier()
        return lambda wave: memory.load(slot(wave), width)

    def _shuffled(self, total: Vec, combine: Combine, members: int) -> Vec:
        for bit in range(members.bit_length() - 1):
            total = combine(total, self.from_member(total, 1 << bit))
        return total

    def _at(self, position: Index) -> Indices:
        return tuple(a + b for a, b in zip(self.row_index, unflatten(position, self._shape, self._along)))

    def _whole_vectors(self) -> tuple[Index, Index]:
        """The first of the tensor's aligned vectors that lies in this row, and the one past the last."""
        start, width = self._row * self.length, self.division.width
        return (start + (width - 1)) // width, (start + self.length) // width

    def _aligned_place(self, number: Index) -> Place:
        width, (first, end) = self.division.width, self._whole_vectors()
        wanted, count = self.builder.emit(first + number), self._count * self.length // width
        last = self.builder.emit(as_index(count - 1))
        dtype = max(wanted.dtype, last.dtype, key=lambda each: each.itemsize)
        vector = self.builder.variable(mathlib.minimum(wanted.to(dtype), last.to(dtype)), count)
        position = vector * width + element_number(width) - self._row * self.length
        return Place(self._at(position), width, (first + number - end,))

    def _ends(self) -> list[Place]:
        """The elements before and after the whole vectors."""
        width, members, (first, end) = self.division.width, self.division.members, self._whole_vectors()

        def small(index: Index) -> Vec:
            return self.builder.emit(index).to(dtype)

        reach = self.length + 2 * width + members
        dtype = self.builder.emit(as_index(reach)).dtype
        head, body = small(first * width - self._row * self.length), small((end - first) * width)
        places = []
        for skipped in range(0, 2 * width, members):
            number = small(self.member + skipped)
            position = self.builder.variable(
                where((number < head) | (body < 0), number, number + body), reach
            )
            places.append(Place(self._at(position), 1, within(position, self.length)))
        return places


def _in_pairs(parts: list[Vec], combine: Combine) -> Vec:
    while len(parts) > 1:
        parts = [combine(a, b) for a, b in zip(parts[::2], parts[1::2])] + parts[len(parts) // 2 * 2 :]
    return parts[0]
