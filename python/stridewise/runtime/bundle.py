"""What a .swx file holds: one plan, one for each of several chips, or all of a session's or a generator's."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from stridewise.errors import Error
from stridewise.runtime import bounds, file_header
from stridewise.runtime.file_header import Json, count, typed
from stridewise.runtime.plan import Plan
from stridewise.runtime.shared_constant import SharedConstant

_BUNDLE, _GENERATOR, CHOOSING_PREFILL = "bundle", "generator", "choosing_prefill"
# What a header's "requires" may name for this release to read the file.
KNOWN_FEATURES = frozenset({*file_header.FEATURES, _BUNDLE, _GENERATOR, CHOOSING_PREFILL})
Sections = dict[str, memoryview]


class Member(NamedTuple):
    """As `Executable` takes them."""

    plan: Plan
    shared: Mapping[int, SharedConstant] = MappingProxyType({})


@dataclass(frozen=True)
class Bundle:
    """Equal bytes are stored once, and constants that are equal come back as one object."""

    members: Sequence[Member]
    # Any JSON: how one of these uses the members. With neither, they are one program's, for a chip each.
    session: Any = None
    generator: Any = None

    @staticmethod
    def of(*plans: Plan) -> "Bundle":
        return Bundle([Member(plan) for plan in plans])


def require_no_generator(bundle: Bundle, label: str) -> None:
    if bundle.generator is not None:
        raise Error(f"{label} holds a generator; open it with sw.Generator, or with stridewise generate")


def encode(bundle: Bundle) -> tuple[Json, Sections]:
    plans = [member.plan for member in bundle.members]
    requires = list(dict.fromkeys(feature for plan in plans for feature in file_header.features(plan)))
    generator = {} if bundle.generator is None else {_GENERATOR: bundle.generator}
    if len(plans) == 1 and bundle.session is None and not (generator or bundle.members[0].shared):
        return {"requires": requires, **file_header.encode(plans[0])}, _sections_of(plans[0])
    requires += [CHOOSING_PREFILL] * (CHOOSING_PREFILL in (bundle.generator or ()))
    pool = _Pool()
    programs = [
        {
            **file_header.encode(plan),
            "sections": {role: pool.name(content) for role, content in _sections_of(plan).items()},
            "shared": [[position, pool.name(constant.image.data)] for position, constant in shared.items()],
        }
        for plan, shared in bundle.members
    ]
    header = {
        "requires": [*requires, _BUNDLE, *generator],
        "programs": programs,
        "session": bundle.session,
        **generator,
    }
    return header, pool.sections


def decode(header: Json, section: Callable[[str], memoryview]) -> Bundle:
    """Raises KeyError, TypeError or ValueError for a bad header."""
    constants: dict[str, SharedConstant] = {}

    def constant(name: str) -> SharedConstant:
        if name not in constants:
            constants[name] = SharedConstant(np.frombuffer(section(name), np.uint8))
        return constants[name]

    def member(entry: Json, names: Json, shared: dict[int, SharedConstant]) -> Member:
        cubin = bytes(section(names["cubin"])) if "cubin" in names else b""
        code_object, own = bytes(section(names["code_object"])), constant(names["constants"]).image
        plan = file_header.decode(entry, code_object, own, cubin)
        bounds.check_loaded(plan, {position: each.image.nbytes for position, each in shared.items()})
        return Member(plan, shared)

    if _BUNDLE not in header["requires"]:
        return Bundle([member(header, {name: name for name in header["sections"]}, {})])
    members = [
        member(entry, entry["sections"], {count(at): constant(name) for at, name in entry["shared"]})
        for entry in (typed(each, dict) for each in header["programs"])
    ]
    if _GENERATOR in header["requires"]:
        return Bundle(members, generator=typed(header[_GENERATOR], dict))
    if header["session"] is None:
        _check_one_program(members)
    return Bundle(members, header["session"])


def _check_one_program(members: list[Member]) -> None:
    faces = {
        (plan.dims, tuple(plan.inputs.items()), tuple((name, x.spec) for name, x in plan.outputs.items()))
        for plan, _ in members
    }
    if len(faces) != 1 or any(shared for _, shared in members):
        raise ValueError("its programs are not one model's, for a chip each")


def _sections_of(plan: Plan) -> Sections:
    sections = {"code_object": memoryview(plan.code_object), "constants": plan.constants.data}
    return sections | ({"cubin": memoryview(plan.cubin)} if plan.cubin else {})


class _Pool:
    """A numbered section for each distinct content."""

    def __init__(self) -> None:
        self.sections: Sections = {}
        self._by_checksum: dict[tuple[int, int], list[str]] = {}
        # By address and length, so that weights are read once however many plans name them.
        self._by_place: dict[tuple[int, int], str] = {}

    def name(self, content: memoryview) -> str:
        data = np.frombuffer(content, np.uint8)
        place = data.ctypes.data, data.nbytes
        if place not in self._by_place:
            alike = self._by_checksum.setdefault((zlib.crc32(content), data.nbytes), [])
            name = next((each for each in alike if np.array_equal(data, self.sections[each])), None)
            if name is None:
                alike.append(name := str(len(self.sections)))
                self.sections[name] = data.data
            self._by_place[place] = name
        return self._by_place[place]
