"""Weights that `SessionOptions.add_initializer` replaces.

ONNX Runtime gives them only to its own kernels, and shows a provider the model's. So that method is made to
leave a note in the options.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from stridewise.errors import Error

_PREFIX = "stridewise.initializer."
# ONNX Runtime too leaves it to the caller to keep them.
_values: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


@functools.cache
def watch(session_options: Any) -> None:
    """It takes ONNX Runtime's class."""
    original = session_options.add_initializer

    @functools.wraps(original)
    def add_initializer(options: Any, name: str, value: Any) -> None:
        original(options, name, value)
        _values[str(id(value))] = value
        options.add_session_config_entry(_PREFIX + name, str(id(value)))

    session_options.add_initializer = add_initializer


def added(config: Mapping[str, str]) -> dict[str, Any]:
    """The `OrtValue` for each name, from the entries of a session's options."""
    found = {
        key.removeprefix(_PREFIX): _values.get(x) for key, x in config.items() if key.startswith(_PREFIX)
    }
    for name, value in found.items():
        if value is None:
            raise Error(f'the OrtValue for initializer "{name}" is gone; keep it as long as the session')
    return found
