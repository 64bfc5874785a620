"""Links object files that each stand alone, as kernels do, into a shared library.

PyPI has LLD only inside far larger packages. `test/support/test_linker.py` holds this to LLD's output.
"""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from stridewise.errors import Error
from stridewise.support import elf
from stridewise.support.shared_library import (
    ALLOCATE,
    CODE,
    CONSTANTS,
    EXECUTE,
    NOTES,
    WRITE,
    SharedLibrary,
    Symbol,
    aligned,
)

_RELOCATION = struct.Struct("<QIIq")
_STB_LOCAL = 0
# The bytes that each relocation takes of the distance to its symbol: REL64, REL32_LO and REL32_HI.
_DISTANCES = {(elf.EM_AMDGPU, 5): slice(8), (elf.EM_AMDGPU, 10): slice(4), (elf.EM_AMDGPU, 11): slice(4, 8)}


def link(objects: Sequence[bytes]) -> bytes:
    contents = {name: bytearray() for name in (NOTES, CONSTANTS, CODE)}
    alignments = dict.fromkeys(contents, 1)
    inputs = [_Object(image, contents, alignments) for image in objects]
    exported = [symbol for each in inputs for symbol in each.exported()]
    for name, count in Counter(symbol.name for symbol in exported).items():
        if count > 1:
            raise Error(f'cannot link code that defines "{name.decode()}" twice')
    library = SharedLibrary(inputs[0].header, contents, alignments, exported)
    for each in inputs:
        each.relocate(contents, library)
    return library.image()


class _Object:
    def __init__(self, image: bytes, contents: dict[str, bytearray], alignments: dict[str, int]) -> None:
        """Appends its sections to the library's."""
        self._image = image
        self.header, self._sections = elf.parse(image)
        table = next(section for section in self._sections if section.type == elf.SHT_SYMTAB)
        self._symbols = np.frombuffer(table.content(image), elf.SYMBOL).tolist()
        self._names = self._sections[table.link].content(image)
        # For each section by number, where it has gone.
        self._places: dict[int, tuple[str, int]] = {}
        for number, section in enumerate(self._sections):
            if not section.flags & ALLOCATE:
                continue
            if section.flags & WRITE:
                raise Error("cannot link code that has variables of its own")
            name = NOTES if section.type == elf.SHT_NOTE else CODE if section.flags & EXECUTE else CONSTANTS
            start = aligned(len(contents[name]), section.alignment)
            contents[name] += bytes(start - len(contents[name])) + section.content(image)
            alignments[name] = max(alignments[name], section.alignment)
            self._places[number] = name, start

    def exported(self) -> Iterator[Symbol]:
        for number, (_, info, *_) in enumerate(self._symbols):
            if info >> 4 != _STB_LOCAL:
                yield self._symbol(number)

    def relocate(self, contents: dict[str, bytearray], library: SharedLibrary) -> None:
        for table in self._sections:
            if table.type != elf.SHT_RELA or table.info not in self._places:
                continue
            section, start = self._places[table.info]
            for offset, kind, number, addend in _RELOCATION.iter_unpack(table.content(self._image)):
                symbol, at = self._symbol(number), start + offset
                if (part := _DISTANCES.get((self.header.machine, kind))) is None:
                    raise Error(f'cannot link a relocation of type {kind}, to "{symbol.name.decode()}"')
                target = library.sections[symbol.section].address + symbol.offset + addend
                field = struct.pack("<q", target - library.sections[section].address - at)[part]
                contents[section][at : at + len(field)] = field

    def _symbol(self, number: int) -> Symbol:
        name_offset, info, other, section, value, size = self._symbols[number]
        name = self._names[name_offset : self._names.index(0, name_offset)]
        if section not in self._places:
            raise Error(f'cannot link code that needs "{name.decode()}", which it does not define')
        home, start = self._places[section]
        return Symbol(name, home, start + value, size, info, other)
