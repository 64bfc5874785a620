"""Maps, which compute each element by itself."""

import numpy as np

from stridewise.dialects import elementwise, op
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import Map, Pointwise, require
from stridewise.dialects.ops.rules import (
    require_arithmetic,
    require_axes,
    require_dtype,
    require_one_for_each_axis,
    require_padding,
    require_same_shape,
)
from stridewise.dialects.tensor_type import TensorType
from stridewise.support import dtypes
from stridewise.support.sizes import Int


class Elementwise(Pointwise):
    kind = op.text()

    @staticmethod
    def _apply(kind: str, *operands: TensorType) -> TensorType:
        row = elementwise.KINDS.get(kind)
        require(row and row.arity == len(operands), f'"{kind}" is not a kind with {len(operands)} operands')
        assert row
        require_same_shape(*operands)
        require_arithmetic(kind, row.accepts, *operands)
        return TensorType.dense(dtypes.BOOL if row.predicate else operands[0].dtype, operands[0].shape)


class Unary(Elementwise, name="unary"):
    @staticmethod
    def infer(x: TensorType, *, kind: str) -> TensorType:
        return Elementwise._apply(kind, x)


class Binary(Elementwise, name="binary"):
    @staticmethod
    def infer(x: TensorType, y: TensorType, *, kind: str) -> TensorType:
        return Elementwise._apply(kind, x, y)


class Where(Pointwise, name="where"):
    @staticmethod
    def infer(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
        require(condition.dtype == dtypes.BOOL, f"the condition must be bool, not {condition.dtype}")
        require_same_shape(condition, x, y)
        require_dtype("where", elementwise.ANY, x, y)
        return TensorType.dense(x.dtype, x.shape)


class Cast(Pointwise, name="cast"):
    """With `saturate`, a finite float that is too large for a narrower float becomes the largest one.

    A kernel that stores a `checked` one fails the run instead.
    """

    dtype = op.result_dtype()
    saturate = op.flag()
    checked = op.flag()

    @staticmethod
    def infer(
        x: TensorType, *, dtype: np.dtype, saturate: bool | None = None, checked: bool | None = None
    ) -> TensorType:
        require(not checked or (x.dtype, dtype) == (dtypes.F32, dtypes.F16), "only f32 to f16 can be checked")
        between_floats = dtypes.is_float(x.dtype) and dtypes.is_float(dtype)
        require(between_floats or not saturate, "only a cast between floats can saturate")
        require(
            dtypes.NAMES[dtype] != "f8e8m0fnu",
            "there are several ways to round to f8e8m0fnu; bitcast an exponent",
        )
        return TensorType.dense(dtype, x.shape)


class Bitcast(Pointwise, name="bitcast"):
    """Each element's bits, read as another type of the same width."""

    dtype = op.result_dtype()

    @staticmethod
    def infer(x: TensorType, *, dtype: np.dtype) -> TensorType:
        fits = dtypes.bit_width(x.dtype) == dtypes.bit_width(dtype) and dtypes.BOOL not in (x.dtype, dtype)
        require(fits, f"cannot bitcast {dtypes.NAMES[x.dtype]} to {dtypes.NAMES[dtype]}")
        return TensorType.dense(dtype, x.shape)


class Contiguous(Pointwise, name="contiguous"):
    """A copy into the result's layout. `remark` says why it could not be eliminated."""

    remark = op.text()

    @staticmethod
    def infer(x: TensorType, *, remark: str | None = None) -> TensorType:
        return TensorType.dense(x.dtype, x.shape)


class Check(Pointwise, name="check"):
    """Fails the run unless every element of its condition is true. It is kept though nothing reads it.

    Where `message` says "{value}" and "{limit}", the error has those of an element that failed.
    """

    message = op.text()

    @staticmethod
    def infer(condition: TensorType, value: TensorType, limit: TensorType, *, message: str) -> TensorType:
        require(condition.dtype == dtypes.BOOL, f"the condition must be bool, not {condition.dtype}")
        require_same_shape(condition, value, limit)
        for shown in (value, limit):
            require_dtype("a check's message", elementwise.INTEGERS, shown)
        return TensorType.dense(dtypes.BOOL, condition.shape)


class Iota(Map, name="iota"):
    """Each element is its own index along `axis`."""

    axis = op.integer()
    shape = op.result_shape()
    dtype = op.result_dtype()

    @staticmethod
    def infer(*, axis: int, shape: Shape, dtype: np.dtype) -> TensorType:
        require_axes((axis,), len(shape))
        require_dtype("iota", elementwise.NUMBERS, TensorType.dense(dtype, shape))
        return TensorType.dense(dtype, shape)


class Size(Map, name="size"):
    """A changing size, as a number."""

    value = op.size()
    dtype = op.result_dtype()

    @staticmethod
    def infer(*, value: Int, dtype: np.dtype) -> TensorType:
        require_arithmetic("size", elementwise.NUMBERS, TensorType.dense(dtype, ()))
        return TensorType.dense(dtype, ())


class Pad(Map, name="pad"):
    low = op.sizes()
    high = op.sizes()

    @staticmethod
    def infer(x: TensorType, fill: TensorType, *, low: Shape, high: Shape) -> TensorType:
        require_one_for_each_axis(len(x.shape), low=low, high=high)
        require_padding(low, high)
        require(fill.shape == (), f"the fill value must have rank 0, not shape {fill.shape}")
        require_dtype("pad", elementwise.ANY, x, fill)
        return TensorType.dense(x.dtype, tuple(map(sum, zip(low, x.shape, high))))


class Concat(Map, name="concat"):
    """With `in_place`, the operands already lie in their slices of the result, and nothing is left to do."""

    axis = op.integer()
    in_place = op.flag()

    @staticmethod
    def infer(x: TensorType, y: TensorType, *, axis: int, in_place: bool | None = None) -> TensorType:
        require_axes((axis,), len(x.shape))
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        fits = len(y.shape) == len(x.shape) and (y.shape[:axis], y.shape[axis + 1 :]) == (before, after)
        require(fits, f"shapes {x.shape} and {y.shape} differ outside axis {axis}")
        require_dtype("concat", elementwise.ANY, x, y)
        return TensorType.dense(x.dtype, (*before, x.shape[axis] + y.shape[axis], *after))


class Gather(Map, name="gather"):
    """NumPy's `take`. A negative index counts from the end, and one out of range gives zero."""

    axis = op.integer()

    @staticmethod
    def infer(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
        require_axes((axis,), len(x.shape))
        require_dtype("indexing", elementwise.INTEGERS, indices)
        return TensorType.dense(x.dtype, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
