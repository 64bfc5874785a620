"""A plan as JSON. A record's keys are its fields, and a tensor's lie among its owner's.

Renaming a field would change the format, which the tests of released files notice.
"""

import enum
import re
from typing import Any

import numpy as np

from stridewise.runtime.plan import (
    CHECK_BYTES,
    Argument,
    Buffer,
    Check,
    Launch,
    Output,
    Plan,
    Space,
    TensorSpec,
    TileMap,
    origin_bytes,
    span_bytes,
)
from stridewise.support import dtypes

Json = dict[str, Any]
_TILE_MAPS, _NARROW_TYPES, _CHECKS = "tile_maps", "narrow_types", "checks"
# What a header's "requires" may name for this release to read the file.
KNOWN_FEATURES = frozenset({_TILE_MAPS, _NARROW_TYPES, _CHECKS})


def encode(plan: Plan) -> Json:
    header = {
        "requires": _features(plan),
        "target": plan.target,
        "arena_bytes": plan.arena_bytes,
        "result_bytes": plan.result_bytes,
        "inputs": [{"name": name, "spec": spec} for name, spec in plan.inputs.items()],
        "outputs": [{"name": name, **vars(output)} for name, output in plan.outputs.items()],
        "launches": plan.launches,
        "checks": plan.checks,
    }
    return _plain(header)


def _plain(value: Any) -> Any:
    match value:
        case int() | str():
            return value
        case np.generic():
            return value.item()
        case np.dtype():
            return dtypes.NAMES[value]
        case enum.Enum():
            return value.value
        case Check() | TileMap():
            return _plain(value._asdict())
        case list() | tuple():
            return list(map(_plain, value))
    entries = (value if isinstance(value, dict) else vars(value)).items()
    fields = {key: _plain(each) for key, each in entries if key not in ("scalars", "variants")}
    return fields.pop("spec", {}) | fields


def decode(header: Json, code_object: bytes, constants: np.ndarray) -> Plan:
    """Ignores keys that it does not know. Raises KeyError, TypeError or ValueError for a bad header."""
    plan = Plan(
        target=_typed(header["target"], str),
        code_object=code_object,
        inputs={_typed(entry["name"], str): _decode_spec(entry) for entry in header["inputs"]},
        outputs={_typed(entry["name"], str): _decode_output(entry) for entry in header["outputs"]},
        launches=tuple(map(_decode_launch, header["launches"])),
        constants=constants,
        arena_bytes=count(header["arena_bytes"]),
        result_bytes=tuple(map(count, header["result_bytes"])),
        checks=tuple(map(_decode_check, header.get("checks", ()))),
    )
    _check_bounds(plan)
    return plan


def count(value: Any, bits: int = 63) -> int:
    if not 0 <= _typed(value, int) < 2**bits:
        raise ValueError(f"{value} is out of range")
    return value


def _features(plan: Plan) -> list[str]:
    specs = [*plan.inputs.values(), *(output.spec for output in plan.outputs.values())]
    specs += [argument.spec for launch in plan.launches for argument in launch.arguments]
    used = {
        _TILE_MAPS: any(launch.tile_maps for launch in plan.launches),
        _NARROW_TYPES: any(dtypes.is_narrow(spec.dtype) for spec in specs),
        _CHECKS: bool(plan.checks),
    }
    return [feature for feature, is_used in used.items() if is_used]


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def _decode_spec(entry: Json) -> TensorSpec:
    shape = tuple(map(count, entry["shape"]))
    strides = tuple(_typed(stride, int) for stride in entry["strides"])
    if len(shape) != len(strides):
        raise ValueError(f"strides {strides} do not suit shape {shape}")
    return TensorSpec(dtypes.BY_NAME[entry["dtype"]], shape, strides)


def _decode_buffer(entry: Json) -> Buffer:
    return Buffer(Space(entry["space"]), count(entry["position"]), count(entry["nbytes"]))


def _decode_output(entry: Json) -> Output:
    return Output(_decode_spec(entry), _decode_buffer(entry["buffer"]), _typed(entry["offset"], int))


def _decode_argument(entry: Json) -> Argument:
    buffer, offset = _decode_buffer(entry["buffer"]), count(entry.get("offset", 0))
    return Argument(buffer, _decode_spec(entry), _typed(entry["written"], bool), offset)


def _decode_check(entry: Json) -> Check:
    return Check(_typed(entry["message"], str), _typed(entry["unsigned"], bool))


def _decode_launch(entry: Json) -> Launch:
    return Launch(
        kernel=_typed(entry["kernel"], str),
        grid=_decode_extent(entry["grid"]),
        block=_decode_extent(entry["block"]),
        arguments=tuple(map(_decode_argument, entry["arguments"])),
        dynamic_shared_bytes=count(entry["dynamic_shared_bytes"], bits=31),
        nodes=tuple(_typed(node, str) for node in entry["nodes"]),
        starts_early=_typed(entry.get("starts_early", False), bool),
        tile_maps=tuple(map(_decode_tile_map, entry.get("tile_maps", ()))),
    )


def _decode_tile_map(entry: Json) -> TileMap:
    strides, shape, tile = (tuple(map(count, entry[key])) for key in ("strides", "shape", "tile"))
    if not len(strides) == len(shape) == len(tile):
        raise ValueError("a tile map has axes that do not match")
    return TileMap(count(entry["argument"]), count(entry["offset"]), strides, shape, tile)


def _decode_extent(entry: list[Any]) -> tuple[int, int, int]:
    x, y, z = (count(size, bits=32) for size in entry)
    return x, y, z


def _check_bounds(plan: Plan) -> None:
    """The runtime copies by these numbers, so none may reach outside its memory."""
    if not re.fullmatch(r"(gfx|sm_)[\w-]+", plan.target):
        raise ValueError(f"{plan.target!r} is not a target")
    sizes = {
        Space.INPUT: [span_bytes(spec) for spec in plan.inputs.values()],
        Space.RESULT: list(plan.result_bytes),
    }
    totals = {
        Space.CONSTANT: plan.constants.nbytes,
        Space.ARENA: plan.arena_bytes,
        Space.STATUS: len(plan.checks) * CHECK_BYTES,
    }
    arguments = [argument for launch in plan.launches for argument in launch.arguments]
    if any(argument.offset > argument.buffer.nbytes for argument in arguments):
        raise ValueError("an argument starts outside its buffer")
    if any(argument.written and argument.buffer.space is Space.CONSTANT for argument in arguments):
        raise ValueError("a launch writes to the constants")
    if any(each.argument >= len(launch.arguments) for launch in plan.launches for each in launch.tile_maps):
        raise ValueError("a tile map is of no argument")
    buffers = [argument.buffer for argument in arguments]
    for buffer in buffers + [output.buffer for output in plan.outputs.values()]:
        if buffer.space in totals:
            fits = buffer.position + buffer.nbytes <= totals[buffer.space]
        else:
            slots = sizes[buffer.space]
            fits = buffer.position < len(slots) and buffer.nbytes <= slots[buffer.position]
        if not fits:
            raise ValueError(f"{buffer.space.value} buffer {buffer.position} is out of bounds")
    for name, output in plan.outputs.items():
        start = output.offset * output.spec.dtype.itemsize - origin_bytes(output.spec)
        inside = 0 <= start <= output.buffer.nbytes - span_bytes(output.spec)
        if output.buffer.space in totals or not (inside or output.spec.size == 0):
            raise ValueError(f'output "{name}" lies outside its buffer')
