"""One thread for each vector of the output: maps, gathers and copies."""

import copy
import math

from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, unflatten, within
from stridewise.codegen.templates.transposing import emit_transposing, find_turn
from stridewise.dialects import ops
from stridewise.dialects.layout import Shape
from stridewise.dialects.tensor_type import shape_of
from stridewise.support import sizes

THREADS = 256
# Fewer elements take no longer than a launch, however they are loaded.
_FEWEST_PEELED = 1 << 18


def emit_pointwise(fused: FusedFunction) -> None:
    if any(fused.placements[output].part for output in fused.outputs):
        return _emit_side_by_side(fused)
    if turn := find_turn(fused):
        return emit_transposing(fused, turn)
    shape = shape_of(fused.outputs[0])
    full = _full_width(fused, size := math.prod(shape))
    if 2 * sizes.gcd(size, full) < full and sizes.usual(size) >= _FEWEST_PEELED:
        return _emit_peeled(fused, shape, full)
    space = _Space(fused, shape)
    return space.store(*fused.builder.launch(space.blocks, THREADS))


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


def _emit_side_by_side(fused: FusedFunction) -> None:
    """Each iteration space gets a run of workgroups."""
    builder, spaces = fused.builder, []
    for number in sorted({fused.placements[output].part for output in fused.outputs}):
        part = copy.copy(fused)
        part.outputs = [output for output in fused.outputs if fused.placements[output].part == number]
        spaces.append(_Space(part, shape_of(part.outputs[0])))
    block, thread = builder.launch(sum(space.blocks for space in spaces), THREADS)
    for space in spaces:
        with builder.only_where(within(block, space.blocks)):
            space.store(builder.variable(builder.emit(block), space.blocks), thread)
        block -= space.blocks


class _Space:
    """A thread for each vector, in the order in which the space is stored."""

    def __init__(self, fused: FusedFunction, shape: Shape) -> None:
        self._fused, self._shape, self._size = fused, shape, math.prod(shape)
        self._width = sizes.gcd(self._size, _full_width(fused, self._size))
        self.blocks = -(-self._size // (self._width * THREADS))

    def store(self, block: Index, thread: Index) -> None:
        flat = (block * THREADS + thread) * self._width + element_number(self._width)
        index = unflatten(flat, self._shape, self._fused.storage_order(self._shape))
        self._fused.store(index, self._width, within(flat, self._size))


def _full_width(fused: FusedFunction, size: int) -> int:
    """An interpolation loads many elements for each result, so a small one is spread over the whole chip."""
    width, to_fill = fused.vector_width(0), fused.builder.target.compute_units * THREADS
    if sum(isinstance(op, ops.Gather) for op in fused.body) > 1:
        while width > 1 and sizes.known(size < width * to_fill):
            width //= 2
    return width
