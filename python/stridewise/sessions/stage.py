"""Nodes that are compiled together. A run takes whichever of their versions serves its inputs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from stridewise.errors import Error
from stridewise.sessions import values
from stridewise.sessions.engine import Engine, is_rehearsing
from stridewise.sessions.values import Value
from stridewise.sessions.versions import Inputs, Version
from stridewise.support import sizes
from stridewise.support.lru import LruCache
from stridewise.support.sizes import Refused

_REMEMBERED_CHOICES = 1024
_clock = itertools.count()


class Step(Protocol):
    @property
    def inputs(self) -> Sequence[str]: ...

    def run(self, known: Mapping[str, Value]) -> Mapping[str, Value] | None:
        """None from a stage that leaves the work to its `parts`."""


class Source(Protocol):
    """What compiles a stage. Its methods are called with the engine's lock held."""

    def restore(self, stage: "Stage") -> None:
        """Gives the stage what earlier processes have compiled, once."""

    def compile(self, stage: "Stage", inputs: Inputs) -> Version | None:
        """Gives the stage a version for the inputs, or else `parts`."""


class NeverCompiled(Error):
    """A saved session lacks the program for some inputs."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the saved session has no program for this run: {reason}. Before saving it, give it ranges "
            "that cover these inputs, or run it on some like them"
        )


class _Choice(NamedTuple):
    version: Version
    sizes: Mapping[str, int]


class _Kept:
    """It is replaced whole, so a run needs no lock to read it."""

    def __init__(self, versions: Sequence[Version]) -> None:
        self.versions = versions
        self.deciding = list(dict.fromkeys(name for version in versions for name in version.deciding))
        self.choices: LruCache[_Choice] = LruCache(_REMEMBERED_CHOICES)
        self.last_used: dict[Version, int] = {}


class Stage:
    def __init__(self, engine: Engine, inputs: Sequence[str], source: Source | None) -> None:
        """A saved session's has no source."""
        self._engine, self.inputs, self._source = engine, inputs, source
        self._kept = _Kept(())
        # The steps that take its place, once it has turned out not to be one program.
        self.parts: Sequence[Step] | None = None

    @property
    def versions(self) -> Sequence[Version]:
        """Newest first."""
        return self._kept.versions

    @versions.setter
    def versions(self, versions: Sequence[Version]) -> None:
        self._kept = _Kept(versions)

    def add(self, new: Version) -> None:
        """The versions that it replaces go, with their arenas, and then the least recently used."""
        used = self._kept.last_used.copy()
        others = [version for version in self.versions if not new.replaces(version)]
        recent = sorted(others, key=lambda each: -used.get(each, 0))[: self._engine.cache_size - 1]
        self.versions = [new, *(version for version in others if version in recent)]
        self._kept.last_used.update({version: used[version] for version in recent if version in used})

    def run(self, known: Mapping[str, Value]) -> dict[str, Value] | None:
        if self.parts is not None and not self.versions:
            return None
        return self.apply(Inputs({name: known[name] for name in self.inputs}))

    def apply(self, inputs: Inputs) -> dict[str, Value] | None:
        choice = self._found(inputs) or self._made(inputs)
        if choice is None:
            return None
        engine, version = self._engine, choice.version
        self._kept.last_used[version] = next(_clock)
        program = version.program
        if is_rehearsing() or not program.plan.outputs:
            point, outputs = sizes.Point(choice.sizes), program.plan.outputs.items()
            return version.results({n: values.blank(point(x.spec.shape), x.spec.dtype) for n, x in outputs})
        keys = {name: engine.keys.draw(draw) for name, draw in version.draws.items()}
        return version.results(engine.run(program, inputs.tensors | keys, choice.sizes))

    def _found(self, inputs: Inputs) -> _Choice | None:
        kept = self._kept
        key = self._engine.chip, inputs.key(kept.deciding)
        if choice := kept.choices.get(key):
            return choice
        for version in kept.versions:
            try:
                return kept.choices.put(key, _Choice(version, version.sizes_for(inputs, self._engine.chip)))
            except Refused:
                continue
        return None

    def _made(self, inputs: Inputs) -> _Choice | None:
        if self.parts is not None:
            return None
        if self._source is None:
            return self._converting(inputs)
        with self._engine.compiling:
            self._source.restore(self)
            choice = self._found(inputs)
            if choice or self.parts is not None or not (version := self._source.compile(self, inputs)):
                return choice
        # In a rehearsal, each dimension's usual size may be sound while they do not go together.
        return self._found(inputs) or _Choice(version, {dim.name: dim.usual for dim in version.dims})

    def _converting(self, inputs: Inputs) -> _Choice:
        """With nothing to compile from, the runtime may still copy the inputs into a version's layout."""
        reasons = []
        for version in self.versions:
            try:
                return _Choice(version, version.sizes_for(inputs, self._engine.chip, any_strides=True))
            except Refused as refusal:
                reasons.append(str(refusal))
        raise NeverCompiled(reasons[0] if reasons else "no run had come to this part of the model")
