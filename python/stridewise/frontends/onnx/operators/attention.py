"""ONNX's Attention, and what ONNX Runtime's attention operators share with it."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import onnx

from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import assume, assume_equal
from stridewise.dialects.building.attention import Decomposition
from stridewise.dialects.building.builder import Builder
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.support import dtypes, limits
from stridewise.support.sizes import bounds, minimum, possible


def split_heads(g: Graph, x: Tensor, heads: int) -> Tensor:
    """From (batch, position, feature) to (batch, head, position, feature)."""
    fits = x.ndim == 3 and heads > 0 and not x.shape[2] % heads
    require(fits, f"shape {x.shape} is not (batch, position, {heads} heads)")
    return g.transpose(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(g: Graph, x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return g.reshape(g.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def after_past(g: Graph, past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None or past.shape[2] == 0 else g.concat([past, new], 2)


def per_batch(g: Graph, values: Tensor) -> Tensor:
    return g.reshape(g.cast(values, "i32"), (-1, 1, 1, 1))


def attend(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Sequence[Tensor] = (),
    *,
    softcap: float = 0.0,
    in_f64: bool = False,
    **options: Any,
) -> Tensor:
    """Operands are (batch, head, position, feature). The options are those of `Graph.attention`.

    A float mask is added to the scores, and a bool one says which count. With `additive`, a bool one adds
    -inf too, so a NaN that it hides spoils the row, unless the masks hide the whole row.
    """
    misfit = f"Q {q.shape}, K {k.shape} and V {v.shape} do not fit"
    require(q.ndim == k.ndim == v.ndim == 4 and not q.shape[1] % k.shape[1], misfit)
    assume_equal(g, k.shape[:3] + q.shape[::3], v.shape[:3] + k.shape[::3], misfit)
    require(q.dtype == k.dtype, f"Q is {q.dtype}, but K is {k.dtype}")
    additive = options.get("additive")

    def score(g: Builder, x: Tensor, *masks: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        x = _capped(g, x, softcap)
        for mask in masks:
            hidden = x + -math.inf if additive and mask.dtype == bool else -math.inf
            x = g.where(mask, x, hidden) if mask.dtype == bool else x + g.cast(mask, x.dtype)
        x = g.cast(x, dtypes.F64) if in_f64 else x
        if not (additive and masks):
            return x
        seen = (mask if mask.dtype == bool else g.not_equal(mask, -math.inf) for mask in masks)
        return x, functools.reduce(g.bitwise_and, seen)

    return g.attention(q, k, v, *masks, score=score, **options)


def _capped(g: Builder, scores: Tensor, softcap: float) -> Tensor:
    return g.tanh(scores / softcap) * softcap if softcap > 0 else scores


@operator("Attention", ranged=True)
def attention(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    node: Node,
    is_causal: Literal[0, 1] = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Iterator[Tensor]:
    require((past_key is None) == (past_value is None), '"past_key" and "past_value" must come together')
    require(past_key is None or nonpad_kv_seqlen is None, '"nonpad_kv_seqlen" cannot be used with a past')
    is_flat = q.ndim == 3
    q = split_heads(g, q, q_num_heads) if is_flat else q
    k, v = (split_heads(g, x, kv_num_heads) if x.ndim == 3 else x for x in (k, v))
    k, v = after_past(g, past_key, k), after_past(g, past_value, v)
    queries, keys = q.shape[2], k.shape[2]

    masks = []
    positions: dict[str, Any] = {"first_position": 0 if past_key is None else past_key.shape[2]}
    if attn_mask is not None:
        # In f16, a wider mask's large numbers would become infinite.
        is_plain = attn_mask.dtype in (dtypes.BOOL, q.dtype)
        mask = attn_mask if is_plain else g.cast(attn_mask, dtypes.computed_in(q.dtype))
        # From opset 24, even a single column is padded rather than broadcast.
        if mask.ndim and possible(mask.shape[-1] < keys) and (mask.shape[-1] != 1 or node.opset >= 24):
            misfit = f"a mask of shape {mask.shape} does not fit {keys} keys"
            assume(g, mask.shape[-1] <= keys, misfit)
            if node.opset < 24 and mask.shape[-1] != 0:
                assume(g, mask.shape[-1] >= minimum(keys, 2), misfit)
            padding = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
            mask = g.pad(mask, padding, False if mask.dtype == bool else -math.inf)
        masks.append(mask)
    if nonpad_kv_seqlen is not None:
        checks.in_range(g, nonpad_kv_seqlen, '"nonpad_kv_seqlen"', 0, keys)
        positions = {"key_lengths": g.reshape(nonpad_kv_seqlen, (-1, 1))}
    require(min(left_window_size, right_window_size) >= -1, "a window size cannot be less than -1")
    farthest = min(bounds(keys + queries)[1], limits.POSITIONS.most)
    window = min(left_window_size, farthest), min(right_window_size, farthest)
    scale = (q.shape[3] or 1) ** -0.5 if scale is None else scale
    options = {"scale": scale, "causal": bool(is_causal), "window": window, "additive": True} | positions
    in_f64 = softmax_precision == onnx.TensorProto.DOUBLE
    result = attend(g, q, k, v, masks, softcap=softcap, in_f64=in_f64, **options)
    yield g.cast(join_heads(g, result) if is_flat else result, q.dtype)
    yield from (k, v)
    stages = Decomposition(result)
    scaled = stages.product * scale
    chosen = (scaled, _capped(g, scaled, softcap), stages.scores, stages.weights)[qk_matmul_output_mode]
    yield g.cast(chosen, q.dtype)
