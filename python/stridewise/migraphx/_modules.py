"""`module`, its instructions and their operators. Adding an instruction builds it in a `Graph` at once."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise.errors import Error
from stridewise.migraphx import _operators
from stridewise.migraphx._arguments import argument
from stridewise.migraphx._operators import OPERATORS, TAKE_SCALARS
from stridewise.migraphx._ranges import Symbols
from stridewise.migraphx._refusals import Refusal, left_out, refusing, unsupported
from stridewise.migraphx._shapes import braced, is_rank_zero, shape, shape_of, spec_of

if TYPE_CHECKING:
    from stridewise import Graph

PARAMETER, LITERAL, RETURN = "@param", "@literal", "@return"
_MOST_ELEMENTS_SHOWN = 10
# The values of instructions that have been built again.
Known = Mapping["instruction_ref", Any]


class op:
    pooling_mode = _operators.pooling_mode
    rnn_direction = _operators.rnn_direction

    def __init__(self, name: str, /, **attributes: Any) -> None:
        if name not in (*OPERATORS, "if"):
            raise unsupported(f'the operator "{name}"', f"it has {', '.join(sorted([*OPERATORS, 'if']))}")
        parameters = inspect.signature(OPERATORS[name]).parameters.values() if name in OPERATORS else ()
        defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
        if unknown := attributes.keys() - defaults.keys():
            raise Refusal(f'{name} has no attribute "{min(unknown)}"; it has {", ".join(defaults) or "none"}')
        self._name = name
        self._values = {key: np.asarray(value).tolist() for key, value in (defaults | attributes).items()}

    def name(self) -> str:
        return self._name

    def values(self) -> dict[str, Any]:
        return dict(self._values)

    def __repr__(self) -> str:
        values = ",".join(f"{key}={_attribute_text(value)}" for key, value in self._values.items())
        return f"{self._name}[{values}]" if values else self._name


def listed_op(name: str, **values: Any) -> op:
    """One that only appears in listings, and cannot be added to a module."""
    result = object.__new__(op)
    result._name, result._values = name, values
    return result


class instruction_ref:
    def __init__(
        self, operator: op, inputs: Sequence["instruction_ref"], shapes: Sequence[shape], value: Any
    ) -> None:
        self._operator, self._inputs, self._shapes = operator, list(inputs), list(shapes)
        # A tensor, a tuple of them, or None in a compiled program.
        self._value = value
        self._literal: argument | None = None
        self._branches: list[module] = []
        self._outputs: list[instruction_ref] = []
        for each in dict.fromkeys(inputs):
            each._outputs.append(self)

    def get_literal(self) -> argument:
        if self._literal is None:
            raise unsupported("get_literal here", "it gives back only what add_literal was given")
        return self._literal

    def name(self) -> str:
        return self._operator.name()

    def inputs(self) -> list["instruction_ref"]:
        return list(self._inputs)

    def outputs(self) -> list["instruction_ref"]:
        return list(self._outputs)

    def op(self) -> op:
        return self._operator

    def shape(self) -> shape:
        if len(self._shapes) != 1:
            raise unsupported("tuple shapes", "ask for the shape of a get_tuple_elem instruction")
        return self._shapes[0]


class module:
    def __init__(self, name: str, graph: Callable[[], "Graph"]) -> None:
        self._name, self._graph = name, graph
        self._instructions: list[instruction_ref] = []
        self._parameters: dict[str, instruction_ref] = {}

    add_macro = left_out("macros", "add their operators with add_instruction")
    insert_macro = add_macro

    @refusing()
    def add_parameter(self, name: str, shape: shape) -> instruction_ref:
        if self._name != "main":
            raise unsupported("parameters of submodules", "use the main module's instructions there")
        if shape.dynamic():
            lens, strides = Symbols().shape(name, shape.dyn_dims(), []), None
        else:
            lens, strides = ([], []) if is_rank_zero(shape) else (shape.lens(), shape.strides())
        return self._parameter(name, shape, self._graph().input(name, lens, spec_of(shape).dtype, strides))

    @refusing()
    def add_literal(self, data: Any) -> instruction_ref:
        given = argument(data)
        values = np.array(given).reshape(() if is_rank_zero(given.get_shape()) else given.get_shape().lens())
        added = self._record(listed_op(LITERAL), [], self._graph().constant(values))
        added._literal = argument(values)
        return added

    def add_instruction(
        self, op: op, args: Sequence[instruction_ref], mod_args: Sequence["module"] = ()
    ) -> instruction_ref:
        # A branch's condition is not known yet, so it has no checks until an `if` builds it again.
        with refusing(), self._checking_only_if(None if self._name == "main" else False):
            values = dict(zip(args, self._values_of(args)))
            added = self._record(op, args, self._built(len(self._instructions), op, args, mod_args, values))
        added._branches = list(mod_args)
        return added

    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        self._graph()
        self._values_of(args)
        return self._append(listed_op(RETURN), args, [], None)

    def replace_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        added = self.add_return(args)
        for stale in [each for each in self if each.name() == RETURN and each is not added]:
            self._instructions.remove(stale)
            for operand in set(stale._inputs):
                operand._outputs.remove(stale)
        return added

    def __iter__(self) -> Iterator[instruction_ref]:
        return iter(self._instructions)

    def __repr__(self) -> str:
        return self._text(self._names())

    def _returned(self) -> list[instruction_ref]:
        """Without a return, the last instruction is the result."""
        for each in reversed(self._instructions):
            if each.name() == RETURN:
                return each.inputs()
        computed = [each for each in self if each.name() not in (PARAMETER, LITERAL)]
        return computed[-1:] or self._instructions[:1]

    def _checking_only_if(self, is_taken: Any) -> AbstractContextManager[None]:
        # Imported here, since a slim install has this package but no compiler.
        from stridewise.dialects.building import checks

        return checks.only_if(self._graph(), is_taken)

    def _built(
        self, number: int, op: op, args: Sequence[instruction_ref], branches: Sequence["module"], known: Known
    ) -> Any:
        from stridewise.frontends.graph import at_node

        graph, name, values = self._graph(), op.name(), [known.get(each, each._value) for each in args]
        with at_node(graph, f"{self._name}:@{number}", name):
            try:
                if name == "if":
                    return _select(graph, values, branches, known)
                if name not in OPERATORS or branches:
                    raise unsupported(f"adding {name} like this", "make the operator with migraphx.op")
                if name not in TAKE_SCALARS:
                    values = [x if isinstance(x, tuple) or x.ndim else x[None] for x in values]
                return OPERATORS[name](graph, *values, **op.values())
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                given = "; ".join(str(each._shapes) for each in args) or "no inputs"
                raise Error(f"{op} cannot be applied to {given}: {error}") from error

    def _as_branch(self, is_taken: Any, outer: Known) -> list[Any]:
        """Its results, built again with checks that count only if it is taken."""
        known = dict(outer)
        with self._checking_only_if(is_taken):
            for number, each in enumerate(self):
                if each.name() not in (LITERAL, RETURN):
                    known[each] = self._built(number, each.op(), each._inputs, each._branches, known)
        return [known.get(each, each._value) for each in self._returned()]

    def _parameter(self, name: str, declared: shape, value: Any) -> instruction_ref:
        self._parameters[name] = self._append(listed_op(PARAMETER, parameter=name), [], [declared], value)
        return self._parameters[name]

    def _record(self, operator: op, inputs: Sequence[instruction_ref], value: Any) -> instruction_ref:
        return self._append(operator, inputs, list(map(shape_of, tensors_in(value))), value)

    def _append(
        self, operator: op, inputs: Sequence[instruction_ref], shapes: Sequence[shape], value: Any
    ) -> instruction_ref:
        self._instructions.append(instruction_ref(operator, inputs, shapes, value))
        return self._instructions[-1]

    def _values_of(self, args: Sequence[instruction_ref]) -> list[Any]:
        from stridewise.dialects.building.tensor import builder_of

        for each in args:
            if not isinstance(each, instruction_ref) or each._value is None:
                raise Refusal("each of `args` must come from add_parameter, add_literal or add_instruction")
            if any(builder_of(tensor) is not self._graph() for tensor in tensors_in(each._value)):
                raise Refusal(f"the {each.name()} instruction in `args` belongs to another program")
        return [each._value for each in args]

    def _names(self) -> dict[instruction_ref, str]:
        prefix = "" if self._name == "main" else f"{self._name}:"
        numbered = {each: f"{prefix}@{number}" for number, each in enumerate(self)}
        return numbered | {each: name for name, each in self._parameters.items()}

    def _text(self, names: dict[instruction_ref, str]) -> str:
        return "".join(map(functools.partial(_line, names), self))

    def print(self) -> None:
        print(self)


def tensors_in(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _select(
    graph: "Graph", values: Sequence[Any], branches: Sequence[module], known: Known
) -> tuple[Any, ...]:
    """Both branches are computed."""
    from stridewise.dialects.building.assumptions import assume_equal

    (condition,), (chosen, other) = values, branches
    condition = graph.cast(graph.reshape(condition, ()), "bool")
    pairs = list(zip(chosen._as_branch(condition, known), other._as_branch(~condition, known), strict=True))
    misfit = "the two branches must return the same types and lens"
    for x, y in pairs:
        if x.dtype != y.dtype:
            raise Error(misfit)
        assume_equal(graph, x.shape or (1,), y.shape or (1,), misfit)
    return tuple(graph.where(condition, x, y) for x, y in pairs)


def _line(names: dict[instruction_ref, str], instruction: instruction_ref) -> str:
    text = f"{PARAMETER}:{names[instruction]}" if instruction.name() == PARAMETER else str(instruction.op())
    if instruction.name() == LITERAL:
        is_shown = instruction._literal is not None and instruction.shape().elements() <= _MOST_ELEMENTS_SHOWN
        text += braced([instruction._literal if is_shown else " ... "])
    if instruction._inputs:
        text += f"({','.join(names.get(each, '?') for each in instruction._inputs)})"
    if shapes := instruction._shapes:
        text += f" -> {shapes[0] if len(shapes) == 1 else shapes}"
    return f"{names[instruction]} = {text}\n"


def _attribute_text(value: Any) -> str:
    return braced(value) if isinstance(value, list) else str(int(value) if isinstance(value, bool) else value)
