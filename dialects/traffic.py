"""The bytes that a kernel touches in one launch: each element that it needs, once."""

import collections
import math

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.op import Anchor, Op, Pointwise
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.support import packing, sizes
from stridewise.support.sizes import Int

# In characters. A chain of ops would otherwise nest minima deeper than a size may be.
_LONGEST_EXPRESSION = 400


def bytes_touched(kernel: func.FuncOp) -> Int:
    return sum(bytes_read(kernel)) + bytes_written(kernel)


def bytes_read(kernel: func.FuncOp) -> list[Int]:
    """For each argument. It is an upper bound where slices overlap or indices repeat."""
    # How many of a value's elements each reader takes. Two paths from one reader take the same ones.
    takers: dict[ir.Value, dict[ir.Value, Int]] = collections.defaultdict(dict)

    def taken(value: ir.Value) -> Int:
        counts, whole = takers[value].values(), _elements(value)
        return whole if whole in counts else _at_most(sum(counts), whole)

    for value in (*modules.returned(kernel), *(check.result for check in modules.checks(kernel))):
        takers[value][value] = _elements(value)
    for op in reversed(modules.body(kernel)):
        if isinstance(op, Pointwise | ops.Transpose | ops.Reshape):
            for operand in op.operands:
                takers[operand] |= takers[op.result]
            continue
        for operand, count in zip(op.operands, _needed(op, taken(op.result))):
            earlier = takers[operand].get(op.result, count)
            takers[operand][op.result] = sizes.maximum(earlier, count)
    constants = modules.constant_arguments(kernel)
    return [
        _bytes(argument, taken(argument), is_constant=position in constants)
        for position, argument in enumerate(kernel.arguments)
    ]


def bytes_written(kernel: func.FuncOp) -> Int:
    return sum(_bytes(value, _elements(value)) for value in modules.returned(kernel))


def _needed(op: Op, results: Int) -> list[Int]:
    """The elements of each operand behind so many of the result's."""
    whole = list(map(_elements, op.operands))
    if isinstance(op, ops.Slice):
        return [results]
    if isinstance(op, ops.Gather):
        row = math.prod(size for axis, size in enumerate(shape_of(op.input)) if axis != op.axis)
        return [_at_most(results, whole[1] * row), _at_most(results, whole[1])]
    if isinstance(op, ops.Sort):
        return [whole[1], *whole[1:]]
    if isinstance(op, ops.Conv | ops.Pool):
        return [_under_windows(op), *whole[1:]]
    return whole if isinstance(op, Anchor) or results == _elements(op.result) else [results] * len(whole)


def _under_windows(op: ops.Conv | ops.Pool) -> Int:
    """Windows that are narrower than their stride leave gaps."""
    window = op.window if isinstance(op, ops.Pool) else shape_of(op.operands[1])[2:]
    covered, positions = list(shape_of(op.input)), shape_of(op.result)
    for axis, size, stride in zip(range(-len(window), 0), window, op.strides):
        if sizes.known(size < stride):
            covered[axis] = _at_most(size * positions[axis], covered[axis])
    return math.prod(covered)


def _at_most(count: Int, whole: Int) -> Int:
    return sizes.minimum(count, whole) if len(f"{count}{whole}") <= _LONGEST_EXPRESSION else whole


def _elements(value: ir.Value) -> Int:
    return layout_of(value).distinct_size


def _bytes(value: ir.Value, count: Int, *, is_constant: bool = False) -> Int:
    dtype = dtype_of(value)
    per_byte = packing.per_byte(dtype) if is_constant else 1
    return (count * dtype.itemsize + per_byte - 1) // per_byte
