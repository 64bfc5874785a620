"""The nodes that the host directs: it reads a count or a condition back, and picks what to run next."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import NodeProto

from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx import expansion, ordering, schemas, support, tensors
from stridewise.frontends.tensor import Tensor
from stridewise.sessions import values
from stridewise.sessions.counting import Compress, NonZero, Unique
from stridewise.sessions.engine import Function
from stridewise.sessions.schedule import Schedule
from stridewise.sessions.suppression import NonMaxSuppression
from stridewise.sessions.values import Value

# Takes the node's inputs and every value known so far, and gives the node's outputs.
Action = Callable[[list[Value], Mapping[str, Value]], Sequence[Value]]

_COUNTING: dict[str, Any] = {each.__name__: each for each in (Compress, NonMaxSuppression, NonZero, Unique)}
# If these inputs of an operator are static, it can be part of a stage.
_DECIDING = {
    "Compress": slice(1, 2),
    "If": slice(1),
    "Loop": slice(2),
    "NonZero": slice(1),
    "Unique": slice(1),
}


class HostDirector:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._functions = model, support.local_functions(model)

    def must_direct(self, node: NodeProto, is_static: Sequence[bool]) -> bool:
        if support.function_key(node) in self._functions:
            return False
        name = support.operator_name(node)
        return name == "NonMaxSuppression" or (name in _DECIDING and not all(is_static[_DECIDING[name]]))

    def can_step_into(self, node: NodeProto) -> bool:
        name = support.operator_name(node)
        return name in ("If", "Loop") or support.function_key(node) in self._functions

    def step(self, node: NodeProto, schedule: Schedule) -> "_Step":
        with_label = functools.partial(_labelled, node)
        return _Step(node, schedule, with_label(self._action, node, schedule))

    def _action(self, node: NodeProto, schedule: Schedule) -> Action:
        if support.function_key(node) in self._functions:
            body = schedule.nested(self._inlined(node))
            return lambda inputs, known: body.run(known)
        if node.op_type in _COUNTING:
            return self._counting(node, schedule)
        graphs = {a.name: a.g for a in node.attribute if a.HasField("g")}
        wanted = ["then_branch", "else_branch"] if node.op_type == "If" else ["body"]
        require(set(graphs) == set(wanted), f"it must have the graphs {' and '.join(wanted)}")
        if node.op_type == "If":
            then, otherwise = (schedule.nested(graphs[name]) for name in wanted)
            return functools.partial(_branch, then, otherwise)
        return _Loop(schedule, graphs["body"])

    def _counting(self, node: NodeProto, schedule: Schedule) -> Action:
        _, schema = support.definition(node, schemas.opset_versions(self._model))
        assert schema is not None
        attributes = {attribute.name: attribute for attribute in node.attribute}
        operator = _COUNTING[node.op_type](schedule.engine, {name: a.i for name, a in attributes.items()})

        @functools.cache
        def check(*types: np.dtype | None) -> None:
            with schedule.engine.compiling:
                g = Graph()
                schemas.check(schema, [None if t is None else g.constant(0, t) for t in types], attributes)

        def apply(inputs: list[Value], known: Mapping[str, Value]) -> Sequence[Value]:
            operands = [x if x is None else values.as_tensor(x, "each input") for x in inputs]
            check(*(None if x is None else x.dtype for x in operands))
            return operator.apply(*operands)

        return apply

    def _inlined(self, call: NodeProto) -> onnx.GraphProto:
        """A graph that computes the call's outputs from the values around it."""
        outputs = [onnx.ValueInfoProto(name=name) for name in call.output if name]
        inputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(call.input) if name]
        model = onnx.ModelProto(
            ir_version=self._model.ir_version,
            opset_import=self._model.opset_import,
            functions=self._model.functions,
            graph=onnx.GraphProto(node=[call], input=inputs, output=outputs),
        )
        expansion.require_every_branch_fits(model)
        try:
            graph = onnx.inliner.inline_local_functions(model).graph
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise Error(f"the function cannot be inlined: {error}") from None
        inlined = all(support.function_key(node) != support.function_key(call) for node in graph.node)
        require(inlined, "its shapes depend on data, so the function must use the same opsets as the model")
        graph.ClearField("input")
        return graph


