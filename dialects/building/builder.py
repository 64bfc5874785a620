"""`sw.Builder`: builds ops of the dialect, with NumPy's names and broadcasting."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import elementwise, ops, score_functions, views
from stridewise.dialects.building import arguments, checks, sorting
from stridewise.dialects.building.assumptions import assume, fitted
from stridewise.dialects.building.tensor import Tensor, builder_of, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import Op
from stridewise.dialects.tensor_type import layout_of
from stridewise.errors import Error
from stridewise.support import dtypes
from stridewise.support.sizes import Int, Size, equal, possible

# A tensor of this graph, a NumPy array or a Python number.
Operand = Any

_DIVISIONS = ("truncate_divide", "remainder", "fmod")


class Builder(abc.ABC):
    """Besides the methods below, there is one for each elementwise kind: `add`, `exp`, `less` and so on."""

    _location: ir.Location

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        """Python floats become f32 unless `dtype` says otherwise. A changing size becomes an i64."""
        if isinstance(value, Size):
            wanted = dtypes.as_dtype("i64" if dtype is None else dtype)
            is_number = elementwise.admits(elementwise.NUMBERS, wanted)
            # Sizes can overflow these types, and a fixed number that does so is refused too.
            if dtypes.is_integer(wanted) and wanted.itemsize < 8:
                lowest, highest = dtypes.integer_range(wanted)
                for fits in (value >= lowest, value <= highest):
                    assume(self, fits, f"{value} is out of bounds for {dtypes.NAMES[wanted]}")
            return self.cast(
                self._build(ops.Size, value=value, dtype=wanted if is_number else dtypes.I64), wanted
            )
        if isinstance(value, list | tuple) and any(isinstance(x, Size) for x in value):
            return self.concat([self.constant(x, "i64" if dtype is None else dtype)[None] for x in value])
        try:
            array = np.asarray(value, None if dtype is None else dtypes.as_dtype(dtype))
        except (OverflowError, TypeError, ValueError) as error:
            raise Error(f"cannot make a constant of {value!r}: {error}") from None
        if dtype is None and array.dtype == dtypes.F64 and not hasattr(value, "dtype"):
            array = array.astype(dtypes.F32)
        native = dtypes.as_dtype(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)
        return self._build(ops.Constant, value=array.astype(native, copy=False), dtype=native)

    def iota(self, shape: Sequence[Int], axis: int = 0, dtype: Any = "i64") -> Tensor:
        sizes = arguments.shape(shape)
        axis = arguments.axis(axis, len(sizes))
        return self._build(ops.Iota, axis=axis, shape=sizes, dtype=dtypes.as_dtype(dtype))

    def transpose(self, x: Operand, axes: Sequence[int] | None = None) -> Tensor:
        x = self._tensor(x)
        order = reversed(range(x.ndim)) if axes is None else arguments.integers(axes, "axes")
        return self._build(ops.Transpose, x, permutation=tuple(arguments.axis(a, x.ndim) for a in order))

    def broadcast(self, x: Operand, shape: Sequence[Int]) -> Tensor:
        x, sizes = self._tensor(x), arguments.shape(shape)
        last = sizes[max(len(sizes) - x.ndim, 0) :]
        x = fitted(self, x, [None if have == 1 else want for have, want in zip(x.shape, last)])
        return x if x.shape == sizes else self._build(ops.Broadcast, x, shape=sizes)

    def slice(self, x: Operand, key: Any) -> Tensor:
        """`x[key]`, for a key of integers, slices, `None` and `...`."""
        x = self._tensor(x)
        runs, final_shape = arguments.basic_index(key, x.shape)
        if any(run != (0, run.step if size == 1 else 1, size) for run, size in zip(runs, x.shape)):
            starts, steps, lengths = zip(*runs)
            x = self._build(ops.Slice, x, starts=starts, steps=steps, shape=lengths)
        return self.reshape(x, final_shape)

    def reshape(self, x: Operand, shape: Sequence[Int]) -> Tensor:
        """A view where NumPy's would be, and otherwise a view of a dense copy."""
        x = self._tensor(x)
        sizes = arguments.reshaped(x.shape, shape)
        if sizes == x.shape:
            return x
        if (count := math.prod(sizes)) != math.prod(x.shape):
            assume(self, equal(count, math.prod(x.shape)), f"cannot reshape {x.shape} to {sizes}")
            return self.reshape(fitted(self, self.reshape(x, [math.prod(x.shape)]), [count]), sizes)
        if layout_of(value_of(x)).reshape(sizes) is None:
            x = self.contiguous(x)
        return self._build(ops.Reshape, x, shape=sizes)

    def contiguous(self, x: Operand, strides: Sequence[Int] | None = None) -> Tensor:
        """A copy, dense or with the given strides."""
        x = self._tensor(x)
        layout = strided_layout(x.shape, strides)
        if layout.may_overlap:
            raise Error(
                f"cannot copy into strides {layout.strides}: elements of shape {x.shape} would overlap"
            )
        return self._build(ops.Contiguous, x, layout=layout)

    def layout_like(self, x: Operand, other: Tensor) -> Tensor:
        """`x` with the shape and strides of `other`: itself if it has them, and otherwise a copy.

        Along an axis that `other` broadcasts, the first element of `x` stands for all.
        """
        wanted = layout_of(value_of(self._tensor(other)))
        x = self.broadcast(x, wanted.shape)
        if layout_of(value_of(x)).matches(wanted):
            return x
        with self._building():
            once = Tensor(self, views.without_repeats(value_of(x), wanted.repeated_axes))
        return self.broadcast(self.contiguous(once, wanted.strides), wanted.shape)

    def cast(self, x: Operand, dtype: Any) -> Tensor:
        x, dtype = self._tensor(x), dtypes.as_dtype(dtype)
        return x if x.dtype == dtype else self._build(ops.Cast, x, dtype=dtype)

    def elementwise(self, kind: str, *operands: Operand) -> Tensor:
        row = elementwise.KINDS.get(arguments.text(kind, "the kind"))
        if row is None or row.arity != len(operands):
            raise Error(f'there is no elementwise kind "{kind}" with {len(operands)} operands')
        tensors = self._promoted(operands, to_float=row.accepts == elementwise.FLOATS)
        tensors = self._aligned(tensors)
        divides = kind in _DIVISIONS and dtypes.is_integer(tensors[1].dtype)
        if divides and not _is_nonzero(value_of(tensors[1])):
            checks.ensure(self, self.not_equal(tensors[1], 0), "an integer is divided by zero")
        return self._build(ops.Unary if row.arity == 1 else ops.Binary, *tensors, kind=kind)

    def where(self, condition: Operand, x: Operand, y: Operand) -> Tensor:
        return self._build(ops.Where, *self._aligned([self.cast(condition, "bool"), *self._promoted([x, y])]))

    def pad(self, x: Operand, pad_width: Any, constant_values: Operand = 0) -> Tensor:
        x = self._tensor(x)
        low, high = arguments.padding(pad_width, x.ndim)
        fill = self.reshape(self._as(constant_values, x.dtype), ())
        return self._build(ops.Pad, x, fill, low=low, high=high)

    def concat(self, tensors: Sequence[Operand], axis: int = 0) -> Tensor:
        if not np.iterable(tensors):
            raise Error(f"pass a list of tensors to concatenate, not {tensors!r}")
        parts = self._promoted(tensors)
        if not parts:
            raise Error("there is nothing to concatenate")
        if len(parts) == 1:
            return parts[0]
        halves = [self.concat(half, axis) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])]
        axis = arguments.axis(axis, parts[0].ndim)
        pairs = enumerate(zip(*(half.shape for half in halves)))
        common = [None if a == axis else arguments.simplest(pair) for a, pair in pairs]
        return self._build(ops.Concat, *(fitted(self, half, common) for half in halves), axis=axis)

    def gather(
        self, x: Operand, indices: Operand, axis: int | None = None, *, checked: bool = True
    ) -> Tensor:
        """NumPy's `take`. An index out of range fails the run, or gives zero if it is not `checked`."""
        x = self.reshape(x, (-1,)) if axis is None else self._tensor(x)
        indices, axis = self._tensor(indices), arguments.axis(0 if axis is None else axis, x.ndim)
        if arguments.flag(checked, "checked"):
            checks.indices(self, indices, x.shape[axis])
        return self._build(ops.Gather, x, indices, axis=axis)

    def reduce(self, kind: str, x: Operand, axis: Any = None, keepdims: bool = False) -> Tensor:
        """`kind` is "sum", "prod", "max" or "min", each of which is also a method."""
        x = self._countable(x, kind)
        axes = arguments.axes(axis, x.ndim)
        reduced = self._build(ops.Reduce, x, axes=axes, kind=kind)
        kept = [size for a, size in enumerate(x.shape) if a not in axes]
        return reduced if arguments.flag(keepdims, "keepdims") else self.reshape(reduced, kept)

    def mean(self, x: Operand, axis: Any = None, keepdims: bool = False) -> Tensor:
        (x,) = self._promoted([x], to_float=True)
        count = math.prod(x.shape[a] for a in arguments.axes(axis, x.ndim))
        # Neither the sum nor the count need fit in 16 bits.
        wide = self.cast(x, dtypes.F32) if x.dtype.itemsize < 4 else x
        return self.cast(self.reduce("sum", wide, axis, keepdims) / count, x.dtype)

    def layernorm(
        self,
        x: Operand,
        scale: Operand = None,
        bias: Operand = None,
        axis: Any = -1,
        epsilon: float = 1e-5,
        centered: bool = True,
    ) -> Tensor:
        """Normalises over one axis or several. With `centered=False` it is RMSNorm."""
        x = self._tensor(x)
        axes = arguments.axes(axis, x.ndim)
        epsilon, centered = arguments.real(epsilon, "epsilon"), arguments.flag(centered, "centered")
        x = self._build(ops.Layernorm, x, axes=axes, epsilon=epsilon, centered=centered)
        x = x if scale is None else x * scale
        return x if bias is None else x + bias

    def softmax(self, x: Operand, axis: Any = -1) -> Tensor:
        x = self._tensor(x)
        return self._build(ops.Softmax, x, axes=arguments.axes(axis, x.ndim))

    def log_softmax(self, x: Operand, axis: Any = -1) -> Tensor:
        x = self._tensor(x)
        return self._build(ops.LogSoftmax, x, axes=arguments.axes(axis, x.ndim))

    def scan(self, kind: str, x: Operand, axis: int | None = None) -> Tensor:
        """A running `reduce`. `cumsum` and `cumprod` are also methods."""
        x = self._countable(self.reshape(x, (-1,)) if axis is None else x, kind)
        return self._build(ops.Scan, x, axis=arguments.axis(0 if axis is None else axis, x.ndim), kind=kind)

    def argsort(self, x: Operand, axis: int = -1, descending: bool = False) -> Tensor:
        """As i64. Equal elements keep their order in either direction, and NaN is the greatest."""
        x = self._tensor(x)
        axis = arguments.axis(axis, x.ndim)
        descending = arguments.flag(descending, "descending")
        return sorting.first_in_order(self, x, axis, x.shape[axis], descending=descending)

    def put_along_axis(
        self,
        x: Operand,
        indices: Operand,
        values: Operand,
        axis: int,
        reduce: str | None = None,
        *,
        checked: bool = True,
    ) -> Tensor:
        """A copy of `x` with `values` at `indices`. Unless they are `checked`, one out of range is ignored.

        Of duplicates the last wins, unless `reduce` ("sum", "prod", "max" or "min") combines them with `x`.
        """
        x = self._tensor(x)
        indices, values = self._tensor(indices), self._as(values, x.dtype)
        axis = arguments.axis(axis, x.ndim)
        if arguments.flag(checked, "checked"):
            checks.indices(self, indices, x.shape[axis])
        return sorting.put_along_axis(self, x, indices, values, axis, reduce)

    def matmul(self, a: Operand, b: Operand) -> Tensor:
        a, b = self._promoted([a, b])
        if 0 in (a.ndim, b.ndim):
            raise Error("matmul needs operands of rank 1 or more")
        if a.ndim == 1:
            return self.matmul(a[None], b)[..., 0, :] if b.ndim > 1 else self.matmul(a[None], b)[0]
        if b.ndim == 1:
            return self.matmul(a, b[:, None])[..., 0]
        batch = arguments.broadcast_shape([a.shape[:-2], b.shape[:-2]])
        depth = arguments.simplest([a.shape[-1], b.shape[-2]])
        a, b = fitted(self, a, (*a.shape[:-1], depth)), fitted(self, b, (*b.shape[:-2], depth, None))
        return self._build(ops.Matmul, *(self.broadcast(x, batch + x.shape[-2:]) for x in (a, b)))

    def attention(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        *operands: Operand,
        scale: float | None = None,
        score: Callable[..., Any] | None = None,
        key_lengths: Operand = None,
        causal: bool = False,
        window: tuple[int, int] = (-1, -1),
        first_position: Int | None = None,
        additive: bool = False,
        masked_to_zero: bool = True,
        log_sum_exp: bool = False,
    ) -> Tensor:
        """softmax(scores) v, on tensors of (..., head, position, feature). k and v may have fewer heads.

        A score is an element of q kᵀ, in f32 at least, times `scale`, which is 1 / √features by default.
        `score(g, s, *elements)` may change it, given a builder and the matching elements of `operands`.
        The other options are the op's attributes.
        """
        q, k, v = map(self._tensor, (q, k, v))
        if not q.ndim == k.ndim == v.ndim >= 2:
            raise Error(
                f"queries {q.shape}, keys {k.shape} and values {v.shape} must have one rank, of 2 or more"
            )
        if q.ndim > 2 and any(x.shape[-3] != 0 and q.shape[-3] % x.shape[-3] != 0 for x in (k, v)):
            raise Error(f"{q.shape[-3]} heads cannot share {k.shape[-3]} of keys and {v.shape[-3]} of values")
        if not (score is None or callable(score)):
            raise Error(f"score must be a function, not {score!r}")
        k, v = (self.broadcast(x, q.shape[:-3] + x.shape[-3:]) for x in (k, v))
        k = fitted(self, k, (*k.shape[:-1], q.shape[-1]))
        v = fitted(self, v, (*v.shape[:-2], k.shape[-2], None))
        others = [self.broadcast(x, (*q.shape[:-1], k.shape[-2])) for x in operands]
        factor = (q.shape[-1] or 1) ** -0.5 if scale is None else arguments.real(scale, "scale")

        def compute(*values: ir.Value) -> list[ir.Value]:
            with BuilderAt(ir.InsertionPoint.current.ref_operation) as g:
                product, *elements = (Tensor(g, value) for value in values)
                results = product * factor if score is None else score(g, product * factor, *elements)
                listed = results if isinstance(results, tuple) else [results]
                return [value_of(g._tensor(x)) for x in listed]

        with self._building():
            name = score_functions.define([dtypes.computed_in(q.dtype), *(x.dtype for x in others)], compute)
        if key_lengths is not None:
            others.insert(0, self.broadcast(self.cast(key_lengths, "i32"), q.shape[:-2])[..., None, None])
        flags = {"key_lengths": key_lengths is not None, "causal": causal, "additive": additive}
        flags |= {"masked_to_zero": masked_to_zero, "log_sum_exp": log_sum_exp}
        given: dict[str, Any] = {flag: True for flag, value in flags.items() if arguments.flag(value, flag)}
        if (sizes := arguments.integers(window, "a window's sizes")) != (-1, -1):
            given["window"] = sizes
        if first_position is not None and given.keys() & {"causal", "window"}:
            is_size = isinstance(first_position, Size)
            given["first_position"] = (
                first_position if is_size else arguments.integer(first_position, "first_position")
            )
        return self._build(ops.Attention, q, k, v, *others, score=name, **given)

    def conv(
        self,
        x: Operand,
        weight: Operand,
        strides: Any = 1,
        padding: Any = 0,
        dilations: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """`x` is (batch, channel, *space), `weight` (out, in ÷ groups, *window), `padding` as for `pad`."""
        x, weight = self._promoted([x, weight])
        sliding = _sliding(max(x.ndim - 2, 0), strides, padding, dilations)
        groups = arguments.integer(groups, "groups")
        if x.ndim == weight.ndim > 2:
            x = fitted(self, x, (None, weight.shape[1] * groups, *x.shape[2:]))
        return self._build(ops.Conv, x, weight, groups=groups, **sliding)

    def pool(
        self,
        kind: str,
        x: Operand,
        window: Sequence[int],
        strides: Any = 1,
        padding: Any = 0,
        dilations: Any = 1,
    ) -> Tensor:
        """A `reduce` over a window that slides along the last axes. Padding takes no part."""
        kind, sizes = (
            arguments.text(kind, "the kind"),
            arguments.integers(arguments.shape(window), "a window"),
        )
        sliding = _sliding(len(sizes), strides, padding, dilations)
        return self._build(ops.Pool, self._tensor(x), kind=kind, window=sizes, **sliding)

    broadcast_to, astype, concatenate, take = broadcast, cast, concat, gather
    sum, prod = functools.partialmethod(reduce, "sum"), functools.partialmethod(reduce, "prod")
    max, min = functools.partialmethod(reduce, "max"), functools.partialmethod(reduce, "min")
    cumsum, cumprod = functools.partialmethod(scan, "sum"), functools.partialmethod(scan, "prod")

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        kind = _NUMPY_SYNONYMS.get(name, name)
        if kind not in elementwise.KINDS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name.startswith("logical_"):
            return lambda *operands: self.elementwise(kind, *(self.cast(x, "bool") for x in operands))
        return functools.partial(self.elementwise, kind)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *elementwise.KINDS, *_NUMPY_SYNONYMS]

    @abc.abstractmethod
    def _next_op(self) -> ir.OpView:
        """The op that new ones go before."""

    @abc.abstractmethod
    def _is_output(self, tensor: Tensor) -> bool: ...

    @abc.abstractmethod
    def _require_open(self) -> None:
        """Raises if the ops behind this builder's tensors may be gone: touching one kills the process."""

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        self._require_open()
        with self._location.context, self._location, ir.InsertionPoint(self._next_op()):
            yield

    def _build(self, op: type[Op], *operands: Tensor, **parameters: Any) -> Tensor:
        with self._building():
            return Tensor(self, op.build(*map(value_of, operands), **parameters))

    def _tensor(self, operand: Operand) -> Tensor:
        if not isinstance(operand, Tensor):
            return self.constant(operand)
        if builder_of(operand) is not self:
            builder_of(operand)._require_open()
            raise Error("this tensor belongs to another graph")
        return operand

    def _as(self, operand: Operand, dtype: np.dtype) -> Tensor:
        return self.constant(operand, dtype) if _is_python_number(operand) else self.cast(operand, dtype)

    def _countable(self, operand: Operand, kind: str) -> Tensor:
        x, kind = self._tensor(operand), arguments.text(kind, "the kind")
        return self.cast(x, "i64") if x.dtype == dtypes.BOOL and kind in ("sum", "prod") else x

    def _promoted(self, operands: Sequence[Operand], *, to_float: bool = False) -> list[Tensor]:
        """Casts to a common type as NumPy does, except that integers become f32 where it picks f64."""
        operands = [x if _is_python_number(x) else self._tensor(x) for x in operands]
        typed = [x.dtype for x in operands if isinstance(x, Tensor)]
        numbers = [0 if isinstance(x, Size) else x for x in operands if not isinstance(x, Tensor)]
        floats = {dtype for dtype in typed if dtypes.is_float(dtype)}
        if floats and any(dtypes.is_integer(dtype) and dtype.itemsize > 1 for dtype in typed):
            # A 16-bit float cannot hold these integers.
            floats.add(dtypes.F32)
        if floats or to_float or any(isinstance(x, float) for x in numbers):
            common = floats.pop() if len(floats) == 1 else dtypes.F64 if dtypes.F64 in floats else dtypes.F32
        else:
            common = np.result_type(*typed, *numbers) if operands else dtypes.F32
        return [self._as(x, common) for x in operands]

    def _aligned(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        shape = arguments.broadcast_shape(x.shape for x in tensors)
        return [self.broadcast(x, shape) for x in tensors]


class BuilderAt(Builder):
    """Builds just before an op, by default at its location. Leaving a `with` block closes it.

    This is the builder of passes, so it also takes MLIR's values as operands.
    """

    def __init__(self, op: ir.OpView, location: ir.Location | None = None) -> None:
        self._op, self._location, self._is_open = op, location or op.location, True

    def __enter__(self) -> "BuilderAt":
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False

    def _next_op(self) -> ir.OpView:
        return self._op

    def _is_output(self, tensor: Tensor) -> bool:
        return any(isinstance(use.owner, func.ReturnOp) for use in value_of(tensor).uses)

    def _tensor(self, operand: Operand) -> Tensor:
        return Tensor(self, operand) if isinstance(operand, ir.Value) else super()._tensor(operand)

    def _require_open(self) -> None:
        if not self._is_open:
            raise Error("a builder or tensor was kept after the call that it came from")


_NUMPY_SYNONYMS = {
    "absolute": "abs",
    "round": "rint",
    "mod": "remainder",
    "pow": "power",
    "true_divide": "divide",
    "bitwise_not": "invert",
    "logical_not": "invert",
    **{f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")},
}


def _is_nonzero(value: ir.Value) -> bool:
    size = views.uniform_size(value)
    return bool(views.uniform_constant(value)) if size is None else not possible(equal(size, 0))


def _is_python_number(operand: Operand) -> bool:
    return type(operand) in (bool, int, float) or isinstance(operand, Size)


def strided_layout(shape: tuple[Int, ...], strides: Sequence[Int] | None) -> Layout:
    if strides is None:
        return Layout.dense(shape)
    steps = arguments.sizes(strides, "strides")
    if len(steps) != len(shape):
        raise Error(f"strides {steps} do not have one entry for each axis of shape {shape}")
    return Layout(shape, steps)


def _sliding(rank: int, strides: Any, padding: Any, dilations: Any) -> dict[str, tuple[Int, ...]]:
    low, high = arguments.padding(padding, rank)
    steps = {"strides": arguments.per_axis(strides, rank), "dilations": arguments.per_axis(dilations, rank)}
    return {"low": low, "high": high, **steps}
