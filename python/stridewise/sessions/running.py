"""A model that is ready to run on one device: its steps, and the programs that they have so far."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stridewise.errors import Error, quoted
from stridewise.sessions import values
from stridewise.sessions.engine import Engine, rehearsal
from stridewise.sessions.functions import Functions
from stridewise.sessions.signature import Declared, Signature
from stridewise.sessions.stage import NeverCompiled, Stage
from stridewise.sessions.steps import Steps
from stridewise.sessions.values import Value
from stridewise.sessions.versions import NeedsData
from stridewise.support import dtypes

_log = logging.getLogger("stridewise")


@dataclass(frozen=True)
class Running:
    signature: Signature
    engine: Engine
    functions: Functions
    # Makes the steps for feeds that override these initializers. A saved session cannot.
    plan: Callable[[frozenset[str]], Steps] | None
    steps: dict[frozenset[str], Steps] = field(default_factory=dict)
    # Around each run.
    guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        """All the model's outputs."""
        inputs, overridable = self.signature.inputs, self.signature.overridable
        steps = self.steps_for(frozenset(feeds.keys() - inputs.keys()))
        with self.guard():
            return steps.run({(inputs.get(name) or overridable[name]).value: x for name, x in feeds.items()})

    def steps_for(self, overridden: frozenset[str]) -> Steps:
        if steps := self.steps.get(overridden):
            return steps
        if self.plan is None:
            raise NeverCompiled(f"no run had replaced just these initializers: {quoted(sorted(overridden))}")
        with self.engine.compiling:
            if overridden not in self.steps:
                # That for no overrides is the first, and stays.
                for old in list(self.steps)[1 : max(len(self.steps) + 1 - self.engine.cache_size, 1)]:
                    del self.steps[old]
                self.steps[overridden] = self.plan(overridden)
            return self.steps[overridden]

    def rehearse(self) -> None:
        """Compiles all that needs no data, if every input has sizes or ranges."""
        blanks = {name: _blank(each) for name, each in self.signature.inputs.items()}
        if any(each is None for each in blanks.values()):
            return
        try:
            with rehearsal():
                self.run(blanks)
        except NeedsData:
            _log.info("the data decides a shape, so the rest of the model is compiled when it is run")
        except Error as error:
            # Past the first stage, the cause may be a count that no real run has.
            first = self.steps[frozenset()].steps[0]
            if isinstance(first, Stage) and not first.versions and first.parts is None:
                raise
            _log.info("the rest of the model is compiled when it is run, because of %s", error)


def _blank(declared: Declared) -> Value:
    if declared.shape is None or not declared.type.startswith("tensor("):
        return None
    shape = [declared.ranges[n].usual if n in declared.ranges else x for n, x in enumerate(declared.shape)]
    known = tuple(size for size in shape if isinstance(size, int))
    return values.blank(known, declared.dtype or dtypes.I64) if len(known) == len(shape) else None
