"""Views and copies. Where PyTorch would store a value matters only at a program's edges."""

import itertools
from collections.abc import Sequence
from typing import Any

from stridewise.dialects import ops, views
from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.tensor_type import shape_of
from stridewise.errors import Error
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.operators.operands import along, as_type, axes_of, axis_of
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.compositions import pad_or_crop, positions, tiled
from stridewise.frontends.graph import Graph

operator("copy")(lambda g, destination, source, non_blocking: g.broadcast(source, destination.shape))
operator("expand")(lambda g, x, size, *, implicit, result: g.broadcast(x, result.shape))
operator("repeat")(tiled)
operator("select.int")(lambda g, x, dim, index: along(x, dim, index))
operator("unbind.int")(lambda g, x, dim, *, result: [along(x, dim, n) for n in range(len(result))])


@operator("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy", "_to_copy")
@operator("prims.convert_element_type", "prims.view_of", "prims.clone", "prims.device_put")
def same_values(g: Graph, x: Tensor, *_: Any) -> Tensor:
    return x


@operator("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
@operator("prims.squeeze", "prims.collapse_view", "prims.split_dim", "prims.reshape")
def reshape(g: Graph, x: Tensor, *_: Any, result: Described) -> Tensor:
    return g.reshape(x, result.shape)


@operator("slice.Tensor")
def slice_along(
    g: Graph, x: Tensor, dim: int, start: Any, end: Any, step: int, *, result: Described
) -> Tensor:
    """On a GPU, PyTorch aligns an attention's mask by padding its rows and slicing them. We undo that."""
    part = along(x, dim, slice(start, end, step))
    base, chain = views.trace(value_of(part))
    pad = base.owner
    if isinstance(pad, ops.Pad) and shape_of(pad.input) == result.shape and set(pad.low) == {0}:
        crops = (isinstance(op, ops.Slice) and (set(op.starts), set(op.steps)) == ({0}, {1}) for op in chain)
        return Tensor(g, pad.input) if all(crops) else part
    return part


@operator("view.dtype")
def reinterpret(g: Graph, x: Tensor, dtype: Any) -> Tensor:
    raise Error("it has no kernel")


@operator("prims.broadcast_in_dim")
def broadcast_in_dim(g: Graph, x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape))
    return g.broadcast(g.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@operator("permute", "t", "prims.transpose")
def permute(g: Graph, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    return g.transpose(x, dims) if x.ndim > 1 else x


@operator("transpose.int")
def transpose(g: Graph, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(max(x.ndim, 1)))
    order[first], order[second] = order[second], order[first]
    return permute(g, x, order)


@operator("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(g: Graph, x: Tensor, sizes: Any, dim: int, *, result: Sequence[Described]) -> list[Tensor]:
    bounds = itertools.accumulate((part.shape[dim] for part in result), initial=0)
    return [along(x, dim, slice(start, end)) for start, end in itertools.pairwise(bounds)]


@operator("flip", "prims.rev")
def flip(g: Graph, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = axes_of(x, dims) if dims else ()
    return x[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(x.ndim))]


@operator("as_strided", "prims.as_strided")
def as_strided(
    g: Graph, x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None, *, operands: Any
) -> Tensor:
    source, wanted = Layout(x.shape, operands[0].strides), Layout(tuple(shape), tuple(strides))
    start = 0 if offset is None else offset - operands[0].offset
    if start == 0 and wanted.matches(source):
        return x
    is_solid = source.span == source.size and not source.may_overlap
    for condition in (is_solid, start >= 0, start <= source.size - wanted.span):
        assume(g, condition, "it reads memory outside its operand")
    steps = (positions(g, shape, axis) * stride for axis, stride in enumerate(strides))
    return g.gather(g.transpose(x, source.order), sum(steps, g.constant(start, "i64")))


@operator("cat", "prims.cat")
def cat(g: Graph, parts: Sequence[Tensor], dim: int, *, result: Described) -> Tensor:
    return g.concat([g.cast(part, result.dtype) for part in parts if 0 not in part.shape], dim)


@operator("constant_pad_nd")
def constant_pad(g: Graph, x: Tensor, pad: Sequence[int], value: float) -> Tensor:
    return pad_or_crop(g, x, list(zip(pad[::2], pad[1::2]))[::-1], as_type(g, value, x.dtype))


@operator("slice_scatter")
def slice_scatter(
    g: Graph, x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    axis, source = axis_of(x, dim), g.cast(source, x.dtype)
    first, count = arguments.run_of(slice(start, end, step), x.shape[axis]).start, source.shape[axis]
    if count in (0, x.shape[axis]):
        return x if count == 0 else source
    if step == 1:
        parts = along(x, axis, slice(first)), source, along(x, axis, slice(first + count, None))
        return g.concat([part for part in parts if part.shape[axis] != 0], axis)
    past = g.iota([x.shape[axis]]) - first
    is_taken = (past >= 0) & (past < count * step) & g.equal(past % step, 0)
    spread = g.gather(source, g.truncate_divide(past, step), axis, checked=False)
    return g.where(g.reshape(is_taken, (-1, *[1] * (x.ndim - 1 - axis))), spread, x)


@operator("select_scatter")
def select_scatter(g: Graph, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    axis = axis_of(x, dim)
    row = g.reshape(g.cast(source, x.dtype), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return g.where(g.equal(positions(g, x.shape, axis), index % x.shape[axis]), row, x)
