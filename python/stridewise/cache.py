"""A disk cache of build products, keyed by a digest of everything that went into them."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import time
from pathlib import Path

from stridewise import files

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# For each kind of entry. Programs hold their weights.
MOST_BYTES = {"programs": 2 << 30, "kernels": 512 << 20, "simulator": 512 << 20}
_MOST_OTHER_BYTES = 64 << 20
_TRIMS_IN_A_FILL = 32
_BLOCK_BYTES = 4096
_ABANDONED_SECONDS = 3600
_OURS = re.compile(rf"[0-9a-f]{{64}}(\.swx)?|\.[0-9a-f]{{16}}{re.escape(files.STAGED_SUFFIX)}")


def directory() -> Path:
    if chosen := os.environ.get("STRIDEWISE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("stridewise")


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(
            hashlib.sha256(part.encode(errors="surrogatepass") if isinstance(part, str) else part).digest()
        )
    return hasher.hexdigest()


@functools.cache
def compiler_fingerprint() -> str:
    """Covers our own source, and the versions of the libraries that decide what it makes."""
    import llvmlite
    import mlir._mlir_libs

    # Not rglob, which would skip the two folders that are links in a checkout.
    folders = os.walk(Path(__file__).parent, followlinks=True)
    sources = [
        Path(folder, name)
        for folder, _, names in folders
        for name in names
        if name.endswith((".py", ".mlir"))
    ]
    # Any build of MLIR's bindings will do, and they have no version to ask for.
    bindings = sorted(
        (path.name, path.stat().st_size) for path in Path(mlir._mlir_libs.__file__).parent.glob("*.so*")
    )
    versions = repr((llvmlite.__version__, bindings, importlib.metadata.version("onnx")))
    return digest(versions, *(path.read_bytes() for path in sorted(sources)))


def read(kind: str, key: str) -> bytes | None:
    """The stored bytes, or None if they are absent or damaged."""
    path = directory() / kind / key
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, content):
        return None
    mark_used(path)
    return content


def write(kind: str, key: str, content: bytes) -> None:
    """Stores atomically. A cache that cannot be written costs only time."""
    folder = directory() / kind
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(folder / key) as file:
            file.writelines([_checksum(key, content), content])
    # A key is as good as a random number. So whichever processes write, one of them trims now and then.
    if int(key, 16) % (most_bytes(kind) // _TRIMS_IN_A_FILL) < len(content) + _BLOCK_BYTES:
        trim(kind)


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


def _checksum(key: str, content: bytes) -> bytes:
    """With the key, so that an entry under another's name counts as damaged."""
    return bytes.fromhex(digest(key, content))
