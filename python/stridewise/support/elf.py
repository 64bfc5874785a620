"""The parts of 64-bit ELF files that we read and write: code objects, and the host's shared libraries."""

import mmap
import struct
from typing import NamedTuple

import numpy as np

EM_AMDGPU = 224
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_HASH, SHT_DYNAMIC, SHT_NOTE, SHT_NOBITS = range(1, 9)
SHT_DYNSYM, SHT_GNU_HASH = 11, 0x6FFFFFF6
SHN_UNDEF, SHN_ABS = 0, 0xFFF1
STB_GNU_UNIQUE = 10
HEADER_FORMAT = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION_FORMAT = struct.Struct("<IIQQQQIIQQ")
SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
)

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian.

Image = bytes | mmap.mmap


class Header(NamedTuple):
    identity: bytes
    type: int
    machine: int
    version: int
    entry: int
    segments_offset: int
    table_offset: int
    flags: int
    header_bytes: int
    segment_entry_bytes: int
    segment_count: int
    section_entry_bytes: int
    section_count: int
    names_index: int


class Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_bytes: int

    def content(self, image: Image) -> bytes:
        return image[self.offset : self.offset + self.size]


def parse(image: Image) -> tuple[Header, list[Section]]:
    if image[: len(_MAGIC)] != _MAGIC:
        raise ValueError("it is not a 64-bit ELF file")
    header = Header._make(HEADER_FORMAT.unpack_from(image))
    table_end = header.table_offset + header.section_count * SECTION_FORMAT.size
    sections = list(map(Section._make, SECTION_FORMAT.iter_unpack(image[header.table_offset : table_end])))
    ends = [section.offset + section.size for section in sections if section.type != SHT_NOBITS]
    if max([table_end, *ends]) > len(image):
        raise ValueError("it is cut short")
    return header, sections


def dynamic_symbols(image: Image) -> tuple[np.ndarray, Section]:
    """The symbols that the loader sees, and the section in which their `name` is an offset."""
    _, sections = parse(image)
    for section in sections:
        if section.type == SHT_DYNSYM:
            return np.frombuffer(section.content(image), SYMBOL), sections[section.link]
    raise ValueError("it has no dynamic symbols")
