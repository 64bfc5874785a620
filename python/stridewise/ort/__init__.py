"""Stridewise as an execution provider of the stock `onnxruntime` package."""

import sys
from typing import TYPE_CHECKING

from stridewise.errors import Error, needing_compiler
from stridewise.ort import initializers
from stridewise.support import forking

if TYPE_CHECKING:
    from stridewise.ort.plugin import Plugin

__all__ = ["register"]

# Earlier ones cannot be asked for a plugin by its name.
_OLDEST = (1, 25)
_registering = forking.lock()
_plugin: "Plugin | None" = None
# A program may fill in its options before it registers us.
if session_options := getattr(sys.modules.get("onnxruntime"), "SessionOptions", None):
    initializers.watch(session_options)


def register() -> None:
    """Adds "StridewiseExecutionProvider" to ONNX Runtime, for `providers=[...]`. It may be called again."""
    global _plugin
    with needing_compiler():
        import onnxruntime

        from stridewise.ort.plugin import NAME, Plugin
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise Error(f"the provider needs onnxruntime {oldest} or later, not {onnxruntime.__version__}")
    with _registering, forking.postponed():
        if _plugin is None:
            initializers.watch(onnxruntime.SessionOptions)
            _plugin = Plugin()
            onnxruntime.register_execution_provider_library(NAME, _plugin.library.path)
