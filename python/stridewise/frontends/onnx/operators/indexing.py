"""Operators that read elements by index."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from stridewise.dialects import ops
from stridewise.dialects.building import arguments, checks
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.sorting import first_in_order, take_along_axis
from stridewise.dialects.building.tensor import Tensor, build
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import require
from stridewise.frontends.compositions import assume_shape, cast_marking_nan, positions
from stridewise.frontends.graph import Graph, Operand
from stridewise.frontends.onnx.operators.views import along
from stridewise.frontends.onnx.registry import Node, Sizes, operator
from stridewise.frontends.onnx.size_arithmetic import Progression
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int


def checked_indices(
    g: Graph, node: Node, indices: Tensor, size: Int, *, from_end: bool = True
) -> np.ndarray | None:
    """The indices, if they are known and so could be checked here. Otherwise each run checks them."""
    known = node.constants.cheap_sizes(indices)
    if known is None and (found := node.constants.progression(indices)):
        _assume_inside(g, found, indices.shape, -size if from_end else 0, size)
    elif known is None:
        checks.indices(g, indices, size, from_end=from_end)
    elif known.size:
        for index in known.flat if known.dtype == object else (known.min().item(), known.max().item()):
            _assume_inside(g, Progression(index, ()), (), -size if from_end else 0, size)
    return None if known is None or known.dtype == object else known


def _ends(indices: Progression, shape: Sizes) -> tuple[Int, Int]:
    """The least and the greatest. Along an empty axis they pass each other."""
    reaches = [(step > 0, step * (length - 1)) for step, length in zip(indices.steps, shape)]
    least = indices.first + sum(reach for ascends, reach in reaches if not ascends)
    return least, indices.first + sum(reach for ascends, reach in reaches if ascends)


def _assume_inside(g: Graph, indices: Progression, shape: Sizes, lowest: Int, size: Int) -> None:
    least, greatest = _ends(indices, shape)
    for index, condition in ((least, least >= lowest), (greatest, greatest < size)):
        assume(g, condition, f"index {index} is out of range for an axis of size {size}")


def _from_start(node: Node, indices: Tensor) -> Progression | None:
    """Evenly spaced indices, none of which counts from the end."""
    found = node.constants.progression(indices)
    return found if found and sizes.known(_ends(found, indices.shape)[0] >= 0) else None


def _sliced(g: Graph, node: Node, x: Tensor, axis: int, coordinates: Sequence[Tensor]) -> Tensor | None:
    """Indexes the axes from `axis` on by a view, if each coordinate runs along its own axis, in order."""
    shape, found = coordinates[0].shape, [_from_start(node, each) for each in coordinates]
    moves = [[a for a, step in enumerate(each.steps) if step] for each in found if each]
    moving = [a for axes in moves for a in axes]
    if None in found or any(len(axes) > 1 for axes in moves) or moving != sorted(set(moving)):
        return None
    starts, steps, lengths = [0] * x.ndim, [1] * x.ndim, list(x.shape)
    for at, (each, axes) in enumerate(zip(filter(None, found), moves), axis):
        _assume_inside(g, each, shape, -x.shape[at], x.shape[at])
        starts[at], steps[at], lengths[at] = (
            each.first,
            sum(each.steps) or 1,
            math.prod(shape[a] for a in axes),
        )
    before, after = x.shape[:axis], x.shape[axis + len(coordinates) :]
    taken = build(g, ops.Slice, x, starts=tuple(starts), steps=tuple(steps), shape=tuple(lengths))
    spaced = (size if a in moving else 1 for a, size in enumerate(shape))
    return g.broadcast(g.reshape(taken, (*before, *spaced, *after)), (*before, *shape, *after))


def flat_indices(g: Graph, node: Node, shape: Sizes, coordinates: Sequence[Tensor]) -> Tensor:
    """Where coordinates lie in a dense tensor. Each is checked against its own axis."""
    terms = []
    for given, size, stride in zip(coordinates, shape, Layout.dense(shape).strides):
        known = checked_indices(g, node, given, size)
        index = g.cast(given, "i64")
        if not _from_start(node, given) if known is None else (known < 0).any():
            index = g.where(index < 0, index + size, index)
        terms.append(index if stride == 1 else index * stride)
    return functools.reduce(g.add, terms)


@operator("Gather", ranged=True)
def gather(g: Graph, x: Tensor, indices: Tensor, *, axis: int = 0, node: Node) -> Tensor:
    axis = arguments.axis(axis, x.ndim)
    checked_indices(g, node, indices, x.shape[axis])
    if math.prod(indices.shape) == 1 and (known := node.constants.cheap_sizes(indices)) is not None:
        return g.reshape(x[along(axis, known.item())], x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    view = _sliced(g, node, x, axis, [indices])
    return g.gather(x, indices, axis, checked=False) if view is None else view


@operator("GatherElements", ranged=True)
def gather_elements(g: Graph, x: Tensor, indices: Tensor, *, axis: int = 0, node: Node) -> Tensor:
    axis = arguments.axis(axis, x.ndim)
    require(indices.ndim == x.ndim, f"indices of shape {indices.shape} need the rank of data {x.shape}")
    coordinates = [indices if a == axis else positions(g, indices.shape, a) for a in range(x.ndim)]
    return g.gather(x, flat_indices(g, node, x.shape, coordinates), checked=False)


@operator("GatherND", ranged=True)
def gather_nd(g: Graph, x: Tensor, indices: Tensor, *, batch_dims: int = 0, node: Node) -> Tensor:
    fits = 0 <= batch_dims < indices.ndim and 0 < indices.shape[-1] <= x.ndim - batch_dims
    require(fits, f"indices of shape {indices.shape} with {batch_dims} batch axes do not fit data {x.shape}")
    coordinates = [positions(g, indices.shape[:-1], axis) for axis in range(batch_dims)]
    coordinates += [indices[..., n] for n in range(indices.shape[-1])]
    if (
        view := _sliced(g, node, x, 0, [g.broadcast(each, indices.shape[:-1]) for each in coordinates])
    ) is not None:
        return view
    indexed, kept = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    rows = flat_indices(g, node, indexed, coordinates)
    return g.gather(g.reshape(x, (math.prod(indexed), *kept)), rows, 0, checked=False)


@operator("TopK", ranged=True)
def top_k(
    g: Graph, x: Tensor, k: Int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> Iterator[Tensor]:
    axis = arguments.axis(axis, x.ndim)
    indices = first_in_order(g, x, axis, k, descending=bool(largest))
    yield take_along_axis(g, x, indices, axis)
    yield indices


@operator("ReverseSequence", ranged=True)
def reverse_sequence(
    g: Graph, x: Tensor, sequence_lens: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    require(
        x.ndim >= 2 and batch_axis != time_axis, f"shape {x.shape} needs a batch axis and another for time"
    )
    batch, time = positions(g, x.shape, batch_axis), positions(g, x.shape, time_axis)
    checks.in_range(g, sequence_lens, "a sequence's length", 0, x.shape[time_axis])
    lengths = g.reshape(sequence_lens, batch.shape)
    return take_along_axis(g, x, g.where(time < lengths, lengths - 1 - time, time), time_axis)


@operator("OneHot", ranged=True)
def one_hot(g: Graph, indices: Tensor, depth: Int, values: Tensor, *, axis: int = -1) -> Tensor:
    assume_shape(g, [depth])
    require(values.shape == (2,), f'"values" must have shape (2,), not {values.shape}')
    axis = arguments.axis(axis, indices.ndim + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    index = g.reshape(cast_marking_nan(g, indices, dtypes.I64), (*before, 1, *after))
    index = index if indices.dtype.kind == "u" else g.where(index < 0, index + depth, index)
    hot = g.equal(index, positions(g, (*before, depth, *after), axis))
    return g.where(hot, values[1], values[0])


@operator("Trilu", ranged=True)
def triangle(g: Graph, x: Tensor, k: Operand = 0, *, upper: bool = True) -> Tensor:
    require(x.ndim >= 2, f"the input must have rank 2 or more, not shape {x.shape}")
    diagonal, k = positions(g, x.shape[-2:], 1) - positions(g, x.shape[-2:], 0), g.reshape(k, ())
    return g.where(diagonal >= k if upper else diagonal <= k, x, g.constant(0, x.dtype))
