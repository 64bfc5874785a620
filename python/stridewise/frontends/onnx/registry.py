"""The table of operators. Each is a function of the graph, the node's inputs, and its attributes by name.

The signature is the whole declaration. An attribute without a parameter is refused, and so are a value
outside a `Literal` and an input annotated as `None`. An input annotated as `Ints`, `int`, `bool` or
`np.ndarray` must be constant and arrives as its value, so that one parameter serves both the opsets where it
is an attribute and those where it is an input. A function with several results may yield them: it is only
run as far as the model uses them. A keyword annotated as a dataclass stands for that class's fields, so that
operators can share a group of attributes. `Sizes` and `Int` are as `Ints` and `int`, but may also follow from
changing sizes, and then arrive as expressions.
"""

import collections
import functools
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from stridewise.dialects.building import arguments
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx import float_sizes
from stridewise.frontends.onnx.constants import Constants
from stridewise.frontends.onnx.scopes import ResolvedGraph
from stridewise.frontends.onnx.values import TensorSequence, Value, kind_of
from stridewise.support import limits
from stridewise.support.sizes import Int, Size, Undecided, bounds, dims_of

Ints = tuple[int, ...]
Sizes = tuple[Int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


class Subgraph(Protocol):
    @property
    def graph(self) -> ResolvedGraph: ...

    def __call__(
        self, *inputs: Value, outputs: Sequence[int] | None = None, steps_left: int = 0
    ) -> list[Value]:
        """Imports a graph attribute in place, and gives its outputs, or those at some positions.

        A loop gives the steps that it has left, with this one, so that too many are refused at once.
        """


@dataclass(frozen=True)
class Node:
    """Given to a function that has a parameter named `node`."""

    opset: int
    output_count: int
    constants: Constants
    # By position. The function may give None for any other output.
    used_outputs: Sequence[int]
    # Each call gives a u64 scalar for new random numbers. Only an operator that `is_random` may call it.
    random_key: Callable[[], Tensor]


def _single(value: np.ndarray, name: str) -> Any:
    if value.size != 1:
        raise Error(f'"{name}" must have one element, not shape {value.shape}')
    return value.item()


def _size(value: np.ndarray, name: str) -> Int:
    x = _single(value, name)
    if isinstance(x, float_sizes.Ratio):
        if not x.is_whole:
            raise Undecided(f'"{name}"', dims_of((x.top, x.bottom)))
        return x.top
    return x if isinstance(x, Size) else int(x)


_FROM_SIZES: dict[Any, Callable[[np.ndarray, str], Any]] = {
    Sizes: lambda value, name: arguments.sizes(value.ravel().tolist(), f'"{name}"'),
    Size: _size,
}
_FROM_CONSTANT: dict[Any, Callable[[np.ndarray, str], Any]] = {
    **_FROM_SIZES,
    Ints: lambda value, name: arguments.integers(value.ravel().tolist(), f'"{name}"'),
    int: lambda value, name: int(_single(value, name)),
    bool: lambda value, name: bool(_single(value, name)),
    np.ndarray: lambda value, name: value,
}


class Operator:
    def __init__(
        self,
        function: Callable[..., Any],
        gives_views: bool,
        in_any_opset: bool,
        is_random: bool,
        ranged: bool,
    ) -> None:
        self.ranged = ranged
        self.gives_views, self.in_any_opset, self.is_random = gives_views, in_any_opset, is_random
        # A row of a table may wrap its function in `functools.partial`.
        module = getattr(function, "func", function).__module__
        self.family = module.rpartition(".operators.")[2].partition(".")[0].replace("_", " ")
        self._function = function
        self._declared = inspect.signature(function)
        # For each parameter that is a group, what its fields are called in `signature`.
        self._groups: dict[str, dict[str, str]] = {}
        flat: list[inspect.Parameter] = []
        for each in self._declared.parameters.values():
            if fields := _fields(each):
                self._groups[each.name] = {name: field.name for name, field in fields.items()}
            flat += fields.values() or [each]
        flat.sort(key=lambda each: each.kind)
        # Only the last inputs can be left off.
        last = max(
            n for n, p in enumerate(flat) if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty
        )
        self.signature = inspect.Signature([p.replace(default=p.empty) for p in flat[:last]] + flat[last:])

    def refusals(self, has_input: Sequence[bool], attributes: Mapping[str, Any]) -> Iterator[str]:
        """What the signature alone rules out."""
        parameters = self.signature.parameters
        for parameter, is_given in zip(list(parameters.values())[1:], has_input):
            if is_given and parameter.annotation is None:
                yield f'input "{parameter.name}" is not supported'
        for name, given in attributes.items():
            if name not in parameters:
                yield f'attribute "{name}" is not supported'
                continue
            wanted = _wanted(parameters[name])
            if typing.get_origin(wanted) is Literal and given not in typing.get_args(wanted):
                choices = ", ".join(map(repr, typing.get_args(wanted)))
                yield f'"{name}" is {given!r}, which is not supported; it can be {choices}'

    def constant_inputs(self, chosen: Sequence[bool]) -> list[str]:
        """The names of those among the chosen inputs that must be constant."""
        parameters = zip(list(self.signature.parameters.values())[1:], chosen)
        return [each.name for each, is_chosen in parameters if is_chosen and _wanted(each) in _FROM_CONSTANT]

    def apply(
        self, graph: Graph, node: Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Iterable[Value | None]:
        parameters = self.signature.parameters
        for refusal in self.refusals([x is not None for x in inputs], attributes):
            raise Error(refusal)
        context = {"node": node} if "node" in parameters else {}
        try:
            call = self.signature.bind(graph, *inputs, **attributes, **context)
        except TypeError as error:
            raise Error(f"its inputs and attributes do not fit: {error}") from None
        given = {name: _argument(parameters[name], x, node.constants) for name, x in call.arguments.items()}
        for name, fields in self._groups.items():
            members = {field: given.pop(own) for field, own in fields.items() if own in given}
            given[name] = self._declared.parameters[name].annotation(**members)
        call = inspect.BoundArguments(self._declared, collections.OrderedDict(given))
        results = self._function(*call.args, **call.kwargs)
        return [results] if isinstance(results, Value) else results


def _fields(parameter: inspect.Parameter) -> dict[str, inspect.Parameter]:
    """Those of a group. Its inputs take its name too, since an operator may have two of one kind."""
    is_group = bool(is_dataclass(parameter.annotation)) and parameter.annotation not in (Node, TensorSequence)
    fields = inspect.signature(parameter.annotation).parameters if is_group else {}
    return {
        n: f if f.kind is f.KEYWORD_ONLY else f.replace(name=f"{parameter.name}_{n}")
        for n, f in fields.items()
    }


def _wanted(parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    choices = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    return Size if Size in choices else choices[0]


def _argument(parameter: inspect.Parameter, given: Any, constants: Constants) -> Any:
    if parameter.kind is parameter.VAR_POSITIONAL:
        one = parameter.replace(kind=parameter.POSITIONAL_ONLY)
        return tuple(_argument(one, each, constants) for each in given)
    if given is None:
        if parameter.annotation is Tensor and parameter.default is parameter.empty:
            raise Error(f'input "{parameter.name}" is missing')
        return None if parameter.default is parameter.empty else parameter.default
    wanted = _wanted(parameter)
    kind = TensorSequence if wanted is TensorSequence else Tensor
    takes_any_kind = parameter.annotation in (Value, Value | None)
    if isinstance(given, Value) and not (takes_any_kind or isinstance(given, kind)):
        raise Error(f'"{parameter.name}" cannot be {kind_of(given)}')
    if isinstance(given, Tensor) and wanted in _FROM_CONSTANT:
        if wanted in (Ints, Sizes):
            shortest, _ = bounds(math.prod(given.shape))
            limits.LIST_LENGTH.check(shortest, f'"{parameter.name}" lists {{}} numbers')
        required = constants.required_sizes if wanted in _FROM_SIZES else constants.required_value
        return _FROM_CONSTANT[wanted](required(given, parameter.name), parameter.name)
    return given


# By name, which has a prefix outside ONNX's own domain: "com.microsoft.Gelu".
OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str,
    gives_views: bool = False,
    in_any_opset: bool = False,
    is_random: bool = False,
    ranged: bool = False,
) -> Callable[[Function], Function]:
    """Unless it `gives_views`, the importer makes sure that an operator's results are dense and new.

    `in_any_opset` is for those that ONNX Runtime puts in ONNX's domain where ONNX does not define them.
    One that `is_random` may give other results for the same inputs. Only one that is `ranged` is given
    tensors of changing shapes. It must be right at every size, though `size == 1` is False for such a one.
    """

    def register(function: Function) -> Function:
        made = Operator(function, gives_views, in_any_opset, is_random, ranged)
        OPERATORS.update(dict.fromkeys(names, made))
        return function

    return register


def rounded_once(function: Function) -> Function:
    """Computes an operator of several steps in f32 at least, and gives it the type of its first input."""

    @functools.wraps(function)
    def wrapper(g: Graph, x: Tensor, *others: Any, **attributes: Any) -> Tensor:
        return g.cast(function(g, widened(x), *map(widened, others), **attributes), x.dtype)

    return typing.cast(Function, wrapper)
