"""A graph as the host runs it: stages, and between them the nodes that it directs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stridewise.errors import Error
from stridewise.sessions.stage import NeverCompiled, Stage, Step
from stridewise.sessions.values import Value


@dataclass(frozen=True)
class Steps:
    steps: Sequence[Step]
    outputs: Sequence[str]

    def run(self, given: Mapping[str, Value]) -> list[Value]:
        known = dict(given)
        pending = list(reversed(self.steps))
        while pending:
            step = pending.pop()
            if (results := step.run(known)) is None:
                assert isinstance(step, Stage) and step.parts is not None
                pending += reversed(step.parts)
            else:
                known.update(results)
        return [known[name] for name in self.outputs]


@dataclass
class Body:
    """A branch, or the body of a loop. Its steps are planned when it is first entered."""

    name: str
    inputs: Sequence[str]
    # For each input, whether it is declared with any axis.
    has_axes: Sequence[bool]
    steps: Steps | None = None
    plan: Callable[[], Steps] | None = None

    def run(self, inputs: Sequence[Value], known: Mapping[str, Value]) -> list[Value]:
        if len(inputs) != len(self.inputs):
            raise Error(f'graph "{self.name}" has {len(self.inputs)} inputs, but is given {len(inputs)}')
        if self.steps is None:
            if self.plan is None:
                raise NeverCompiled(f'no run had entered graph "{self.name}"')
            self.steps = self.plan()
        return self.steps.run({**known, **dict(zip(self.inputs, inputs))})


@dataclass(frozen=True)
class Node:
    """One that the host directs. An empty name is one that is left out."""

    label: str
    op_type: str
    input: Sequence[str]
    output: Sequence[str]
    # The values that must be computed before it, those that its bodies read included.
    reads: Sequence[str]
    # Those that are integers, or lists of them.
    attributes: Mapping[str, int | Sequence[int]]
    bodies: Mapping[str, Body]
    # For a loop: what gives its results if it takes no step, since only the importer knows their types.
    idle: Stage | None = None
    # Refuses inputs of types that the operator does not take. In a saved session, they have been checked.
    check_types: Callable[..., None] | None = None

    def refusal(self, reason: object) -> Error:
        return Error(f'node "{self.label}" ({self.op_type}): {reason}')


# The name of the trip count, which is zero, in a Loop's idle stage.
NO_STEPS = "(no steps)"
