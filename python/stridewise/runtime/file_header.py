"""A plan as JSON. A record's keys are its fields, and a tensor's lie among its owner's.

Renaming a field would change the format, which the tests of released files notice.
"""

import enum
import functools
import re
import typing
from typing import Any

import numpy as np

from stridewise.errors import Error
from stridewise.runtime.plan import (
    ArenaBuffer,
    Argument,
    Buffer,
    Check,
    Launch,
    Loop,
    Move,
    Output,
    Plan,
    SizeParameter,
    Space,
    TensorSpec,
    TileMap,
    Variant,
)
from stridewise.support import dtypes, size_text
from stridewise.support.sizes import Condition, Dim, Requirement, Size, Truth

Json = dict[str, Any]
_TILE_MAPS, _NARROW_TYPES, _CHECKS, _RANGES = "tile_maps", "narrow_types", "checks", "ranges"
_LOOPS, _UPDATES = "loops", "updates"
FEATURES = (_TILE_MAPS, _NARROW_TYPES, _CHECKS, _RANGES, _LOOPS, _UPDATES)
# Left out where they are empty, as they are in a fixed plan.
_OF_RANGES = ("dims", "requirements", "arena", "loops", "variants", "scalars")
_PARAMETER_KINDS = typing.get_args(typing.get_type_hints(SizeParameter)["kind"])


def encode(plan: Plan) -> Json:
    header = {
        "target": plan.target,
        "arena_bytes": plan.arena_bytes,
        "result_bytes": plan.result_bytes,
        "inputs": [{"name": name, "spec": spec} for name, spec in plan.inputs.items()],
        "outputs": [{"name": name, **vars(output)} for name, output in plan.outputs.items()],
        "launches": plan.launches,
        "checks": plan.checks,
        "dims": [{"name": dim.name, "range": size_text.spell_range(dim)} for dim in plan.dims],
        "requirements": plan.requirements,
        "arena": plan.arena,
        "loops": plan.loops,
    }
    return _plain(header)


def features(plan: Plan) -> list[str]:
    """What a reader must know."""
    specs = [*plan.inputs.values(), *(output.spec for output in plan.outputs.values())]
    specs += [argument.spec for launch in plan.launches for argument in launch.arguments]
    used = {
        _TILE_MAPS: any(each.tile_maps for launch in plan.launches for each in launch.every_variant),
        _NARROW_TYPES: any(dtypes.is_narrow(spec.dtype) for spec in specs),
        _CHECKS: bool(plan.checks),
        _LOOPS: bool(plan.loops),
        _UPDATES: bool(plan.updated_inputs),
        _RANGES: bool(plan.dims) or any(launch.scalars for launch in plan.launches),
    }
    return [feature for feature, is_used in used.items() if is_used]


def _plain(value: Any) -> Any:
    match value:
        case Size() | Condition():
            return str(value)
        case int() | str():
            return value
        case np.generic():
            return value.item()
        case np.dtype():
            return dtypes.NAMES[value]
        case enum.Enum():
            return value.value
        case tuple() if hasattr(value, "_asdict"):
            return _plain(value._asdict())
        case list() | tuple():
            return list(map(_plain, value))
    entries = (value if isinstance(value, dict) else vars(value)).items()
    fields = {key: _plain(each) for key, each in entries if key not in _OF_RANGES or each}
    return fields.pop("spec", {}) | fields


def decode(header: Json, code_object: bytes, constants: np.ndarray, cubin: bytes) -> Plan:
    """Ignores keys that it does not know. Raises KeyError, TypeError or ValueError for a bad header."""
    if not re.fullmatch(r"(gfx|sm_)[\w-]+", typed(header["target"], str)):
        raise ValueError(f"{header['target']!r:.40} is not a target")
    try:
        dims = {dim.name: dim for dim in map(_dim, header.get("dims", ()))}
        read = _Reader(dims)
        return Plan(
            target=header["target"],
            code_object=code_object,
            inputs={typed(entry["name"], str): read.spec(entry) for entry in header["inputs"]},
            outputs={typed(entry["name"], str): read.output(entry) for entry in header["outputs"]},
            launches=tuple(map(read.launch, header["launches"])),
            constants=constants,
            arena_bytes=count(header["arena_bytes"]),
            result_bytes=tuple(map(read.size, header["result_bytes"])),
            cubin=cubin,
            checks=tuple(map(_check, header.get("checks", ()))),
            dims=tuple(dims.values()),
            requirements=tuple(map(read.requirement, header.get("requirements", ()))),
            arena=tuple(map(read.arena_buffer, header.get("arena", ()))),
            loops=tuple(map(read.loop, header.get("loops", ()) if dims else ())),
        )
    except Error as error:
        raise ValueError(error) from None


