"""The nodes that the host directs: it reads a count or a condition back, and picks what to run next."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stridewise.errors import Error
from stridewise.sessions import counting, loops, values
from stridewise.sessions.engine import is_rehearsing
from stridewise.sessions.functions import Functions
from stridewise.sessions.steps import Node
from stridewise.sessions.suppression import non_max_suppression
from stridewise.sessions.values import Value
from stridewise.sessions.versions import NeedsData

# Each takes `Functions`, the node's attributes and its inputs.
COUNTING: dict[str, Callable[..., Sequence[Value]]] = {
    "Compress": counting.compress,
    "NonMaxSuppression": non_max_suppression,
    "NonZero": counting.nonzero,
    "Range": counting.range_,
    "Unique": counting.unique,
}


class DirectedStep:
    def __init__(self, node: Node, run: Functions) -> None:
        self.node, self.inputs, self._run = node, node.reads, run
        self._action = _count if node.op_type in COUNTING else _CONTROL[node.op_type]

    def run(self, known: Mapping[str, Value]) -> dict[str, Value]:
        node = self.node
        inputs = [known[name] if name else None for name in node.input]
        try:
            results = self._action(node, self._run, inputs, known)
        except Error as error:
            if str(error).startswith('node "'):
                raise
            raise node.refusal(error) from None
        if any(node.output[len(results) :]):
            raise node.refusal(f"it has {len(node.output)} outputs, but gives only {len(results)}")
        return {name: result for name, result in zip(node.output, results) if name}


def _count(node: Node, run: Functions, inputs: list[Value], known: Mapping[str, Value]) -> Sequence[Value]:
    operands = [x if x is None else values.as_tensor(x, "each input") for x in inputs]
    if node.check_types:
        node.check_types(*(None if x is None else x.dtype for x in operands))
    return COUNTING[node.op_type](run, node.attributes, *operands)


def _branch(node: Node, run: Functions, inputs: list[Value], known: Mapping[str, Value]) -> list[Value]:
    if len(inputs) != 1:
        raise Error("it must have one input")
    taken, other = node.bodies["then_branch"], node.bodies["else_branch"]
    if not values.condition(inputs[0], '"cond"'):
        taken, other = other, taken
    if is_rehearsing():
        # A branch that is never taken may hold anything.
        with contextlib.suppress(Error, NeedsData):
            results = other.run([], known)
            with contextlib.suppress(Error, NeedsData):
                return taken.run([], known)
            return results
    return taken.run([], known)


_CONTROL: dict[str, Callable[..., Any]] = {
    "If": _branch,
    "Loop": loops.loop,
    "Scan": loops.scan,
    "SequenceMap": loops.sequence_map,
}
