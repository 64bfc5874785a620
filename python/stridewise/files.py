"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

STAGED_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the path's place once the block ends well. Whoever has the old one open keeps it."""
    destination = Path(os.path.realpath(path))
    staged = destination.parent / f".{secrets.token_hex(8)}{STAGED_SUFFIX}"
    try:
        with staged.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            staged.chmod(stat.S_IMODE(destination.stat().st_mode))
        staged.replace(destination)
    finally:
        with contextlib.suppress(OSError):
            staged.unlink()
