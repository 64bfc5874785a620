"""One thread for each vector of the output: maps, gathers and copies."""

import copy
import math

from mlir import ir

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.registers import Vec
from stridewise.dialects import ops
from stridewise.dialects.layout import Shape
from stridewise.dialects.tensor_type import shape_of
from stridewise.support import sizes

THREADS = 256
# A transposing workgroup is a square of threads with this side.
_PATCH = 16
# Fewer elements take no longer than a launch, however they are loaded.
_FEWEST_PEELED = 1 << 18


def emit_pointwise(fused: FusedFunction) -> None:
    if any(fused.placements[output].part for output in fused.outputs):
        return _emit_side_by_side(fused)
    shape = shape_of(fused.outputs[0])
    if len(shape) > 1:
        written = fused.storage_order(shape)[-1]
        innermost = {x: fused.storage_order(shape, x)[-1] for x in fused.placements if _is_loaded(x)}
        for read in sorted(set(innermost.values()) - {written}):
            width = fused.vector_width(sizes.gcd(shape[read], shape[written]))
            if min(sizes.usual((shape[read], shape[written]))) >= _PATCH * width // 2:
                turned = [x for x, axis in innermost.items() if axis == read]
                return _emit_transposing(fused, turned, read, written, width)
    size, full = math.prod(shape), fused.vector_width(0)
    if 2 * fused.vector_width(size) < full and sizes.usual(size) >= _FEWEST_PEELED:
        return _emit_peeled(fused, shape, full)
    return fused.store(*one_vector_per_thread(fused, shape))


def _emit_peeled(fused: FusedFunction, shape: Shape, width: int) -> None:
    """Whole vectors as far as they go, and then a thread for each element that is left."""
    builder, size, order = fused.builder, math.prod(shape), fused.storage_order(shape)
    vectors = size // width
    block, thread = builder.launch((vectors + width + THREADS - 1) // THREADS, THREADS)
    number = block * THREADS + thread

    def whole() -> None:
        flat = builder.variable(builder.emit(number), vectors) * width + element_number(width)
        fused.store(unflatten(flat, shape, order), width)

    def rest() -> None:
        flat = number + vectors * (width - 1)
        fused.store(unflatten(flat, shape, order), 1, within(flat, size))

    builder.either(within(number, vectors), whole, rest)


def _is_loaded(value: ir.Value) -> bool:
    """Whether it is an input, or parts of some, and so has the order that its layout says."""
    return isinstance(value, ir.BlockArgument) or isinstance(value.owner, ops.Slice | ops.Concat)


def _emit_side_by_side(fused: FusedFunction) -> None:
    """Each iteration space gets a run of workgroups."""
    builder, parts = fused.builder, []
    for number in sorted({fused.placements[output].part for output in fused.outputs}):
        part = copy.copy(fused)
        part.outputs = [output for output in fused.outputs if fused.placements[output].part == number]
        parts.append((part, shape_of(part.outputs[0])))
    counts = [_block_count(*each) for each in parts]
    block, thread = builder.launch(sum(counts), THREADS)
    for (part, shape), count in zip(parts, counts):
        with builder.only_where(within(block, count)):
            part.store(*_own_vector(part, shape, builder.variable(builder.emit(block), count), thread))
        block -= count


def _emit_transposing(
    fused: FusedFunction, turned: list[ir.Value], read: int, written: int, width: int
) -> None:
    """A thread loads a square of the turned inputs in vectors along one axis, and stores along the other."""
    shape, side = shape_of(fused.outputs[0]), _PATCH * width
    patches = [-(-size // side) if axis in (read, written) else size for axis, size in enumerate(shape)]
    block, thread = fused.builder.launch(math.prod(patches), _PATCH * _PATCH)
    patch = unflatten(block, patches, fused.storage_order(shape))
    # A wave spreads along both axes, and so touches whole cache lines on both sides.
    half, down, across = unflatten(thread, (2, _PATCH, _PATCH // 2))
    top = patch[read] * side + down * width
    left = patch[written] * side + (half * (_PATCH // 2) + across) * width

    def at(row: Index | int, column: Index | int) -> Indices:
        moved = {read: top + row, written: left + column}
        return tuple(moved.get(axis, index) for axis, index in enumerate(patch))

    element = element_number(width)
    with fused.builder.only_where(within(top, shape[read]) + within(left, shape[written])):
        for x in turned:
            columns = [fused.value_at(x, fused.index_in(x, at(element, n)), width) for n in range(width)]
            for n in range(width):
                row = Vec.join([column[n] for column in columns])
                fused.assume(x, fused.index_in(x, at(n, element)), row)
        for write in [fused.prepare_store(at(n, element), width, ()) for n in range(width)]:
            write()


def one_vector_per_thread(fused: FusedFunction, shape: Shape) -> tuple[Indices, int, Mask]:
    """Walks the space in the order in which it is stored. Gives this thread's index, width and mask."""
    return _own_vector(fused, shape, *fused.builder.launch(_block_count(fused, shape), THREADS))


def _block_count(fused: FusedFunction, shape: Shape) -> int:
    size = math.prod(shape)
    return -(-size // (fused.vector_width(size) * THREADS))


def _own_vector(fused: FusedFunction, shape: Shape, block: Index, thread: Index) -> tuple[Indices, int, Mask]:
    size = math.prod(shape)
    width = fused.vector_width(size)
    flat = (block * THREADS + thread) * width + element_number(width)
    return unflatten(flat, shape, fused.storage_order(shape)), width, within(flat, size)
