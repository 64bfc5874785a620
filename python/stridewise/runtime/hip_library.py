"""Finds libamdhip64.so. Two copies in one process know nothing of each other's memory and streams."""

import ctypes.util
import importlib.util
import os
import re
from pathlib import Path

_NAME = "libamdhip64.so*"


def loaded() -> list[str]:
    """The copies that this process has already loaded."""
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return []
    return list(dict.fromkeys(re.findall(r" (/.*/libamdhip64[^/\n]*\.so[.\w-]*)$", maps, re.MULTILINE)))


def preferred() -> str | None:
    """The copy that another library uses, or that the user names, or that PyTorch will load."""
    return next(iter(loaded()), None) or _named() or _in_package("torch") or _in_package("_rocm_sdk_core")


def installed() -> str | None:
    """A copy that was installed for its own sake: its owner does not want to simulate."""
    return _named() or _under("/opt/rocm") or ctypes.util.find_library("amdhip64")


def _named() -> str | None:
    return _under(os.environ.get("ROCM_PATH")) or _under(os.environ.get("ROCM_HOME"))


def _in_package(name: str) -> str | None:
    try:
        package = importlib.util.find_spec(name)
    except ValueError:
        return None
    return _under(next(iter(package.submodule_search_locations or ()), None)) if package else None


def _under(root: str | None) -> str | None:
    """Without the development files, only a name that ends in a version exists."""
    return min(map(str, Path(root, "lib").glob(_NAME)), default=None) if root else None
