"""Few queries make few workgroups, so each takes only a piece of the keys, and a second kernel merges."""

import math

from mlir import ir

from stridewise.dialects import ops
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.passes.analysis import split_cost
from stridewise.support import sizes

_MOST_PIECES = 64
# A cache of keys grows while the queries stay few, so it is judged at this length, if it can reach it.
_GROWN_CACHE = 2048


def split_attention(op: ops.Attention) -> ir.Value | None:
    if op.pieces or op.log_sum_exp or (pieces := _best_pieces(op)) is None:
        return None
    g, (*rows, columns) = BuilderAt(op), shape_of(op.result)
    partial = build(
        g, ops.Attention, *(Tensor(g, x) for x in op.operands), **op.parameters | {"pieces": pieces}
    )
    mixed = g.reshape(partial[..., : pieces * columns], (*rows, pieces, columns))
    # With one shape, the reductions share a kernel.
    peaks, totals, seen = (
        g.broadcast(partial[..., start : start + pieces, None], mixed.shape)
        for start in range(pieces * columns, pieces * (columns + 3), pieces)
    )
    # The first one's operand decides how threads are laid out, and they should run along the columns.
    counts = g.max(g.contiguous(seen), -2, keepdims=True) > 0
    peak = g.max(g.where(counts, peaks, 0), -2, keepdims=True)
    decays = g.exp(peaks - g.where(peak > -math.inf, peak, 0))
    total = g.sum(totals * decays, -2, keepdims=True)
    if op.nan_to_zero or op.masked_to_zero:
        counts &= total > 0 if op.nan_to_zero else g.not_equal(total, 0)
    result = g.cast(g.where(counts, g.sum(mixed * decays, -2, keepdims=True) / total, 0), op.dtype)
    return value_of(g.layout_like(g.reshape(result, (*rows, columns)), Tensor(g, op.result)))


def _best_pieces(op: ops.Attention) -> int | None:
    q, k, v = (shape_of(x) for x in list(op.operands)[: op.FACTORS])
    heads = math.gcd(ops.group_size(q, k), ops.group_size(q, v))
    batch, rows, keys = sizes.usual((math.prod(q[:-2]) // heads, q[-2] * heads, k[-2]))
    if sizes.is_fixed(q[-2]):
        keys = max(keys, min(sizes.greatest(k[-2]), _GROWN_CACHE))
    before, after, _ = op.window_of_keys
    if before is not None and after is not None:
        keys = min(keys, before + after + rows)

    def time(pieces: int) -> float:
        own = split_cost.attention_time(batch, rows, keys, q[-1] + v[-1], dtype_of(op.input).itemsize, pieces)
        # The partial results are written as well as read.
        return own + (pieces > 1) * split_cost.streaming_time(2 * 4 * batch * rows * v[-1] * pieces)

    counts = (1 << n for n in range(1, _MOST_PIECES.bit_length()))
    return split_cost.cheapest(time(1), lambda: {n: time(n) for n in counts if n * ops.KEYS_IN_A_RUN <= keys})
