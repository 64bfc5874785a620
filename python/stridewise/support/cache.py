"""A disk cache of build products, keyed by a digest of everything that went into them."""

import contextlib
import contextvars
import functools
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from stridewise.support import files

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# For each kind of entry. Programs hold their weights.
MOST_BYTES = {"programs": 2 << 30, "sessions": 2 << 30, "kernels": 512 << 20, "simulator": 512 << 20}
_MOST_OTHER_BYTES = 64 << 20
# Every folder that any release has made.
_KINDS = (*MOST_BYTES, "schedules", "file-digests", "program-sources")
_TRIMS_IN_A_FILL = 32
_BLOCK_BYTES = 4096
_ABANDONED_SECONDS = 3600
_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OURS = re.compile(rf"[0-9a-f]{{64}}(\.swx)?|\.[0-9a-f]{{16}}{re.escape(files.STAGED_SUFFIX)}")
_folder: contextvars.ContextVar[str | None] = contextvars.ContextVar("cache_folder", default=None)


@contextlib.contextmanager
def moved_to(folder: str | None) -> Iterator[None]:
    """For this thread, in the block. None is the usual folder."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def directory() -> Path:
    if chosen := _folder.get() or os.environ.get("STRIDEWISE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    try:
        return platformdirs.user_cache_path("stridewise")
    except RuntimeError:
        # A container's user may have no home. Nothing can be stored under this path.
        return Path(os.devnull)


def entry(kind: str, name: str) -> Path:
    root = directory()
    _make_private(root)
    return root / kind / name


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(
            hashlib.sha256(part.encode(errors="surrogatepass") if isinstance(part, str) else part).digest()
        )
    return hasher.hexdigest()


def read(kind: str, key: str) -> bytes | None:
    """The stored bytes, or None if they are absent or damaged."""
    path = entry(kind, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, content):
        return None
    mark_used(path)
    return content


def write(kind: str, key: str, content: bytes) -> None:
    store(kind, key, [_checksum(key, content), content])
    # A key is as good as a random number. So whichever processes write, one of them trims now and then.
    if int(key, 16) % (most_bytes(kind) // _TRIMS_IN_A_FILL) < len(content) + _BLOCK_BYTES:
        trim(kind)


def store(kind: str, name: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Atomically, and for this user alone. A cache that cannot be written costs only time."""
    path = entry(kind, name)
    with contextlib.suppress(OSError):
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        with files.replacing(path, private=True) as file:
            file.writelines(pieces)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def most_bytes(kind: str) -> int:
    return MOST_BYTES.get(kind, _MOST_OTHER_BYTES)


def trim(kind: str) -> None:
    """Drops the least recently used entries, and what a killed writer left. It leaves others' files alone."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(directory() / kind) as found:
        for each in found:
            if _OURS.fullmatch(each.name):
                with contextlib.suppress(OSError):
                    entries.append((each.stat().st_mtime, each.stat().st_size, Path(each)))
    total = 0
    for used, nbytes, path in sorted(entries, reverse=True):
        if path.suffix == files.STAGED_SUFFIX:
            is_unwanted = time.time() - used > _ABANDONED_SECONDS
        else:
            total += -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES
            is_unwanted = total > most_bytes(kind)
        if is_unwanted:
            with contextlib.suppress(OSError):
                path.unlink()


@functools.cache
def _make_private(root: Path) -> None:
    """Closes entries that are open to others. A folder that holds anything else is not ours to change."""
    for folder in (root / kind for kind in _KINDS):
        with contextlib.suppress(OSError):
            if folder.stat().st_mode & _FOR_OTHERS:
                found = list(folder.iterdir())
                ours = [path for path in found if _OURS.fullmatch(path.name)]
                for path in [*ours, folder] if ours and ours == found else ours:
                    _close_to_others(path)


def _close_to_others(path: Path) -> None:
    with contextlib.suppress(OSError):
        status = path.lstat()
        if status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode):
            path.chmod(stat.S_IMODE(status.st_mode) & ~_FOR_OTHERS)


def _checksum(key: str, content: bytes) -> bytes:
    """With the key, so that an entry under another's name counts as damaged."""
    return bytes.fromhex(digest(key, content))
