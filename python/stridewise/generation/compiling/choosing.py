"""Choosing the next token from the logits, in kernels."""

import math

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.compositions import position_of
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.noise import drawn_class
from stridewise.generation.decoder import NO_TOKEN


def likeliest(g: Graph, logits: Tensor) -> Tensor:
    """The first of equals."""
    peak = g.max(logits, 0, keepdims=True)
    return _unless_overflowed(g, position_of(g, peak, logits, 0, keepdims=True), peak)


def drawn(g: Graph, logits: Tensor, settings: Tensor, key: Tensor) -> Tensor:
    """From the `top_k` likeliest, and of those the fewest that have `top_p` of their chance."""
    temperature, top_k, top_p = (settings[n] for n in range(3))
    order = g.argsort(logits, descending=True)
    ranked, rank = g.gather(logits, order, checked=False), g.iota(logits.shape, 0, "f32")
    peak = g.gather(logits, order[:1], checked=False)
    scores = g.where(rank < top_k, (ranked - peak) / temperature, -math.inf)
    totals = g.scan("sum", g.exp(scores))
    is_kept = (g.pad(totals[:-1], [(1, 0)]) < top_p * totals[-1]) | (top_p >= 1) | (rank < 1)
    place = drawn_class(g, g.where(is_kept, scores, -math.inf), key)
    return _unless_overflowed(g, g.gather(order, place[None], checked=False), peak)


def _unless_overflowed(g: Graph, token: Tensor, peak: Tensor) -> Tensor:
    return g.where(abs(peak) < math.inf, g.cast(token, "i32"), NO_TOKEN)
