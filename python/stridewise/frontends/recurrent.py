"""Recurrent layers for any importer. One matmul projects all the inputs, and directions are a batch axis."""

from collections.abc import Callable, Sequence

from stridewise.dialects import folding
from stridewise.dialects.building import checks, loops
from stridewise.dialects.building.assumptions import fitted
from stridewise.dialects.building.tensor import Tensor, value_of, widened
from stridewise.dialects.op import require
from stridewise.dialects.ops.recurrence import repays_one_kernel
from stridewise.frontends.compositions import stack
from stridewise.frontends.graph import Graph, budgets_of
from stridewise.support import dtypes, limits, sizes
from stridewise.support.sizes import Int

# From a step's projected input and the state before it, the state after it. The hidden state comes first.
Cell = Callable[..., Sequence[Tensor]]
# Unrolled steps share a kernel only if their slices of the mask are equally aligned.
_ROW_MULTIPLE = 16
# The same for the projection. With whole vectors of units, a step's product also has wide loads.
_UNIT_MULTIPLE = 8


class RecurrentLayer:
    """Holds tensors as (direction, batch, feature), in f32 at least. Units that it adds stay zero."""

    def __init__(
        self,
        g: Graph,
        gates: int,
        x: Tensor,
        backwards: Sequence[bool],
        w: Tensor,
        r: Tensor,
        *biases: Tensor,
        is_plain: bool = True,
    ) -> None:
        """`x` is (step, batch, feature). Input and recurrent weights and biases start with the direction.

        A plain cell is pointwise, but for one product of the hidden state.
        """
        self._g, self._x, self._backwards = g, x, backwards
        self.directions, self.size = len(backwards), r.shape[2]
        self._units = self.size + (-self.size % _UNIT_MULTIPLE if sizes.is_fixed(self.size) else 0)
        state, columns = (self.directions, x.shape[1], self._units), gates * self._units
        is_small = dtypes.computed_in(x.dtype) == dtypes.F32 and repays_one_kernel(x.shape[0], state, columns)
        # Such a loop becomes one kernel. Constant steps are unrolled, since an importer folds no loop.
        stays_a_loop = (
            is_small and is_plain and loops.can_repeat(g) and folding.cheap_value(value_of(x)) is None
        )
        self._unrolls = _unrolls(g, *x.shape[:2]) and not stays_a_loop
        self._w, self._r = self.padded(w, 1, gates), self.padded(self.padded(r, 1, gates), 2)
        both = biases or [g.broadcast(g.constant(0, x.dtype), w.shape[:2])] * 2
        self.input_bias, self.hidden_bias = (widened(self.padded(b[:, None], 2, gates)) for b in both)

    def padded(self, x: Tensor, axis: int, gates: int = 1) -> Tensor:
        """With zeros after each gate's units."""
        if self._units == self.size:
            return x
        g, before, after = self._g, x.shape[:axis], x.shape[axis + 1 :]
        widths = [(0, self._units - self.size if a == axis + 1 else 0) for a in range(x.ndim + 1)]
        apart = g.pad(g.reshape(x, (*before, gates, self.size, *after)), widths)
        return g.reshape(apart, (*before, gates * self._units, *after))

    def gates(self, x: Tensor) -> list[Tensor]:
        return [x[..., start : start + self._units] for start in range(0, x.shape[-1], self._units)]

    def recurrence(self, h: Tensor, gates: slice = slice(None)) -> Tensor:
        rows = slice(*(None if gate is None else gate * self._units for gate in (gates.start, gates.stop)))
        return widened(self._g.cast(h, self._r.dtype) @ self._g.transpose(self._r[:, rows], (0, 2, 1)))

    def run(
        self, cell: Cell, bias: Tensor, initial: Sequence[Tensor | None], lengths: Tensor | None = None
    ) -> list[Tensor]:
        """All hidden states, as (step, direction, batch, feature), then each part of the last state."""
        g, (steps, batch, features) = self._g, self._x.shape
        if sizes.is_fixed(steps):
            budgets_of(g).steps.spend(steps)
        rows = self._in_running_order([self._x] * self.directions)
        rows = g.reshape(rows, (self.directions, steps * batch, features))
        projected = widened(rows @ g.transpose(self._w, (0, 2, 1))) + bias
        projected = g.reshape(projected, (self.directions, steps, batch, projected.shape[2]))
        live = None if lengths is None else self._live(lengths)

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
        if live is not None and lengths is not None:
            y = g.where(g.transpose(live, (1, 0, 2, 3)), y, 0)
            state = [g.where(g.reshape(lengths, (batch, 1)) > 0, part, 0) for part in state]
        elif steps == 0:
            state = [self._initial(None) for _ in state]
        elif not sizes.known(steps > 0):
            state = [g.where(g.constant(steps) > 0, part, 0) for part in state]
        y = self._in_running_order([self._unpadded(y[:, n]) for n in range(self.directions)], axis=1)
        return [y, *(g.cast(self._unpadded(part), y.dtype) for part in state)]

    def _live(self, lengths: Tensor) -> Tensor:
        """Whether each step is within its sequence. Going backwards, the state waits until one is."""
        steps, batch, _ = self._x.shape
        checks.in_range(self._g, lengths, "a sequence's length", 0, steps)
        padded = (self._g.pad(lengths, [(0, -batch % _ROW_MULTIPLE)]) if self._unrolls else lengths)[:, None]
        within = self._g.iota((steps, *padded.shape), 0, lengths.dtype) < padded
        return self._in_running_order([within] * self.directions)[:, :, :batch]

    def _initial(self, given: Tensor | None) -> Tensor:
        shape = (self.directions, self._x.shape[1], self.size)
        if given is None:
            return self._g.broadcast(widened(self._g.constant(0, self._x.dtype)), (*shape[:2], self._units))
        state = fitted(self._g, given, shape)
        require(state.shape == shape, f"an initial state of shape {given.shape} does not fit")
        return widened(self.padded(state, 2))

    def _unpadded(self, x: Tensor) -> Tensor:
        return x if self._units == self.size else self._g.contiguous(x[..., : self.size])

    def _in_running_order(self, by_direction: Sequence[Tensor], axis: int = 0) -> Tensor:
        return stack(
            self._g, [x[::-1] if back else x for x, back in zip(by_direction, self._backwards)], axis
        )


def _unrolls(g: Graph, steps: Int, batch: Int) -> bool:
    """Unrolled steps fuse with their neighbours, but the passes have to see each one. Loops do not nest."""
    if not sizes.is_fixed(steps):
        return False
    return steps <= 1 or loops.is_in_a_step(g) or (steps <= limits.STEPS.most and sizes.is_fixed(batch))
