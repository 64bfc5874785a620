"""Operators that make a tensor from attributes and shapes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import assume_shape
from stridewise.frontends.graph import Graph, Operand
from stridewise.frontends.onnx import float_sizes
from stridewise.frontends.onnx.float_sizes import Inexpressible, Ratio
from stridewise.frontends.onnx.registry import Ints, Node, Sizes, operator
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.support import dtypes
from stridewise.support.sizes import Int, Undecided, dims_of, maximum


@operator("Constant", ranged=True)
def constant(
    g: Graph,
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    given = [tensor for tensor in (value, sparse_value) if tensor is not None]
    given += [g.constant(numbers, "f32") for numbers in (value_float, value_floats) if numbers is not None]
    given += [g.constant(numbers, "i64") for numbers in (value_int, value_ints) if numbers is not None]
    require(len(given) == 1, f"it must have one value, not {len(given)}")
    return given[0]


@operator("ConstantOfShape", ranged=True)
def constant_of_shape(g: Graph, shape: Sizes, *, value: Operand = 0.0) -> Tensor:
    assume_shape(g, shape)
    return g.broadcast(g.reshape(value, ()), shape)


@operator("Shape", ranged=True)
def shape(g: Graph, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return g.constant(x.shape[start:end], "i64")


@operator("Size", ranged=True)
def size(g: Graph, x: Tensor) -> Tensor:
    return g.constant(math.prod(x.shape), "i64")


@operator("Range", ranged=True)
def range_(
    g: Graph, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, node: Node
) -> Tensor:
    dtype, bounds = start.dtype, {"start": start, "limit": limit, "delta": delta}
    first, last, step = (node.constants.required_sizes(x, name).item() for name, x in bounds.items())
    require(step != 0, '"delta" is zero')
    if dtypes.is_integer(dtype):
        count, wide = -((first - last) // step if step > 0 else (last - first) // -step), dtype
    else:
        wide = dtypes.F64 if dtype == dtypes.F64 else dtypes.F32
        count = _real_steps(g, first, last, step, wide)
    steps = g.iota([maximum(count, 0)], dtype=wide)
    # In a session, inputs may have decided the count. The elements are still a kernel's to compute.
    first, step = (
        known if node.constants.is_constant(x) else g.cast(g.reshape(x, ()), wide)
        for known, x in ((first, start), (step, delta))
    )
    return g.cast(steps if (first, step) == (0, 1) else steps * step + first, dtype)


def _real_steps(g: Graph, first: Any, last: Any, step: Any, dtype: np.dtype) -> Int:
    changing = [(x.top, x.bottom) for x in (first, last, step) if isinstance(x, Ratio)]
    if not changing:
        return math.ceil((last - first) / step)
    needs = functools.partial(assume, g, reason="the length cannot be computed exactly at these sizes")
    try:
        span = float_sizes.combined("subtract", last, first, dtype, needs)
        return float_sizes.ceil(float_sizes.combined("divide", span, step, dtypes.F64, needs))
    except Inexpressible:
        raise Undecided("the length", dims_of(changing)) from None


@operator("EyeLike", ranged=True)
def eye_like(g: Graph, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.ndim == 2, f"the input must be a matrix, not of shape {x.shape}")
    ones = g.equal(g.iota(x.shape, 1) - g.iota(x.shape, 0), k)
    return g.cast(ones, x.dtype if dtype is None else dtype_for(dtype))
