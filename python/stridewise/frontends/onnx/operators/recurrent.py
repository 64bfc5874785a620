"""RNN, GRU and LSTM. One matmul projects all the inputs, and directions are a batch axis."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from stridewise.dialects.building import checks, loops
from stridewise.dialects.building.assumptions import fitted
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph, budgets_of
from stridewise.frontends.onnx.operators.control import stack
from stridewise.frontends.onnx.operators.named_activations import Activation, named_activations
from stridewise.frontends.onnx.registry import Node, operator
from stridewise.support import limits, sizes
from stridewise.support.sizes import Int

# From a step's projected input and the state before it, the state after it. The hidden state comes first.
Cell = Callable[..., Sequence[Tensor]]
# Unrolled steps share a kernel only if their slices of the mask are equally aligned.
_ROW_MULTIPLE = 16
# The same for the projection. With whole vectors of units, a step's product also has wide loads.
_UNIT_MULTIPLE = 8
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


class _Layer:
    """Holds tensors as (direction, batch, feature), in f32 at least. Units that it adds stay zero."""

    def __init__(self, g: Graph, options: Recurrence, gates: int) -> None:
        x, w, r, b = options.x, options.w, options.r, options.b
        clip, self._options = options.clip, options
        require(x.ndim == r.ndim == 3, f'"X" and "R" must have rank 3, not shapes {x.shape} and {r.shape}')
        require(
            clip is None or clip > 0, f'"clip" is {clip}, but must be positive; leave it out for no clipping'
        )
        self._g, self._batch_first, self._clip = g, options.layout, clip
        x = fitted(g, x, (None, None, w.shape[-1] if w.ndim else None))
        self._x = self._swapped(x)
        self._unrolls = _unrolls(g, *self._x.shape[:2])
        self._backwards = _BACKWARDS[options.direction]
        self.directions, self.size = len(self._backwards), options.hidden_size or r.shape[2]
        width = gates * self.size
        _require_shape("W", w, self.directions, width, x.shape[2])
        _require_shape("R", r, self.directions, width, self.size)
        _require_shape("B", b, self.directions, 2 * width)
        both = g.broadcast(g.constant(0, x.dtype), (self.directions, 2 * width)) if b is None else b
        self._units = self.size + (-self.size % _UNIT_MULTIPLE if sizes.is_fixed(self.size) else 0)
        self._w, self._r = self.padded(w, 1, gates), self.padded(self.padded(r, 1, gates), 2)
        halves = both[:, None, :width], both[:, None, width:]
        self.input_bias, self.hidden_bias = (widened(self.padded(half, 2, gates)) for half in halves)

    def padded(self, x: Tensor, axis: int, gates: int = 1) -> Tensor:
        """With zeros after each gate's units."""
        if self._units == self.size:
            return x
        g, before, after = self._g, x.shape[:axis], x.shape[axis + 1 :]
        widths = [(0, self._units - self.size if a == axis + 1 else 0) for a in range(x.ndim + 1)]
        apart = g.pad(g.reshape(x, (*before, gates, self.size, *after)), widths)
        return g.reshape(apart, (*before, gates * self._units, *after))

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

    def gates(self, x: Tensor) -> list[Tensor]:
        return [x[..., start : start + self._units] for start in range(0, x.shape[-1], self._units)]

    def recurrence(self, h: Tensor, gates: slice = slice(None)) -> Tensor:
        rows = slice(*(None if gate is None else gate * self._units for gate in (gates.start, gates.stop)))
        return widened(self._g.cast(h, self._r.dtype) @ self._g.transpose(self._r[:, rows], (0, 2, 1)))

    def run(self, cell: Cell, bias: Tensor, node: Node, *other_states: Tensor | None) -> list[Tensor]:
        """The hidden states of all steps, then each part of the last state."""
        g, (steps, batch, features) = self._g, self._x.shape
        lengths, initial = self._options.sequence_lens, (self._options.initial_h, *other_states)
        if sizes.is_fixed(steps):
            budgets_of(g).steps.spend(steps)
        rows = self._in_running_order([self._x] * self.directions)
        rows = g.reshape(rows, (self.directions, steps * batch, features))
        projected = widened(rows @ g.transpose(self._w, (0, 2, 1))) + bias
        projected = g.reshape(projected, (self.directions, steps, batch, projected.shape[2]))
        lengths = None if lengths is None else fitted(g, lengths, (batch,))
        live = self._live(lengths, node)

        def step(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            updated = list(cell(rows[0], *state))
            if self._units != self.size:
                # Zero weights would turn an infinite input into a NaN there, and spread it.
                updated[0] = g.where(g.iota((self._units,)) < self.size, updated[0], 0)
            state = updated if live is None else [g.where(rows[1], *two) for two in zip(updated, state)]
            return state, [g.cast(state[0], self._x.dtype)]

        state = [self._initial(part) for part in initial]
        if self._unrolls:
            hidden = []
            for n in range(steps):
                given = [projected[:, n], *([] if live is None else [live[:, n]])]
                state, row = step(state, given)
                hidden += row
            y = stack(g, hidden) if steps else g.cast(state[0], self._x.dtype)[None][:0]
        else:
            scanned = [g.transpose(x, (1, 0, 2, 3)) for x in (projected, live) if x is not None]
            state, (y,) = loops.repeat(g, steps, step, state, scanned)
        # As in ONNX Runtime, a sequence of no length gives zeros rather than its initial state.
        if live is not None:
            y = g.where(g.transpose(live, (1, 0, 2, 3)), y, 0)
            state = [g.where(g.reshape(lengths, (batch, 1)) > 0, part, 0) for part in state]
        elif steps == 0:
            state = [self._initial(None) for _ in state]
        elif not sizes.known(steps > 0):
            state = [g.where(g.constant(steps) > 0, part, 0) for part in state]
        y = self._in_running_order([self._unpadded(y[:, n]) for n in range(self.directions)], axis=1)
        last = [self._swapped(g.cast(self._unpadded(part), y.dtype)) for part in state]
        return [g.transpose(y, (2, 0, 1, 3)) if self._batch_first else y, *last]

    def _live(self, lengths: Tensor | None, node: Node) -> Tensor | None:
        """Whether each step is within its sequence. Going backwards, the state waits until one is."""
        steps, batch, _ = self._x.shape
        _require_shape("sequence_lens", lengths, batch)
        known = None if lengths is None else node.constants.cheap_value(lengths)
        if lengths is None or (known is not None and sizes.is_fixed(steps) and (known == steps).all()):
            return None
        checks.in_range(self._g, lengths, "a sequence's length", 0, steps)
        padded = (self._g.pad(lengths, [(0, -batch % _ROW_MULTIPLE)]) if self._unrolls else lengths)[:, None]
        within = self._g.iota((steps, *padded.shape), 0, lengths.dtype) < padded
        return self._in_running_order([within] * self.directions)[:, :, :batch]

    def _initial(self, given: Tensor | None) -> Tensor:
        shape = (self.directions, self._x.shape[1], self.size)
        if given is None:
            return self._g.broadcast(widened(self._g.constant(0, self._x.dtype)), (*shape[:2], self._units))
        state = fitted(self._g, self._swapped(given), shape)
        require(state.shape == shape, f"an initial state of shape {given.shape} does not fit")
        return widened(self.padded(state, 2))

    def _unpadded(self, x: Tensor) -> Tensor:
        return x if self._units == self.size else self._g.contiguous(x[..., : self.size])

    def _in_running_order(self, by_direction: Sequence[Tensor], axis: int = 0) -> Tensor:
        return stack(
            self._g, [x[::-1] if back else x for x, back in zip(by_direction, self._backwards)], axis
        )

    def _swapped(self, x: Tensor) -> Tensor:
        return self._g.transpose(x, (1, 0, 2)) if self._batch_first else x

    def _by_direction(self, functions: Sequence[Activation], x: Tensor) -> Tensor:
        if functions[0] == functions[-1]:
            return functions[0](x)
        return self._g.where(self._g.iota((2, 1, 1)) < 1, *(function(x) for function in functions))


def _unrolls(g: Graph, steps: Int, batch: Int) -> bool:
    """Unrolled steps fuse with their neighbours, but the passes have to see each one. Loops do not nest."""
    if not sizes.is_fixed(steps):
        return False
    return steps <= 1 or loops.is_in_a_step(g) or (steps <= limits.STEPS.most and sizes.is_fixed(batch))


def _require_shape(name: str, x: Tensor | None, *shape: Int) -> None:
    if x is not None:
        require(x.shape == shape, f'"{name}" must have shape {shape}, not {x.shape}')


@operator("RNN", ranged=True)
def rnn(g: Graph, given: Recurrence, *, node: Node) -> list[Tensor]:
    layer = _Layer(g, given, 1)
    (activation,) = layer.activations("Tanh")

    def cell(projected: Tensor, h: Tensor) -> list[Tensor]:
        return [activation(layer.clipped(layer.recurrence(h) + projected))]

    return layer.run(cell, layer.input_bias + layer.hidden_bias, node)


@operator("GRU", ranged=True)
def gru(g: Graph, given: Recurrence, *, linear_before_reset: bool = False, node: Node) -> list[Tensor]:
    layer = _Layer(g, given, 3)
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
    return layer.run(cell, bias, node)


@operator("LSTM", ranged=True)
def lstm(
    g: Graph,
    given: Recurrence,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: bool = False,
    node: Node,
    rounded: Callable[[Tensor], Tensor] = lambda h: h,
) -> list[Tensor]:
    """`rounded` is no attribute: a quantised LSTM passes what it does to the state before multiplying."""
    layer = _Layer(g, given, 4)
    gate, squash_input, squash_cell = layer.activations("Sigmoid", "Tanh", "Tanh")
    _require_shape("P", p, layer.directions, 3 * layer.size)
    peepholes = [] if p is None else layer.gates(widened(layer.padded(p[:, None], 2, 3)))

    def cell(projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        # In ONNX's order: input, output, forget, candidate.
        sums = layer.gates(layer.recurrence(rounded(h)) + projected)

        def opening(n: int, seen: Tensor) -> Tensor:
            return gate(layer.clipped(sums[n] + peepholes[n] * seen if peepholes else sums[n]))

        admitted = opening(0, c)
        kept = 1 - admitted if input_forget else opening(2, c)
        c = kept * c + admitted * squash_input(layer.clipped(sums[3]))
        return [opening(1, c) * squash_cell(c), c]

    return layer.run(cell, layer.input_bias + layer.hidden_bias, node, initial_c)
