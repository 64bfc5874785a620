"""A model's signature as JSON. Decoding raises KeyError, TypeError or ValueError."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from stridewise.runtime.file_header import Json, count, typed
from stridewise.runtime.plan import Plan, TensorSpec
from stridewise.sessions import signature
from stridewise.sessions.packaging import Coding
from stridewise.sessions.signature import Declared, ModelMetadata, Signature
from stridewise.sessions.step_format import names
from stridewise.sessions.version_format import decode_dim, encode_dim, items
from stridewise.support import dtypes
from stridewise.support.sizes import Size

# Where ONNX does not call a type as NumPy does.
_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "float8e8m0fnu": "float8e8m0",
    "float4e2m1fn": "float4e2m1",
}
_TEXTS = "producer_name", "graph_name", "graph_description", "domain", "description"


def encode(model: Signature) -> Json:
    return {
        "inputs": list(map(_encode_declared, model.inputs.values())),
        "overridable": list(map(_encode_declared, model.overridable.values())),
        "outputs": list(map(_encode_declared, model.outputs)),
        "words": list(model.coding.codes),
        "strings": list(model.coding.strings),
        "maps": dict(model.coding.maps),
        "metadata": dataclasses.asdict(model.metadata),
        "weights": list(model.weights),
    }


def decode(entry: Json) -> Signature:
    inputs, overridable, outputs = (
        list(map(_declared, entry[x])) for x in ("inputs", "overridable", "outputs")
    )
    maps = {name: list(map(_label, keys)) for name, keys in items(entry["maps"])}
    codes, about = {word: n for n, word in enumerate(names(entry["words"]))}, entry["metadata"]
    metadata = ModelMetadata(
        **{key: typed(about[key], str) for key in _TEXTS},
        version=typed(about["version"], int),
        custom_metadata_map={key: typed(text, str) for key, text in items(about["custom_metadata_map"])},
    )
    return Signature(
        {each.name: each for each in inputs},
        {each.name: each for each in overridable},
        outputs,
        Coding(codes, names(entry["strings"]), maps),
        metadata,
        names(entry["weights"]),
    )


def of_plan(plan: Plan) -> Signature:
    inputs = {name: _of_tensor(name, spec) for name, spec in plan.inputs.items()}
    outputs = [_of_tensor(name, output.spec) for name, output in plan.outputs.items()]
    return Signature(inputs, {}, outputs, Coding({}, (), {}), ModelMetadata("", "", "", "", "", 0, {}), ())


def _of_tensor(name: str, spec: TensorSpec) -> Declared:
    element = spec.dtype.name.replace("_", "")
    ranges = {n: signature.range_of(size) for n, size in enumerate(spec.shape) if isinstance(size, Size)}
    shape: list[int | str | None] = [
        ranges[n].name if n in ranges else size for n, size in enumerate(spec.shape)
    ]
    return Declared(name, name, f"tensor({_ONNX_NAMES.get(element, element)})", spec.dtype, shape, ranges)


def _encode_declared(declared: Declared) -> Json:
    return declared._asdict() | {
        "dtype": None if declared.dtype is None else dtypes.NAMES[declared.dtype],
        "ranges": [{"axis": axis, **encode_dim(dim)} for axis, dim in declared.ranges.items()],
    }


def _declared(entry: Json) -> Declared:
    dtype = None if entry["dtype"] is None else dtypes.BY_NAME[entry["dtype"]]
    shape: Sequence[Any] | None = entry["shape"]
    if shape is not None:
        shape = [None if size is None else _label(size) for size in shape]
    ranges = {count(each["axis"]): decode_dim(each) for each in entry["ranges"]}
    if any(axis >= len(shape or ()) for axis in ranges):
        raise ValueError("a range is of no axis")
    name, value, kind = (typed(entry[key], str) for key in ("name", "value", "type"))
    return Declared(name, value, kind, dtype, shape, ranges)


def _label(entry: Any) -> int | str:
    return entry if isinstance(entry, str) else typed(entry, int)
