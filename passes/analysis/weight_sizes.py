"""How large a kernel's weight is, whether it is stored as it is or decoded as it loads."""

import math
from collections.abc import Mapping

import numpy as np
from mlir import ir

from stridewise.dialects import interpreter, ops, views
from stridewise.dialects.op import Op, View
from stridewise.dialects.tensor_type import dtype_of
from stridewise.errors import Error
from stridewise.support import dtypes
from stridewise.support.graphs import postorder


def is_a_weight_beyond_f16(factor: ir.Value, outside: Mapping[ir.Value, ir.Value]) -> bool:
    """`outside` gives the graph's value for each of the kernel's arguments."""
    behind = postorder([factor], lambda x: x.owner.operands if isinstance(x.owner, Op) else ())
    if any(interpreter.ops_behind(outside[x], {}) is None for x in behind if x in outside):
        return False
    bounds: dict[ir.Value, float] = {}
    try:
        for x in behind:
            bounds[x] = _stored(outside[x]) if x in outside else _computed(x.owner, bounds)
    except Error:
        # Passes also run on IR that has come without its weights. Assembling it will say so.
        return False
    return bounds[factor] > dtypes.largest_finite(dtypes.F16)


def largest_finite_size(array: np.ndarray) -> float:
    peak = max(array.max(initial=0), -array.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array[np.isfinite(array)]).max(initial=0))


def _stored(constant: ir.Value) -> float:
    """Codes are many, and use their whole range."""
    if dtypes.is_integer_code(dtype := dtype_of(constant)):
        return max(map(abs, dtypes.integer_range(dtype)))
    if dtypes.is_narrow(dtype) and dtype != dtypes.E8M0:
        return dtypes.largest_finite(dtype)
    array = np.asarray(interpreter.constant_value(constant))
    return largest_finite_size(array.astype(np.float32, copy=False))


def _computed(op: Op, bounds: Mapping[ir.Value, float]) -> float:
    sizes = [bounds[x] for x in op.operands]
    if (number := views.uniform_constant(op.result)) is not None:
        return abs(number) if math.isfinite(number) else 0
    if isinstance(op, ops.Binary) and op.kind in ("add", "subtract", "multiply"):
        return math.prod(sizes) if op.kind == "multiply" else sum(sizes)
    if (
        isinstance(op, ops.Binary)
        and op.kind == "divide"
        and (divisor := views.uniform_constant(op.operands[1]))
    ):
        return sizes[0] / abs(divisor)
    if isinstance(op, View | ops.Gather):
        return sizes[0]
    # What else decodes a weight selects, shifts or masks.
    return max(sizes, default=0)
