"""Choosing the next token from the logits, in kernels."""

import math
from collections.abc import Mapping

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.compositions import position_of
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.noise import drawn_class, later_key
from stridewise.generation.decoder import DRAWN, KEY, LIKELIEST, NO_TOKEN, POSITION, SAMPLING


def output_choices(g: Graph, logits: Tensor, given: Mapping[str, Tensor]) -> None:
    """Both ways, from one position's logits and a step's inputs."""
    logits = g.cast(g.reshape(logits, (-1,)), "f32")
    key = later_key(given[KEY], g.cast(given[POSITION], "u64"))
    tokens = likeliest(g, logits), drawn(g, logits, given[SAMPLING], key)
    for (token_name, position_name), token in zip((LIKELIEST, DRAWN), tokens):
        g.output(token_name, token)
        # It follows from the token, and so comes from its kernel: neither way needs the other's launches.
        g.output(position_name, given[POSITION] + g.cast(g.not_equal(token, NO_TOKEN), "i32"))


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
