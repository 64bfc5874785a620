"""The layout of a shared library that has only notes, constants and code, and the tables that loaders read.

What is loaded is LLD's to the byte, since that is what AMD's loader is known to take.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.support import elf

NOTES, CONSTANTS, CODE = ".note", ".rodata", ".text"
WRITE, ALLOCATE, EXECUTE = 1, 2, 4

_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR, _PT_GNU_STACK, _PT_GNU_RELRO = 1, 2, 4, 6, 0x6474E551, 0x6474E552
_R, _RX, _RW = 4, 5, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_GNU_HASH = 4, 5, 6, 10, 11, 0x6FFFFEF5
_SEGMENT_FORMAT = struct.Struct("<IIQQQQQQ")
_SEGMENTS, _DYNAMIC_BYTES = 8, 7 * 16
_PAGE, _LARGEST_HOST_PAGE = 0x1000, 0x10000
_BLOOM_BITS_FOR_A_SYMBOL, _BLOOM_SHIFT = 12, 26


class Kind(NamedTuple):
    type: int
    flags: int
    alignment: int = 1
    entry_bytes: int = 0
    link: str | None = None


# In the order of the file.
_SECTIONS = {
    NOTES: Kind(elf.SHT_NOTE, ALLOCATE),
    ".dynsym": Kind(elf.SHT_DYNSYM, ALLOCATE, 8, elf.SYMBOL.itemsize, ".dynstr"),
    ".gnu.hash": Kind(elf.SHT_GNU_HASH, ALLOCATE, 8, 0, ".dynsym"),
    ".hash": Kind(elf.SHT_HASH, ALLOCATE, 4, 4, ".dynsym"),
    ".dynstr": Kind(elf.SHT_STRTAB, ALLOCATE),
    CONSTANTS: Kind(elf.SHT_PROGBITS, ALLOCATE),
    CODE: Kind(elf.SHT_PROGBITS, ALLOCATE | EXECUTE),
    ".dynamic": Kind(elf.SHT_DYNAMIC, ALLOCATE | WRITE, 8, 16, ".dynstr"),
    ".symtab": Kind(elf.SHT_SYMTAB, 0, 8, elf.SYMBOL.itemsize, ".strtab"),
    ".shstrtab": Kind(elf.SHT_STRTAB, 0),
    ".strtab": Kind(elf.SHT_STRTAB, 0),
}


class Symbol(NamedTuple):
    name: bytes
    section: str
    offset: int
    size: int
    # ELF's bytes for its binding and type, and for its visibility.
    info: int
    other: int


class SharedLibrary:
    """It knows each section's address once it is made, so that `contents` can then be relocated."""

    def __init__(
        self,
        like: elf.Header,
        contents: Mapping[str, bytearray],
        alignments: Mapping[str, int],
        exported: Sequence[Symbol],
    ) -> None:
        self._like, self._page = like, _PAGE if like.machine == elf.EM_AMDGPU else _LARGEST_HOST_PAGE
        buckets = max(len(exported) // 4, 1)
        self._symbols = sorted(exported, key=lambda each: _gnu_hash(each.name) % buckets)
        names = [each.name for each in self._symbols]
        strings, self._name_offsets = _string_table([each.name for each in exported])
        titles, title_offsets = _string_table([name.encode() for name in _SECTIONS])
        table = bytearray((len(names) + 1) * elf.SYMBOL.itemsize)
        self._contents: dict[str, bytes | bytearray] = {
            **contents,
            ".dynsym": table,
            ".gnu.hash": _gnu_hash_table(names, buckets),
            ".hash": _hash_table(names),
            ".dynstr": strings,
            ".dynamic": bytes(_DYNAMIC_BYTES),
            ".symtab": table,
            ".shstrtab": titles,
            ".strtab": strings,
        }
        self._numbers = {name: number for number, name in enumerate(_SECTIONS, 1)}
        self.sections: dict[str, elf.Section] = {}
        offset = address = elf.HEADER_FORMAT.size + _SEGMENTS * _SEGMENT_FORMAT.size
        for name, kind in _SECTIONS.items():
            size, alignment = len(self._contents[name]), alignments.get(name, kind.alignment)
            if name in (CODE, ".dynamic"):
                # A segment starts on a page of its own, though not in the file.
                address = aligned(address, self._page) + address % self._page
            address, offset = aligned(address, alignment), aligned(offset, alignment)
            place = (address if kind.flags else 0), offset, size
            # A table of symbols gives the number of its local ones, here only the null symbol.
            links = self._numbers.get(kind.link or "", 0), int(self._contents[name] is table)
            title = title_offsets[name.encode()]
            self.sections[name] = elf.Section(
                title, kind.type, kind.flags, *place, *links, alignment, kind.entry_bytes
            )
            address, offset = address + size, offset + size

    def image(self) -> bytes:
        symbols = self._symbol_table()
        contents = self._contents | {".dynsym": symbols, ".symtab": symbols, ".dynamic": self._dynamic()}
        segments = self._segments()
        image = bytearray(elf.HEADER_FORMAT.size) + b"".join(segments)
        for name, section in self.sections.items():
            image += bytes(section.offset - len(image)) + contents[name]
        image += bytes(-len(image) % 8)
        header = self._like._replace(
            type=_ET_DYN,
            segments_offset=elf.HEADER_FORMAT.size,
            segment_entry_bytes=_SEGMENT_FORMAT.size,
            segment_count=len(segments),
            table_offset=len(image),
            section_count=len(self.sections) + 1,
            names_index=self._numbers[".shstrtab"],
        )
        elf.HEADER_FORMAT.pack_into(image, 0, *header)
        table = b"".join(elf.SECTION_FORMAT.pack(*section) for section in self.sections.values())
        return bytes(image) + bytes(elf.SECTION_FORMAT.size) + table

    def _symbol_table(self) -> bytes:
        rows = [(0, 0, 0, 0, 0, 0)]
        for name, section, offset, size, info, other in self._symbols:
            address = self.sections[section].address + offset
            rows.append((self._name_offsets[name], info, other, self._numbers[section], address, size))
        return np.array(rows, elf.SYMBOL).tobytes()

    def _dynamic(self) -> bytes:
        entries = {
            _DT_SYMTAB: self.sections[".dynsym"].address,
            _DT_SYMENT: elf.SYMBOL.itemsize,
            _DT_STRTAB: self.sections[".dynstr"].address,
            _DT_STRSZ: self.sections[".dynstr"].size,
            _DT_GNU_HASH: self.sections[".gnu.hash"].address,
            _DT_HASH: self.sections[".hash"].address,
            0: 0,
        }
        return np.array(list(entries.items()), "<u8").tobytes()

    def _segments(self) -> list[bytes]:
        notes, constants, code, dynamic = map(self.sections.__getitem__, (NOTES, CONSTANTS, CODE, ".dynamic"))

        def of(section: elf.Section, nbytes: int | None = None) -> tuple[int, ...]:
            return section.offset, section.address, section.address, section.size, nbytes or section.size

        first, table = elf.HEADER_FORMAT.size, _SEGMENTS * _SEGMENT_FORMAT.size
        read_only = constants.offset + constants.size
        padded = aligned(dynamic.address + dynamic.size, _PAGE) - dynamic.address
        segments = [
            (_PT_PHDR, _R, first, first, first, table, table, 8),
            (_PT_LOAD, _R, 0, 0, 0, read_only, read_only, self._page),
            *([(_PT_LOAD, _RX, *of(code), self._page)] if code.size else []),
            (_PT_LOAD, _RW, *of(dynamic, padded), self._page),
            (_PT_DYNAMIC, _RW, *of(dynamic), dynamic.alignment),
            (_PT_GNU_RELRO, _R, *of(dynamic, padded), 1),
            (_PT_GNU_STACK, _RW, 0, 0, 0, 0, 0, 0),
            (_PT_NOTE, _R, *of(notes), notes.alignment),
        ]
        return [_SEGMENT_FORMAT.pack(*segment) for segment in segments]


def aligned(position: int, alignment: int) -> int:
    return position + -position % max(alignment, 1)


def _string_table(names: Sequence[bytes]) -> tuple[bytes, dict[bytes, int]]:
    table, offsets = bytearray(1), {}
    for name in names:
        offsets[name] = len(table)
        table += name + b"\0"
    return bytes(table), offsets


def _hash_table(names: Sequence[bytes]) -> bytes:
    count = len(names) + 1
    buckets, chains = [0] * count, [0] * count
    for number, name in enumerate(names, 1):
        code = 0
        for byte in name:
            code = (code << 4) + byte
            code = (code ^ code >> 24 & 0xF0) & 0x0FFFFFFF
        chains[number], buckets[code % count] = buckets[code % count], number
    return np.array([count, count, *buckets, *chains], "<u4").tobytes()


def _gnu_hash(name: bytes) -> int:
    code = 5381
    for byte in name:
        code = (code * 33 + byte) & 0xFFFFFFFF
    return code


def _gnu_hash_table(names: Sequence[bytes], count: int) -> bytes:
    """The names are in the order of their buckets."""
    codes = list(map(_gnu_hash, names))
    bloom = [0] * (1 << (len(codes) * _BLOOM_BITS_FOR_A_SYMBOL // 64).bit_length())
    buckets, chains = [0] * count, []
    for number, (code, following) in enumerate(zip(codes, [*codes[1:], None]), 1):
        bloom[code // 64 % len(bloom)] |= 1 << code % 64 | 1 << (code >> _BLOOM_SHIFT) % 64
        buckets[code % count] = buckets[code % count] or number
        chains.append(code & ~1 | (following is None or following % count != code % count))
    head = struct.pack("<4I", count, 1, len(bloom), _BLOOM_SHIFT)
    return head + np.array(bloom, "<u8").tobytes() + np.array([*buckets, *chains], "<u4").tobytes()
