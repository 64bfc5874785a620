"""Whole programs, cached by the contents of the ONNX models that they were compiled from."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from stridewise.codegen.compilation.fingerprint import compiler_fingerprint
from stridewise.errors import Error
from stridewise.runtime import file_format
from stridewise.runtime.bundle import Bundle
from stridewise.runtime.plan import Plan
from stridewise.support import cache, size_text, sizes

_KIND = "programs"


class CachedProgram:
    """The place in the cache for one model and one set of options."""

    def __init__(self, model: bytes, options: str) -> None:
        self._name = f"{cache.digest(compiler_fingerprint(), options, model)}.swx"

    @staticmethod
    def of(model: bytes, options: dict[str, Any]) -> "CachedProgram | None":
        """`model` holds each weight or its digest. None unless the options can be compared as text."""
        try:
            return CachedProgram(model, json.dumps(options, default=_spell_size))
        except (TypeError, ValueError):
            return None

    def read(self) -> list[Plan] | None:
        path = cache.entry(_KIND, self._name)
        with contextlib.suppress(Error):
            bundle = file_format.read(path)
            cache.mark_used(path)
            return [member.plan for member in bundle.members]
        return None

    def write(self, plans: Sequence[Plan]) -> None:
        if plans[0].constants.nbytes <= cache.most_bytes(_KIND) // 2:
            cache.store(_KIND, self._name, file_format.to_pieces(Bundle.of(*plans)))
            cache.trim(_KIND)


def _spell_size(size: Any) -> dict[str, Any]:
    """Its text alone has only the names of its dimensions."""
    if not isinstance(size, sizes.Size):
        raise TypeError
    return {"size": str(size), "dims": {dim.name: size_text.spell_range(dim) for dim in sizes.dims_of(size)}}
