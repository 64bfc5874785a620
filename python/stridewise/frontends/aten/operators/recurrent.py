"""The operator that the backend makes of `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

import functools
from collections.abc import Callable, Sequence

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.compositions import stack
from stridewise.frontends.graph import Graph
from stridewise.frontends.recurrent import RecurrentLayer


@operator("stridewise.recurrent")
def recurrent(
    g: Graph,
    cell: str,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: int,
    directions: int,
) -> list[Tensor]:
    """Each direction of each layer has an input weight, a recurrent one, and perhaps a bias for each."""
    kinds, ends = len(weights) // (layers * directions), []
    for first in range(0, layers * directions, directions):
        own = weights[first * kinds : (first + directions) * kinds]
        gates, step = _CELLS[cell]
        stacked = (stack(g, own[kind::kinds]) for kind in range(kinds))
        layer = RecurrentLayer(g, gates, x, [False, True][:directions], *stacked)
        bias = layer.input_bias if cell == "gru" else layer.input_bias + layer.hidden_bias
        initial = [part[first : first + directions] for part in state]
        y, *last = layer.run(functools.partial(step, g, layer), bias, initial)
        x = g.reshape(g.transpose(y, (0, 2, 1, 3)), (*x.shape[:2], directions * layer.size))
        ends.append(last)
    return [x, *(g.concat(parts, 0) for parts in zip(*ends))]


def _lstm(g: Graph, layer: RecurrentLayer, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    admitted, kept, candidate, shown = layer.gates(layer.recurrence(h) + projected)
    c = g.sigmoid(kept) * c + g.sigmoid(admitted) * g.tanh(candidate)
    return [g.sigmoid(shown) * g.tanh(c), c]


def _gru(g: Graph, layer: RecurrentLayer, projected: Tensor, h: Tensor) -> list[Tensor]:
    inputs, remembered = layer.gates(projected), layer.gates(layer.recurrence(h) + layer.hidden_bias)
    reset, update = (g.sigmoid(inputs[n] + remembered[n]) for n in range(2))
    return [(1 - update) * g.tanh(reset * remembered[2] + inputs[2]) + update * h]


# Each cell's number of gates, and its step.
_CELLS: dict[str, tuple[int, Callable[..., list[Tensor]]]] = {
    "lstm": (4, _lstm),
    "gru": (3, _gru),
    "rnn_tanh": (1, lambda g, layer, projected, h: [g.tanh(layer.recurrence(h) + projected)]),
    "rnn_relu": (1, lambda g, layer, projected, h: [g.maximum(layer.recurrence(h) + projected, 0)]),
}
