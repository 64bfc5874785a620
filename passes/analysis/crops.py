"""Finds the slices that only trim the edges of a convolution's result, as a transposed one needs."""

from mlir import ir

from stridewise.dialects import ops
from stridewise.dialects.op import Pointwise, View
from stridewise.dialects.tensor_type import layout_of
from stridewise.support.sizes import usual

_LEAST_KEPT = 0.75


def crop_behind(x: ir.Value) -> ops.Slice | None:
    """The one that a value is, or is a copy of."""
    while isinstance(x.owner, ops.Contiguous):
        x = x.owner.input
    if not isinstance(crop := x.owner, ops.Slice) or set(crop.steps) != {1}:
        return None
    kept, whole = usual((layout_of(x).size, layout_of(crop.input).size))
    return crop if _LEAST_KEPT * whole <= kept < whole and _follows_a_conv(crop.input) else None


def _follows_a_conv(x: ir.Value) -> bool:
    """Through the first operand that is as large as each op's result."""
    while isinstance(op := x.owner, Pointwise | View) and not isinstance(op, ops.Slice):
        x = next((each for each in op.operands if not layout_of(each).repeated_axes), op.input)
    return isinstance(op, ops.Conv)
