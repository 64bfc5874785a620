"""Attention, as one op."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from stridewise.dialects import elementwise, op
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import require, require_at_each_size
from stridewise.dialects.ops.products import Contraction, require_precision, summed_in
from stridewise.dialects.ops.rules import require_dtype
from stridewise.dialects.tensor_type import TensorType, shape_of
from stridewise.support import dtypes, limits, sizes
from stridewise.support.sizes import Int

# An attention in pieces deals its keys to them in turn, in runs. By the bytes in a factor, these hold whole
# steps of any kernel.
KEYS_IN_A_RUN = {2: 128, 4: 32}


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

    FACTORS, OPERAND_SLOTS = 3, 3 + op.SPARE_OPERANDS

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
    # From each weight to what multiplies the values instead, such as its code. It gives 0 for 0.
    weigh = op.symbol()

    @property
    def score_function(self) -> Any:
        return self.functions["score"]

    @property
    def weight_function(self) -> Any:
        return self.functions["weigh"]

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
    def keys_in_a_run(self) -> int:
        return KEYS_IN_A_RUN[min(self.factor_bytes(), 4)]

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
        weigh: str | None = None,
        precision: str | None = None,
        dtype: np.dtype | None = None,
    ) -> TensorType:
        fits = min(len(x.shape) for x in (q, k, v)) >= 2 and k.shape[-2:] == (v.shape[-2], q.shape[-1])
        fits = fits and all(
            _matrices(x.shape) * group_size(q.shape, x.shape) == _matrices(q.shape) for x in (k, v)
        )
        require(fits, f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit")
        require_dtype("attention", elementwise.FLOATS, q, k)
        require_dtype("attention", elementwise.FLOATS, v)
        require_precision(precision, q, v)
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
        require(not weigh or (pieces is None and not log_sum_exp), "weighing leaves no pieces and no sum")
        if pieces is not None:
            most = limits.POSITIONS.most // max(KEYS_IN_A_RUN.values())
            require(0 < pieces <= most, f"keys cannot be in {pieces} pieces")
            require(not log_sum_exp, "pieces have no log_sum_exp")
            return TensorType.dense(dtypes.computed_in(v.dtype), (*q.shape[:-1], pieces * (v.shape[-1] + 3)))
        summed = dtypes.computed_in(v.dtype) if log_sum_exp else summed_in(v.dtype, dtype)
        return TensorType.dense(summed, (*q.shape[:-1], v.shape[-1] + bool(log_sum_exp)))


def group_size(queries: Shape, keys: Shape) -> int:
    """How many matrices of queries share each one of keys."""
    ratio = sizes.quotient(_matrices(queries), _matrices(keys))
    return ratio if isinstance(ratio, int) else 1


def _matrices(shape: Shape) -> Int:
    return math.prod(shape[:-2])
