"""Finds how many steps a Loop takes where its condition compares a counter with a changing size.

That is how TensorFlow exports every loop, and PyTorch one with `while` or `break`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stridewise.dialects.building import checks, loops
from stridewise.dialects.building.assumptions import assume, on_trial
from stridewise.dialects.building.tensor import Tensor
from stridewise.errors import Error
from stridewise.frontends.graph import Graph, input_dims
from stridewise.frontends.onnx.constants import Constants
from stridewise.frontends.onnx.operators import changing_steps
from stridewise.frontends.onnx.values import Value
from stridewise.support import dtypes, limits, sizes
from stridewise.support.graphs import reachable
from stridewise.support.sizes import Int

# Imports a step from its number and the carried values. It gives the body's outputs at some positions.
Body = Callable[[Tensor, list[Value], Sequence[int]], list[Value]]
_SAME_NUMBER = ("reshape", "broadcast", "contiguous")
# For a comparison of a with b: the sign of b - a where it holds, and how far from zero that must be.
_COMPARISONS = {"less": (1, 1), "less_equal": (1, 0), "greater": (-1, 1), "greater_equal": (-1, 0)}
# Each type holds every integer up to this.
_EXACT = {dtypes.F32: 1 << 24, dtypes.F64: 1 << 53, dtypes.I32: (1 << 31) - 1, dtypes.I64: (1 << 63) - 1}
_DEEPEST = 10


class Counter(NamedTuple):
    """A carried integer that changes by a constant."""

    initial: Tensor
    first: Int
    slope: int

    def in_each_step(self, g: Graph, steps: Int) -> Tensor:
        numbers = g.iota((steps, *self.initial.shape), 0, self.initial.dtype)
        return numbers if (self.first, self.slope) == (0, 1) else numbers * self.slope + self.initial

    def after(self, g: Graph, steps: Int) -> Tensor:
        return self.initial + g.cast(g.constant(steps * self.slope), self.initial.dtype)


class TripCount(NamedTuple):
    steps: Int
    # Otherwise the condition may end the loop sooner.
    is_exact: bool
    # By their positions among the carried values.
    counters: Mapping[int, Counter]


class _Line(NamedTuple):
    """An integer that is `first + slope * n` in step n."""

    first: Int
    slope: int = 0


def changing_trip_count(
    g: Graph, most: Int | None, starts: Tensor, initial: Sequence[Value], body: Body, constants: Constants
) -> TripCount | None:
    """None unless a changing size bounds the loop. `most` is the node's own trip count."""
    trial = _Trial(g, constants)
    if (dims := sizes.dims_of(most) or input_dims(g)) and not loops.is_in_a_step(g):
        trial.run(dims[0], initial, body)
    # The step in which a margin turns negative is the last.
    ends = [each.first // -each.slope + 2 for each in trial.margins if each and each.slope < 0]
    if sizes.is_fixed(ends) and sizes.is_fixed(most):
        return None
    is_exact = all(each and (each.slope < 0 or sizes.known(each.first >= 0)) for each in trial.margins)
    begins = None
    if not constants.depends_on_data(starts):
        with contextlib.suppress(sizes.Undecided):
            begins = constants.required_sizes(starts, "cond").item() + 0
    taken, allowed = 1 if begins is None else begins, [] if most is None else [sizes.maximum(most, 0)]
    plain, once_begun = (
        functools.reduce(sizes.minimum, [*(sizes.maximum(end, least) for end in ends), *allowed])
        for least in (0, 1)
    )
    # Usually the first condition is the same comparison, and then the plain expression serves.
    steps = plain if taken == sizes.minimum(plain, 1) else taken * once_begun
    return TripCount(steps, is_exact and begins is not None, trial.counters)


class _Trial:
    """Imports a step that nothing reads, to see how its condition follows from its number."""

    def __init__(self, g: Graph, constants: Constants) -> None:
        self._g, self._constants = g, constants
        # For each term of the condition, what must not be negative for it to hold, if that is known.
        self.margins: list[_Line | None] = [None]
        self.counters: dict[int, Counter] = {}

    def run(self, dim: sizes.Dim, initial: Sequence[Value], body: Body) -> None:
        """Its loop needs a length that changes, or the states would pass for constants."""
        g, tensors = self._g, {n: x for n, x in enumerate(initial) if isinstance(x, Tensor)}
        firsts = {n: first for n, x in tensors.items() if (first := self._number(x)) is not None}

        def step(carried: list[Value], rows: list[Tensor]) -> tuple[list[Value], list[Value]]:
            condition, *following = body(rows[0], carried, [0, *(1 + n for n in firsts)])
            lines: dict[Value, _Line] = {rows[0]: _Line(0, 1)}
            for (n, first), value in zip(firsts.items(), following):
                # With a slope of 1 for this value alone, the slope counts how often it is a term.
                change = self._line(value, {carried[n]: _Line(0, 1)})
                kind = tensors[n].dtype, tensors[n].shape
                is_alike = isinstance(value, Tensor) and (value.dtype, value.shape) == kind
                if is_alike and change and change.slope == 1 and sizes.is_fixed(change.first):
                    lines[carried[n]] = _Line(first, change.first)
                    self.counters[n] = Counter(tensors[n], first, change.first)
            if isinstance(condition, Tensor) and condition.dtype == dtypes.BOOL and _is_single(condition):
                self.margins = [self._margin(term, lines) for term in _terms(condition)]
            return carried, []

        try:
            with on_trial(g, may_assume=True), checks.only_if(g, False):
                changing_steps.repeat(g, dim, step, initial, [g.iota((dim,))])
        except Error:
            self.margins, self.counters = [None], {}

    def _margin(self, term: Tensor, lines: Mapping[Value, _Line]) -> _Line | None:
        if (known := self._constants.cheap_value(term)) is not None:
            return _Line(0) if known.all() else None
        if (op := term.producer) is None or op.name not in _COMPARISONS:
            return None
        (sign, gap), (a, b) = _COMPARISONS[op.name], (self._compared(x, lines) for x in op.operands)
        return a and b and _Line(sign * (b.first - a.first) - gap, sign * (b.slope - a.slope))

    def _compared(self, x: Tensor, lines: Mapping[Value, _Line]) -> _Line | None:
        """tf2onnx compares integers as floats."""
        op, known = x.producer, self._constants.cheap_value(x)
        if x.dtype not in (dtypes.F32, dtypes.F64):
            line = self._line(x, lines)
        elif known is not None:
            line = _Line(int(known.item())) if known.item().is_integer() else None
        else:
            line = self._line(op.operands[0], lines) if op and op.name == "cast" else None
        if line and (line.slope or dtypes.is_float(x.dtype)):
            reach = abs(line.first) + abs(line.slope) * limits.ROLLED_STEPS.most
            assume(self._g, reach <= _EXACT[x.dtype], "the loop's condition would not be computed exactly")
        return line

    def _line(self, x: Value, lines: Mapping[Value, _Line], depth: int = 0) -> _Line | None:
        if x in lines or not isinstance(x, Tensor):
            return lines.get(x)
        if (number := self._number(x)) is not None:
            return _Line(number)
        if not _counts(x) or (op := x.producer) is None or depth > _DEEPEST:
            return None
        if op.name in ("cast", *_SAME_NUMBER):
            return self._line(op.operands[0], lines, depth + 1)
        if op.name not in ("add", "subtract"):
            return None
        a, b = (self._line(operand, lines, depth + 1) for operand in op.operands)
        sign = 1 if op.name == "add" else -1
        return a and b and _Line(a.first + sign * b.first, a.slope + sign * b.slope)

    def _number(self, x: Tensor) -> Int | None:
        known = self._constants.cheap_sizes(x) if _counts(x) else None
        return None if known is None else known.item()


def _terms(condition: Tensor) -> list[Tensor]:
    def parts(term: Tensor) -> Sequence[Tensor]:
        op = term.producer
        return op.operands if op and op.name in ("bitwise_and", *_SAME_NUMBER) else ()

    return [term for term in reachable([condition], parts) if not parts(term)]


def _counts(x: Tensor) -> bool:
    """A narrower integer could wrap round within the steps that a run may take."""
    return x.dtype in (dtypes.I32, dtypes.I64) and _is_single(x)


def _is_single(x: Tensor) -> bool:
    return all(size == 1 for size in x.shape)
