"""Operators that replace elements by index."""

import functools
import math
from typing import Literal

from stridewise.dialects.building import arguments, checks
from stridewise.dialects.building.assumptions import assume, shaped, stretch
from stridewise.dialects.building.sorting import take_along_axis
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.compositions import positions
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.indexing import checked_indices, flat_indices
from stridewise.frontends.onnx.registry import Ints, Node, Sizes, operator
from stridewise.support import dtypes
from stridewise.support.sizes import Size

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINERS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _put(g: Graph, x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: Reduction) -> Tensor:
    """The indices have been checked."""
    put = functools.partial(g.put_along_axis, checked=False)
    require(updates.dtype == x.dtype, f"the updates are {updates.dtype}, but the data is {x.dtype}")
    if reduction != "mean":
        return put(x, indices, updates, axis, _COMBINERS[reduction])
    require(x.dtype != dtypes.BOOL, "booleans have no mean")
    wide = g.cast(x, "i64") if dtypes.is_integer(x.dtype) and x.dtype.itemsize < 8 else widened(x)
    total = put(wide, indices, updates, axis, "sum")
    counted = [x.shape[axis] if a == axis else size for a, size in enumerate(indices.shape)]
    count = g.cast(put(g.broadcast(1, counted), indices, 1, axis, "sum"), wide.dtype)
    if dtypes.is_float(x.dtype):
        return g.cast(total / count, x.dtype)
    # Never less, but the division would otherwise have to check.
    count = g.maximum(count, 1)
    return g.cast(g.truncate_divide(total, count) - g.cast(g.fmod(total, count) < 0, wide.dtype), x.dtype)


def _put_rows(g: Graph, x: Tensor, axes: int, rows: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    """`rows` counts through the first `axes` axes of `x` as if they were one."""
    count, width = math.prod(rows.shape), math.prod(x.shape[axes:])
    table = g.reshape(x, (math.prod(x.shape[:axes]), width))
    rows, updates = g.reshape(rows, (count, 1)), g.reshape(updates, (count, width))
    return g.reshape(_put(g, table, rows, updates, 0, reduction), x.shape)


@operator("ScatterND", ranged=True)
def scatter_nd(
    g: Graph, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none", node: Node
) -> Tensor:
    fits = indices.ndim > 0 and int(indices.shape[-1]) <= x.ndim
    require(fits, f"indices of shape {indices.shape} do not fit data {x.shape}")
    *written, axes = indices.shape
    wanted = (*written, *x.shape[axes:])
    updates = shaped(g, updates, wanted, f"the updates must have shape {wanted}, not {updates.shape}")
    if axes == 1:
        checked_indices(g, node, indices, x.shape[0])
        return _put_rows(g, x, 1, indices, updates, reduction)
    coordinates = [indices[..., n] for n in range(axes)]
    rows = flat_indices(g, node, x.shape[:axes], coordinates) if axes else g.broadcast(0, written)
    return _put_rows(g, x, axes, rows, updates, reduction)


@operator("ScatterElements", "Scatter", ranged=True)
def scatter_elements(
    g: Graph,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
    node: Node,
) -> Tensor:
    axis = arguments.axis(axis, x.ndim)
    require(indices.ndim == x.ndim, f"indices of shape {indices.shape} need the rank of data {x.shape}")
    misfit = f"the updates must have shape {indices.shape}, not {updates.shape}"
    updates = shaped(g, updates, indices.shape, misfit)
    if all(indices.shape[a] == size for a, size in enumerate(x.shape) if a != axis):
        checked_indices(g, node, indices, x.shape[axis])
        return _put(g, x, indices, updates, axis, reduction)
    coordinates = [indices if a == axis else positions(g, indices.shape, a) for a in range(x.ndim)]
    return _put_rows(g, x, x.ndim, flat_indices(g, node, x.shape, coordinates), updates, reduction)


@operator("TensorScatter", ranged=True)
def tensor_scatter(
    g: Graph,
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    node: Node,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    """The written positions follow each other, so each one can work out which update it takes."""
    axis = arguments.axis(axis, cache.ndim)
    require(axis > 0, "the sequence axis cannot be the batch axis")
    misfit = f"an update of shape {update.shape} does not fit a cache of shape {cache.shape}"
    update = shaped(g, update, [None if a == axis else size for a, size in enumerate(cache.shape)], misfit)
    assume(g, update.shape[axis] <= cache.shape[axis], misfit)
    start = None if write_indices is None else node.constants.uniform_size(write_indices)
    if isinstance(start, Size) and mode == "linear":
        end = start + update.shape[axis]
        for condition in (start >= 0, end <= cache.shape[axis]):
            assume(g, condition, f"{misfit} at {start}")
        before, after = stretch(g, cache, axis, 0, start), stretch(g, cache, axis, end, cache.shape[axis])
        return g.concat([before, update, after], axis)
    source = positions(g, cache.shape, axis)
    if write_indices is not None:
        if mode == "circular":
            checks.ensure(
                g, write_indices >= 0, "a write index is {value}, but it cannot be negative", write_indices
            )
        else:
            checks.in_range(g, write_indices, "a write index", 0, cache.shape[axis] - update.shape[axis])
        source -= g.reshape(write_indices, (cache.shape[0], *[1] * (cache.ndim - 1)))
    if mode == "circular":
        source %= cache.shape[axis]
    written = (source >= 0) & (source < update.shape[axis])
    return g.where(written, take_along_axis(g, update, source, axis), cache)


@operator("MaxUnpool", ranged=True)
def max_unpool(
    g: Graph,
    x: Tensor,
    indices: Tensor,
    output_shape: Sizes = (),
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = strides or (1,) * rank, pads or (0, 0) * rank
    fits = x.ndim - 2 == len(strides) == len(pads) / 2 == rank and len(output_shape) in (0, x.ndim)
    require(fits, f"the window, strides, pads and output shape do not all fit an input of shape {x.shape}")
    indices = shaped(g, indices, x.shape, f"the indices must have shape {x.shape}, not {indices.shape}")
    axes = zip(x.shape[2:], strides, kernel_shape, pads, pads[rank:])
    space = [(size - 1) * stride + taps - low - high for size, stride, taps, low, high in axes]
    zeros = g.broadcast(g.constant(0, x.dtype), output_shape or (*x.shape[:2], *space))
    checks.indices(g, indices, math.prod(zeros.shape), from_end=False)
    return _put_rows(g, zeros, x.ndim, indices, x, "none")
