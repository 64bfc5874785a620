"""Matrix products and attention."""

import math
from typing import Any

from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.builder import Builder
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.aten.operators.operands import promoted
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.graph import Graph
from stridewise.support.sizes import equal

operator("mm.default", "bmm.default", "mv", "dot")(Graph.matmul)


@operator("addmm.default", "baddbmm.default", "addmv")
def add_matmul(g: Graph, bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    product = _scaled(g, g.matmul(a, b), alpha)
    return product + _scaled(g, bias, beta) if beta else product


def _scaled(g: Graph, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else g.multiply(*promoted(g, x.dtype, x, factor))


def attention(
    g: Graph, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: Any
) -> tuple[Any, ...]:
    """The mask is added. The second result is each row's log-sum-exp, for a backward pass."""
    require(not dropout, "it draws random numbers")
    require(q.ndim == k.ndim == v.ndim == 4 and k.shape[2] != 0, "its operands are not batches of heads")
    masks = [] if mask is None else [mask]

    def attend(*, log_sum_exp: bool) -> Tensor:
        options = {"scale": scale, "causal": causal, "first_position": 0, "log_sum_exp": log_sum_exp}
        return g.attention(q, k, v, *masks, score=_add_mask if masks else None, **options)

    def statistics() -> Tensor:
        total = attend(log_sum_exp=True)[..., -1]
        return g.where(g.equal(total, -math.inf), 0, total)

    return attend(log_sum_exp=False), statistics


def _add_mask(g: Builder, score: Tensor, mask: Tensor) -> Tensor:
    return score + g.cast(mask, score.dtype)


@operator("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    g: Graph, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, *, attn_mask: Any, scale: Any
) -> tuple[Any, ...]:
    return attention(g, q, k, v, attn_mask, dropout, causal, scale)


@operator("_scaled_dot_product_flash_attention.default")
def flash_attention(
    g: Graph, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, debug: bool, *, scale: Any
) -> tuple[Any, ...]:
    assume(g, not causal or equal(q.shape[-2], k.shape[-2]), "its causal mask is not square")
    return attention(g, q, k, v, None, dropout, causal, scale)[:1]


@operator("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def attention_with_bias(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keeps_statistics: bool,
    dropout: float,
    causal: bool,
    debug: bool = False,
    *,
    scale: Any,
) -> tuple[Any, ...]:
    return attention(g, q, k, v, bias, dropout, causal, scale)[:1]
