"""ONNX Runtime's GroupQueryAttention: a decoder's attention, with its cache and its rotary embedding."""

import math
from typing import Literal

from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import assume, fitted, shaped
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.graph import Graph, Operand
from stridewise.frontends.onnx.operators.attention import (
    after_past,
    attend,
    join_heads,
    per_batch,
    split_heads,
)
from stridewise.frontends.onnx.operators.fused_attention import split_projection
from stridewise.frontends.onnx.operators.rotary import at_positions, check_positions, rotated
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.support import limits
from stridewise.support.sizes import Int, equal, greatest, known, maximum, possible


@operator("com.microsoft.GroupQueryAttention", ranged=True)
def group_query_attention(
    g: Graph,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Int,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: None = None,
    *,
    node: Node,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[0, 1] = 1,
    do_rotary: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    require((key is None) == (value is None), '"key" and "value" must come together')
    require((past_key is None) == (past_value is None), '"past_key" and "past_value" must come together')
    require(
        (q_norm_weight is None) == (k_norm_weight is None), "the weights of both norms must come together"
    )
    require(causal or local_window_size == -1, '"local_window_size" needs "causal"')
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if key is None or value is None:
        query, key, value = split_projection(
            query, tuple(n * (query.shape[-1] // sum(counts)) for n in counts)
        )
    q, k, v = (split_heads(g, x, count) for x, count in zip((query, key, value), counts))
    batch, _, queries, _ = q.shape
    total, has_keys = total_sequence_length, k.shape[2] != 0
    capacity = 0 if past_key is None else past_key.shape[2]
    _require_room(g, queries, k.shape[2], capacity, total)
    if has_keys:
        k, v = (shaped(g, x, (batch, None, queries, None), "Q, K and V do not fit") for x in (k, v))
    assume(
        g,
        equal(math.prod(seqlens_k.shape), batch),
        f'"seqlens_k" of shape {seqlens_k.shape} is not for {batch} sequences',
    )
    if q_norm_weight is not None:
        q_epsilon, k_epsilon = (qk_norm_epsilon if x is None else x for x in (q_norm_epsilon, k_norm_epsilon))
        q = g.layernorm(q, q_norm_weight, epsilon=q_epsilon, centered=False)
        k = g.layernorm(k, k_norm_weight, epsilon=k_epsilon, centered=False)

    # A first prompt is padded on the right. Later tokens go after however many each sequence has so far.
    is_first = _is_first(g, queries, total if past_key is not None else queries)
    # Only a first prompt's causal mask hides the keys past the total, whatever the lengths say.
    _check_lengths(g, seqlens_k, is_first, queries, total, maximum(total, capacity) if causal else total)
    lengths = g.reshape(per_batch(g, seqlens_k), (batch, 1, 1, 1)) + 1
    # With no padding, the new keys simply follow the past.
    is_full = has_keys and node.constants.uniform_size(seqlens_k) == total - 1 == capacity + queries - 1
    earlier = capacity if is_full else _either(g, is_first, 0, lengths - queries)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise Error('"do_rotary" needs "cos_cache" and "sin_cache"')
        assume(g, total <= cos_cache.shape[0], f"tables of shape {cos_cache.shape} lack {total} positions")
        positions = _positions(g, position_ids, is_first, earlier, queries)
        if position_ids is not None:
            check_positions(g, positions, cos_cache)
        angles = at_positions(g, positions, cos_cache, sin_cache)
        q = rotated(g, q, *angles, rotary_interleaved)
        k = rotated(g, k, *angles, rotary_interleaved) if has_keys else k
    if is_full:
        k, v = after_past(g, past_key, k), after_past(g, past_value, v)
    elif has_keys:
        k, v = (_cached(g, past, new, earlier, total) for past, new in ((past_key, k), (past_value, v)))
    else:
        # The past is another layer's cache, which already holds this step.
        k, v = (g.where(g.iota((capacity, 1), 0, "i32") < lengths, x, 0) for x in (past_key, past_value))

    masks = [] if attention_bias is None else [attention_bias[..., :total]]
    # The window counts the query's own key, so one of size 0 sees nothing.
    masks += [] if local_window_size else [g.constant(False)]
    if isinstance(is_first, Tensor) and not is_full:
        # The op takes the queries for the last of a sequence's keys, so a mask has to hide the padding.
        masks.append(g.iota((total,), 0, "i32") < lengths)
        lengths = earlier + queries
    farthest = min(greatest(total), limits.POSITIONS.most)
    sinks = g.constant(0.0) if head_sink is None and smooth_softmax == 1 else head_sink
    mixed = attend(
        g,
        q,
        fitted(g, k[:, :, :total], (None, None, total, None)),
        fitted(g, v[:, :, :total], (None, None, total, None)),
        masks,
        scale=scale or None,
        softcap=softcap,
        key_lengths=None if is_full else lengths[..., 0, 0],
        causal=bool(causal),
        window=(max(min(local_window_size, farthest) - 1, -1), -1),
        first_position=0 if is_first is True else None,
        log_sum_exp=sinks is not None,
    )
    if sinks is not None:
        # A sink is the score of one more key, whose value is zero.
        total_weight = 1 + g.exp(g.reshape(g.cast(sinks, mixed.dtype), (-1, 1, 1)) - mixed[..., -1:])
        mixed = g.where(g.equal(mixed[..., -1:], -math.inf), 0, mixed[..., :-1] / total_weight)
    return [g.cast(join_heads(g, mixed), q.dtype), k, v]


def _is_first(g: Graph, queries: Int, total: Int) -> bool | Tensor:
    """A tensor, if it is so at only some sizes."""
    if known(equal(total, queries)) or not possible(equal(total, queries)):
        return known(equal(total, queries))
    return g.equal(g.constant(total - queries), 0)


def _either(g: Graph, is_first: bool | Tensor, first: Operand, later: Operand) -> Operand:
    return g.where(is_first, first, later) if isinstance(is_first, Tensor) else first if is_first else later


def _check_lengths(
    g: Graph, last: Tensor, is_first: bool | Tensor, queries: Int, total: Int, room_at_first: Int
) -> None:
    for applies, least, most in ((True, 0, room_at_first), (False, queries - 1, total)):
        if isinstance(is_first, Tensor) or is_first == applies:
            with checks.only_if(g, g.equal(is_first, applies) if isinstance(is_first, Tensor) else None):
                checks.in_range(g, last, '"seqlens_k"', least, most - 1)


def _require_room(g: Graph, queries: Int, keys: Int, past: Int, total: Int) -> None:
    """The cache either grows by the new keys, or is large enough to hold them."""
    assume(
        g, keys == 0 or equal(keys, queries), f"{queries} queries need as many new keys or none, not {keys}"
    )
    assume(
        g,
        total >= maximum(queries, 1),
        f'"total_sequence_length" is {total}, which is too few for {queries} queries',
    )
    assume(
        g,
        equal((total - past - keys) * maximum(total - past, 0), 0),
        f'"total_sequence_length" is {total}, but must be the past\'s {past} positions plus {keys} new ones, '
        "or fit in the past",
    )


def _positions(
    g: Graph, given: Tensor | None, is_first: bool | Tensor, earlier: Tensor | int, queries: Int
) -> Tensor:
    """Of each sequence's queries. A first prompt counts on from the first that is given."""
    if given is None:
        return (g.iota((1, 1, 1, queries), 3, "i32") + earlier)[:, 0, 0]
    counted = given[0, 0] + g.iota((1, queries), 1, given.dtype)
    if is_first is True:
        return counted
    misfit = f'"position_ids" of shape {given.shape} does not fit {queries} queries'
    return _either(g, is_first, counted, shaped(g, given[:, :queries], (None, queries), misfit))


def _cached(g: Graph, past: Tensor | None, new: Tensor, earlier: Tensor | int, total: Int) -> Tensor:
    """The first `earlier` positions of the past, then the new ones, then zeros to fill the cache."""
    batch, heads, count, size = new.shape
    capacity = maximum(total, 0 if past is None else past.shape[2])

    def filled(x: Tensor) -> Tensor:
        return x if x.shape[2] == capacity else g.pad(x, [(0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0)])

    if past is None or isinstance(earlier, int):
        return filled(new)
    index = g.iota((capacity, 1), 0, "i32") - earlier
    if count != 1:
        rows = g.reshape(g.transpose(new, (0, 2, 1, 3)), (batch * count, heads, size))
        taken = g.gather(rows, index[:, 0, :, 0] + g.iota((batch, 1), 0, "i32") * count, 0, checked=False)
        new = g.transpose(taken, (0, 2, 1, 3))
    return g.where(index < 0, filled(past), g.where(index < count, new, 0))
