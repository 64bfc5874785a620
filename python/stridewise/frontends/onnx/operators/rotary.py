"""Rotary embeddings, ONNX's and ONNX Runtime's."""

from typing import Literal

from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import assume_equal
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.attention import join_heads, split_heads
from stridewise.frontends.onnx.operators.views import along
from stridewise.frontends.onnx.registry import operator


def rotated(g: Graph, x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is (batch, head, position, feature), and `cos` and `sin` are (batch, position, pair).

    Features beyond the pairs stay as they are.
    """
    batch, _, length, size = x.shape
    misfit = f"angles of shape {cos.shape} do not fit {batch} sequences of {length}"
    assume_equal(g, cos.shape, sin.shape, misfit)
    assume_equal(g, cos.shape[:-1], (1 if cos.shape[:1] == (1,) else batch, length), misfit)
    pairs = cos.shape[2]
    require(2 * pairs <= size, f"{pairs} pairs do not fit in a head of {size}")
    # With the two members of a pair along an axis, each one's partner is a view, and the rest is elementwise.
    axis, split = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    paired = widened(g.reshape(x[..., : 2 * pairs], (*x.shape[:3], *split)))
    shape = (cos.shape[0], 1, length, *((pairs, 1) if interleaved else (1, pairs)))
    c, s = (g.reshape(widened(each), shape) for each in (cos, sin))
    sign = g.iota(paired.shape[3:], axis - 3, paired.dtype) * 2 - 1
    turned = paired * c + paired[along(axis, slice(None, None, -1))] * (s * sign)
    result = g.reshape(g.cast(turned, x.dtype), (*x.shape[:3], 2 * pairs))
    return result if 2 * pairs == size else g.concat([result, x[..., 2 * pairs :]], -1)


def check_positions(g: Graph, positions: Tensor, table: Tensor) -> None:
    """A gather would count a negative one from the end."""
    checks.in_range(g, positions, "a position", 0, table.shape[0] - 1)


def at_positions(g: Graph, positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    misfit = f"tables of shapes {cos.shape} and {sin.shape} do not fit"
    require(cos.ndim == 2, misfit)
    assume_equal(g, cos.shape, sin.shape, misfit)
    return g.gather(cos, positions, 0, checked=False), g.gather(sin, positions, 0, checked=False)


@operator("RotaryEmbedding", ranged=True)
def rotary_embedding(
    g: Graph,
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.ndim == 4 else split_heads(g, x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    doubled = [2 * pairs for pairs in cos_cache.shape[-1:]]
    assume_equal(g, doubled, [width], f"tables of shape {cos_cache.shape} are not for {width} features")
    if position_ids is not None:
        check_positions(g, position_ids, cos_cache)
        cos_cache, sin_cache = at_positions(g, position_ids, cos_cache, sin_cache)
    result = rotated(g, heads, cos_cache, sin_cache, interleaved)
    return result if x.ndim == 4 else join_heads(g, result)


@operator("com.microsoft.RotaryEmbedding", ranged=True)
def microsoft_rotary_embedding(
    g: Graph,
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: Literal[0, 1] = 0,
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
    check_positions(g, position_ids, cos_cache)
    result = rotated(
        g, heads, *at_positions(g, position_ids, cos_cache[:, :pairs], sin_cache[:, :pairs]), interleaved
    )
    return result if x.ndim == 4 else join_heads(g, result)
