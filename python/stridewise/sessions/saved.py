"""A session in a .swx file, which docs/file-format.md describes. Opening one needs no compiler."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.errors import Error, quoted
from stridewise.runtime import file_format
from stridewise.runtime.bundle import Bundle, require_no_generator
from stridewise.runtime.host_arrays import aligned_bytes
from stridewise.sessions import signature_format, step_format
from stridewise.sessions.engine import Engine
from stridewise.sessions.functions import Functions
from stridewise.sessions.ort.providers import Settings
from stridewise.sessions.running import Running
from stridewise.sessions.step_format import names, text_or_none
from stridewise.sessions.version_format import items

# What the JSON of a file that was made to look sound can cause.
_MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


def is_saved(source: Any) -> bool:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[: len(file_format.MAGIC)]) == file_format.MAGIC
    with contextlib.suppress(OSError, TypeError, ValueError):
        if (path := Path(source)).suffix.lower() == ".swx":
            return True
        # A pipe can be read only once.
        if path.is_file():
            with path.open("rb") as file:
                return is_saved(file.read(len(file_format.MAGIC)))
    return False


def bundle_of(running: Running) -> Bundle:
    if running.plan and not _written(running).members:
        running.rehearse()
    bundle = _written(running)
    if not bundle.members:
        raise Error(
            "the session has compiled nothing yet; run it first, or give each of its inputs' axes a size "
            "or a range with `dims` or `shapes`"
        )
    return step_format.with_cubins(bundle)


def _written(running: Running) -> Bundle:
    writer = step_format.Writer()
    with running.engine.compiling:
        session = {
            **signature_format.encode(running.signature),
            "targets": list(running.engine.chips),
            "precision": running.engine.precision,
            "graphs": [{"overridden": sorted(fed), **writer.steps(x)} for fed, x in running.steps.items()],
            "helpers": {key: writer.stage(stage) for key, stage in running.functions.stages.copy().items()},
        }
    return Bundle(writer.members, session)


class SavedModel:
    def __init__(self, source: Any, keywords: Mapping[str, Any]) -> None:
        """The source is a path or bytes, of a session or of one program."""
        for keyword, value in keywords.items():
            if not (value is None or (isinstance(value, Mapping | list | tuple) and not value)):
                raise _already_compiled(f"`{keyword}`")
        self.files: list[Path] = []
        if isinstance(source, str | os.PathLike):
            self._label, self._bundle = f'"{source}"', file_format.read(source)
        else:
            self._label = "the saved session"
            content = aligned_bytes(len(source))
            content[:] = np.frombuffer(source, np.uint8)
            self._bundle = file_format.from_bytes(content.data.toreadonly(), self._label)
        require_no_generator(self._bundle, self._label)
        with self.blaming_the_file():
            self._session = self._bundle.session
            if self._session is None:
                self._session = _of_one_program(self._bundle)
            self.signature = signature_format.decode(self._session)
            self._chips = names(self._session["targets"])
            self._precision = text_or_none(self._session["precision"])
            if not self._chips:
                raise ValueError("it has no target")

    def default_chip(self, device: str | None) -> str:
        return self._chips[0]

    def start(self, settings: Settings, cache_size: int) -> Running:
        if settings.tune or settings.precision not in (None, self._precision):
            raise _already_compiled("`tune`" if settings.tune else f'precision "{settings.precision}"')
        chips = [name.strip() for name in settings.target.split(",")] if settings.target else self._chips
        if absent := [chip for chip in chips if chip not in self._chips]:
            raise Error(
                f'{self._label} has no kernels for "{absent[0]}"; its targets are {quoted(self._chips)}'
            )
        engine = Engine(chips, settings.device, cache_size, self._precision)
        running = Running(self.signature, engine, Functions(engine), None, guard=self.blaming_the_file)
        with self.blaming_the_file():
            reader = step_format.Reader(self._bundle.members, running.functions)
            for graph in self._session["graphs"]:
                steps = running.steps[frozenset(names(graph["overridden"]))] = reader.steps(graph)
                if len(steps.outputs) != len(self.signature.outputs):
                    raise ValueError("a graph has other outputs than the model")
            running.functions.stages.update(
                {key: reader.stage(x) for key, x in items(self._session["helpers"])}
            )
        return running

    @contextlib.contextmanager
    def blaming_the_file(self) -> Iterator[None]:
        """Whether its steps fit together shows only when they run."""
        try:
            yield
        except _MALFORMED as error:
            reason = f"its session is invalid ({type(error).__name__}: {error})"
            raise Error(f"{self._label} is damaged: {reason}; copy or save it again") from error


def _of_one_program(bundle: Bundle) -> dict[str, Any]:
    plan = bundle.members[0].plan
    return {
        **signature_format.encode(signature_format.of_plan(plan)),
        "targets": [member.plan.target for member in bundle.members],
        "precision": None,
        "graphs": [{"overridden": [], **step_format.of_plan(plan, len(bundle.members))}],
        "helpers": {},
    }


def _already_compiled(what: str) -> Error:
    return Error(f"a .swx file is already compiled, so it cannot take {what}; give that when you compile it")
