"""What passes between nodes. Sequences and optionals exist only while importing: they hold tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.dialects.building.builder import Builder
from stridewise.dialects.building.tensor import Tensor
from stridewise.support.sizes import Dim, Int, Undecided, dims_of


@dataclass(frozen=True, eq=False)
class Head:
    """The first tensors of a sequence, where their number changes with some dimensions."""

    dims: Sequence[Dim]
    # They are its rows. The step of a loop that carries the sequence cannot read them.
    rows: Tensor | None = None


@dataclass(frozen=True)
class TensorSequence:
    dtype: np.dtype
    tail: tuple[Tensor, ...] = ()
    head: Head | None = None

    @staticmethod
    def of_rows(rows: Tensor) -> "TensorSequence":
        return TensorSequence(rows.dtype, head=Head(dims_of(rows.shape[0]), rows))

    @property
    def items(self) -> tuple[Tensor, ...]:
        if self.head:
            raise Undecided("the length of the sequence", self.head.dims)
        return self.tail

    @property
    def length(self) -> Int:
        rows = self.head.rows if self.head else None
        return len(self.items) if rows is None else rows.shape[0] + len(self.tail)

    def stacked(self, g: Builder, *more: Tensor) -> Tensor:
        """Its tensors as the rows of one, and then the rows of `more`."""
        rows = self.head.rows if self.head else None
        parts = [x[None] for x in self.items] if rows is None else [rows, *(x[None] for x in self.tail)]
        parts += more
        if len({(x.dtype, x.shape[1:]) for x in parts}) > 1:
            raise Undecided("the length of a sequence of unlike tensors", dims_of([x.shape for x in parts]))
        return g.concat(parts)


@dataclass(frozen=True)
class EmptyOptional:
    """An optional that has an element is simply that element."""


Value = Tensor | TensorSequence | EmptyOptional


def kind_of(value: Value) -> str:
    if isinstance(value, Tensor):
        return "a tensor"
    return "a sequence" if isinstance(value, TensorSequence) else "an empty optional"


def tensors_in(value: Value | None) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, TensorSequence):
        yield from [value.head.rows] if value.head and value.head.rows is not None else []
        yield from value.tail


def if_tensor(function: Callable[[Tensor], Tensor], value: Value) -> Value:
    return function(value) if isinstance(value, Tensor) else value
