"""How rows are divided among threads, so that neighbouring threads load neighbouring vectors."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from stridewise.codegen import variants
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.dialects import ops
from stridewise.dialects.layout import Axes, Layout
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.support import sizes
from stridewise.support.graphs import reachable
from stridewise.support.sizes import Int, Point, usual
from stridewise.support.strided import moves
from stridewise.targets.target import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES

_THREADS = 256
_MOST_THREADS_ALONG, _MOST_THREADS_ACROSS = 1024, 512
# With this many threads for each compute unit the chip is full, and more for each row only add shuffles.
_THREADS_TO_FILL_A_UNIT = 2048
_VECTORS_TO_FILL_A_UNIT, _LOADS_ACROSS = 4096, 8
_VECTORS_IN_A_CACHE_LINE, _VECTORS_IN_A_SECTOR = LINE_BYTES // VECTOR_BYTES, SECTOR_BYTES // VECTOR_BYTES
# What a thread loads before it waits: so many full vectors, or as much in narrower loads, up to a limit.
_VECTORS_IN_FLIGHT, _MOST_LOADS_IN_FLIGHT = 4, 8
_MOST_LOADS_IN_REGISTERS = 8
# For a thread and for a workgroup, counted over all the tensors that are read or written along a row.
_MOST_ELEMENTS_IN_REGISTERS = 160, 1 << 16
# So many can be stored one by one in less time than a launch takes.
_MOST_SCATTERED_ELEMENTS = 1 << 17
# A shorter row would spend more on its ragged ends than whole vectors save.
_SHORTEST_PEELED_ROW = 256
# Where sizes change: how much longer a row takes with twice or half the threads that would suit it.
_COST_OF_AN_OCTAVE = 1.15


@dataclass(frozen=True)
class Division:
    # Whether a vector holds neighbours in one row. Otherwise it holds one element of each of several rows.
    is_along: bool
    width: int
    # Whether a row's ends are read one by one, so that the rest is aligned whatever the length.
    is_peeled: bool
    # How many threads share a row, and how far apart their numbers are.
    members: int
    spacing: int
    threads: int
    # A thread makes so many trips of so many loads. After a single trip, its part stays in registers.
    trips: Int
    unrolled: int


def walked_layout(fused: FusedFunction, operand: Layout, axes: Axes) -> Layout:
    """The operand's, unless only the result's rows run across memory.

    Walking across rows serves both fairly well. Walking along them would store single elements, which suits
    only a tensor so small that walking across would leave a few workgroups with all of it.
    """
    stored = [output for output in fused.outputs if not fused.placements[output].per_row]
    is_small = sizes.known(operand.size <= _MOST_SCATTERED_ELEMENTS)
    if not stored or is_small or not _innermost_run(operand, axes)[0]:
        return operand
    steps = fused.steps(operand.shape, stored[0])
    result = Layout.dense(operand.shape, sorted(range(operand.rank), key=lambda axis: -steps[axis]))
    is_along, run = _innermost_run(result, axes)
    return operand if is_along or usual(run) < _VECTORS_IN_A_CACHE_LINE else result


def divide(fused: FusedFunction, layout: Layout, axes: Axes) -> Division:
    length = math.prod(layout.shape[axis] for axis in axes)
    count = math.prod(size for axis, size in enumerate(layout.shape) if axis not in axes)
    is_along, run = _innermost_run(layout, axes)
    full, is_scan = fused.vector_width(0), isinstance(fused.anchors[0], ops.Scan)
    width = sizes.gcd(full, run, *_padded_edges(fused))
    is_narrow = is_along and 2 * width < full
    is_peeled = is_narrow and not is_scan and run == length and _can_be_peeled(fused, layout, length)
    width = full if is_peeled else width
    loads, groups = (length // width, count) if is_along else (length, count // width)

    # Across memory, threads combine whole vectors, which only many loads repay.
    in_flight = min(_VECTORS_IN_FLIGHT * full // width, _MOST_LOADS_IN_FLIGHT) if is_along else _LOADS_ACROSS
    to_fill = _THREADS_TO_FILL_A_UNIT if is_along else _VECTORS_TO_FILL_A_UNIT * full // width // in_flight
    line = min(_VECTORS_IN_A_CACHE_LINE * full // width, fused.builder.target.wave_size)
    side_by_side = 1 if is_along else _power_of_two(min(usual(run) // width, _THREADS))
    fewest = min(line, side_by_side)
    # Where whole lines would leave most compute units idle, a workgroup takes a part of each.
    sector, units = _VECTORS_IN_A_SECTOR * full // width, fused.builder.target.compute_units
    while fewest > sector and sizes.known(2 * groups < fewest * units):
        fewest //= 2
    most = (_MOST_THREADS_ACROSS if not is_along else _THREADS if is_scan else _MOST_THREADS_ALONG) // fewest
    revisits = _revisits_rows(fused)

    def best_members(loads: int, groups: int) -> int:
        filling = fused.builder.target.compute_units * to_fill // max(groups, 1)
        # Beyond an ordinary workgroup, only a row that keeps them all busy gets more threads.
        busy = loads // in_flight
        members = min(filling, max(min(loads, _THREADS // fewest), busy))
        if revisits:
            # The fewer rows are under way, the likelier they are to stay in registers or in the cache.
            members = max(members, busy if is_along else -(-loads // _MOST_LOADS_IN_REGISTERS))
        if is_along:
            members = max(members, min(busy, _THREADS), min(loads, line) if width == full else 1)
        else:
            members = max(members, min(busy, line // fewest))
        return min(_power_of_two(members), most)

    choices = [1 << n for n in range(most.bit_length())]

    def costs(point: Point) -> list[float]:
        best = best_members(point(loads), point(groups))
        return [_COST_OF_AN_OCTAVE ** abs(math.log2(members / best)) for members in choices]

    work = groups if sizes.is_fixed(loads) else loads
    members = fused.option(*variants.by_work(choices, costs, work, layout.size)).ranked[0]
    threads, steps = max(members * fewest, _THREADS), -(-loads // members)
    for_a_thread, for_a_workgroup = _MOST_ELEMENTS_IN_REGISTERS
    tensors = _tensors_in_a_row(fused, usual(length) if is_along else usual(layout.size) // 4)
    room = max(min(for_a_thread, for_a_workgroup // threads) // (width * max(tensors, 1)), 1)
    if not sizes.is_fixed(steps):
        # Loads past a row's end are wasted, but only a long row gets a whole workgroup.
        likely = in_flight if members * fewest >= _THREADS else max(usual(steps), 2)
        unrolled = min(in_flight, room, likely, max(sizes.greatest(steps), 1))
    else:
        stays = revisits and steps <= _MOST_LOADS_IN_REGISTERS
        trips = -(-steps // min(room, _MOST_LOADS_IN_REGISTERS if stays else in_flight))
        unrolled = -(-steps // trips) if steps else 1
    width, unrolled = fused.heaviest_that_fits(list(_ever_lighter(width, unrolled, 2 if is_peeled else 1)))
    steps = -(-(length // width if is_along else length) // members)
    spacing = min(side_by_side, threads // members)
    return Division(is_along, width, is_peeled, members, spacing, threads, -(-steps // unrolled), unrolled)


def _ever_lighter(width: int, unrolled: int, narrowest: int) -> Iterator[tuple[int, int]]:
    """Fewer loads in a trip, and then narrower ones."""
    yield width, unrolled
    while unrolled > 1 or width > narrowest:
        width, unrolled = (width, unrolled // 2) if unrolled > 1 else (width // 2, 1)
        yield width, unrolled


def _innermost_run(layout: Layout, axes: Axes) -> tuple[bool, Int]:
    """Whether neighbours in memory belong to one row, and how many elements in a run are related so."""
    inside_out = [axis for axis in reversed(layout.order) if moves(layout.shape[axis])]
    is_along = not inside_out or inside_out[0] in axes
    run = itertools.takewhile(lambda axis: (axis in axes) == is_along, inside_out)
    return is_along, math.prod(layout.shape[axis] for axis in run)


def _padded_edges(fused: FusedFunction) -> list[Int]:
    """Where padding along memory starts and ends. A vector that straddled one would not be aligned."""
    pads = (op for op in fused.body if isinstance(op, ops.Pad) and op.low)
    innermost = ((pad, layout_of(pad.input).order[-1]) for pad in pads)
    return [edge for pad, axis in innermost for edge in (pad.low[axis], shape_of(pad.input)[axis])]


def _can_be_peeled(fused: FusedFunction, layout: Layout, length: Int) -> bool:
    """All that varies along a row must be laid out alike, or one's alignment would not be the others'."""
    dense = Layout.dense(layout.shape, layout.order)
    spans = (layout_of(value).span for value in _read_along_rows(fused))
    alike = all(span == layout.size or span * length == layout.size or usual(span) <= 1 for span in spans)
    return alike and layout.matches(dense) and usual(length) >= _SHORTEST_PEELED_ROW


def _revisits_rows(fused: FusedFunction) -> bool:
    stores_rows = not all(fused.placements[output].per_row for output in fused.outputs)
    return isinstance(fused.anchors[0], ops.RowOp) and (stores_rows or len(fused.anchors) > 1)


def _tensors_in_a_row(fused: FusedFunction, least_span: int) -> int:
    whole_rows = [output for output in fused.outputs if not fused.placements[output].per_row]
    return sum(usual(layout_of(value).span) >= least_span for value in _read_along_rows(fused) + whole_rows)


def _read_along_rows(fused: FusedFunction) -> list[ir.Value]:
    """The inputs, but for those of a check that only shares the launch."""
    behind = reachable(fused.outputs, lambda value: getattr(value.owner, "operands", ()))
    return [value for value in fused.inputs if value in behind]


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
