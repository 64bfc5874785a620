"""ONNX Runtime's attention operators, and its rotary embedding."""

import itertools
from collections.abc import Iterator
from typing import Literal

from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.attention import (
    Attended,
    after_past,
    attend,
    join_heads,
    per_batch,
    split_heads,
    window,
)
from stridewise.frontends.onnx.operators.control import stack
from stridewise.frontends.onnx.operators.views import along
from stridewise.frontends.onnx.registry import Ints, operator, widened
from stridewise.frontends.tensor import Tensor


def _parts(x: Tensor, sizes: Ints) -> list[Tensor]:
    require(len(sizes) == 3 and sum(sizes) == x.shape[-1], f"shape {x.shape} is not Q, K and V of {sizes}")
    return [x[..., start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _unpadded(g: Graph, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Which keys count, from any of the forms that the operators take."""
    if mask.ndim == 1:
        require(
            mask.shape[0] in (batch, 2 * batch, 3 * batch + 2), f"a mask of shape {mask.shape} does not fit"
        )
        key = g.iota((keys,), 0, "i32")
        before_end = key < per_batch(g, mask[:batch])
        return before_end & (key >= per_batch(g, mask[batch:])) if mask.shape[0] == 2 * batch else before_end
    if mask.ndim == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    return (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0


def _padded_attention(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: int,
    mask: Tensor | None,
    bias: Tensor | None,
    unidirectional: bool,
    mask_filter_value: float,
    scale: float,
) -> Attended:
    """Padding is only pushed down by a finite amount, so a row of nothing else still has an answer."""
    batch, _, queries, _ = q.shape
    masks = [] if bias is None else [bias]
    if mask is not None:
        masks.append(g.where(_unpadded(g, mask, batch, queries, k.shape[2]), 0.0, mask_filter_value))
    if unidirectional and queries > 1:
        # ONNX Runtime's CPU kernel then hides the extra keys from every query but the last.
        require(
            k.shape[2] <= past + queries,
            f'"unidirectional" is ambiguous for {queries} queries and {k.shape[2] - past} new keys; '
            "pass the earlier keys as a past, or use a mask",
        )
        masks += window(g, queries, k.shape[2], past, None, 0)
    return attend(g, q, k, v, masks, scale=scale or None)


def self_attention(
    g: Graph,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    heads: int,
    sizes: Ints,
    unidirectional: bool,
    mask_filter_value: float,
    scale: float,
) -> Iterator[Tensor]:
    """From Q, K and V side by side, the result and then the stacked keys and values."""
    q, k, v = (split_heads(g, x, heads) for x in _parts(projected, sizes or (projected.shape[-1] // 3,) * 3))
    if past is not None:
        k, v = after_past(g, past[0], k), after_past(g, past[1], v)
    earlier = k.shape[2] - q.shape[2]
    result = _padded_attention(g, q, k, v, earlier, mask, bias, unidirectional, mask_filter_value, scale)
    yield join_heads(g, result.output)
    yield stack(g, [k, v])


@operator("com.microsoft.Attention")
def attention(
    g: Graph,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Iterator[Tensor]:
    projected = x @ weights if bias is None else x @ weights + bias
    options = num_heads, qkv_hidden_sizes, unidirectional, mask_filter_value, scale
    return self_attention(g, projected, mask_index, past, attention_bias, *options)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    g: Graph,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Tensor]:
    require((past_key is None) == (past_value is None), '"past_key" and "past_value" must come together')
    operands = [part for x in (query, key, value) if x is not None for part in _unpacked(g, x)]
    require(len(operands) == 3, "it needs Q, K and V, apart or packed")
    if bias is not None:
        # Keys and values that come with a head axis are an earlier step's, and have their bias already.
        biases = _parts(bias, tuple(x.shape[-1] * (num_heads if x.ndim == 4 else 1) for x in operands))
        operands = [x if x.ndim == 4 else x + part for x, part in zip(operands, biases)]
    q, k, v = (x if x.ndim == 4 else split_heads(g, x, num_heads) for x in operands)
    k, v = after_past(g, past_key, k), after_past(g, past_value, v)
    past = 0 if past_key is None else past_key.shape[2]
    options = unidirectional, mask_filter_value, scale
    result = _padded_attention(g, q, k, v, past, key_padding_mask, attention_bias, *options)
    return [join_heads(g, result.output), k, v]


def _unpacked(g: Graph, x: Tensor) -> list[Tensor]:
    if x.ndim < 5:
        return [x]
    return [g.reshape(x[:, :, :, n], (*x.shape[:2], -1)) for n in range(x.shape[3])]


def _rotated(g: Graph, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` is (batch, head, position, feature). Features beyond the tables' pairs stay as they are."""
    pairs = cos.shape[1]
    require(cos.shape == sin.shape and 2 * pairs <= x.shape[3], f"tables of shape {cos.shape} do not fit")
    # With the two members of a pair along an axis, each one's partner is a view, and the rest is elementwise.
    axis, split = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    paired = widened(g.reshape(x[..., : 2 * pairs], (*x.shape[:3], *split)))
    shape = (positions.shape[0], 1, positions.shape[1], *((pairs, 1) if interleaved else (1, pairs)))
    c, s = (g.reshape(widened(g.gather(table, positions, 0)), shape) for table in (cos, sin))
    sign = g.iota(paired.shape[3:], axis - 3, paired.dtype) * 2 - 1
    turned = paired * c + paired[along(axis, slice(None, None, -1))] * (s * sign)
    result = g.reshape(g.cast(turned, x.dtype), (*x.shape[:3], 2 * pairs))
    return result if 2 * pairs == x.shape[3] else g.concat([result, x[..., 2 * pairs :]], -1)


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    g: Graph,
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require(scale == 1, f'"scale" is {scale}, but only 1 is supported')
    pairs = rotary_embedding_dim // 2 or cos_cache.shape[1]
    require(pairs <= cos_cache.shape[1], f"tables of shape {cos_cache.shape} are too narrow")
    heads = x if x.ndim == 4 else split_heads(g, x, num_heads or x.shape[2] // (2 * pairs))
    if position_ids.ndim < 2:
        position_ids = g.reshape(position_ids, ()) + g.iota((1, heads.shape[2]), 1, position_ids.dtype)
    result = _rotated(g, heads, position_ids, cos_cache[:, :pairs], sin_cache[:, :pairs], interleaved)
    return result if x.ndim == 4 else join_heads(g, result)


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    g: Graph,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: int,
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
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    require((key is None) == (value is None), '"key" and "value" must come together')
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if key is None or value is None:
        query, key, value = _parts(query, tuple(n * (query.shape[-1] // sum(counts)) for n in counts))
    q, k, v = (split_heads(g, x, count) for x, count in zip((query, key, value), counts))
    queries, total = q.shape[2], total_sequence_length
    require(
        k.shape[2] == queries <= total,
        f"{queries} queries, {k.shape[2]} keys and a total of {total} do not fit",
    )
    require(
        (q_norm_weight is None) == (k_norm_weight is None), "the weights of both norms must come together"
    )
    if q_norm_weight is not None:
        q, k = (
            g.layernorm(x, weight, epsilon=qk_norm_epsilon, centered=False)
            for x, weight in ((q, q_norm_weight), (k, k_norm_weight))
        )

    # A first prompt is padded on the right. Later tokens go after however many each sequence has so far.
    is_first = queries == total
    lengths = per_batch(g, seqlens_k) + 1
    earlier = 0 if is_first else lengths - queries
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise Error('"do_rotary" needs "cos_cache" and "sin_cache"')
        if position_ids is None:
            position_ids = (g.iota((1, 1, 1, queries), 3, "i32") + earlier)[:, 0, 0]
        elif is_first:
            position_ids = position_ids[:1, :1] + g.iota((queries,), 0, position_ids.dtype)
        q, k = (_rotated(g, x, position_ids, cos_cache, sin_cache, rotary_interleaved) for x in (q, k))
    k, v = (_cached(g, past, new, earlier, total) for past, new in ((past_key, k), (past_value, v)))

    masks = [] if attention_bias is None else [attention_bias[..., :total]]
    before = local_window_size - 1 if local_window_size > 0 else None
    masks += window(g, queries, total, earlier, before, 0 if causal else None)
    if is_first or not causal:
        masks.append(g.iota((total,), 0, "i32") < lengths)
    sinks = g.constant(0.0) if head_sink is None and smooth_softmax == 1 else head_sink
    seen = k[:, :, :total], v[:, :, :total]
    result = attend(
        g, q, *seen, masks, scale=scale or None, softcap=softcap, sinks=sinks, may_see_nothing=is_first
    )
    return [join_heads(g, result.output), k, v]


def _cached(g: Graph, past: Tensor | None, new: Tensor, earlier: Tensor | int, total: int) -> Tensor:
    """The first `earlier` positions of the past, then the new ones, then zeros to fill the cache."""
    batch, heads, count, size = new.shape
    capacity = max(total, 0 if past is None else past.shape[2])

    def filled(x: Tensor) -> Tensor:
        return x if x.shape[2] == capacity else g.pad(x, [(0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0)])

    if isinstance(earlier, int):
        return filled(new)
    if past is None:
        raise Error(f"a total of {total} positions needs a past, since only {count} are new")
    index = g.iota((capacity, 1), 0, "i32") - earlier
    if count > 1:
        rows = g.reshape(g.transpose(new, (0, 2, 1, 3)), (batch * count, heads, size))
        taken = g.gather(rows, index[:, 0, :, 0] + g.iota((batch, 1), 0, "i32") * count, 0)
        new = g.transpose(taken, (0, 2, 1, 3))
    return g.where(index < 0, filled(past), g.where(index < count, new, 0))
