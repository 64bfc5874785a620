"""Reads the metadata of an AMD code object (HSACO), and carries its kernels' bitcode inside it."""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

from stridewise.errors import Error
from stridewise.support import elf

_BITCODE_SECTION = b".stridewise.bitcode"

_NT_AMDGPU_METADATA = 32
_NOTE_FORMAT = struct.Struct("<III")


@dataclass(frozen=True)
class KernelArgument:
    offset: int
    size: int
    # The metadata's value kind: "global_buffer", "by_value", "hidden_block_count_x" and so on.
    kind: str


@dataclass(frozen=True)
class KernelMetadata:
    arguments: tuple[KernelArgument, ...]
    kernarg_bytes: int
    required_workgroup_size: tuple[int, ...] | None
    max_workgroup_size: int
    lds_bytes: int
    scratch_bytes: int
    vgpr_spills: int
    sgpr_spills: int
    wave_size: int


@dataclass(frozen=True)
class Metadata:
    # Without feature suffixes: "gfx942".
    chip: str
    kernels: dict[str, KernelMetadata]


def read_metadata(hsaco: bytes) -> Metadata:
    with _refusing_damage():
        # Linking several objects leaves one note for each.
        notes = [msgpack.unpackb(note) for note in _metadata_notes(hsaco)]
        if not notes:
            raise ValueError("it has no AMDGPU metadata")
        chip = notes[0]["amdhsa.target"].partition("--")[2].partition(":")[0]
        kernels = [kernel for note in notes for kernel in note["amdhsa.kernels"]]
        return Metadata(chip, {kernel[".name"]: _kernel_metadata(kernel) for kernel in kernels})


def embed_bitcode(hsaco: bytes, bitcode: dict[str, bytes]) -> bytes:
    """Adds a section, which no loader maps, holding one LLVM module for each kernel name."""
    with _refusing_damage():
        header, sections = _parse(hsaco)
        if _find_section(hsaco, _BITCODE_SECTION) is not None:
            raise Error("the code object already holds bitcode")
        names = sections[header.names_index]

    table_is_last = header.table_offset + len(sections) * elf.SECTION_FORMAT.size == len(hsaco)
    image = bytearray(hsaco[: header.table_offset] if table_is_last else hsaco)

    # zlib's checksum keeps damaged bitcode from LLVM's reader, which might abort on it.
    payload = zlib.compress(msgpack.packb(bitcode), level=1)
    sections.append(elf.Section(names.size, elf.SHT_PROGBITS, 0, 0, len(image), len(payload), 0, 0, 1, 0))
    image += payload

    longer_names = names.content(hsaco) + _BITCODE_SECTION + b"\0"
    sections[header.names_index] = names._replace(offset=len(image), size=len(longer_names))
    image += longer_names

    # HIP is given no length: it takes the image to end with the section table.
    image += bytes(-len(image) % 8)
    header = header._replace(table_offset=len(image), section_count=len(sections))
    elf.HEADER_FORMAT.pack_into(image, 0, *header)
    return bytes(image) + b"".join(elf.SECTION_FORMAT.pack(*section) for section in sections)


def read_bitcode(hsaco: bytes) -> dict[str, bytes]:
    with _refusing_damage():
        payload = _find_section(hsaco, _BITCODE_SECTION)
        if payload is None:
            raise Error(
                "the code object holds no bitcode; only one that Stridewise compiled can be simulated"
            )
        return dict(msgpack.unpackb(zlib.decompress(payload)))


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, struct.error, zlib.error) as error:
        raise Error(f"the code object is damaged ({error}); compile the model again") from error


def _parse(image: bytes) -> tuple[elf.Header, list[elf.Section]]:
    header, sections = elf.parse(image)
    if header.machine != elf.EM_AMDGPU:
        raise ValueError("it is not for an AMD GPU")
    return header, sections


def _find_section(image: bytes, name: bytes) -> bytes | None:
    header, sections = _parse(image)
    names = sections[header.names_index].content(image)
    for section in sections:
        if names.startswith(name + b"\0", section.name_offset):
            return section.content(image)
    return None


def _metadata_notes(image: bytes) -> Iterator[bytes]:
    _, sections = _parse(image)
    for notes in (section.content(image) for section in sections if section.type == elf.SHT_NOTE):
        position = 0
        while position < len(notes):
            owner_bytes, content_bytes, kind = _NOTE_FORMAT.unpack_from(notes, position)
            owner = position + _NOTE_FORMAT.size
            content = owner + owner_bytes + -owner_bytes % 4
            if kind == _NT_AMDGPU_METADATA and notes.startswith(b"AMDGPU\0", owner):
                yield notes[content : content + content_bytes]
            position = content + content_bytes + -content_bytes % 4


def _kernel_metadata(kernel: dict[str, Any]) -> KernelMetadata:
    required = kernel.get(".reqd_workgroup_size")
    return KernelMetadata(
        arguments=tuple(
            KernelArgument(argument[".offset"], argument[".size"], argument[".value_kind"])
            for argument in kernel.get(".args", ())
        ),
        kernarg_bytes=kernel[".kernarg_segment_size"],
        required_workgroup_size=tuple(required) if required else None,
        max_workgroup_size=kernel[".max_flat_workgroup_size"],
        lds_bytes=kernel[".group_segment_fixed_size"],
        scratch_bytes=kernel[".private_segment_fixed_size"],
        vgpr_spills=kernel.get(".vgpr_spill_count", 0),
        sgpr_spills=kernel.get(".sgpr_spill_count", 0),
        wave_size=kernel[".wavefront_size"],
    )
