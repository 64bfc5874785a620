"""The .swx container: a preamble, a JSON header and sections of bytes. See docs/file-format.md."""

import contextlib
import json
import os
import struct
import zlib
from pathlib import Path
from typing import Any

from stridewise.errors import Error
from stridewise.runtime import bundle as bundles
from stridewise.runtime import file_header
from stridewise.runtime.bundle import Bundle
from stridewise.runtime.host_arrays import aligned_bytes
from stridewise.support import files, lookalikes

# As in PNG, the odd bytes catch a transfer in text mode.
MAGIC = b"\x89SWX\r\n\x1a\n"
VERSION = 1
# The magic, the version, and a CRC-32 of everything after it. The first two never move.
_IDENTITY = struct.Struct("<8sII")
# The lengths of the file and of the header.
_LENGTHS = struct.Struct("<QQ")
_HEADER_START = _IDENTITY.size + _LENGTHS.size
_SECTION_ALIGNMENT = 256


class ForeignFile(Error):
    """It is not a .swx file at all."""


def write(bundle: Bundle, path: str | os.PathLike[str]) -> None:
    """Replaces the file whole or not at all."""
    destination = _as_path(path)
    try:
        if destination.exists() and not destination.is_file():
            raise Error(f'cannot write "{path}": it is not a regular file')
        with files.replacing(destination, durable=True) as file:
            file.writelines(to_pieces(bundle))
    except OSError as error:
        raise Error(f'cannot write "{path}": {error.strerror}') from error


def read(path: str | os.PathLike[str]) -> Bundle:
    """Into memory of its own, where the checksum is taken: what then becomes of the file changes nothing."""
    try:
        with _as_path(path).open("rb") as file:
            # Anything else is refused by its first bytes, however large it is.
            is_ours = file.peek(len(MAGIC)).startswith(MAGIC)
            content = aligned_bytes(os.fstat(file.fileno()).st_size if is_ours else lookalikes.HEAD_BYTES)
            nbytes = file.readinto(content.data)
    except OSError as error:
        raise Error(f'cannot read "{path}": {error.strerror}') from error
    except MemoryError:
        raise Error(f'cannot read "{path}": there is not enough memory') from None
    return from_bytes(content.data[:nbytes].toreadonly(), f'"{path}"')


def to_bytes(bundle: Bundle) -> bytes:
    return b"".join(to_pieces(bundle))


def from_bytes(content: bytes | memoryview, label: str) -> Bundle:
    """The constants are views of `content`."""
    data = memoryview(content)
    if data[: len(MAGIC)] != MAGIC:
        if data[: len(MAGIC) // 2] == MAGIC[: len(MAGIC) // 2]:
            raise _damaged(label, "it is truncated, or was copied as text")
        diagnosis = lookalikes.diagnosis(bytes(data[: lookalikes.HEAD_BYTES]), "a Stridewise program")
        otherwise = "is not a Stridewise program; make one with Program.save or stridewise compile"
        raise ForeignFile(f"{label} {diagnosis or otherwise}")
    if len(data) < _HEADER_START:
        raise _damaged(label, "it is truncated")
    _, version, checksum = _IDENTITY.unpack_from(data)
    if version > VERSION:
        raise _too_new(label, f"format version {version}, and this release reads up to {VERSION}")
    file_bytes, header_bytes = _LENGTHS.unpack_from(data, _IDENTITY.size)
    if len(data) != file_bytes:
        raise _damaged(label, f"it has {len(data):,} bytes and should have {file_bytes:,}")
    if version == 0 or zlib.crc32(data[_IDENTITY.size :]) != checksum:
        raise _damaged(label, "its checksum does not match")
    header_end = _HEADER_START + header_bytes
    try:
        header = json.loads(bytes(data[_HEADER_START:header_end]))
        if unknown := set(header["requires"]) - bundles.KNOWN_FEATURES:
            raise _too_new(label, f"features that this release lacks ({', '.join(sorted(unknown))})")
        body = data[header_end + _padding(header_end) :]
        return bundles.decode(header, lambda name: _section(body, header["sections"][name]))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise _damaged(label, f"its header is invalid ({type(error).__name__}: {error})") from error


def to_pieces(bundle: Bundle) -> list[bytes | memoryview]:
    fields, sections = bundles.encode(bundle)
    table, body_bytes = {}, 0
    body: list[bytes | memoryview] = []
    for name, content in sections.items():
        padding = _padding(body_bytes)
        table[name] = {"offset": body_bytes + padding, "nbytes": content.nbytes}
        body += [bytes(padding), content]
        body_bytes += padding + content.nbytes
    header = json.dumps({"sections": table, **fields}, separators=(",", ":")).encode()
    padding = _padding(_HEADER_START + len(header))
    lengths = _LENGTHS.pack(_HEADER_START + len(header) + padding + body_bytes, len(header))
    pieces = [lengths, header, bytes(padding), *body]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return [_IDENTITY.pack(MAGIC, VERSION, checksum), *pieces]


def _section(body: memoryview, entry: dict[str, Any]) -> memoryview:
    offset, nbytes = file_header.count(entry["offset"]), file_header.count(entry["nbytes"])
    if offset + nbytes > len(body):
        raise ValueError("a section ends after the file")
    return body[offset : offset + nbytes]


def _padding(offset: int) -> int:
    return -offset % _SECTION_ALIGNMENT


def _as_path(path: Any) -> Path:
    with contextlib.suppress(TypeError, UnicodeError):
        if b"\0" not in os.fsencode(path):
            return Path(path)
    raise Error(f"{path!r:.80} is not the path of a file")


def _damaged(label: str, reason: str) -> Error:
    return Error(f"{label} is damaged: {reason}; copy or compile it again")


def _too_new(label: str, reason: str) -> Error:
    return Error(f"{label} was written by a newer Stridewise, with {reason}; upgrade, or compile it again")
