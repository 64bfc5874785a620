"""Keeps what a session compiles in the disk cache, so that a restart imports and compiles nothing.

A stage has one small entry, which names its plans, code and weights. Those are entries of their own, named
by their contents, so each is written once however many programs use it.
"""

import contextlib
import json
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.dialects.weight_files import digest_of
from stridewise.errors import Error
from stridewise.runtime import file_header
from stridewise.runtime.executable import Executable
from stridewise.runtime.file_header import Json
from stridewise.runtime.host_arrays import aligned_bytes
from stridewise.runtime.shared_constant import SharedConstant
from stridewise.sessions import version_format
from stridewise.sessions.compiling.symbols import Example
from stridewise.sessions.compiling.weights import Weights
from stridewise.sessions.versions import Version
from stridewise.support import cache

_KIND = "sessions"


class Record(NamedTuple):
    examples: Sequence[Example]
    versions: Sequence[Version]
    # If the stage is not one program: the fields of `Blocked`, with positions for its nodes.
    cut: tuple[int, bool, int | None] | None = None


class ProgramStore:
    """Programs, and the small entries that name them."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def read(self, key: str) -> bytes | None:
        return cache.read(_KIND, key)

    def write(self, key: str, content: bytes) -> None:
        cache.write(_KIND, key, content)
        cache.trim(_KIND)

    def has_room_for(self, programs: Iterable[Executable]) -> bool:
        constants = {constant for program in programs for constant in program.shared.values()}
        return sum(constant.image.nbytes for constant in constants) <= cache.most_bytes(_KIND) // 2

    def put(self, program: Executable) -> Json:
        plans = [(json.dumps(file_header.encode(plan)).encode(), plan.code_object) for plan in program.plans]
        shared = [(at, _put(self._weights.digest(x), x.image.data)) for at, x in program.shared.items()]
        named = [[_put(_name(part), memoryview(part)) for part in parts] for parts in plans]
        return {"plans": named, "shared": shared}

    def get(self, entry: Json) -> Executable | None:
        """None if any of its parts has been trimmed away or damaged."""
        nothing = np.zeros(0, np.uint8)
        parts = ([_checked(name).tobytes() for name in names] for names in entry["plans"])
        with contextlib.suppress(OSError, Error):
            plans = [file_header.decode(json.loads(header), code, nothing, b"") for header, code in parts]
            return Executable(plans, {position: self._constant(name) for position, name in entry["shared"]})
        return None

    def _constant(self, name: str) -> SharedConstant:
        constant = self._weights.find(name) or self._weights.hold(_get(name))
        if self._weights.digest(constant) != name:
            raise _damaged(name)
        return constant


class Store:
    def __init__(self, key: str | None, weights: Weights, folder: str | None) -> None:
        """The key covers the model and the options. Without one, nothing is kept."""
        self._key, self._programs, self._folder = key, ProgramStore(weights), folder
        self._entries: weakref.WeakKeyDictionary[Version, Json] = weakref.WeakKeyDictionary()

    def read(self, stage: str) -> Record | None:
        with cache.moved_to(self._folder):
            return self._read(stage)

    def write(self, stage: str, record: Record) -> None:
        with cache.moved_to(self._folder):
            self._write(stage, record)

    def _read(self, stage: str) -> Record | None:
        content = self._key and self._programs.read(cache.digest(self._key, stage))
        if not content:
            return None
        record, versions = json.loads(content), []
        for entry in record["versions"]:
            if program := self._programs.get(entry):
                versions.append(version := version_format.decode(entry, program))
                self._entries[version] = entry
        return Record(record["examples"], versions, record["cut"])

    def _write(self, stage: str, record: Record) -> None:
        if self._key is None:
            return
        if not self._programs.has_room_for(version.program for version in record.versions):
            record = record._replace(versions=[])
        entries = [self._entries.get(each) or self._stored(each) for each in record.versions]
        content = json.dumps({"examples": record.examples, "versions": entries, "cut": record.cut})
        self._programs.write(cache.digest(self._key, stage), content.encode())

    def _stored(self, version: Version) -> Json:
        entry = self._entries[version] = version_format.encode(version) | self._programs.put(version.program)
        return entry


def _name(content: bytes | np.ndarray) -> str:
    return cache.digest(digest_of(content))


def _put(name: str, content: memoryview) -> str:
    path = cache.entry(_KIND, name)
    if os.path.exists(path):  # noqa: PTH110  (a path's own method raises where it may not look)
        cache.mark_used(path)
    else:
        cache.store(_KIND, name, [content])
    return name


def _get(name: str) -> np.ndarray:
    path = cache.entry(_KIND, name)
    with path.open("rb") as file:
        content = aligned_bytes(os.fstat(file.fileno()).st_size)
        file.readinto(content.data)
    cache.mark_used(path)
    return content


def _checked(name: str) -> np.ndarray:
    if _name(content := _get(name)) != name:
        raise _damaged(name)
    return content


def _damaged(name: str) -> Error:
    """Removes the entry, so that it is written again."""
    cache.entry(_KIND, name).unlink(missing_ok=True)
    return Error("an entry of the cache is damaged")