def count(value: Any, bits: int = 63) -> int:
    if not 0 <= typed(value, int) < 2**bits:
        raise ValueError(f"{value} is out of range")
    return value


def typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def _dim(entry: Json) -> Dim:
    return size_text.parse_range(typed(entry["name"], str), typed(entry["range"], str))


def _check(entry: Json) -> Check:
    return Check(typed(entry["message"], str), typed(entry["unsigned"], bool))


class _Reader:
    """Of the records that may hold expressions. Layers repeat those, so each is parsed once."""

    def __init__(self, dims: dict[str, Dim]) -> None:
        self._is_ranged = bool(dims)
        self._parse_size = functools.cache(lambda text: size_text.parse_size(text, dims))
        self._parse_condition = functools.cache(lambda text: size_text.parse_condition(text, dims))

    def integer(self, value: Any) -> int:
        return self._parse_size(value) if self._is_ranged and type(value) is str else typed(value, int)

    def size(self, value: Any, bits: int = 63) -> int:
        size = self.integer(value)
        return size if isinstance(size, Size) else count(size, bits)

    def condition(self, value: Any) -> Truth:
        return value if type(value) is bool else self._parse_condition(typed(value, str))

    def requirement(self, entry: Json) -> Requirement:
        return Requirement(self.condition(entry["condition"]), typed(entry["reason"], str))

    def arena_buffer(self, entry: Json) -> ArenaBuffer:
        return ArenaBuffer(self.size(entry["nbytes"]), tuple(map(count, entry["above"])))

    def loop(self, entry: Json) -> Loop:
        moves = tuple(tuple(map(self.move, each)) for each in entry["moves"])
        return Loop(count(entry["first"]), self.size(entry["steps"]), moves)

    def move(self, entry: Json) -> Move:
        return Move(count(entry["argument"]), self.integer(entry["nbytes"]), typed(entry["alternates"], bool))

    def spec(self, entry: Json) -> TensorSpec:
        shape, strides = tuple(map(self.size, entry["shape"])), tuple(map(self.integer, entry["strides"]))
        if len(shape) != len(strides):
            raise ValueError(f"strides {strides} do not suit shape {shape}")
        return TensorSpec(dtypes.BY_NAME[entry["dtype"]], shape, strides)

    def buffer(self, entry: Json) -> Buffer:
        return Buffer(Space(entry["space"]), count(entry["position"]), self.size(entry["nbytes"]))

    def output(self, entry: Json) -> Output:
        return Output(self.spec(entry), self.buffer(entry["buffer"]), self.integer(entry["offset"]))

    def argument(self, entry: Json) -> Argument:
        buffer, offset = self.buffer(entry["buffer"]), self.size(entry.get("offset", 0))
        return Argument(buffer, self.spec(entry), typed(entry["written"], bool), offset)

    def launch(self, entry: Json) -> Launch:
        return Launch(
            arguments=tuple(map(self.argument, entry["arguments"])),
            nodes=tuple(typed(node, str) for node in entry["nodes"]),
            starts_early=typed(entry.get("starts_early", False), bool),
            scalars=tuple(count(each, bits=64) for each in entry.get("scalars", ())),
            variants=tuple(map(self.variant, entry.get("variants", ()) if self._is_ranged else ())),
            touched_bytes=self.size(entry.get("touched_bytes", 0)),
            **self._kernel_fields(entry),
        )

    def variant(self, entry: Json) -> Variant:
        return Variant(
            parameters=tuple(map(self.parameter, entry["parameters"])),
            conditions=tuple(map(self.condition, entry["conditions"])),
            **self._kernel_fields(entry),
        )

    def parameter(self, entry: Json) -> SizeParameter:
        if entry["kind"] not in _PARAMETER_KINDS:
            raise ValueError(f"{entry['kind']!r:.40} is no kind of parameter")
        return SizeParameter(entry["kind"], self.integer(entry["size"]))

    def tile_map(self, entry: Json) -> TileMap:
        strides, shape = (tuple(map(self.size, entry[key])) for key in ("strides", "shape"))
        if not len(strides) == len(shape) == len(tile := tuple(map(count, entry["tile"]))):
            raise ValueError("a tile map has axes that do not match")
        return TileMap(count(entry["argument"]), self.size(entry["offset"]), strides, shape, tile)

    def _kernel_fields(self, entry: Json) -> Json:
        grid = tuple(self.size(each, bits=32) for each in entry["grid"])
        block = tuple(count(each, bits=32) for each in entry["block"])
        if len(grid) != 3 or len(block) != 3:
            raise ValueError("a grid and a block each have three sizes")
        return {
            "kernel": typed(entry["kernel"], str),
            "grid": grid,
            "block": block,
            "dynamic_shared_bytes": count(entry["dynamic_shared_bytes"], bits=31),
            "tile_maps": tuple(map(self.tile_map, entry.get("tile_maps", ()))),
        }
