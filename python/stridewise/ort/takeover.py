"""Answers an unchanged application's requests for other providers with ours.

A plugin that took MIGraphX's name would be listed but never used, so this changes ONNX Runtime's Python
class. It stays the same class, since applications derive from it.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from stridewise.errors import Error
from stridewise.ort import initializers, register
from stridewise.sessions.ort import providers
from stridewise.sessions.ort.providers import ANY_DEVICE_ID, CPU, NAME

_VARIABLE = "STRIDEWISE_REPLACE"
_STARTUP = Path(__file__).with_name("startup")
_SUFFIX = "ExecutionProvider"
ALWAYS = ("MIGraphX", "ROCM")
ON_REQUEST = ("CUDA", "Tensorrt", "CPU")


def environment(further: Iterable[str]) -> dict[str, str]:
    """The variables that have a Python process, and its children, call `install`."""
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    variables = {"PYTHONPATH": os.pathsep.join(dict.fromkeys([str(_STARTUP), *paths]))}
    return variables | ({_VARIABLE: names} if (names := ",".join(further)) else {})


def install(onnxruntime: Any) -> None:
    further = [name.strip() for name in os.environ.get(_VARIABLE, "").split(",") if name.strip()]
    if unknown := set(further) - {*ALWAYS, *ON_REQUEST}:
        raise Error(f'{_VARIABLE} has "{min(unknown)}"; use some of {", ".join(ON_REQUEST)}, with commas')
    # Ours is first, since some applications keep certain models off MIGraphX.
    replaced = [NAME, *(name + _SUFFIX for name in (*ALWAYS, *further))]
    available, session = onnxruntime.get_available_providers, onnxruntime.InferenceSession

    @functools.wraps(available)
    def get_available_providers() -> list[str]:
        return list(dict.fromkeys([*(name for name in replaced if name != CPU), *available()]))

    initializers.watch(onnxruntime.SessionOptions)
    onnxruntime.get_available_providers = get_available_providers
    session.__init__ = _translating(session.__init__, replaced)
    session.set_providers = _translating(session.set_providers, replaced)


def _translating(method: Callable[..., None], replaced: list[str]) -> Callable[..., None]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def translating(*arguments: Any, **keywords: Any) -> None:
        call = signature.bind(*arguments, **keywords)
        asked = providers.listed(call.arguments.get("providers"), call.arguments.get("provider_options"))
        if (given := _translated(asked or {CPU: {}}, replaced)) is not None:
            register()
            call.arguments.update(providers=list(given.items()), provider_options=None)
        method(*call.args, **call.kwargs)

    return translating


def _translated(asked: Mapping[str, dict[str, str]], replaced: list[str]) -> dict[str, dict[str, str]] | None:
    """Ours stands where the first that it replaces did, and an earlier one's options win."""
    given: dict[str, dict[str, str]] = {}
    for name, options in asked.items():
        if name not in replaced:
            given[name] = options
        elif name == CPU:
            given |= {NAME: given.get(NAME, {}), CPU: options}
        else:
            given[NAME] = _for_plugin(providers.with_overrides(name, options)) | given.get(NAME, {})
    return given if NAME in given else None


def _for_plugin(options: Mapping[str, str]) -> dict[str, str]:
    """ONNX Runtime would use the CPU for an empty value, or for a `device_id` past the eight it allows."""
    return {ANY_DEVICE_ID if key == "device_id" else key: value for key, value in options.items() if value}
