"""Loops whose number of steps changes with the sizes. Their body is imported once."""

from collections.abc import Callable, Sequence

from stridewise.dialects.building import loops
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.errors import Error, NeedsSession
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.values import Head, TensorSequence, Value
from stridewise.support import sizes
from stridewise.support.sizes import Int

# From the carried values and a row of each scanned tensor: the next carried values, and what to collect.
Step = Callable[[list[Value], list[Tensor]], tuple[Sequence[Value], Sequence[Value]]]


def repeat(
    g: Graph, steps: Int, step: Step, initial: Sequence[Value], scanned: Sequence[Tensor]
) -> tuple[list[Value], list[Tensor]]:
    """As `loops.repeat`, but it also carries sequences, to which a step may only append."""
    dims = sizes.dims_of(steps)
    # What stands for each carried value that is no tensor, and how many tensors a step appends to it.
    others = {n: _unread(x, dims) for n, x in enumerate(initial) if not isinstance(x, Tensor)}
    counts: dict[int, int] = {}

    def on_tensors(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = iter(states)
        updated, collected = step([others.get(n) or next(given) for n in range(len(initial))], rows)
        require(len(updated) == len(initial), f"its body must give {len(initial)} carried values")
        appended = {n: _appended(others[n], updated[n]) for n in others}
        counts.update({n: len(items) for n, items in appended.items()})
        following = [x for n, x in enumerate(updated) if n not in others]
        return _tensors(following), [*(x for items in appended.values() for x in items), *_tensors(collected)]

    try:
        states = [x for x in initial if isinstance(x, Tensor)]
        last, stacks = map(iter, loops.repeat(g, steps, on_tensors, states, scanned))
        final = [
            _extended(g, x, [next(stacks) for _ in range(counts[n])]) if n in others else next(last)
            for n, x in enumerate(initial)
        ]
    except Error as cause:
        if _says_what_would_help(cause):
            raise
        # Unrolled, a step knows its number, and may change the shapes of what it carries.
        raise sizes.Undecided(f"{cause}; so the number of steps", dims) from None
    return final, list(stacks)


def _says_what_would_help(error: BaseException | None) -> bool:
    is_advice = isinstance(error, sizes.Undecided | NeedsSession)
    return is_advice or (error is not None and _says_what_would_help(error.__context__))


def _unread(value: Value, dims: Sequence[sizes.Dim]) -> Value:
    return TensorSequence(value.dtype, head=Head(dims)) if isinstance(value, TensorSequence) else value


def _appended(before: Value, after: Value) -> Sequence[Tensor]:
    if isinstance(before, TensorSequence) and isinstance(after, TensorSequence) and after.head is before.head:
        return after.tail
    require(before == after, "a step replaces a sequence or an optional")
    return ()


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [x for x in values if isinstance(x, Tensor)]
    require(len(tensors) == len(values), "a step gives a sequence or an optional where a tensor is wanted")
    return tensors


def _extended(g: Graph, sequence: Value, stacks: Sequence[Tensor]) -> Value:
    if not stacks or not isinstance(sequence, TensorSequence):
        return sequence
    require(len({(x.dtype, x.shape) for x in stacks}) == 1, "a step appends tensors of several shapes")
    steps, *shape = stacks[0].shape
    rows = g.reshape(g.concat([x[:, None] for x in stacks], 1), (steps * len(stacks), *shape))
    if sequence.head or sequence.tail:
        rows = sequence.stacked(g, rows)
    return TensorSequence.of_rows(rows)
