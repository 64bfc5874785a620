"""Each thread finds a segment of a sorted row, or combines the elements of one."""

import contextlib
import math
from collections.abc import Callable, Iterator

from mlir import ir
from mlir.dialects import scf

from stridewise.codegen.emit.builder import KernelBuilder, element_number
from stridewise.codegen.emit.fused import FusedFunction, combiner, identity
from stridewise.codegen.emit.index import Index, Indices, unflatten, within
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.templates.pointwise import THREADS
from stridewise.dialects.tensor_type import shape_of
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int


def emit_search(fused: FusedFunction) -> None:
    (search,), builder = fused.anchors, fused.builder
    length = shape_of(search.input)[1]
    with one_vector_of_a_row(fused, 1) as (row, at):
        wanted, end = builder.emit(at).to(dtypes.I32), builder.size(length, dtypes.I32)

        def is_past(middle: Vec) -> Vec:
            place = builder.variable(where(middle < end, middle, 0), length)
            return fused.value_at(search.input, (row, place)) < wanted

        found = binary_search(builder, [Vec.constant(0, dtypes.I32), end], length, is_past)
        with fused.at_point(search.result, found):
            fused.store((row, at))


def emit_segment_reduce(fused: FusedFunction) -> None:
    (op,), builder = fused.anchors, fused.builder
    _, length, inner = shape_of(op.input)
    width, combine = fused.vector_width(inner), combiner(op.kind)
    with one_vector_of_a_row(fused, width) as (row, segment, across):
        start, end = (fused.value_at(bound, (row, segment)) for bound in op.operands[1:])
        last = builder.size(length, dtypes.I32)
        start, end = where(start < 0, 0, start), where(end > last, last, end)
        initial = identity(op.kind, op.input).spread(width)
        loop = scf.ForOp(start.value, end.value, Vec.constant(1, dtypes.I32).value, [initial.value])
        with builder.forgetting(), ir.InsertionPoint(loop.body):
            at = builder.variable(Vec(loop.induction_variable, dtypes.I32), length)
            element = fused.value_at(op.input, (row, at, across), width).widened()
            scf.YieldOp([combine(Vec(loop.inner_iter_args[0], initial.dtype, width), element).value])
        with fused.at_point(op.result, Vec(loop.results[0], initial.dtype, width)):
            fused.store((row, segment, across), width)


def binary_search(builder: KernelBuilder, bounds: list[Vec], most: Int, is_past: Callable[[Vec], Vec]) -> Vec:
    """The first place between two bounds, at most `most` apart, that the wanted one is not past."""

    def halve(_: Index, carried: list[Vec]) -> list[Vec]:
        low, high = carried
        middle = low + ((high - low) >> 1)
        further = (low < high) & is_past(middle)
        return [where(further, middle + 1, low), where(further, high, middle)]

    return builder.loop(sizes.bit_length(most), bounds, halve)[0]


@contextlib.contextmanager
def one_vector_of_a_row(fused: FusedFunction, width: int) -> Iterator[Indices]:
    """Launches a thread for each vector of the anchor's result. Only those that have one run the body."""
    *outer, inner = shape_of(fused.anchors[0].result)
    shape = (*outer, inner // width)
    block, thread = fused.builder.launch(-(-math.prod(shape) // THREADS), THREADS)
    flat = block * THREADS + thread
    *row, vector = unflatten(flat, shape)
    with fused.builder.only_where(within(flat, math.prod(shape))):
        yield (*row, vector * width + element_number(width))
