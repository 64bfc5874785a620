"""A version of a stage as JSON, without its program. Decoding raises KeyError, TypeError or ValueError."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stridewise.runtime.executable import Executable
from stridewise.runtime.file_header import Json, count, typed
from stridewise.sessions import values
from stridewise.sessions.random_keys import Draw
from stridewise.sessions.values import Kind, SequenceType
from stridewise.sessions.versions import Elements, Version
from stridewise.support import dtypes, size_text
from stridewise.support.sizes import Dim


def encode(version: Version) -> Json:
    return {
        "kinds": _encode_kinds(version.kinds),
        "dims": list(map(encode_dim, version.dims)),
        "deciding": {
            name: x.hex() if isinstance(x, bytes) else [n if isinstance(n, int) else str(n) for n in x]
            for name, x in version.deciding.items()
        },
        "outputs": _encode_kinds(version.outputs),
        "folded": {
            name: {"dtype": dtypes.NAMES[x.dtype], "shape": x.shape, "bytes": x.tobytes().hex()}
            for name, x in version.folded.items()
        },
        "draws": {name: draw._asdict() for name, draw in version.draws.items()},
    }


def decode(entry: Json, program: Executable) -> Version:
    dims = {dim.name: dim for dim in map(decode_dim, entry["dims"])}
    version = Version(
        {name: _kind(each) for name, each in items(entry["kinds"])},
        tuple(dims.values()),
        {name: _elements(each, dims) for name, each in items(entry["deciding"])},
        {name: _kind(each) for name, each in items(entry["outputs"])},
        {name: _array(each) for name, each in items(entry["folded"])},
        {name: _draw(each) for name, each in items(entry["draws"])},
        program,
    )
    for plan in program.plans:
        fits = _are(plan.inputs.keys() - version.draws, version.kinds) and _are(
            set(plan.outputs), version.outputs
        )
        if not (fits and set(plan.dims) <= set(version.dims)):
            raise ValueError("a stage does not fit its program")
    return version


def encode_dim(dim: Dim) -> Json:
    return {"name": dim.name, "range": size_text.spell_range(dim)}


def decode_dim(entry: Json) -> Dim:
    return size_text.parse_range(typed(entry["name"], str), typed(entry["range"], str))


def items(entry: Any) -> list[tuple[str, Any]]:
    return list(typed(entry, dict).items())


def _are(tensors: set[str], kinds: Mapping[str, Kind]) -> bool:
    named = {name for name, kind in kinds.items() if kind == values.TENSOR}
    for name, kind in kinds.items():
        if isinstance(kind, SequenceType):
            named.update(values.item_name(name, n) for n in range(min(kind.length, len(tensors) + 1)))
    return named == tensors


def _encode_kinds(kinds: Mapping[str, Kind]) -> Json:
    return {
        name: {"dtype": dtypes.NAMES[kind.dtype], "length": kind.length}
        if isinstance(kind, SequenceType)
        else kind
        for name, kind in kinds.items()
    }


def _kind(entry: Any) -> Kind:
    if entry in (None, values.TENSOR):
        return entry
    return SequenceType(dtypes.BY_NAME[entry["dtype"]], count(entry["length"]))


def _elements(entry: Any, dims: Mapping[str, Dim]) -> Elements:
    if isinstance(entry, str):
        return bytes.fromhex(entry)
    return tuple(size_text.parse_size(x, dims) if isinstance(x, str) else typed(x, int) for x in entry)


def _array(entry: Json) -> np.ndarray:
    flat = np.frombuffer(bytes.fromhex(entry["bytes"]), dtypes.BY_NAME[entry["dtype"]])
    return flat.reshape(tuple(map(count, entry["shape"])))


def _draw(entry: Json) -> Draw:
    return Draw(typed(entry["node"], str), None if entry["seed"] is None else count(entry["seed"], 64))
