"""Sequences and optionals inside a graph. They cost nothing, since no data decides their lengths."""

import itertools
from typing import Any

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.compositions import stack
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.control import steps_at, steps_first
from stridewise.frontends.onnx.operators.views import along
from stridewise.frontends.onnx.registry import Node, Subgraph, operator
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.frontends.onnx.values import EmptyOptional, TensorSequence, Value
from stridewise.support import limits
from stridewise.support.sizes import Int, equal, is_fixed


def _index(position: int, sequence: TensorSequence, *, past_end: bool = False) -> int:
    length = len(sequence.items)
    fits = -length <= position < length + past_end
    require(fits, f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


@operator("SequenceEmpty", ranged=True)
def sequence_empty(g: Graph, *, dtype: int = 1) -> TensorSequence:
    return TensorSequence(dtype_for(dtype))


@operator("SequenceConstruct", ranged=True)
def sequence_construct(g: Graph, *items: Tensor) -> TensorSequence:
    return TensorSequence(items[0].dtype, items)


@operator("SequenceLength", ranged=True)
def sequence_length(g: Graph, sequence: TensorSequence) -> Tensor:
    return g.constant(sequence.length, "i64")


@operator("SequenceAt", ranged=True)
def sequence_at(g: Graph, sequence: TensorSequence, position: Tensor, *, node: Node) -> Tensor:
    if sequence.head:
        return g.gather(sequence.stacked(g), g.reshape(position, ()), 0)
    if not node.constants.is_constant(position) and len({x.shape for x in sequence.items}) == 1:
        return g.gather(stack(g, sequence.items), g.reshape(position, ()), 0)
    return sequence.items[_index(node.constants.required_value(position, "position").item(), sequence)]


@operator("SequenceInsert", ranged=True)
def sequence_insert(
    g: Graph, sequence: TensorSequence, x: Tensor, position: int | None = None
) -> TensorSequence:
    if sequence.head and position is None:
        return TensorSequence(x.dtype, (*sequence.tail, x), sequence.head)
    items = sequence.items
    # PyTorch declares every empty list as f32, whatever it goes on to hold.
    require(not items or x.dtype == sequence.dtype, f"cannot put {x.dtype} in a sequence of {sequence.dtype}")
    index = len(items) if position is None else _index(position, sequence, past_end=True)
    return TensorSequence(x.dtype, (*items[:index], x, *items[index:]))


@operator("SequenceErase", ranged=True)
def sequence_erase(g: Graph, sequence: TensorSequence, position: int = -1) -> TensorSequence:
    index = _index(position, sequence)
    return TensorSequence(sequence.dtype, sequence.items[:index] + sequence.items[index + 1 :])


def _require_length(count: Int) -> int:
    """For a sequence whose tensors are listed."""
    limits.SEQUENCE_LENGTH.check(int(count), "the sequence would have {} tensors")
    return count


@operator("SplitToSequence", ranged=True)
def split_to_sequence(
    g: Graph, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: bool = True, node: Node
) -> TensorSequence:
    axis = arguments.axis(axis, x.ndim)
    size = x.shape[axis]
    given: Any = 1 if split is None else node.constants.required_sizes(split, "split").tolist()
    # ONNX ignores `keepdims` beside a `split`, but PyTorch's `unbind` needs ONNX Runtime's reading.
    is_squeezed = given == 1 and not keepdims
    if given == 1 and not is_fixed(size):
        rows = steps_first(g, x, axis)
        return TensorSequence.of_rows(rows if is_squeezed else rows[(*along(axis, slice(None)), None)])
    parts: list[slice | int]
    if isinstance(given, list):
        _require_length(len(given))
        for condition in (equal(sum(given), size), *(each >= 0 for each in given)):
            assume(g, condition, f"cannot split an axis of {size} into sizes {given}")
        parts = [slice(*bounds) for bounds in itertools.pairwise(itertools.accumulate(given, initial=0))]
    else:
        assume(g, given > 0, f'"split" must be positive, not {given}')
        count = _require_length(-(-size // given))
        parts = [n if is_squeezed else slice(n * given, (n + 1) * given) for n in range(count)]
    return TensorSequence(x.dtype, tuple(x[along(axis, part)] for part in parts))


@operator("ConcatFromSequence", ranged=True)
def concat_from_sequence(g: Graph, sequence: TensorSequence, *, axis: int, new_axis: bool = False) -> Tensor:
    if sequence.head:
        assume(g, sequence.length > 0, "the sequence is empty")
        rows = sequence.stacked(g)
        if new_axis:
            return steps_at(g, rows, axis)
        axis = arguments.axis(axis, rows.ndim - 1)
        count, *shape = rows.shape
        shape[axis] *= count
        return g.reshape(steps_at(g, rows, axis), shape)
    require(sequence.items, "the sequence is empty")
    return stack(g, sequence.items, axis) if new_axis else g.concat(sequence.items, axis)


@operator("SequenceMap", ranged=True)
def sequence_map(g: Graph, sequence: TensorSequence, *others: Value, body: Subgraph) -> list[TensorSequence]:
    length = len(sequence.items)
    columns = [x.items if isinstance(x, TensorSequence) else [x] * length for x in (sequence, *others)]
    require(all(len(column) == length for column in columns), "its sequences differ in length")
    rows: list[list[Any]] = [body(*row, steps_left=length - n) for n, row in enumerate(zip(*columns))]
    require(all(isinstance(x, Tensor) for row in rows for x in row), "its body must give tensors")
    if rows:
        return [TensorSequence(items[0].dtype, items) for items in zip(*rows)]
    declared = (value.type.tensor_type.elem_type for value in body.graph.proto.output)
    return [TensorSequence(dtype_for(code) if code else sequence.dtype) for code in declared]


@operator("Optional", ranged=True)
def optional(g: Graph, x: Value | None = None, *, type: object = None) -> Value:
    return EmptyOptional() if x is None else x


@operator("OptionalHasElement", ranged=True)
def optional_has_element(g: Graph, x: Value | None = None) -> Tensor:
    return g.constant(isinstance(x, Tensor | TensorSequence))


@operator("OptionalGetElement", ranged=True)
def optional_get_element(g: Graph, x: Value) -> Value:
    if isinstance(x, EmptyOptional):
        raise Error("the optional is empty")
    return x
