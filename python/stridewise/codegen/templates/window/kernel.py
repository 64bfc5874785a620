"""Each thread slides a window over a patch of results, which share in its registers all that it loads."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mlir import ir

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction, identity, symmetric_combiner
from stridewise.codegen.emit.index import ZERO, Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.prefetching import prefetch_constants
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.window.cost import schedule_options
from stridewise.codegen.templates.window.patches import THREADS, Patch, input_trip, stored_run, weight_trip
from stridewise.codegen.templates.window.problem import Problem, describe
from stridewise.dialects import elementwise, ops
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int
from stridewise.targets.primitives import compute_by_now

# From a first index, along each axis.
Offsets = tuple[int, ...]
# Gives the element at some offsets.
Read = Callable[[Offsets], Vec]


class _Stretch(NamedTuple):
    """Some of the taps along an axis."""

    first: Int
    trips: Int
    # In each trip.
    taps: int


def emit_window(fused: FusedFunction) -> None:
    builder, problem = fused.builder, describe(fused)
    patch = fused.choose(*schedule_options(problem, builder.target))
    prefetch_constants(fused)
    grid = patch.grid(problem)
    counts = [count for _, count, _ in grid]
    total = math.prod(counts)
    block, thread = builder.launch(-(-total * patch.split // THREADS), THREADS)
    number, part = (block * THREADS + thread) // patch.split, thread % patch.split
    # Threads past the end repeat the last patch, since a shuffle needs all of a wave.
    last = builder.emit(number).intrinsic("umin", builder.size(total - 1, builder.emit(number).dtype))
    corner = [ZERO] * len(problem.axes)
    for (axis, _, step), at in zip(grid, unflatten(builder.variable(last, total), counts)):
        corner[axis] += at * step * patch.sides[axis]
    own = _OwnPatch(fused, problem, patch, tuple(corner))
    if not own.loads_weights_first:
        # Or the wait would be part of the loop.
        builder.await_earlier_kernels()
    totals = own.accumulate(part)
    with builder.only_where(within(number, total) + within(part, 1)):
        own.store(totals)


class _OwnPatch:
    """One thread's work. Its totals are a scalar for each result, in row-major order."""

    def __init__(self, fused: FusedFunction, problem: Problem, patch: Patch, corner: Indices) -> None:
        self.fused, self.problem, self.patch, self.corner = fused, problem, patch, corner
        (self.op,) = fused.anchors
        self.kind = self.op.kind if isinstance(self.op, ops.Pool) else "sum"
        self.dtype = dtypes.computed_in(dtype_of(self.op.result))
        self.results = list(_box(patch.sides))
        # In a short kernel without a loop, they then arrive while the kernel before it ends.
        is_one_trip = patch.unrolled == tuple(axis.steps for axis in problem.axes)
        self.loads_weights_first = bool(problem.weight) and is_one_trip and fused.builder.is_one_round

    def accumulate(self, part: Index) -> list[Vec]:
        """`part` says which this is of the threads that share the patch. All of them get its totals."""
        builder, patch, rank = self.fused.builder, self.patch, len(self.patch.sides)
        stretches = [_stretches(self.problem, patch, axis) for axis in range(rank)]

        def loops(axes: list[int], first: Indices, taps: Offsets, totals: list[Vec]) -> list[Vec]:
            if not axes:
                return self._add(first, taps, totals)
            axis, *inner = axes

            def trip(stretch: _Stretch, number: Index, totals: list[Vec]) -> list[Vec]:
                start = stretch.first + (number * patch.split + part if axis == 1 else number) * stretch.taps
                return loops(inner, _moved(first, axis, start), _moved(taps, axis, stretch.taps), totals)

            for stretch in stretches[axis]:
                totals = builder.loop(stretch.trips, totals, functools.partial(trip, stretch))
            return totals

        # The taps that are left over come while their neighbours are still in the cache.
        order = sorted(range(rank), key=lambda axis: len(stretches[axis]))
        start = [identity(self.kind, self.op.result)] * len(self.results)
        totals = loops(order, (ZERO,) * rank, (0,) * rank, start)
        for bit in range(patch.split.bit_length() - 1):
            totals = [total + builder.shuffle_xor(total, 1 << bit) for total in totals]
        # Sunk into the branches of masked stores, the totals would keep all of their operands in registers.
        compute_by_now([total.value for total in totals])
        return totals

    def store(self, totals: list[Vec]) -> None:
        inner, run = self.problem.result.inner, stored_run(self.problem, self.patch.sides)
        by_result, writes = dict(zip(self.results, totals)), []
        for first in (result for result in self.results if result[inner] % run == 0):
            index = _vector_at(self.corner, first, inner, run)
            ragged = zip(index, self.problem.axes, self.patch.sides)
            mask = _all(within(at, axis.results) for at, axis, side in ragged if axis.results % side != 0)
            values = Vec.join([by_result[_moved(first, inner, n)] for n in range(run)])
            with self.fused.at_point(self.op.result, values):
                writes.append(self.fused.prepare_store(index, run, mask))
        # A load cannot pass a store that might alias it.
        for write in writes:
            write()

    def _add(self, first: Indices, taps: Offsets, totals: list[Vec]) -> list[Vec]:
        """Adds a box of taps to the totals."""
        problem, sides, unrolled = self.problem, self.patch.sides, self.patch.unrolled
        seen, are_taps = zip(*(axis.seen(*at) for axis, *at in zip(problem.axes, self.corner, first)))

        def is_a_channel(index: Indices) -> Mask:
            is_ragged = problem.is_dense and problem.axes[1].steps % (unrolled[1] * self.patch.split) != 0
            return within(index[1], problem.axes[1].steps) if is_ragged else ()

        def inside(index: Indices) -> Mask:
            padded = (within(at, x.size) for at, x in zip(index, problem.axes) if x.is_padded or x.is_walked)
            return _all([*are_taps, *padded, is_a_channel(index)])

        run = input_trip(problem, sides, unrolled).run
        x = self._reader(self.op.input, seen, problem.input.inner, run, inside)
        if problem.weight is None:
            return self._pool(x, taps, totals)
        start, run = (self.corner[1], *first[1:]), weight_trip(problem, sides, unrolled).run
        weight = self._reader(self.op.operands[1], start, problem.weight.inner, run, is_a_channel)
        for place in _box((sides[1], *taps[1:])) if self.loads_weights_first else ():
            weight(place)
        for tap in _box(taps):
            totals = [
                _multiply_add(x(self._offsets(result, tap)), weight((result[1], *tap[1:])), total)
                for result, total in zip(self.results, totals)
            ]
        return totals

    def _pool(self, x: Read, taps: Offsets, totals: list[Vec]) -> list[Vec]:
        combine = symmetric_combiner(self.kind, self.dtype)

        @functools.cache
        def over(first: Offsets, counts: Offsets) -> Vec:
            """Cuts a box of taps at the roundest offset, so that neighbouring results share its parts."""
            if math.prod(counts) == 1:
                return x(first)
            n = max(range(len(counts)), key=lambda n: (counts[n] > 1, -self.patch.sides[n]))
            dilation = self.problem.axes[n].dilation
            cut = max(range(1, counts[n]), key=lambda cut: (at := first[n] // dilation + cut) & -at)
            before = over(first, _moved(counts, n, cut - counts[n]))
            return combine(before, over(_moved(first, n, cut * dilation), _moved(counts, n, -cut)))

        firsts = (self._offsets(result, (0,) * len(taps)) for result in self.results)
        return [combine(total, over(first, taps)) for first, total in zip(firsts, totals)]

    def _offsets(self, result: Offsets, tap: Offsets) -> Offsets:
        return tuple(axis.offset(*at) for axis, *at in zip(self.problem.axes, result, tap))

    def _reader(
        self, value: ir.Value, start: Indices, inner: int, run: int, inside: Callable[[Indices], Mask]
    ) -> Read:
        """An element comes from the aligned vector that holds it, which is loaded once."""
        padding = elementwise.identity(self.kind, self.dtype)

        @functools.cache
        def vector(offsets: Offsets) -> Vec:
            index = _vector_at(start, offsets, inner, run)
            loaded = self.fused.value_at(value, index, run)
            return self.fused.select(inside(index), loaded, padding, run)

        @functools.cache
        def element(offsets: Offsets) -> Vec:
            position = (sizes.constant_of(start[inner].constant) + offsets[inner]) % run
            # Widened as a vector, it would be masked after that, in twice as many registers.
            return vector(_moved(offsets, inner, -position))[position].to(self.dtype)

        return element


def _stretches(problem: Problem, patch: Patch, axis: int) -> list[_Stretch]:
    """The whole trips along an axis, and one for what they leave."""
    steps, taps = problem.axes[axis].steps, patch.unrolled[axis]
    if axis == 1 and problem.is_dense:
        return [_Stretch(0, -(-steps // (taps * patch.split)), taps)]
    rest = sizes.divisor(steps) % taps
    return [_Stretch(0, steps // taps, taps), *[_Stretch(steps - rest, 1, rest)] * bool(rest)]


def _multiply_add(a: Vec, b: Vec, total: Vec) -> Vec:
    return a.intrinsic("fma", b, total) if dtypes.is_float(total.dtype) else a * b + total


def _box(counts: Offsets) -> Iterator[Offsets]:
    return itertools.product(*map(range, counts))


def _moved(offsets: tuple[Any, ...], axis: int, distance: Index | int) -> tuple[Any, ...]:
    return (*offsets[:axis], offsets[axis] + distance, *offsets[axis + 1 :])


def _vector_at(start: Indices, offsets: Offsets, axis: int, run: int) -> Indices:
    index = [at + offset for at, offset in zip(start, offsets)]
    index[axis] += element_number(run)
    return tuple(index)


def _all(masks: Iterable[Mask]) -> Mask:
    return tuple(itertools.chain(*masks))
