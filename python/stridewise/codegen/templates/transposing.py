"""A map that reads along one axis and writes along another. A workgroup turns a tile over in LDS.

Threads first walk the tile along the axis that is read, and stage what they compute from the turned operands.
They then walk it along the axis that is written. Each walk has the widest vectors that its own axis allows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction, in_turn
from stridewise.codegen.emit.index import Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.dialects import ops
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.op import Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.support import dtypes, sizes

_THREADS, _SIDE = 256, 64
# A tile has a vector for each thread, or two once that still leaves each compute unit several tiles.
_TILE, _TILES_FOR_EACH_UNIT = 2048, 8
# With fewer elements along the written axis, neighbouring threads already read neighbouring elements.
_LEAST_WRITTEN = 16
# Without padding, which adds up to half.
_MOST_STAGED_BYTES = 24 << 10
_BANK_BYTES = 4


class Turn(NamedTuple):
    staged: list[ir.Value]
    # Axes of the iteration space that run on from each other in memory, outermost first.
    written: Shape
    read: Shape


def find_turn(fused: FusedFunction) -> Turn | None:
    shape = shape_of(fused.outputs[0])
    if len(shape) < 2 or sizes.usual(math.prod(shape)) < _TILE:
        return None
    stored = fused.steps(shape, fused.outputs[0])
    written = _innermost(stored)
    # The steps of what is loaded, and for each value the innermost axes of the loads behind it.
    steps: dict[int, list[float]] = {}
    wanted: dict[ir.Value, set[int]] = {}
    values = [*fused.inputs, *(op.result for op in fused.body if not isinstance(op, ops.Check))]
    for value in (value for value in values if value in fused.placements):
        if layout := _loaded_layout(value):
            own = fused.steps(shape, value, layout)
            wanted[value] = set() if own[written] == math.inf else {_innermost(own)}
            steps |= dict.fromkeys(wanted[value], own)
        else:
            wanted[value] = set().union(*(wanted.get(x, ()) for x in value.owner.operands))
    read = min(steps.keys() - {written}, default=None)
    if read is None:
        return None
    turned = [value for value, axes in wanted.items() if axes == {read}]
    staged = [x for x in turned if x in fused.outputs or any(_feeds_other(use, turned) for use in x.uses)]
    while sum(map(_itemsize, staged)) * _TILE > _MOST_STAGED_BYTES:
        staged.pop()
    written_axes = _run_on(shape, stored, (read,))
    if not staged or sizes.usual(math.prod(shape[axis] for axis in written_axes)) < _LEAST_WRITTEN:
        return None
    return Turn(staged, written_axes, _run_on(shape, steps[read], written_axes))


def emit_transposing(fused: FusedFunction, turn: Turn) -> None:
    builder, shape = fused.builder, shape_of(fused.outputs[0])
    others = tuple(axis for axis in fused.storage_order(shape) if axis not in turn.written + turn.read)
    # A tile's own three axes each stand for some of the iteration space's.
    spans, (outer, written, read) = (others, turn.written, turn.read), range(3)
    extents = [math.prod(shape[axis] for axis in span) for span in spans]
    sides = _tile_sides(extents, sum(map(_itemsize, turn.staged)), builder.target.compute_units)
    counts = [-(-extent // side) for extent, side in zip(extents, sides)]
    block, thread = builder.launch(math.prod(counts), _THREADS)
    tile = unflatten(block, counts, (outer, read, written))

    def walk(order: Shape) -> Iterator[tuple[Indices, int, Mask, Indices]]:
        """For each of this thread's vectors: its point, width and mask, and its place in the tile."""
        width = math.gcd(fused.vector_width(extents[order[-1]]), sides[order[-1]])
        widths = [width if n == order[-1] else 1 for n in range(3)]
        for step in range(math.prod(sides) // (width * _THREADS)):
            vectors = unflatten(step * _THREADS + thread, [a // b for a, b in zip(sides, widths)], order)
            point: dict[int, Index] = {}
            mask: Mask = ()
            place = []
            for n, span in enumerate(spans):
                at, count = tile[n] * (sides[n] // widths[n]) + vectors[n], extents[n] // widths[n]
                if inside := within(at, count):
                    # Past the edge, a thread reads what others do, which needs no branch.
                    at = builder.variable(
                        fused.select(inside, builder.emit(at), 0, 1), sizes.maximum(count, 1)
                    )
                element = element_number(widths[n])
                point |= dict(zip(span, unflatten(at * widths[n] + element, [shape[axis] for axis in span])))
                mask += inside
                place.append(vectors[n] * widths[n] + element)
            yield tuple(point[axis] for axis in range(len(shape))), width, mask, tuple(place)

    def offset(place: Indices, memory: Memory) -> Index:
        row = place[outer] * sides[written] + place[written]
        return row * _pitch(sides[read], memory.dtype.itemsize) + place[read]

    loads = [
        ([fused.value_at(x, fused.index_in(x, point), width) for x in turn.staged], width, place)
        for point, width, _, place in walk((outer, written, read))
    ]
    rows = sides[outer] * sides[written]
    memories = [
        Memory.shared(builder, x.dtype, rows * _pitch(sides[read], x.dtype.itemsize)) for x in loads[0][0]
    ]
    for values, width, place in loads:
        for value, memory in zip(values, memories):
            memory.store(offset(place, memory), value, width)
    builder.barrier()
    writes = []
    for point, width, mask, place in walk((outer, read, written)):
        for x, memory in zip(turn.staged, memories):
            fused.assume(x, fused.index_in(x, point), memory.load(offset(place, memory), width))
        writes.append(fused.prepare_store(point, width, mask))
    in_turn(writes)()


def _loaded_layout(value: ir.Value) -> Layout | None:
    """How a value's elements lie in memory, unless it is computed from operands that line up with it."""
    op = value.owner
    if isinstance(value, ir.BlockArgument) or isinstance(op, ops.Slice):
        return layout_of(value)
    if isinstance(op, Pointwise | View) or not op.operands:
        return None
    data = layout_of(op.operands[0])
    return (
        Layout.dense(shape_of(value), data.order) if data.rank == layout_of(value).rank else layout_of(value)
    )


def _feeds_other(use: ir.OpOperand, turned: Sequence[ir.Value]) -> bool:
    return any(result not in turned for result in use.owner.results)


def _innermost(steps: Sequence[float]) -> int:
    return min(reversed(range(len(steps))), key=steps.__getitem__)


def _run_on(shape: Shape, steps: Sequence[float], taken: Shape) -> Shape:
    """The innermost axis, with those that continue it in memory, for as long as that fills tiles better."""
    axes = [_innermost(steps)]
    while sizes.gcd(math.prod(shape[axis] for axis in axes), _SIDE) < _SIDE:
        step = steps[axes[0]] * sizes.greatest(shape[axes[0]])
        following = [axis for axis, own in enumerate(steps) if own == step and axis not in (*axes, *taken)]
        if not following:
            break
        axes.insert(0, following[0])
    return tuple(axes)


def _itemsize(value: ir.Value) -> int:
    """At most, when it is staged."""
    return dtypes.computed_in(dtype_of(value)).itemsize


def _tile_sides(extents: Sequence[int], itemsize: int, compute_units: int) -> Shape:
    """Powers of two: across the other axes, along the written ones, and along those that are read."""
    is_large = sizes.usual(math.prod(extents)) >= 2 * _TILE * _TILES_FOR_EACH_UNIT * compute_units
    elements = 2 * _TILE if is_large and 2 * _TILE * itemsize <= _MOST_STAGED_BYTES else _TILE
    most_written, most_read = (1 << (sizes.greatest(extent) - 1).bit_length() for extent in extents[1:])
    read = min(elements // min(_SIDE, most_written), most_read)
    written = min(elements // read, most_written)
    return elements // (written * read), written, read


def _pitch(side: int, itemsize: int) -> int:
    """An odd number of words to a row spreads a column over the banks."""
    return side + max(_BANK_BYTES // itemsize, 1) * (side * itemsize > _BANK_BYTES)
