"""Stridewise: an MLIR inference compiler for AMD GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from stridewise.errors import Error
from stridewise.errors import needing_compiler as _needing_compiler
from stridewise.runtime import conversions as _conversions
from stridewise.runtime.program import Program, load
from stridewise.runtime.status import raise_pending_errors
from stridewise.support import llvm_isolation as _llvm_isolation
from stridewise.support.sizes import Dim

if TYPE_CHECKING:
    from stridewise.api import compile
    from stridewise.dialects.building.builder import Builder
    from stridewise.dialects.building.tensor import Op, Tensor
    from stridewise.frontends.graph import Graph
    from stridewise.generation.generator import Generator
    from stridewise.patterns.definition import Pattern, pattern
    from stridewise.sessions.session import InferenceSession

__all__ = [
    "Builder",
    "Dim",
    "Error",
    "Generator",
    "Graph",
    "InferenceSession",
    "Op",
    "Pattern",
    "Program",
    "Tensor",
    "compile",
    "load",
    "pattern",
    "raise_pending_errors",
]

# Imported on first use, so that loading and running a program needs no MLIR.
_COMPILER = {
    "Builder": "dialects.building.builder",
    "Generator": "generation.generator",
    "Graph": "frontends.graph",
    "InferenceSession": "sessions.session",
    "Op": "dialects.building.tensor",
    "Pattern": "patterns.definition",
    "Tensor": "dialects.building.tensor",
    "compile": "api",
    "pattern": "patterns.definition",
}

_llvm_isolation.install()
_conversions.compile_copy = lambda *layouts: importlib.import_module(f"{__name__}.api").compile_copy(*layouts)


def __getattr__(name: str) -> Any:
    if name not in _COMPILER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _needing_compiler():
        return getattr(importlib.import_module(f"{__name__}.{_COMPILER[name]}"), name)


def __dir__() -> list[str]:
    return __all__
