"""Tensors made from numbers."""

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.operators.operands import as_type
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.graph import Graph, Operand
from stridewise.support import dtypes


@operator("scalar_tensor", "prims.scalar_tensor")
def filled(g: Graph, value: Operand, *, result: Described) -> Tensor:
    return g.broadcast(as_type(g, value, result.dtype), result.shape)


_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
operator("full", "full_like", "fill", "new_full")(lambda g, *xs, result: filled(g, xs[-1], result=result))
operator("zeros", "zeros_like", "new_zeros", "zero", *_EMPTY)(
    lambda g, *_, result: filled(g, 0, result=result)
)
operator("ones", "ones_like", "new_ones")(lambda g, *_, result: filled(g, 1, result=result))


@operator("prims.iota")
def iota(g: Graph, length: int, *, start: float, step: float, result: Described) -> Tensor:
    exact = dtypes.F64 if dtypes.is_float(result.dtype) else dtypes.I64
    return g.iota(result.shape, 0, exact) * as_type(g, step, exact) + as_type(g, start, exact)


@operator("arange")
def arange(g: Graph, start: float, end: float | None = None, step: float = 1, *, result: Described) -> Tensor:
    return iota(g, result.shape[0], start=0 if end is None else start, step=step, result=result)
