"""Runs the `ziglang` wheel's binary, which is the simulator's C compiler and linker."""

import importlib.metadata
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from stridewise.errors import Error, needing_compiler
from stridewise.support import forking


def version() -> str:
    with needing_compiler():
        return importlib.metadata.version("ziglang")


def build(arguments: Sequence[str], inputs: Sequence[bytes], suffix: str = ".o") -> bytes:
    """What `zig` makes of input files with these contents."""
    with forking.scratch_folder() as folder:
        paths = [Path(folder, f"{number}{suffix}") for number in range(len(inputs))]
        for path, content in zip(paths, inputs):
            path.write_bytes(content)
        output = Path(folder, "output")
        run(*arguments, *map(str, paths), "-o", str(output))
        return output.read_bytes()


def run(*arguments: str) -> None:
    """Runs `zig` with these arguments, such as `"ld.lld", "-shared", ...` or `"cc", ...`."""
    with needing_compiler():
        import ziglang

    binary = Path(ziglang.__file__).with_name("zig")
    # Zig fails without a writable cache, and a home directory may be read-only.
    with forking.scratch_folder() as scratch:
        environment = {
            **os.environ,
            "ZIG_GLOBAL_CACHE_DIR": str(scratch),
            "ZIG_LOCAL_CACHE_DIR": str(scratch),
        }
        try:
            finished = subprocess.run(
                [binary, *arguments], capture_output=True, text=True, errors="replace", env=environment
            )
        except OSError as error:
            raise Error(f"cannot run {binary}: {error.strerror}; reinstall the ziglang package") from error
    if finished.returncode != 0:
        raise Error(f"zig {arguments[0]} failed with status {finished.returncode}: {finished.stderr.strip()}")
