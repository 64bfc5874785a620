"""What an `sw.attention` computes, in plain ops."""

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

from stridewise.dialects import ops, score_functions
from stridewise.dialects.building.tensor import (
    Tensor,
    build,
    builder_of,
    building,
    matrix_transpose,
    value_of,
)
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes
from stridewise.support.sizes import Int

if TYPE_CHECKING:
    from stridewise.dialects.building.builder import Builder


class Decomposition:
    """Builds an attention's stages: its `product`, its `scores` as the softmax takes them, its `weights`."""

    def __init__(self, result: Tensor) -> None:
        g, op = self._g, self._op = builder_of(result), value_of(result).owner
        shape = op.scores_shape
        q, k, self._v = (Tensor(g, factor) for factor in op.operands[:3])
        keys = matrix_transpose(k)
        self.product = self._product(q, keys, dtype_of(op.score_function.arguments[0]))
        arguments = [self.product, *(g.reshape(Tensor(g, x), shape) for x in op.score_operands)]
        with building(g):
            applied = score_functions.apply(op.score_function, list(map(value_of, arguments)))
        scores, *visible = (Tensor(g, value) for value in applied)

        lengths = None if op.lengths is None else g.reshape(Tensor(g, op.lengths), (*shape[:-2], 1, 1))
        in_window, in_length = key_masks(g, shape[-2], shape[-1], lengths, op.window_of_keys)
        for mask in in_window if op.additive else ():
            scores += g.cast(g.where(mask, 0.0, -math.inf), scores.dtype)
        for mask in in_length if op.additive else in_window + in_length:
            scores = g.where(mask, scores, -math.inf)
        # Where a query sees no key, only these two would make its row anything but zeros.
        if visible or op.additive or not op.masked_to_zero:
            visible += in_window + in_length
        self._visible = [g.broadcast(functools.reduce(operator.and_, visible), shape)] if visible else []
        flags = {"masked_to_zero": op.masked_to_zero, "nan_to_zero": op.nan_to_zero}
        self.scores = scores
        self.weights = build(g, ops.Softmax, scores, *self._visible, axes=(len(shape) - 1,), **flags)

    def result(self) -> Tensor:
        g, op = self._g, self._op
        mixed = self._product(g.cast(self.weights, self._v.dtype), self._v, op.dtype)
        return g.concat([mixed, g.cast(self._log_sum_exp(), op.dtype)], -1) if op.log_sum_exp else mixed

    def _log_sum_exp(self) -> Tensor:
        g = self._g
        scores = g.cast(self.scores, dtypes.computed_in(self.scores.dtype))
        peak = g.max(scores, -1, keepdims=True)
        shift = g.where(peak > -math.inf, peak, 0)
        total = g.log(g.sum(g.exp(scores - shift), -1, keepdims=True)) + shift
        for visible in self._visible:
            total = g.where(g.max(visible, -1, keepdims=True), total, -math.inf)
        return g.where(g.isnan(total), -math.inf, total) if self._op.nan_to_zero else total

    def _product(self, a: Tensor, b: Tensor, dtype: Any) -> Tensor:
        """The matrices of `a` that share one of `b` become one more batch axis."""
        g, group = self._g, ops.group_size(a.shape, b.shape)
        b = b if group == 1 else g.broadcast(b[..., None, :, :], (*b.shape[:-2], group, *b.shape[-2:]))
        left = g.reshape(a, (*b.shape[:-2], *a.shape[-2:]))
        precision = self._op.precision if a.dtype == dtypes.F32 else None
        product = build(g, ops.Matmul, left, b, dtype=dtype, precision=precision)
        return g.reshape(product, (*a.shape[:-1], b.shape[-1]))


def key_masks(
    g: "Builder", queries: Int, keys: Int, lengths: Tensor | None, window: ops.KeyWindow
) -> tuple[list[Tensor], list[Tensor]]:
    """The masks that keep each query to its window, and those that keep it to its sequence's keys."""
    key, length = g.iota((keys,)), keys if lengths is None else g.cast(lengths, "i64")
    first, end = window.around(g.iota((queries, 1)), queries, length)
    in_window = [*([] if first is None else [key >= first]), *([] if end is None else [key < end])]
    return in_window, [] if lengths is None else [key < length]
