"""Few queries make few workgroups, so each takes only a piece of the keys, and a second kernel merges."""

import math
import statistics

from mlir import ir

from stridewise.dialects import ops
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.tensor_type import shape_of
from stridewise.passes.analysis import split_cost
from stridewise.support import sizes

_MOST_PIECES, _VECTOR = 64, 4
# Fewer keys are worth dividing only in f32 without matrix cores, so a chip with those must lose little by it.
_FEW_KEYS, _LEAST_SAVING_WITH_FEW_KEYS = 256, 8 * split_cost.LAUNCH
# A cache of keys grows while the queries stay few, so it is judged between these lengths, within its range.
_GROWN_CACHE, _FEW_QUERIES = (1024, 16384), 16
# Other sizes are judged so far along their ranges, up to so many times the usual size.
_SHARES, _REACH = (0.1, 0.3, 0.5, 0.7, 0.9), 16


def split_attention(op: ops.Attention, precision: str | None) -> ir.Value | None:
    if op.pieces or op.log_sum_exp or op.weigh:
        return None
    if (pieces := _best_pieces(op, op.factor_bytes(precision))) is None:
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


def _best_pieces(op: ops.Attention, itemsize: int) -> int | None:
    q, k, v = (shape_of(x) for x in list(op.operands)[: op.FACTORS])
    heads = math.gcd(ops.group_size(q, k), ops.group_size(q, v))
    shape, (before, after, _) = (math.prod(q[:-2]) // heads, q[-2] * heads, k[-2]), op.window_of_keys
    is_cached, run = sizes.known(q[-2] <= _FEW_QUERIES), ops.KEYS_IN_A_RUN[itemsize]

    def sampled(share: float) -> tuple[int, int, int]:
        point = {dim.name: sizes.part_way(dim, share, dim.usual * _REACH) for dim in sizes.dims_of(shape)}
        batch, rows, keys = (max(size, 1) for size in sizes.Point(point)(shape))
        if is_cached:
            grown = round(_GROWN_CACHE[0] ** (1 - share) * _GROWN_CACHE[1] ** share)
            keys = max(sizes.usual(k[-2]), min(sizes.greatest(k[-2]), grown))
        return batch, rows, keys if before is None or after is None else min(keys, before + after + rows)

    def time_at(batch: int, rows: int, keys: int, pieces: int) -> float:
        own = split_cost.attention_time(batch, rows, keys, q[-1] + v[-1], itemsize, pieces)
        # The partial results are written as well as read.
        return own + (pieces > 1) * split_cost.streaming_time(2 * 4 * batch * rows * v[-1] * pieces)

    def time(pieces: int) -> float:
        return statistics.geometric_mean(time_at(*sample, pieces) for sample in samples)

    samples = list(dict.fromkeys(map(sampled, _SHARES)))
    most_keys = max(keys for *_, keys in samples)
    runs = min(most_keys / run, _MOST_PIECES)
    counts = [1 << n for n in range(1, int(runs).bit_length())]
    # A piece for each run. With a few empty ones, a row of partial results is whole vectors.
    counts += [math.ceil(runs / _VECTOR) * _VECTOR] if counts else []
    pieces = split_cost.cheapest(time(1), lambda: {count: time(count) for count in counts})
    least_saving = _LEAST_SAVING_WITH_FEW_KEYS * (most_keys < _FEW_KEYS)
    return pieces if pieces and time(1) - time(pieces) >= least_saving else None
