"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from stridewise.dialects.building.assumptions import fitted
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.named_activations import Activation, named_activations
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.frontends.recurrent import Cell, RecurrentLayer
from stridewise.support import sizes
from stridewise.support.sizes import Int

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class Recurrence:
    x: Tensor
    w: Tensor
    r: Tensor
    b: Tensor | None = None
    sequence_lens: Tensor | None = None
    initial_h: Tensor | None = None
    _: KW_ONLY
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    hidden_size: int | None = None
    layout: Literal[0, 1] = 0


class _Layer(RecurrentLayer):
    def __init__(self, g: Graph, options: Recurrence, gates: int, *, is_plain: bool = True) -> None:
        x, w, r, b = options.x, options.w, options.r, options.b
        clip, self._options = options.clip, options
        require(x.ndim == r.ndim == 3, f'"X" and "R" must have rank 3, not shapes {x.shape} and {r.shape}')
        require(
            clip is None or clip > 0, f'"clip" is {clip}, but must be positive; leave it out for no clipping'
        )
        self._g, self._batch_first, self._clip = g, options.layout, clip
        x = fitted(g, x, (None, None, w.shape[-1] if w.ndim else None))
        backwards, size = _BACKWARDS[options.direction], options.hidden_size or r.shape[2]
        directions, width = len(backwards), gates * size
        _require_shape("W", w, directions, width, x.shape[2])
        _require_shape("R", r, directions, width, size)
        _require_shape("B", b, directions, 2 * width)
        biases = () if b is None else (b[:, :width], b[:, width:])
        super().__init__(g, gates, self._swapped(x), backwards, w, r, *biases, is_plain=is_plain)

    def activations(self, *defaults: str) -> list[Activation]:
        count, wanted = len(defaults), len(defaults) * self.directions
        names = self._options.activations or [*defaults] * self.directions
        # The default of RNN's attribute has two names, whatever the direction.
        require(
            len(names) in (wanted, 2 * count), f'"activations" must have {wanted} names, not {len(names)}'
        )
        alphas, betas = self._options.activation_alpha, self._options.activation_beta
        functions = named_activations(self._g, names[:wanted], alphas, betas)
        return [functools.partial(self._by_direction, functions[n::count]) for n in range(count)]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self._clip is None else self._g.minimum(self._g.maximum(x, -self._clip), self._clip)

    def outputs(self, cell: Cell, bias: Tensor, node: Node, *other_states: Tensor | None) -> list[Tensor]:
        states = (self._options.initial_h, *other_states)
        initial = [None if part is None else self._swapped(part) for part in states]
        y, *last = self.run(cell, bias, initial, self._lengths(node))
        return [self._g.transpose(y, (2, 0, 1, 3)) if self._batch_first else y, *map(self._swapped, last)]

    def _lengths(self, node: Node) -> Tensor | None:
        """None if every sequence is known to take all the steps."""
        if (lengths := self._options.sequence_lens) is None:
            return None
        steps, batch, _ = self._x.shape
        lengths = fitted(self._g, lengths, (batch,))
        _require_shape("sequence_lens", lengths, batch)
        known = node.constants.cheap_value(lengths)
        return None if known is not None and sizes.is_fixed(steps) and (known == steps).all() else lengths

    def _swapped(self, x: Tensor) -> Tensor:
        return self._g.transpose(x, (1, 0, 2)) if self._batch_first else x

    def _by_direction(self, functions: Sequence[Activation], x: Tensor) -> Tensor:
        if functions[0] == functions[-1]:
            return functions[0](x)
        return self._g.where(self._g.iota((2, 1, 1)) < 1, *(function(x) for function in functions))


def _require_shape(name: str, x: Tensor | None, *shape: Int) -> None:
    if x is not None:
        require(x.shape == shape, f'"{name}" must have shape {shape}, not {x.shape}')


@operator("RNN", ranged=True)
def rnn(g: Graph, given: Recurrence, *, node: Node) -> list[Tensor]:
    layer = _Layer(g, given, 1)
    (activation,) = layer.activations("Tanh")

    def cell(projected: Tensor, h: Tensor) -> list[Tensor]:
        return [activation(layer.clipped(layer.recurrence(h) + projected))]

    return layer.outputs(cell, layer.input_bias + layer.hidden_bias, node)


@operator("GRU", ranged=True)
def gru(g: Graph, given: Recurrence, *, linear_before_reset: bool = False, node: Node) -> list[Tensor]:
    layer = _Layer(g, given, 3, is_plain=linear_before_reset)
    gate, squash = layer.activations("Sigmoid", "Tanh")

    def cell(projected: Tensor, h: Tensor) -> list[Tensor]:
        inputs = layer.gates(projected)
        if linear_before_reset:
            recurrent = layer.gates(layer.recurrence(h) + layer.hidden_bias)
        else:
            recurrent = layer.gates(layer.recurrence(h, slice(2)))
        update, reset = (gate(layer.clipped(inputs[n] + recurrent[n])) for n in range(2))
        remembered = reset * recurrent[2] if linear_before_reset else layer.recurrence(reset * h, slice(2, 3))
        return [(1 - update) * squash(layer.clipped(remembered + inputs[2])) + update * h]

    bias = layer.input_bias if linear_before_reset else layer.input_bias + layer.hidden_bias
    return layer.outputs(cell, bias, node)


@operator("LSTM", ranged=True)
def lstm(
    g: Graph,
    given: Recurrence,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: bool = False,
    node: Node,
    rounded: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """`rounded` is no attribute: a quantised LSTM passes what it does to the state before multiplying."""
    layer = _Layer(g, given, 4, is_plain=rounded is None)
    gate, squash_input, squash_cell = layer.activations("Sigmoid", "Tanh", "Tanh")
    _require_shape("P", p, layer.directions, 3 * layer.size)
    peepholes = [] if p is None else layer.gates(widened(layer.padded(p[:, None], 2, 3)))

    def cell(projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        # In ONNX's order: input, output, forget, candidate.
        sums = layer.gates(layer.recurrence(rounded(h) if rounded else h) + projected)

        def opening(n: int, seen: Tensor) -> Tensor:
            return gate(layer.clipped(sums[n] + peepholes[n] * seen if peepholes else sums[n]))

        admitted = opening(0, c)
        kept = 1 - admitted if input_forget else opening(2, c)
        c = kept * c + admitted * squash_input(layer.clipped(sums[3]))
        return [opening(1, c) * squash_cell(c), c]

    return layer.outputs(cell, layer.input_bias + layer.hidden_bias, node, initial_c)
