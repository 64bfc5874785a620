"""Which axes of a model's values can change, as the model declares them or the step that makes them shows.

All of it is advice. A stage that is told too little compiles once more, and never computes anything wrong.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stridewise.frontends.dimensions import is_placeholder
from stridewise.runtime.plan import Output
from stridewise.sessions.signature import Declared
from stridewise.support import sizes
from stridewise.support.sizes import UNBOUNDED, Dim, Point, Size

# What a program is tuned for, unless the count that it is compiled at is larger.
_USUAL_COUNT = 64


class Axis(NamedTuple):
    """One that can change. Those of one label are taken for equal until they are seen to differ."""

    label: str
    least: int = 1
    greatest: int = UNBOUNDED
    usual: int = 0
    multiple_of: int = 1
    # It stays fixed until some size of the model's inputs has changed.
    waits: bool = False


Axes = list[Axis | None]
# From the rank of a value.
Rule = Callable[[int], Axes]


def count(label: str) -> Axis:
    return Axis(label, least=0, usual=_USUAL_COUNT)


class Origins:
    def __init__(self, inputs: Sequence[Declared]) -> None:
        self.inputs_have_changed = False
        self._rules: dict[str, Rule] = {each.value: _declared(each) for each in inputs}
        self._computed: dict[str, Axes] = {}

    def of(self, name: str, rank: int) -> Axes:
        sequence, _, _ = name.rpartition(" (item ")
        if name not in self._computed and sequence in self._rules:
            return [
                axis and axis._replace(label=f"{name} {n}") for n, axis in enumerate(self.of(sequence, rank))
            ]
        axes = self._rules[name](rank) if name in self._rules and rank > 0 else self._computed.get(name, [])
        return list(axes) if len(axes) == rank else [None] * max(rank, 0)

    def is_computed(self, name: str) -> bool:
        return name in self._computed

    def learn(self, outputs: Mapping[str, Output]) -> None:
        """From a stage's program."""
        labels: dict[Size, str] = {}
        for name, output in outputs.items():
            axes = self.of(name, len(output.spec.shape))
            for n, size in enumerate(output.spec.shape):
                if isinstance(size, Size):
                    label = labels.setdefault(size, size.name if isinstance(size, Dim) else f"{name} {n}")
                    axes[n] = _computed(label, size)
            self._computed[name] = axes

    def follows(self, name: str, *sources: str) -> None:
        """The value is one of the sources."""

        def rule(rank: int) -> Axes:
            columns = zip(*(self.of(source, rank) for source in sources))
            return [next(filter(None, column), None) for column in columns]

        self._set(name, rule)

    def with_axis(self, name: str, source: str, position: int, axis: Axis, *, replaces: bool) -> None:
        """The value has the source's axes, and `axis` among them."""

        def rule(rank: int) -> Axes:
            axes, at = self.of(source, rank if replaces else rank - 1), position % rank
            return [*axes[:at], axis, *axes[at + replaces :]]

        self._set(name, rule)

    def without_axis(self, name: str, source: str, position: int) -> None:
        def rule(rank: int) -> Axes:
            return [axis for n, axis in enumerate(self.of(source, rank + 1)) if n != position % (rank + 1)]

        self._set(name, rule)

    def _set(self, name: str, rule: Rule) -> None:
        if name:
            self._rules[name] = rule


def _declared(declared: Declared) -> Rule:
    def axis(n: int, size: int | str | None) -> Axis | None:
        if (dim := declared.ranges.get(n)) is not None:
            return Axis(dim.name, dim.least, dim.greatest, dim.usual, dim.multiple_of)
        if isinstance(size, int):
            return None
        return Axis(f"{declared.name} {n}" if size is None or is_placeholder(size) else size, waits=True)

    return lambda rank: [axis(n, size) for n, size in enumerate(declared.shape or [None] * rank)]


def _computed(label: str, size: Size) -> Axis:
    low, high = sizes.bounds(size)
    # A bound that is not positive may only be loose.
    emptiest = Point({dim.name: dim.least and dim.usual for dim in sizes.dims_of(size)})(size)
    least = max(low, 1) if emptiest > 0 else 0
    return Axis(label, least, min(high, UNBOUNDED), sizes.usual(size), sizes.divisor(size))
