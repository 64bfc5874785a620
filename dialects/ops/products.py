"""Sums of products."""

from typing import Any, ClassVar

import numpy as np
from mlir import ir

from stridewise.dialects import elementwise, op
from stridewise.dialects.op import Anchor, require
from stridewise.dialects.ops.rules import require_dtype, window_positions
from stridewise.dialects.tensor_type import TensorType, dtype_of
from stridewise.support import dtypes

# What `precision` may round the operands of a matmul or convolution to.
PRECISIONS = ("f16", "bf16", "tf32")


class Contraction(Anchor):
    """Sums products. With `precision`, f32 operands may first be rounded to that type.

    The result has the operands' type, except that it may be i32 for i8, and f32 for 16-bit floats.
    For fp8 it is f32.
    """

    # How many of the operands, from the first, are multiplied.
    FACTORS: ClassVar[int] = 2

    precision = op.text()
    dtype = op.result_dtype()

    def factor_bytes(self, precision: str | None = None) -> int:
        """Of an element as it is multiplied. `precision` is one that the op has yet to be given."""
        dtype = dtype_of(self.input)
        return (
            2 if dtype == dtypes.F32 and (self.precision or precision) in ("f16", "bf16") else dtype.itemsize
        )

    def operand_name(self, factor: ir.Value) -> str:
        """The type in which one of its factors is multiplied."""
        dtype = dtype_of(factor)
        return self.precision if self.precision and dtype == dtypes.F32 else dtypes.NAMES[dtype]


class Matmul(Contraction, name="matmul"):
    @staticmethod
    def infer(
        a: TensorType, b: TensorType, *, precision: str | None = None, dtype: np.dtype | None = None
    ) -> TensorType:
        fits = len(a.shape) == len(b.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        require(fits, f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        _require_factors("matmul", precision, a, b)
        return TensorType.dense(summed_in(a.dtype, dtype), a.shape[:-1] + b.shape[-1:])


class Conv(Contraction, name="conv"):
    """Input axes are batch, channel, then space. Weight axes are out, in ÷ groups, then the window."""

    strides = op.integers()
    dilations = op.integers()
    low = op.sizes()
    high = op.sizes()
    groups = op.integer()

    @staticmethod
    def infer(
        x: TensorType,
        weight: TensorType,
        *,
        groups: int,
        precision: str | None = None,
        dtype: np.dtype | None = None,
        **sliding: Any,
    ) -> TensorType:
        fits = len(x.shape) == len(weight.shape) >= 3 and groups > 0
        fits = fits and x.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0
        require(fits, f"a weight of shape {weight.shape} in {groups} groups does not fit input {x.shape}")
        _require_factors("conv", precision, x, weight)
        positions = window_positions(x.shape[2:], weight.shape[2:], **sliding)
        return TensorType.dense(summed_in(x.dtype, dtype), (x.shape[0], weight.shape[0], *positions))


def is_factor(reader: ir.OpView, position: int) -> bool:
    return isinstance(reader, Contraction) and position < reader.FACTORS


def summed_in(operand: np.dtype, wanted: np.dtype | None) -> np.dtype:
    if dtypes.is_e4m3(operand):
        return dtypes.F32
    accumulator = dtypes.I32 if operand == dtypes.I8 else dtypes.computed_in(operand)
    return accumulator if wanted is not None and wanted == accumulator else operand


def _require_factors(name: str, precision: str | None, a: TensorType, b: TensorType) -> None:
    if not (a.dtype == b.dtype and dtypes.is_e4m3(a.dtype)):
        require_dtype(name, elementwise.NUMBERS, a, b)
    require_precision(precision, a)


def require_precision(precision: str | None, *factors: TensorType) -> None:
    allowed = precision is None or (precision in PRECISIONS and any(x.dtype == dtypes.F32 for x in factors))
    require(allowed, f"precision must be one of {', '.join(PRECISIONS)}, on f32 operands")
