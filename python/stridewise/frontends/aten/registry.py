"""The ATen operators that are imported directly. Any other goes through PyTorch's decomposition of it.

An operator's function takes the graph and then the arguments of its schema, with the defaults filled in. It
may also ask for `result`, the description of what PyTorch returns, and `operands`, those of its arguments.
Results are cast to PyTorch's types afterwards. One of several results may be a function, which is called
only if that result is used, or None if it cannot be computed. A function that returns None leaves those
arguments to the decomposition.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from stridewise.errors import Error
from stridewise.frontends.graph import Graph

Function = Callable[..., Any]

_OPERATORS: dict[str, Function] = {}
_signature = functools.cache(inspect.signature)
# Where a result lies, and in which type, is taken from its description.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}


def operator(*names: str) -> Callable[[Function], Function]:
    """A name is "add" for all overloads of `aten.add`, "max.dim" for one, or "prims.iota"."""

    def register(function: Function) -> Function:
        _OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def _find(op: torch._ops.OpOverload) -> Function | None:
    overload = str(op).removeprefix("aten.")
    return _OPERATORS.get(overload) or _OPERATORS.get(overload.rpartition(".")[0])


def apply(g: Graph, op: torch._ops.OpOverload, args: Any, kwargs: Any, **facts: Any) -> Any:
    """None if the operator is left to its decomposition."""
    if not (function := _find(op)):
        return None
    positional, named = list(args), {}
    for parameter in op._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _PLACEMENT:
            named[parameter.name] = value
    named |= {name: fact for name, fact in facts.items() if name in _signature(function).parameters}
    try:
        _signature(function).bind(g, *positional, **named)
    except TypeError:
        raise Error("this overload is not supported") from None
    return function(g, *positional, **named)