class _Step:
    def __init__(self, node: NodeProto, schedule: Schedule, action: Action) -> None:
        self._node, self._action = node, action
        self.inputs = schedule.run_time_values(ordering.names_read(node))

    def run(self, known: Mapping[str, Value]) -> dict[str, Value]:
        inputs = [known[name] if name else None for name in self._node.input]
        results = _labelled(self._node, self._action, inputs, known)
        names = self._node.output
        if len(results) < len(names):
            names = [name for name in names if name]
        if len(results) < len(names):
            raise Error(f"{_label(self._node)}: it has {len(names)} outputs, but gives only {len(results)}")
        return {name: result for name, result in zip(names, results) if name}


def _label(node: NodeProto) -> str:
    return f'node "{ordering.label(node)}" ({node.op_type})'


def _labelled(node: NodeProto, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Error as error:
        if str(error).startswith('node "'):
            raise
        raise Error(f"{_label(node)}: {error}") from None


def _branch(
    then: Schedule, otherwise: Schedule, inputs: list[Value], known: Mapping[str, Value]
) -> list[Value]:
    require(len(inputs) == 1, "it must have one input")
    return (then if values.single(inputs[0], '"cond"') else otherwise).run(known)


class _Loop:
    """Runs the body's programs once for each step, so the number of steps costs no compilation."""

    def __init__(self, schedule: Schedule, body: onnx.GraphProto) -> None:
        self._graph, self._body = body, schedule.nested(body)
        self._stack = Function(schedule.engine, _stacked)

    def __call__(self, inputs: list[Value], known: Mapping[str, Value]) -> list[Value]:
        limit, condition = [*inputs, None, None][:2]
        carried = inputs[2:]
        names, count = [value.name for value in self._graph.input], len(carried)
        fits = len(names) == count + 2 and len(self._graph.output) > count
        require(fits, f"its body must take and give a condition and {count} carried values")
        goes_on = condition is None or values.single(condition, '"cond"')
        rows = []
        for number in itertools.count() if limit is None else range(int(values.single(limit, '"M"'))):
            if not goes_on:
                break
            given = dict(zip(names, [np.array(number, np.int64), np.array(True), *carried]))
            condition, *results = self._body.run({**known, **given})
            goes_on = values.single(condition, "the condition of its body")
            carried = results[:count]
            rows.append(results[count:])
        if not rows:
            return [*carried, *map(_no_rows, self._graph.output[count + 1 :])]
        return [*carried, *map(self._collected, zip(*rows))]

    def _collected(self, column: Sequence[Value]) -> Value:
        arrays = [values.exact(values.as_tensor(value, "what each step gives")) for value in column]
        require(len({array.shape for array in arrays}) == 1, "its steps give results of different shapes")
        # Repeating the last row up to a power of two saves compiling for every number of steps.
        rows = arrays + arrays[-1:] * ((1 << (len(arrays) - 1).bit_length()) - len(arrays))
        stacked = self._stack({f"row{number}": row for number, row in enumerate(rows)})["stacked"]
        return values.padded(stacked, (len(arrays), *arrays[0].shape))


def _stacked(g: Graph, **rows: Tensor) -> dict[str, Tensor]:
    return {"stacked": g.concat([row[None] for row in rows.values()])}


def _no_rows(declared: onnx.ValueInfoProto) -> np.ndarray:
    tensor = declared.type.tensor_type
    require(
        tensor.elem_type, f'it took no steps, and its body does not declare the type of "{declared.name}"'
    )
    return np.zeros(
        (0, *(max(d.dim_value, 0) for d in tensor.shape.dim)), tensors.dtype_for(tensor.elem_type)
    )
