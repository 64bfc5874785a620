"""Reductions and scans."""

import functools
import math
from typing import Any

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.operators.operands import as_type, axes_of
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.compositions import position_of
from stridewise.frontends.graph import Graph
from stridewise.support import dtypes


def _reduce(
    kind: str, g: Graph, x: Tensor, dims: Any = None, keep: bool = False, *, result: Described
) -> Tensor:
    x, axes = g.cast(x, result.dtype), axes_of(x, dims)
    return g.reduce(kind, x, axes, keep) if axes else x


def _test(kind: str, g: Graph, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    """Unlike the others, `any` and `all` take no dimensions to mean none."""
    x, axes = g.cast(x, dtypes.BOOL), () if dims == [] else axes_of(x, dims)
    return g.reduce(kind, x, axes, keep) if axes else x


def _extreme_and_index(kind: str, g: Graph, x: Tensor, dim: int, keep: bool) -> tuple[Any, Any]:
    if x.ndim == 0:
        return x, g.constant(0)
    extreme = g.reduce(kind, x, dim, keepdims=True)
    kept = [size for axis, size in enumerate(x.shape) if axis != dim % x.ndim]
    return extreme if keep else g.reshape(extreme, kept), lambda: position_of(g, extreme, x, dim, keep)


def _index(kind: str, g: Graph, x: Tensor, dim: int | None, keep: bool, *, result: Described) -> Tensor:
    rows = g.reshape(x, (-1,)) if dim is None or x.ndim == 0 else x
    return g.reshape(_extreme_and_index(kind, g, rows, dim or 0, keep)[1](), result.shape)


def _scan(kind: str, g: Graph, x: Tensor, dim: int, *, result: Described) -> Tensor:
    return g.scan(kind, g.cast(x, result.dtype), dim) if x.ndim else x


for _kind in ("sum", "prod"):
    operator(_kind, f"prims.{_kind}")(functools.partial(_reduce, _kind))
    operator(f"cum{_kind}")(functools.partial(_scan, _kind))
for _kind, _quantifier in (("max", "any"), ("min", "all")):
    operator(f"a{_kind}", f"{_kind}.default")(functools.partial(_reduce, _kind))
    operator(f"{_kind}.dim")(functools.partial(_extreme_and_index, _kind))
    operator(f"arg{_kind}")(functools.partial(_index, _kind))
    operator(_quantifier)(functools.partial(_test, _kind))


@operator("mean")
def mean(g: Graph, x: Tensor, dims: Any = None, keep: bool = False, *, result: Described) -> Tensor:
    x = g.cast(x, dtypes.computed_in(result.dtype))
    return g.mean(x, axes_of(x, dims), keep) if x.ndim else x


def _spread_and_mean(
    is_root: bool, g: Graph, x: Tensor, dims: Any, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    """In f64, since squares and their sum can leave the range of f32 where the result does not."""
    x, axes = g.cast(x, dtypes.F32 if x.dtype == dtypes.F16 else dtypes.F64), axes_of(x, dims)
    centre = g.mean(x, axes, keepdims=True)
    freedom = g.constant(math.prod(x.shape[a] for a in axes), x.dtype)
    if correction != 0:
        freedom = g.maximum(freedom - as_type(g, 1 if correction is None else correction, x.dtype), 0)
    deviation = x - centre
    variance = g.reduce("sum", deviation * deviation, axes, keepdim) / freedom
    return g.sqrt(variance) if is_root else variance, g.reshape(centre, variance.shape)


def _spread(
    is_root: bool, g: Graph, x: Tensor, dims: Any, *, correction: float | None, keepdim: bool
) -> Tensor:
    return _spread_and_mean(is_root, g, x, dims, correction=correction, keepdim=keepdim)[0]


for _name, _is_root in (("var", False), ("std", True)):
    operator(f"{_name}_mean.correction")(functools.partial(_spread_and_mean, _is_root))
    operator(f"{_name}.correction")(functools.partial(_spread, _is_root))
