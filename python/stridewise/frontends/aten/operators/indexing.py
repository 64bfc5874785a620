"""Gathers, scatters and sorts."""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.dialects.building import arguments, checks, sorting
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.layout import inverse
from stridewise.dialects.op import require
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.operators.operands import as_type, axis_of
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.compositions import embedding, positions
from stridewise.frontends.graph import Graph, Operand
from stridewise.support import dtypes

Indices = Sequence[Tensor | None]

_REDUCTIONS = {"add": "sum", "sum": "sum", "multiply": "prod", "prod": "prod", "amax": "max", "amin": "min"}


operator("embedding")(lambda g, table, indices, *_for_gradients: embedding(g, table, indices))
operator("scatter_add")(lambda g, x, dim, indices, source: scatter(g, x, dim, indices, source, reduce="sum"))


@operator("index_select")
def index_select(g: Graph, x: Tensor, dim: int, indices: Tensor, *, result: Described) -> Tensor:
    return g.reshape(embedding(g, x if x.ndim else x[None], indices, dim), result.shape)


@operator("gather")
def gather(g: Graph, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if 0 in (x.ndim, indices.ndim):
        return embedding(g, g.reshape(x, (-1,)), indices)
    axis = axis_of(x, dim)
    checks.indices(g, indices, x.shape[axis], from_end=False)
    return _take_along(g, x, axis, indices)


def _take_along(g: Graph, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return _take(g, x, [indices if a == axis else positions(g, indices.shape, a) for a in range(x.ndim)])


@operator("index.Tensor", "_unsafe_index.Tensor")
def index(g: Graph, x: Tensor, indices: Indices) -> Tensor:
    taken = _take_by_axis(g, x, indices) if _is_a_grid(indices) else _take(g, x, indices)
    _check_each(g, x, indices)
    return taken


def _is_a_grid(indices: Indices) -> bool:
    """Whether they index adjacent axes, and each varies only along its own, as an interpolation's do."""
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    rank = len(given)
    if rank < 2 or given[-1][0] - given[0][0] >= rank or max(each.ndim for _, each in given) != rank:
        return False
    return all(
        each.dtype in (dtypes.I32, dtypes.I64)
        and all(size == 1 or own == n for own, size in enumerate(each.shape, rank - each.ndim))
        for n, (_, each) in enumerate(given)
    )


def _take_by_axis(g: Graph, x: Tensor, indices: Indices) -> Tensor:
    """That needs no table of every position, and keeps the operand's layout."""
    for axis, each in enumerate(indices):
        if each is not None:
            x = g.gather(x, g.reshape(each, (math.prod(each.shape),)), axis, checked=False)
    return x


def _take(g: Graph, x: Tensor, indices: Indices) -> Tensor:
    order, place, merged, flat = _merge_indexed_axes(g, x, indices)
    return g.gather(g.reshape(g.transpose(x, order), merged), flat, place, checked=False)


def _check_each(g: Graph, x: Tensor, indices: Indices) -> None:
    """Against its own axis: once the axes are merged, one that is too large may pass for the next row's."""
    for each, size in zip(indices, x.shape):
        if each is not None:
            checks.indices(g, each, size)


@operator("index_put", "_unsafe_index_put")
def index_put(g: Graph, x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    mask, values = indices[0], g.cast(values, x.dtype)
    if len(indices) == 1 and mask is not None and mask.dtype == dtypes.BOOL and math.prod(values.shape) == 1:
        value = g.reshape(values, ())
        return g.where(mask[(..., *[None] * (x.ndim - mask.ndim))], x + value if accumulate else value, x)
    order, place, merged, flat = _merge_indexed_axes(g, x, indices)
    if 0 not in flat.shape:
        _check_each(g, x, indices)
    before, after, count = merged[:place], merged[place + 1 :], math.prod(flat.shape)
    selected = (*before, *flat.shape, *after)
    values = g.broadcast(g.reshape(values, values.shape[max(values.ndim - len(selected), 0) :]), selected)
    moved = g.transpose(x, order)
    written = g.put_along_axis(
        g.reshape(moved, merged),
        g.reshape(flat, (*[1] * len(before), count, *[1] * len(after))),
        g.reshape(values, (*before, count, *after)),
        place,
        "sum" if accumulate else None,
        checked=False,
    )
    return g.transpose(g.reshape(written, moved.shape), inverse(order))


def _merge_indexed_axes(g: Graph, x: Tensor, indices: Indices) -> tuple[list[int], int, list[int], Tensor]:
    """The order that brings the indexed axes together, their place, the shape with them as one, its index."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    are_positions = all(each.dtype in (dtypes.I32, dtypes.I64) for each in given.values())
    require(given and are_positions, "it selects by a mask")
    place = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.ndim) if axis not in given]
    merged = [x.shape[axis] for axis in others]
    merged.insert(place, math.prod(x.shape[axis] for axis in given))
    flat, *rest = given.values()
    if rest:
        flat = g.constant(0, dtypes.I64)
        for axis, each in given.items():
            flat = flat * x.shape[axis] + g.where(each < 0, each + x.shape[axis], each)
    return [*others[:place], *given, *others[place:]], place, merged, flat


@operator("scatter")
def scatter(g: Graph, x: Tensor, dim: int, indices: Tensor, source: Operand, *, reduce: Any = None) -> Tensor:
    require(reduce is None or reduce in _REDUCTIONS, f'the reduction "{reduce}" has no kernel')
    if 0 in indices.shape:
        return x
    require(x.ndim == indices.ndim > 0, "it scatters at rank 0")
    axis, values = axis_of(x, dim), as_type(g, source, x.dtype)
    values = g.broadcast(values[tuple(map(slice, indices.shape[: values.ndim]))], indices.shape)
    checks.indices(g, indices, x.shape[axis], from_end=False)
    # PyTorch lets the indices cover only a corner. Those added here are out of range, and so ignored.
    missing = [(0, 0 if a == axis else x.shape[a] - indices.shape[a]) for a in range(x.ndim)]
    if any(after != 0 for _, after in missing):
        indices, values = g.pad(indices, missing, x.shape[axis]), g.pad(values, missing)
    return g.put_along_axis(x, indices, values, axis, _REDUCTIONS.get(reduce), checked=False)


@operator("scatter_reduce.two")
def scatter_reduce(
    g: Graph, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    require(include_self, "include_self=False has no kernel")
    return scatter(g, x, dim, indices, source, reduce=reduce)


@operator("sort.default", "sort.stable")
def sort(g: Graph, x: Tensor, dim: int, descending: bool, *, stable: bool | None = None) -> tuple[Any, ...]:
    return top_k(g, x, x.shape[dim] if x.ndim else 1, dim, descending, True)


@operator("topk")
def top_k(g: Graph, x: Tensor, count: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Any, ...]:
    if x.ndim == 0:
        return x, g.constant(0)
    order = sorting.first_in_order(g, x, arguments.axis(dim, x.ndim), count, descending=largest)
    return lambda: _take_along(g, x, axis_of(x, dim), order), order
