"""Factors that are fp8 or fp4 codes, with a power of two for each block along the sum."""

from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Compute, Pointwise
from stridewise.dialects.tensor_type import dtype_of
from stridewise.passes.analysis.terms import Viewed
from stridewise.support import dtypes
from stridewise.support.graphs import reachable

_CODES = ("f8e4m3fn", "f8e5m2", "f4e2m1fn")


class Microscaled(NamedTuple):
    """codes × scales × number."""

    codes: Viewed
    scales: Viewed | None = None
    number: float = 1


def microscaled_factors(op: ir.OpView) -> list[Microscaled]:
    """Both of a matmul's, if one at least has scales. Otherwise none."""
    if not isinstance(op, ops.Matmul) or dtypes.computed_in(op.dtype) != dtypes.F32:
        return []
    found = [each for x in op.operands if (each := _read(Viewed.of(x)))]
    return found if len(found) == 2 and any(each.scales for each in found) else []


def microscaling_ops(graph: func.FuncOp) -> list[Compute]:
    """Those between such a matmul and its stored codes and scales."""
    products = {op: factors for op in modules.body(graph) if (factors := microscaled_factors(op))}
    stored = {x.value for factors in products.values() for each in factors for x in each[:2] if x}

    def sources(op: Compute) -> list[Compute]:
        values = (x for x in map(views.storage, op.operands) if x not in stored)
        return [x.owner for x in values if isinstance(x.owner, Pointwise)]

    return reachable((op for product in products for op in sources(product)), sources)


def _read(term: Viewed) -> Microscaled | None:
    if codes := _cast_from(term, _CODES):
        return Microscaled(codes)
    for centred, zero in term.operands("subtract"):
        return _read(centred) if zero.number() == 0 else None
    for rest, factor in term.operands("multiply", either_order=True):
        number, scales = factor.number(), _cast_from(factor, ("f8e8m0fnu",))
        if (number is not None or scales) and (found := _read(rest)):
            if number is not None:
                return found._replace(number=found.number * number)
            return None if found.scales else found._replace(scales=scales)
    return None


def _cast_from(term: Viewed, names: tuple[str, ...]) -> Viewed | None:
    op = term.value.owner
    fits = (
        isinstance(op, ops.Cast) and dtypes.is_float(op.dtype) and dtypes.NAMES[dtype_of(op.input)] in names
    )
    return Viewed.of(op.input, term.views) if fits else None
