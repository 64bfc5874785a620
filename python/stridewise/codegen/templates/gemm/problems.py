"""Matmul and convolution as one problem: a batch of products of two matrices read through index maps."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from mlir import ir

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.mainloop.tiles import K_TILE_BYTES, Factor, Locate
from stridewise.dialects import ops, views
from stridewise.dialects.layout import Shape
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.support import dtypes, sizes
from stridewise.targets.target import MatrixInstruction

_ELEMENTS_STORED_TOGETHER = 32


@dataclass(frozen=True)
class Problem:
    batch: int
    left: Factor
    right: Factor
    # From (batch, row, column) to the result's index.
    locate: Callable[[Index, Index, Index], Indices]
    # How many consecutive columns the epilogue needs in one thread.
    least_run: int = 1
    # Whether the op's second operand is the left factor.
    is_turned: bool = False
    # Which rows have results, if not all of the left factor's.
    has_row: Callable[[Index], Mask] | None = None

    @property
    def depth(self) -> int:
        return self.left.depth

    def k_tiles(self, instruction: MatrixInstruction) -> int:
        return -(-self.depth * instruction.operand.itemsize // K_TILE_BYTES)

    def blocks(self, rows: int, columns: int) -> tuple[int, int, int]:
        """How many tiles of this size cover the result: along the batch, down and across."""
        return self.batch, -(-self.left.rows // rows), -(-self.right.rows // columns)

    def store(self, fused: FusedFunction, batch: Index, points: Iterable[tuple[Index, Index, Vec]]) -> None:
        """Runs the epilogue on runs of consecutive columns: (row, column of each element, products)."""
        waiting: list[Callable[[], None]] = []
        dtype = dtypes.computed_in(dtype_of(fused.anchors[0].result))
        for row, column, products in points:
            # Narrow integers are summed in i32, and wrap only now.
            waiting.append(self.prepare_store(fused, batch, row, column, products.to(dtype)))
            # A load cannot pass a store that might alias it, so several points load before any stores.
            if len(waiting) * products.width >= _ELEMENTS_STORED_TOGETHER:
                while waiting:
                    waiting.pop(0)()
        for write in waiting:
            write()

    def prepare_store(
        self, fused: FusedFunction, batch: Index, row: Index, column: Index, products: Vec
    ) -> Callable[[], None]:
        mask = (self.has_row(row) if self.has_row else within(row, self.left.rows)) + within(
            column, self.right.rows
        )
        with fused.at_point(fused.anchors[0].result, products):
            return fused.prepare_store(self.locate(batch, row, column), products.width, mask)

    def preload(
        self, fused: FusedFunction, batch: Index, points: Sequence[tuple[Index, Index, int]], registers: int
    ) -> None:
        """Issues the loads that `store` will make at these points, of the largest tensors that fit.

        A point is a (row, column of each element, width).
        """
        repeated = [op.result for op in fused.body if isinstance(op, ops.Broadcast)]
        inputs = [
            x
            for x in fused.inputs + repeated
            if x in fused.placements and not fused.gates and fused.memory_of(x)
        ]
        for value in sorted(inputs, key=lambda x: -sizes.usual(layout_of(x).span)):
            indices = [(fused.index_in(value, self.locate(batch, r, c)), width) for r, c, width in points]
            places = ((fused.place_of(value, index), width) for index, width in indices)
            loads = {
                (found[1], width): found[0].registers(found[1], width) for found, width in places if found
            }
            if (needed := sum(loads.values())) <= registers:
                registers -= needed
                for index, width in indices:
                    fused.value_at(value, index, width)

    def at(self, point: sizes.Point) -> "Problem":
        """With fixed sizes, none of them zero, for estimating its cost."""

        def sized(factor: Factor) -> Factor:
            return replace(factor, rows=max(point(factor.rows), 1), depth=max(point(factor.depth), 1))

        return Problem(max(point(self.batch), 1), sized(self.left), sized(self.right), self.locate)

    def transposed(self) -> "Problem":
        return Problem(
            self.batch,
            self.right,
            self.left,
            lambda b, m, n: self.locate(b, n, m),
            is_turned=not self.is_turned,
        )


def matmul_problem(op: ops.Matmul, order: Shape) -> Problem:
    """`order` is how the result is stored. A batch axis that one operand repeats joins the other's rows."""
    a, b = op.operands
    shape = shape_of(op.result)
    row_axis, column_axis = len(shape) - 2, len(shape) - 1
    row_axes = [x for x in order if x == row_axis or (x < row_axis and x in layout_of(b).repeated_axes)]
    repeated = set(layout_of(a).repeated_axes) - set(row_axes)
    column_axes = [x for x in order if x == column_axis or (x < row_axis and x in repeated)]
    batch_axes = [x for x in order if x not in row_axes + column_axes]

    problem = Problem(
        math.prod(shape[axis] for axis in batch_axes),
        _matmul_factor(op, 0, batch_axes, row_axes),
        _matmul_factor(op, 1, batch_axes, column_axes),
        lambda b, row, column: _merged(shape, (b, batch_axes), (row, row_axes), (column, column_axes)),
    )
    return problem.transposed() if order[-1] in row_axes else problem


