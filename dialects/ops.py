"""The ops of the `sw` dialect, each with its type rule. After a change, run scripts/write-irdl."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import elementwise, op
from stridewise.dialects.layout import Axes, Layout, Shape
from stridewise.dialects.op import Anchor, Literal, Map, Pointwise, View, require, require_at_each_size
from stridewise.dialects.tensor_type import TensorType, dtype_of, shape_of
from stridewise.dialects.weight_files import Span
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import dtypes, limits, packing, sizes
from stridewise.support.sizes import Int

# What `precision` may round the operands of a matmul or convolution to.
PRECISIONS = ("f16", "bf16", "tf32")
# A workgroup sorts a row in shared memory.
LONGEST_SORTED_ROW = 2048
# A sort's level is clamped to these.
MERGE_LEVELS = 2, 30


def _written_as(dtype: np.dtype) -> np.dtype:
    """The bindings cannot pass bf16 or a narrow type through a buffer, and a wider one holds it exactly."""
    return dtypes.F32 if dtype == dtypes.BF16 else dtypes.wider(dtype)


def _dense_attribute(array: np.ndarray) -> ir.Attribute:
    array = np.require(array, _written_as(array.dtype), ["C", "ALIGNED"])
    return ir.DenseElementsAttr.get(array, signless=array.dtype.kind != "u")


def _read_dense_attribute(attribute: ir.Attribute) -> np.ndarray:
    require(str(attribute.type.element_type) != "bf16", "a bf16 constant must be written as f32 values")
    is_narrow = re.fullmatch(r"f[468]E.*|u?i[24]", str(attribute.type.element_type))
    require(not is_narrow, "a constant of a narrow type must be written as f32, i8 or ui8 values")
    is_readable = re.fullmatch(r"i1|f(16|32|64)|[su]?i(8|16|32|64)|index", str(attribute.type.element_type))
    require(is_readable, f"a constant cannot hold {attribute.type.element_type} values")
    if attribute.is_splat:
        limits.REPEATS.check(math.prod(attribute.type.shape), "a constant repeats one value {} times")
    if attribute.is_splat and str(attribute.type.element_type) == "i1":
        # The bindings would unpack only the first eight.
        return np.full(attribute.type.shape, bool(attribute.get_splat_value().value))
    return np.array(attribute)


class Constant(Literal, name="constant"):
    value = op.Parameter("dense_int_or_fp_elements", _read_dense_attribute, _dense_attribute)
    dtype = op.result_dtype()

    @staticmethod
    def infer(*, value: np.ndarray, dtype: np.dtype) -> TensorType:
        held = (dtype, _written_as(dtype))
        require(value.dtype in held, f"a constant of {dtype} cannot hold {value.dtype} values")
        return TensorType.dense(dtype, value.shape)

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> ir.Value:
        return cls.build(value=np.asarray(value, dtype), dtype=dtype)


class Weight(Literal, name="weight"):
    """Little-endian data at a byte offset in a file, read when it is needed. Under a byte, packed."""

    file = op.path()
    offset = op.integer()
    # What the bytes must hash to, if it is given.
    digest = op.text()
    shape = op.result_shape()
    dtype = op.result_dtype()

    @property
    def span(self) -> Span:
        return Span(Path(self.file), self.offset, packing.nbytes(math.prod(self.shape), self.dtype))

    @staticmethod
    def infer(
        *, file: str, offset: int, shape: Shape, dtype: np.dtype, digest: str | None = None
    ) -> TensorType:
        require(offset >= 0, f"offset {offset} into {file} is negative")
        require(sizes.is_fixed(shape), f"a weight cannot have the changing shape {shape}")
        return TensorType.dense(dtype, shape)


class Transpose(View, name="transpose"):
    permutation = op.integers()

    @staticmethod
    def infer(x: TensorType, *, permutation: Axes) -> TensorType:
        is_permutation = sorted(permutation) == list(range(x.layout.rank))
        require(is_permutation, f"{list(permutation)} is not a permutation of {x.layout.rank} axes")
        return TensorType(x.dtype, x.layout.transpose(permutation))


class Broadcast(View, name="broadcast"):
    shape = op.result_shape()

    @staticmethod
    def infer(x: TensorType, *, shape: Shape) -> TensorType:
        fits = all(have in (1, want) for have, want in zip(reversed(x.shape), reversed(shape)))
        require(fits and len(shape) >= len(x.shape), f"cannot broadcast shape {x.shape} to {shape}")
        return TensorType(x.dtype, x.layout.broadcast(shape))


class Slice(View, name="slice"):
    """Element i of an axis is element `start + i * step` of the operand."""

    starts = op.sizes()
    steps = op.integers()
    shape = op.result_shape()

    @staticmethod
    def infer(x: TensorType, *, starts: Shape, steps: Sequence[int], shape: Shape) -> TensorType:
        _require_one_for_each_axis(len(x.shape), starts=starts, steps=steps, sizes=shape)
        for axis, (start, step, count, size) in enumerate(zip(starts, steps, shape, x.shape)):
            misfit = f"{count} steps of {step} from {start} do not fit in axis {axis}"
            require(step, misfit)
            # One element stands for a broadcast axis, even at sizes that leave the axis empty.
            if count != 0 and not ((start, count, x.layout.strides[axis]) == (0, 1, 0) and size != 0):
                first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
                for condition in (count >= 0, first >= 0, last < size):
                    require_at_each_size(condition, misfit)
        return TensorType(x.dtype, x.layout.slice(shape, steps))


class Reshape(View, name="reshape"):
    shape = op.result_shape()

    @staticmethod
    def infer(x: TensorType, *, shape: Shape) -> TensorType:
        require(math.prod(shape) == x.layout.size, f"cannot reshape {x.shape} to {shape}")
        layout = x.layout.reshape(shape)
        require(layout, f"reshaping {x.shape} with strides {x.layout.strides} to {shape} needs a copy first")
        assert layout
        return TensorType(x.dtype, layout)


class Elementwise(Pointwise):
    kind = op.text()

    @staticmethod
    def _apply(kind: str, *operands: TensorType) -> TensorType:
        row = elementwise.KINDS.get(kind)
        require(row and row.arity == len(operands), f'"{kind}" is not a kind with {len(operands)} operands')
        assert row
        _require_same_shape(*operands)
        _require_arithmetic(kind, row.accepts, *operands)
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
        _require_same_shape(condition, x, y)
        _require_dtype("where", elementwise.ANY, x, y)
        return TensorType.dense(x.dtype, x.shape)


class Cast(Pointwise, name="cast"):
    """With `saturate`, a finite float that is too large for a narrower float becomes the largest one."""

    dtype = op.result_dtype()
    saturate = op.flag()

    @staticmethod
    def infer(x: TensorType, *, dtype: np.dtype, saturate: bool | None = None) -> TensorType:
        between_floats = dtypes.is_float(x.dtype) and dtypes.is_float(dtype)
        require(between_floats or not saturate, "only a cast between floats can saturate")
        require(dtype != dtypes.E8M0, "there are several ways to round to f8e8m0fnu; bitcast an exponent")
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
        _require_same_shape(condition, value, limit)
        for shown in (value, limit):
            _require_dtype("a check's message", elementwise.INTEGERS, shown)
        return TensorType.dense(dtypes.BOOL, condition.shape)


class Iota(Map, name="iota"):
    """Each element is its own index along `axis`."""

    axis = op.integer()
    shape = op.result_shape()
    dtype = op.result_dtype()

    @staticmethod
    def infer(*, axis: int, shape: Shape, dtype: np.dtype) -> TensorType:
        _require_axes((axis,), len(shape))
        _require_dtype("iota", elementwise.NUMBERS, TensorType.dense(dtype, shape))
        return TensorType.dense(dtype, shape)


class Size(Map, name="size"):
    """A changing size, as a number."""

    value = op.size()
    dtype = op.result_dtype()

    @staticmethod
    def infer(*, value: Int, dtype: np.dtype) -> TensorType:
        _require_arithmetic("size", elementwise.NUMBERS, TensorType.dense(dtype, ()))
        return TensorType.dense(dtype, ())


class Pad(Map, name="pad"):
    low = op.sizes()
    high = op.sizes()

    @staticmethod
    def infer(x: TensorType, fill: TensorType, *, low: Shape, high: Shape) -> TensorType:
        _require_one_for_each_axis(len(x.shape), low=low, high=high)
        _require_padding(low, high)
        require(fill.shape == (), f"the fill value must have rank 0, not shape {fill.shape}")
        _require_dtype("pad", elementwise.ANY, x, fill)
        return TensorType.dense(x.dtype, tuple(map(sum, zip(low, x.shape, high))))


class Concat(Map, name="concat"):
    """With `in_place`, the operands already lie in their slices of the result, and nothing is left to do."""

    axis = op.integer()
    in_place = op.flag()

    @staticmethod
    def infer(x: TensorType, y: TensorType, *, axis: int, in_place: bool | None = None) -> TensorType:
        _require_axes((axis,), len(x.shape))
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        fits = len(y.shape) == len(x.shape) and (y.shape[:axis], y.shape[axis + 1 :]) == (before, after)
        require(fits, f"shapes {x.shape} and {y.shape} differ outside axis {axis}")
        _require_dtype("concat", elementwise.ANY, x, y)
        return TensorType.dense(x.dtype, (*before, x.shape[axis] + y.shape[axis], *after))


class Gather(Map, name="gather"):
    """NumPy's `take`. A negative index counts from the end, and one out of range gives zero."""

    axis = op.integer()

    @staticmethod
    def infer(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
        _require_axes((axis,), len(x.shape))
        _require_dtype("indexing", elementwise.INTEGERS, indices)
        return TensorType.dense(x.dtype, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


class RowOp(Anchor):
    """Works on rows: the elements that differ only along `axes`."""

    axes = op.integers()


class Reduce(RowOp, name="reduce"):
    """The reduced axes stay, with size 1."""

    kind = op.text()

    @staticmethod
    def infer(x: TensorType, *, axes: Axes, kind: str) -> TensorType:
        _require_axes(axes, len(x.shape))
        _require_combiner(kind, x)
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
            _require_same_shape(x, visible)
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
        _require_axes((axis,), len(x.shape))
        _require_combiner(kind, x)
        return TensorType.dense(x.dtype, x.shape)


class Contraction(Anchor):
    """Sums products. With `precision`, f32 operands may first be rounded to that type.

    The result has the operands' type, except that it may be i32 for i8, and f32 for 16-bit floats.
    """

    # How many of the operands, from the first, are multiplied.
    FACTORS: ClassVar[int] = 2

    precision = op.text()
    dtype = op.result_dtype()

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
        return TensorType.dense(_summed_in(a.dtype, dtype), a.shape[:-1] + b.shape[-1:])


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
        positions = _window_positions(x.shape[2:], weight.shape[2:], **sliding)
        return TensorType.dense(_summed_in(x.dtype, dtype), (x.shape[0], weight.shape[0], *positions))


# An attention in pieces deals its keys to them in turn, so many at a time.
KEYS_IN_A_RUN = 128


class KeyWindow(NamedTuple):
    """How many keys a query sees before its own position, and after it. None is no limit."""

    before: int | None = None
    after: int | None = None
    # The first query's. With None, the queries are the last positions of their sequence.
    first_position: Int | None = None

    def around(self, query: Any, queries: Int, length: Any) -> tuple[Any, Any]:
        """The first key that a query sees, and the one past its last: of numbers, tensors or registers."""
        position = query + (length - queries if self.first_position is None else self.first_position)
        first = None if self.before is None else position - self.before
        return first, None if self.after is None else position + (self.after + 1)


class Attention(Contraction, name="attention"):
    """softmax(score(q kᵀ, ...)) v. Each operand is a batch of matrices, which count in row-major order.

    k and v may have fewer matrices than q: consecutive ones of q then share each, as grouped heads do.
    After v come each matrix's count of keys, with `key_lengths`, and then the score function's operands.
    """

    FACTORS = 3

    # From an element of q kᵀ and of each of its operands, to the score and perhaps whether the key is seen.
    score = op.symbol()
    key_lengths = op.flag()
    causal = op.flag()
    # As in `KeyWindow`, with -1 for no limit.
    window = op.integers()
    first_position = op.size()
    # `causal` and `window` add -inf to a score, rather than replace it, so a NaN stays.
    additive = op.flag()
    # As for a softmax. A query that sees no key gives zeros in any case.
    masked_to_zero = op.flag()
    nan_to_zero = op.flag()
    # The result has one more column, for the logarithm of each row's sum of exponentials.
    log_sum_exp = op.flag()
    # Which of the score function's masks the last three operands sum up. These change no result.
    ranged_masks = op.integers()
    # The result is not normalised, and is for so many pieces of the keys: all their weighted values,
    # then their peak scores, their sums of weights, and flags, some of which are 1 if a key is seen.
    pieces = op.integer()

    @classmethod
    def create(cls, result: ir.Type, operands: Sequence[ir.Value], attributes: dict[str, Any]) -> ir.Value:
        present = ir.DenseI32ArrayAttr.get([int(n < len(operands)) for n in range(3 + op.SPARE_OPERANDS)])
        return super().create(result, operands, attributes | {"operandSegmentSizes": present})

    @property
    def score_function(self) -> Any:
        return ir.SymbolTable(self.operation.parent.parent)[self.score]

    @property
    def lengths(self) -> ir.Value | None:
        return self.operands[3] if self.key_lengths else None

    @property
    def score_operands(self) -> list[ir.Value]:
        return list(self.operands)[4 if self.key_lengths else 3 : -3 if self.ranged_masks else None]

    @property
    def key_ranges(self) -> list[ir.Value]:
        """For each query: the first key that counts, the next that is masked at all, and the end."""
        return list(self.operands)[-3:] if self.ranged_masks else []

    @property
    def scores_shape(self) -> Shape:
        return (*shape_of(self.input)[:-1], shape_of(self.operands[1])[-2])

    @property
    def window_of_keys(self) -> KeyWindow:
        before, after = (None if size < 0 else size for size in self.window or (-1, -1))
        return KeyWindow(before, 0 if self.causal else after, self.first_position)

    @staticmethod
    def infer(
        q: TensorType,
        k: TensorType,
        v: TensorType,
        *others: TensorType,
        score: str,
        key_lengths: bool | None = None,
        causal: bool | None = None,
        window: Sequence[int] | None = None,
        first_position: Int | None = None,
        additive: bool | None = None,
        masked_to_zero: bool | None = None,
        nan_to_zero: bool | None = None,
        log_sum_exp: bool | None = None,
        ranged_masks: Sequence[int] | None = None,
        pieces: int | None = None,
        precision: str | None = None,
        dtype: np.dtype | None = None,
    ) -> TensorType:
        fits = min(len(x.shape) for x in (q, k, v)) >= 2 and k.shape[-2:] == (v.shape[-2], q.shape[-1])
        fits = fits and all(
            _matrices(x.shape) * group_size(q.shape, x.shape) == _matrices(q.shape) for x in (k, v)
        )
        require(fits, f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit")
        _require_dtype("attention", elementwise.FLOATS, q, k)
        _require_dtype("attention", elementwise.FLOATS, v)
        _require_precision(precision, q, v)
        require(len(others) <= op.SPARE_OPERANDS, f"at most {op.SPARE_OPERANDS} operands can follow v")
        if key_lengths:
            require(others and others[0].dtype == dtypes.I32, "the key lengths must follow v, as i32")
        ranges = others[bool(key_lengths) :][-3:] if ranged_masks else ()
        if ranged_masks:
            require([x.dtype for x in ranges] == [dtypes.I32] * 3, "three key ranges must come last, as i32")
        for position, x in enumerate(others):
            matrix = (q.shape[-2], k.shape[-2] if position < len(others) - len(ranges) else 1)
            matrix = (1, 1) if key_lengths and not position else matrix
            fits = x.shape[-2:] == matrix and _matrices(x.shape) == _matrices(q.shape)
            require(fits, f"shape {x.shape} is not {_matrices(q.shape)} matrices of shape {matrix}")
        require(
            window is None or (len(window) == 2 and min(window) >= -1),
            "a window is two sizes, or -1 for none",
        )
        if key_lengths or causal or window:
            for far in (k.shape[-2], 0 if first_position is None else abs(first_position), *(window or ())):
                require_at_each_size(far <= limits.POSITIONS.most, f"i32 positions cannot reach {far}")
        if pieces is not None:
            require(
                0 < pieces <= limits.POSITIONS.most // KEYS_IN_A_RUN, f"keys cannot be in {pieces} pieces"
            )
            require(not log_sum_exp, "pieces have no log_sum_exp")
            return TensorType.dense(dtypes.computed_in(v.dtype), (*q.shape[:-1], pieces * (v.shape[-1] + 3)))
        summed = dtypes.computed_in(v.dtype) if log_sum_exp else _summed_in(v.dtype, dtype)
        return TensorType.dense(summed, (*q.shape[:-1], v.shape[-1] + bool(log_sum_exp)))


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
        _require_combiner(kind, x)
        kept = len(x.shape) - len(window)
        require(kept >= 0, f"a window of shape {window} has more axes than input {x.shape}")
        return TensorType.dense(
            x.dtype, x.shape[:kept] + _window_positions(x.shape[kept:], window, **sliding)
        )


class Sort(Anchor, name="sort"):
    """Sorts each row `order[b, r]` of positions in `keys[b]` by key, then by position, and keeps `count`.

    NaN is the greatest key, and a position out of range comes last. With `merge`, both halves of each row
    must be sorted already. With a third operand n too, each stretch of 2ⁿ positions is merged, as if a row.
    """

    count = op.size()
    descending = op.flag()
    merge = op.flag()

    @staticmethod
    def infer(
        keys: TensorType,
        order: TensorType,
        level: TensorType | None = None,
        *,
        count: Int,
        descending: bool,
        merge: bool,
    ) -> TensorType:
        fits = (len(keys.shape), len(order.shape)) == (2, 3) and keys.shape[0] == order.shape[0]
        require(
            fits and (keys.shape[1] != 0 or order.layout.size == 0),
            f"positions of shape {order.shape} are not rows for keys of shape {keys.shape}",
        )
        length = order.shape[2]
        _require_positions(order, keys.shape[1], length // 2)
        for condition in (count >= 0, count <= length):
            require_at_each_size(condition, f"cannot keep {count} positions of {length}")
        if level is not None:
            fits = merge and count == length and (level.dtype, level.shape) == (dtypes.I32, ())
            require(fits, "a level must be one i32, for a merge that keeps every position")
        require(not merge or length % 2 == 0, f"a row of {length} has no two halves to merge")
        require_at_each_size(
            merge or length <= LONGEST_SORTED_ROW,
            f"a row of {length} is longer than {LONGEST_SORTED_ROW}; sort its parts and merge them",
        )
        return TensorType.dense(order.dtype, (*order.shape[:2], count))


class Search(Anchor, name="search"):
    """Element i of a row says how many elements of the operand's row, which must ascend, are less than i."""

    count = op.size()

    @staticmethod
    def infer(x: TensorType, *, count: Int) -> TensorType:
        require(len(x.shape) == 2, f"search takes a matrix, not shape {x.shape}")
        _require_positions(x, x.shape[1], count)
        return TensorType.dense(x.dtype, (x.shape[0], count))


class SegmentReduce(Anchor, name="segment_reduce"):
    """Result `[b, i]` combines, in order, those of the rows `x[b, starts[b, i] : ends[b, i]]` that exist."""

    kind = op.text()

    @staticmethod
    def infer(x: TensorType, starts: TensorType, ends: TensorType, *, kind: str) -> TensorType:
        _require_same_shape(starts, ends)
        fits = (len(x.shape), len(starts.shape)) == (3, 2) and x.shape[0] == starts.shape[0]
        require(fits, f"bounds of shape {starts.shape} are not segments of shape {x.shape}")
        _require_positions(starts)
        _require_positions(ends, x.shape[1])
        _require_combiner(kind, x)
        return TensorType.dense(x.dtype, (*starts.shape, x.shape[2]))


class Row(op.Looping, name="row"):
    """In step i of a loop, element i of the operand's first axis."""

    loop = op.integer()

    @property
    def steps(self) -> Int:
        return shape_of(self.input)[0]

    @staticmethod
    def infer(x: TensorType, *, loop: int) -> TensorType:
        require(x.shape, "a tensor of rank 0 has no rows")
        require(packing.per_byte(x.dtype) == 1, f"a loop cannot take rows of {dtypes.NAMES[x.dtype]}")
        _require_loop(loop, x.shape[0])
        return TensorType.dense(x.dtype, x.shape[1:])


class State(op.Looping, name="state"):
    """In a loop's first step, the operand. In any other, what its carry was given in the step before."""

    loop = op.integer()
    # Tells apart a loop's states that start alike.
    number = op.integer()
    steps = op.size()

    @staticmethod
    def infer(initial: TensorType, *, loop: int, number: int, steps: Int) -> TensorType:
        _require_loop(loop, steps)
        return TensorType.dense(initial.dtype, initial.shape)


class Carry(op.Looping, name="carry"):
    """Gives a state its value for the next step. The result is the state once the loop has ended."""

    @property
    def loop(self) -> int:
        return self.input.owner.loop

    @property
    def steps(self) -> Int:
        return self.input.owner.steps

    @staticmethod
    def infer(state: TensorType, value: TensorType) -> TensorType:
        _require_same_shape(state, value)
        _require_dtype("carry", elementwise.ANY, state, value)
        return TensorType.dense(state.dtype, state.shape)


class Stack(op.Looping, name="stack"):
    """The operand's value in each step of a loop, along a new first axis."""

    loop = op.integer()
    steps = op.size()

    @staticmethod
    def infer(x: TensorType, *, loop: int, steps: Int) -> TensorType:
        _require_loop(loop, steps)
        return stacked(x, steps)


def row_stride(row: TensorType) -> Int:
    """The least that leaves each of several dense rows aligned as a kernel's pointer must be."""
    multiple = POINTER_ALIGNMENT // row.dtype.itemsize
    return (row.layout.size + multiple - 1) // multiple * multiple


def stacked(row: TensorType, count: Int) -> TensorType:
    strides = row_stride(row), *Layout.dense(row.shape).strides
    return TensorType(row.dtype, Layout((count, *row.shape), strides))


def _require_loop(loop: int, steps: Int) -> None:
    require(loop >= 0, f"a loop's number cannot be {loop}")
    require_at_each_size(steps >= 0, f"a loop cannot have {steps} steps")


def is_factor(reader: ir.OpView, position: int) -> bool:
    return isinstance(reader, Contraction) and position < reader.FACTORS


def group_size(queries: Shape, keys: Shape) -> int:
    """How many matrices of queries share each one of keys."""
    ratio = sizes.quotient(_matrices(queries), _matrices(keys))
    return ratio if isinstance(ratio, int) else 1


def _matrices(shape: Shape) -> Int:
    return math.prod(shape[:-2])


def _summed_in(operand: np.dtype, wanted: np.dtype | None) -> np.dtype:
    accumulator = dtypes.I32 if operand == dtypes.I8 else dtypes.computed_in(operand)
    return accumulator if wanted is not None and wanted == accumulator else operand


def _normalized(name: str, x: TensorType, axes: Axes) -> TensorType:
    _require_axes(axes, len(x.shape))
    _require_dtype(name, elementwise.FLOATS, x)
    return TensorType.dense(x.dtype, x.shape)


def _window_positions(
    space: Shape, window: Shape, *, strides: Shape, dilations: Shape, low: Shape, high: Shape
) -> Shape:
    _require_one_for_each_axis(len(space), strides=strides, dilations=dilations, low=low, high=high)
    require(
        all(int(n) > 0 for n in (*window, *strides, *dilations)), "window sizes and steps must be positive"
    )
    _require_padding(low, high)
    slack = [
        before + size + after - (extent - 1) * dilation - 1
        for size, extent, dilation, before, after in zip(space, window, dilations, low, high)
    ]
    for room in slack:
        require_at_each_size(room >= 0, f"a window of shape {window} does not fit in {space}")
    return tuple(sizes.maximum(room // stride, 0) + 1 for room, stride in zip(slack, strides))


def _require_one_for_each_axis(rank: int, **lists: Sequence[Int]) -> None:
    for name, values in lists.items():
        require(len(values) == rank, f'"{name}" has {len(values)} entries for {rank} axes')


def _require_padding(low: Shape, high: Shape) -> None:
    for amount in (*low, *high):
        require_at_each_size(amount >= 0, "padding cannot be negative")


def _require_axes(axes: Axes, rank: int) -> None:
    ascending = list(axes) == sorted(set(axes) & set(range(rank)))
    require(ascending, f"{list(axes)} are not ascending axes of a tensor of rank {rank}")


def _require_positions(positions: TensorType, *counts: Int) -> None:
    require(positions.dtype == dtypes.I32, f"positions must be i32, not {dtypes.NAMES[positions.dtype]}")
    for count in counts:
        # A search also counts the position after the last.
        for condition in (count >= 0, count <= limits.POSITIONS.most + 1):
            require_at_each_size(condition, f"i32 positions cannot number {count} elements")


def _require_same_shape(*operands: TensorType) -> None:
    shapes = [x.shape for x in operands]
    require(len(set(shapes)) == 1, f"operand shapes {shapes} differ; broadcasts must be explicit")


def _require_dtype(name: str, accepts: str, *operands: TensorType) -> None:
    names = [dtypes.NAMES[x.dtype] for x in operands]
    require(len(set(names)) == 1, f"operand types {' and '.join(names)} differ; casts must be explicit")
    require(elementwise.admits(accepts, operands[0].dtype), f"{name} takes {accepts}, not {names[0]}")


def _require_arithmetic(name: str, accepts: str, *operands: TensorType) -> None:
    dtype = operands[0].dtype
    require(not dtypes.is_narrow(dtype), f"{name} cannot compute in {dtypes.NAMES[dtype]}; cast it first")
    _require_dtype(name, accepts, *operands)


def _require_combiner(kind: str, x: TensorType) -> None:
    require(kind in elementwise.COMBINERS, f'"{kind}" is not one of {", ".join(elementwise.COMBINERS)}')
    _require_arithmetic(kind, elementwise.KINDS[elementwise.COMBINERS[kind]].accepts, x)


def _require_factors(name: str, precision: str | None, a: TensorType, b: TensorType) -> None:
    _require_dtype(name, elementwise.NUMBERS, a, b)
    _require_precision(precision, a)


def _require_precision(precision: str | None, *factors: TensorType) -> None:
    allowed = precision is None or (precision in PRECISIONS and any(x.dtype == dtypes.F32 for x in factors))
    require(allowed, f"precision must be one of {', '.join(PRECISIONS)}, on f32 operands")
