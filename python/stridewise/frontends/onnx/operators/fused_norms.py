"""ONNX Runtime's normalisations, most of which take in the additions before them."""

from collections.abc import Iterator
from typing import Literal

from stridewise.dialects.building.assumptions import assume, fitted
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.compositions import embedding, inverse_deviation
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.activations import ACTIVATIONS
from stridewise.frontends.onnx.operators.normalization import (
    axes_from,
    layer_normalization,
    rms_normalization,
)
from stridewise.frontends.onnx.registry import operator
from stridewise.support import dtypes


def _sum(g: Graph, x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        x = x if other is None else x + g.broadcast(other, x.shape)
    return x


@operator("SimplifiedLayerNormalization", in_any_opset=True, ranged=True)
def simplified_layer_normalization(
    g: Graph, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Iterator[Tensor]:
    yield rms_normalization(g, x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    yield g.cast(inverse_deviation(g, x, axes_from(axis, x), epsilon, centered=False), dtypes.F32)


@operator("com.microsoft.SkipLayerNormalization", ranged=True)
def skip_layer_normalization(
    g: Graph,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _sum(g, x, bias, skip)
    normalized, *statistics = layer_normalization(g, total, gamma, beta, epsilon=epsilon)
    return [g.cast(normalized, x.dtype), *statistics, total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization", ranged=True)
def skip_simplified_layer_normalization(
    g: Graph, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _sum(g, x, bias, skip)
    inverse = g.cast(inverse_deviation(g, total, [-1], epsilon, centered=False), dtypes.F32)
    normalized = g.cast(rms_normalization(g, total, gamma, epsilon=epsilon), x.dtype)
    return [normalized, g.broadcast(g.constant(0.0), inverse.shape), inverse, total]


@operator("com.microsoft.EmbedLayerNormalization", ranged=True)
def embed_layer_normalization(
    g: Graph,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    batch, length = input_ids.shape
    if position_ids is None:
        known = position_embedding.shape[0]
        assume(g, length <= known, f"the sequence has {length} positions, but only {known} have an embedding")
        positions = fitted(g, position_embedding[:length], (length, None))
    else:
        positions = embedding(g, position_embedding, position_ids)
    total = _sum(g, embedding(g, word_embedding, input_ids), positions)
    if segment_ids is not None and segment_embedding is not None:
        total = _sum(g, total, embedding(g, segment_embedding, segment_ids))
    elif segment_ids is not segment_embedding:
        raise Error('"segment_ids" and "segment_embedding" must come together')
    words = g.broadcast(0, (batch,)) if mask is None else g.reduce("sum", g.cast(g.equal(mask, 1), "i32"), 1)
    return [g.layernorm(total, gamma, beta, epsilon=epsilon), g.cast(words, "i32"), total]


@operator("com.microsoft.GroupNorm", ranged=True)
def group_norm(
    g: Graph,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Tensor:
    require(x.ndim == 4, f"the input must have rank 4, not shape {x.shape}")
    axis = 3 if channels_last else 1
    channels = x.shape[axis]
    require(groups > 0 and channels % groups == 0, f"{channels} channels are not {groups} groups")
    split = g.reshape(widened(x), (*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :]))
    others = [other for other in range(1, 5) if other != axis]
    normalized = g.reshape(g.layernorm(split, axis=others, epsilon=epsilon), x.shape)
    scale, shift = (g.reshape(widened(part), (channels, *[1] * (3 - axis))) for part in (gamma, beta))
    y = normalized * scale + shift
    return g.cast(ACTIVATIONS["Swish"](g, y) if activation else y, x.dtype)


@operator("com.microsoft.SkipGroupNorm", ranged=True)
def skip_group_norm(
    g: Graph,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    total = _sum(g, x, skip[:, None, None] if skip.ndim == 2 else skip, bias)
    return [group_norm(g, total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon), total]