def _matmul_factor(
    op: ops.Matmul, position: int, batch_axes: Sequence[int], row_axes: Sequence[int]
) -> Factor:
    shape = shape_of(op.result)
    k_axis = len(shape) - 1 - position

    def locate(batch: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
        index = _merged(shape, (batch, batch_axes), (row, row_axes))
        return (*index[:k_axis], k, *index[k_axis + 1 :]), ()

    return matrix_factor(op.operands[position], row_axes, k_axis, locate)


def matrix_factor(value: ir.Value, row_axes: Sequence[int], k_axis: int, locate: Locate) -> Factor:
    """`k_axis` is one of the last two."""
    shape = shape_of(value)
    other = len(shape) - (2 if k_axis == len(shape) - 1 else 1)
    rows = math.prod(shape[axis] for axis in row_axes)
    runs = _aligned_run(value, row_axes[-1]), _aligned_run(value, k_axis)
    return Factor(value, rows, shape[k_axis], locate, _is_inside(value, k_axis, other), *runs)


def _merged(shape: Shape, *parts: tuple[Index, Sequence[int]]) -> Indices:
    """The index whose axes come from several flat numbers."""
    unflattened = (unflatten(flat, shape, axes) for flat, axes in parts)
    return tuple(sum(indices[1:], indices[0]) for indices in zip(*unflattened))


def conv_order(fused: FusedFunction) -> Shape:
    """The result's order in memory, except that pixels are innermost only if they lie side by side.

    A transposed convolution's phases lie between them, and a thread that takes filters stores those together.
    """
    shape = shape_of(fused.anchors[0].result)
    order, are_apart = fused.storage_order(shape), min(fused.steps(shape, fused.outputs[0])) > 1
    return tuple(sorted(order, key=lambda axis: axis == 1)) if are_apart and shape[1] != 1 else order


def conv_problem(op: ops.Conv, order: Shape) -> Problem:
    """Rows are output pixels, columns are filters, and the sum runs over taps and then channels."""
    x, weight = op.operands
    images, filters, *space = shape_of(op.result)
    _, channels, *window = shape_of(weight)
    filters //= op.groups

    def pixel(group: Index, row: Index, k: Index) -> tuple[Indices, Mask]:
        image, *position = unflatten(row, [images, *space])
        *tap, channel = unflatten(k, [*window, channels])
        seen, mask = _slide(op, tuple(position), tuple(tap))
        return (image, group * channels + channel, *seen), mask

    def coefficient(group: Index, column: Index, k: Index) -> tuple[Indices, Mask]:
        *tap, channel = unflatten(k, [*window, channels])
        return (group * filters + column, channel, *tap), ()

    def result(group: Index, row: Index, column: Index) -> Indices:
        image, *position = unflatten(row, [images, *space])
        return (image, group * filters + column, *position)

    depth = math.prod(window) * channels
    pixels, channels_last = images * math.prod(space), _is_inside(x, 1, len(space) + 1)
    left = Factor(x, pixels, depth, pixel, channels_last, 1, _aligned_run(x, 1))
    right = Factor(weight, filters, depth, coefficient, _is_inside(weight, 1, 0), 1, _aligned_run(weight, 1))
    problem = Problem(op.groups, left, right, result)
    return problem if order[-1] == 1 else problem.transposed()


def _slide(op: ops.Conv, position: Indices, tap: Indices) -> tuple[Indices, Mask]:
    """Where a tap of the window at an output position falls in the input, and whether that is inside."""
    steps = zip(position, op.strides, tap, op.dilations, op.low)
    seen = tuple(at * stride + offset * dilation - low for at, stride, offset, dilation, low in steps)
    axes = zip(seen, shape_of(op.input)[-len(seen) :], op.low, op.high)
    return seen, tuple(bound for at, size, low, high in axes if low + high != 0 for bound in within(at, size))


def _aligned_run(value: ir.Value, axis: int) -> int:
    """A matrix that is padded as it loads is no better aligned than what it is padded from."""
    run, source = layout_of(value).aligned_run(axis), views.storage(value).owner
    if isinstance(source, ops.Pad) and (stored := layout_of(source.input)).rank:
        return math.gcd(run, stored.aligned_run(stored.order[-1]))
    return run


def _is_inside(value: ir.Value, axis: int, other: int) -> bool:
    order = layout_of(value).order
    return order.index(axis) > order.index(other)
