"""ONNX Runtime's Attention and MultiHeadAttention."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import stack
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.attention import (
    after_past,
    attend,
    join_heads,
    per_batch,
    split_heads,
)
from stridewise.frontends.onnx.registry import Ints, operator
from stridewise.support.sizes import Int, equal, possible, usual


@dataclass(frozen=True, kw_only=True)
class Heads:
    num_heads: int
    do_rotary: Literal[0] = 0
    mask_filter_value: float = -10000.0
    past_present_share_buffer: Literal[0] = 0
    scale: float = 0.0
    unidirectional: Literal[0, 1] = 0


def split_projection(x: Tensor, sizes: Ints) -> list[Tensor]:
    fits = len(sizes) == 3 and int(sum(sizes)) == int(x.shape[-1])
    require(fits, f"shape {x.shape} is not Q, K and V of {sizes}")
    return [x[..., start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _unpadded(g: Graph, mask: Tensor, batch: Int, queries: Int, keys: Int) -> Tensor:
    """Which keys count, from any of the forms that the operators take."""
    if mask.ndim == 1:
        forms = (batch, 2 * batch, 3 * batch + 2)
        size = next((each for each in forms if usual(equal(mask.shape[0], each))), batch)
        assume(g, equal(mask.shape[0], size), f"a mask of shape {mask.shape} does not fit")
        key = g.iota((keys,), 0, "i32")
        before_end = key < per_batch(g, mask[:batch])
        return before_end & (key >= per_batch(g, mask[batch:])) if size == 2 * batch else before_end
    if mask.ndim == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    return (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0


def _padded_attention(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Int,
    mask: Tensor | None,
    bias: Tensor | None,
    heads: Heads,
) -> Tensor:
    """Padding is only pushed down by a finite amount, so a row of nothing else still has an answer."""
    batch, _, queries, _ = q.shape
    masks = [] if bias is None else [bias]
    # One number for each sequence would push all of its keys down alike.
    if mask is not None and mask.shape[1:] == (1,) and possible(equal(mask.shape[0], batch)):
        assume(g, equal(mask.shape[0], batch), f"a mask of shape {mask.shape} does not fit")
    elif mask is not None:
        masks.append(g.where(_unpadded(g, mask, batch, queries, k.shape[2]), 0.0, heads.mask_filter_value))
    if causal := bool(heads.unidirectional) and possible(queries > 1):
        # ONNX Runtime's CPU kernel then hides the extra keys from every query but the last.
        assume(
            g,
            k.shape[2] <= past + queries,
            f'"unidirectional" is ambiguous for {queries} queries and {k.shape[2] - past} new keys; '
            "pass the earlier keys as a past, or use a mask",
        )
    mixed = attend(g, q, k, v, masks, scale=heads.scale or None, causal=causal, first_position=past)
    return g.cast(join_heads(g, mixed), q.dtype)


def self_attention(
    g: Graph,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    heads: Heads,
    sizes: Ints = (),
) -> Iterator[Tensor]:
    """From Q, K and V side by side, the result and then the stacked keys and values."""
    parts = split_projection(projected, sizes or (projected.shape[-1] // 3,) * 3)
    q, k, v = (split_heads(g, x, heads.num_heads) for x in parts)
    if past is not None:
        k, v = after_past(g, past[0], k), after_past(g, past[1], v)
    if mask is not None and mask.ndim == 1:
        ends = mask[: q.shape[0]]
        checks.ensure(g, ends >= 0, 'a length in "mask_index" is {value}, which is negative', ends)
    earlier = k.shape[2] - q.shape[2]
    yield _padded_attention(g, q, k, v, earlier, mask, bias, heads)
    yield stack(g, [k, v])


@operator("com.microsoft.Attention", ranged=True)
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
    heads: Heads,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
) -> Iterator[Tensor]:
    projected = x @ weights if bias is None else x @ weights + bias
    return self_attention(g, projected, mask_index, past, attention_bias, heads, qkv_hidden_sizes)


@operator("com.microsoft.MultiHeadAttention", ranged=True)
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
    heads: Heads,
) -> list[Tensor]:
    require((past_key is None) == (past_value is None), '"past_key" and "past_value" must come together')
    operands = [part for x in (query, key, value) if x is not None for part in _unpacked(g, x)]
    require(len(operands) == 3, "it needs Q, K and V, apart or packed")
    if bias is not None:
        # Keys and values that come with a head axis are an earlier step's, and have their bias already.
        sizes = tuple(x.shape[-1] * (heads.num_heads if x.ndim == 4 else 1) for x in operands)
        operands = [
            x if x.ndim == 4 else x + part for x, part in zip(operands, split_projection(bias, sizes))
        ]
    q, k, v = (x if x.ndim == 4 else split_heads(g, x, heads.num_heads) for x in operands)
    k, v = after_past(g, past_key, k), after_past(g, past_value, v)
    past = 0 if past_key is None else past_key.shape[2]
    return [_padded_attention(g, q, k, v, past, key_padding_mask, attention_bias, heads), k, v]


def _unpacked(g: Graph, x: Tensor) -> list[Tensor]:
    if x.ndim < 5:
        return [x]
    return [g.reshape(x[:, :, :, n], (*x.shape[:2], x.shape[2] * x.shape[4])) for n in range(x.shape[3])]
