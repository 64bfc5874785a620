"""Ops that combine the elements of rows or windows."""

from typing import Any

from mlir import ir

from stridewise.dialects import elementwise, op
from stridewise.dialects.layout import Axes, Shape
from stridewise.dialects.op import Anchor, require
from stridewise.dialects.ops.rules import (
    require_axes,
    require_combiner,
    require_dtype,
    require_same_shape,
    window_positions,
)
from stridewise.dialects.tensor_type import TensorType
from stridewise.support import dtypes


class RowOp(Anchor):
    """Works on rows: the elements that differ only along `axes`."""

    axes = op.integers()


class Reduce(RowOp, name="reduce"):
    """The reduced axes stay, with size 1."""

    kind = op.text()

    @staticmethod
    def infer(x: TensorType, *, axes: Axes, kind: str) -> TensorType:
        require_axes(axes, len(x.shape))
        require_combiner(kind, x)
        return TensorType.dense(x.dtype, tuple(1 if a in axes else size for a, size in enumerate(x.shape)))


class Layernorm(RowOp, name="layernorm"):
    """Gives rows zero mean and unit variance; uncentred, it is RMSNorm. Scale and bias are separate ops."""

    epsilon = op.real()
    centered = op.flag()

    @staticmethod
    def infer(x: TensorType, *, axes: Axes, epsilon: float, centered: bool) -> TensorType:
        return _normalized("layernorm", x, axes)


class Softmax(RowOp, name="softmax"):
    """With `masked_to_zero`, a row that is all -inf gives zeros. With `nan_to_zero`, any row of NaN does.

    So does a row in which a second operand, if there is one, is all false, whatever its scores are.
    """

    masked_to_zero = op.flag()
    nan_to_zero = op.flag()

    @property
    def visible(self) -> ir.Value | None:
        return self.operands[1] if len(self.operands) > 1 else None

    @staticmethod
    def infer(
        x: TensorType,
        visible: TensorType | None = None,
        *,
        axes: Axes,
        masked_to_zero: bool | None = None,
        nan_to_zero: bool | None = None,
    ) -> TensorType:
        if visible is not None:
            require(visible.dtype == dtypes.BOOL, f"the mask must be bool, not {visible.dtype}")
            require_same_shape(x, visible)
        return _normalized("softmax", x, axes)


class LogSoftmax(RowOp, name="log_softmax"):
    @staticmethod
    def infer(x: TensorType, *, axes: Axes) -> TensorType:
        return _normalized("log_softmax", x, axes)


class Scan(Anchor, name="scan"):
    """Inclusive: element i combines elements 0 to i."""

    axis = op.integer()
    kind = op.text()

    @staticmethod
    def infer(x: TensorType, *, axis: int, kind: str) -> TensorType:
        require_axes((axis,), len(x.shape))
        require_combiner(kind, x)
        return TensorType.dense(x.dtype, x.shape)


class Pool(Anchor, name="pool"):
    """Combines a window that slides over the last axes. Padding takes no part."""

    kind = op.text()
    window = op.integers()
    strides = op.integers()
    dilations = op.integers()
    low = op.sizes()
    high = op.sizes()

    @staticmethod
    def infer(x: TensorType, *, kind: str, window: Shape, **sliding: Any) -> TensorType:
        require_combiner(kind, x)
        kept = len(x.shape) - len(window)
        require(kept >= 0, f"a window of shape {window} has more axes than input {x.shape}")
        return TensorType.dense(x.dtype, x.shape[:kept] + window_positions(x.shape[kept:], window, **sliding))


def _normalized(name: str, x: TensorType, axes: Axes) -> TensorType:
    require_axes(axes, len(x.shape))
    require_dtype(name, elementwise.FLOATS, x)
    return TensorType.dense(x.dtype, x.shape)
