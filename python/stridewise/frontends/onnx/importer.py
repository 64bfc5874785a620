"""Walks a model's graph, inlining its functions and branches, and builds each node with its operator."""

import contextlib
import dataclasses
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from mlir import ir
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from stridewise import limits
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import View
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx import model_file, ordering, schemas, support, tensors
from stridewise.frontends.onnx.constants import Constants
from stridewise.frontends.onnx.expansion import Expansion, require_importable
from stridewise.frontends.onnx.inputs import Shapes, declare_inputs, run_time_inputs
from stridewise.frontends.onnx.registry import OPERATORS, Node, Subgraph
from stridewise.frontends.onnx.values import Value, if_tensor, kind_of, tensors_in
from stridewise.frontends.tensor import Tensor
from stridewise.passes import cleanup


def import_model(
    model: model_file.ModelSource,
    *,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    input_strides: Shapes | None = None,
) -> Graph:
    """Builds the graph of an ONNX model, with `shapes` and `dims` fixing its symbolic dimensions."""
    return import_loaded(*model_file.load(model), shapes=shapes, dims=dims, input_strides=input_strides)


def import_loaded(
    proto: onnx.ModelProto,
    path: tensors.DataSource,
    *,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    input_strides: Shapes | None = None,
) -> Graph:
    graph = Graph()
    with _refusing_malformed("the model"):
        require_importable(proto)
        inputs = declare_inputs(graph, proto.graph, shapes or {}, dims or {}, input_strides or {})
        scope = Scope(ChainMap(), schemas.opset_versions(proto))
        results = Importer(graph, proto, path, Constants(inputs)).subgraph(proto.graph, scope)(
            *inputs.values()
        )
        for value, result in {v.name: (v, r) for v, r in zip(proto.graph.output, results)}.values():
            if not isinstance(result, Tensor):
                raise Error(f'output "{value.name}" is {kind_of(result)}, but only tensors can be outputs')
            tensors.require_declared_type(value, result.dtype)
            graph.output(value.name, result)
    erase_dead_ops(graph)
    return graph


@dataclasses.dataclass(frozen=True)
class Scope:
    # An initializer is a function until it is used. An input that a function's caller left out is None.
    values: ChainMap[str, Value | Callable[[], Tensor] | None]
    opsets: Mapping[str, int]
    # Those of the call, inside a function.
    attributes: Mapping[str, AttributeProto] = dataclasses.field(default_factory=dict)
    # What node names start with. None in ONNX's definition of an operator: those nodes are not the model's.
    prefix: str | None = ""
    depth: int = 0
    # How many more times the loops around these nodes are going to import them, this time included.
    repeats: int = 1

    def optional(self, name: str) -> Value | None:
        if name and name not in self.values:
            raise Error(f'"{name}" is not an input, an initializer or the output of any node')
        value = self.values[name] if name else None
        return value() if callable(value) else value

    def required(self, name: str) -> Value:
        value = self.optional(name)
        if value is None:
            raise Error(f'output "{name}" has no value')
        return value


class Importer:
    def __init__(
        self, graph: Graph, model: onnx.ModelProto, path: tensors.DataSource, constants: Constants
    ) -> None:
        self._graph = graph
        self._functions = support.local_functions(model)
        self._stored = functools.partial(tensors.stored_tensor, graph, model_path=path)
        self._constants = constants
        # The values that nodes have been given, which a computed result must not be a view of.
        self._operands: set[ir.Value] = set()
        self._expansion = Expansion(model, graph._budgets.nodes)

    def subgraph(self, graph: GraphProto, outer: Scope) -> Subgraph:
        stored = {t.name: t for t in graph.initializer} | {t.values.name: t for t in graph.sparse_initializer}
        # Every step of a loop shares these.
        initializers = {
            name: functools.cache(functools.partial(self._stored, t)) for name, t in stored.items()
        }
        parameters = [value.name for value in run_time_inputs(graph)]
        results = [value.name for value in graph.output]

        def inline(*inputs: Value, outputs: Sequence[int] | None = None, steps_left: int = 0) -> list[Value]:
            if len(inputs) != len(parameters):
                raise Error(f'graph "{graph.name}" has {len(parameters)} inputs, but is given {len(inputs)}')
            repeats = outer.repeats * steps_left or 1
            if steps_left:
                self._graph._budgets.steps.expect(repeats)
                self._graph._budgets.steps.spend(1)
            values = outer.values.new_child({**initializers, **dict(zip(parameters, inputs))})
            scope = dataclasses.replace(outer, values=values, depth=outer.depth + 1, repeats=repeats)
            return self.inline(graph.node, results if outputs is None else _pick(results, outputs), scope)

        return inline

    def inline(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope) -> list[Value]:
        limits.NESTING.check(scope.depth, "functions and branches are nested {} deep")
        needed = ordering.needed_nodes(nodes, outputs)
        self._expansion.expect(needed, outputs, scope.repeats)
        support.require_supported(needed, self._functions)
        used = {*outputs, *(name for node in needed for name in ordering.names_read(node))} - {""}
        for node in needed:
            located = scope.prefix is not None
            name = f"{scope.prefix}{ordering.label(node)}"
            with self._graph._node(name, node.op_type) if located else contextlib.nullcontext():
                self._expansion.count_one()
                with _refusing_malformed("the node"):
                    wanted = [position for position, output in enumerate(node.output) if output in used]
                    results = self._results(node, wanted, scope)
                scope.values.update(zip((node.output[position] for position in wanted), results))
        return [scope.required(name) for name in outputs]

    def _results(self, node: NodeProto, wanted: list[int], scope: Scope) -> list[Value]:
        """The node's outputs at the `wanted` positions."""
        inputs = [scope.optional(name) for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {each.name: each for each in schemas.resolved_attributes(node, scope.attributes)}
        if function := self._functions.get(support.function_key(node)):
            prefix = None if scope.prefix is None else f"{scope.prefix}{ordering.label(node)}/"
            return self._call(function, inputs, attributes, wanted, dataclasses.replace(scope, prefix=prefix))

        opset, schema = support.definition(node, scope.opsets)
        if schema is not None:
            schemas.check(schema, inputs, attributes)
        if scope.prefix is not None:
            read = [scope.optional(name) for name in ordering.names_read(node)]
            self._operands.update(tensor._value for value in read for tensor in tensors_in(value))

        operator = OPERATORS.get(support.operator_name(node))
        if operator is None:
            assert schema is not None
            body = schemas.body(schema, opset, node, inputs, attributes)
            results = self._call(body, inputs, attributes, wanted, dataclasses.replace(scope, prefix=None))
        else:
            decoded = {name: self._decoded(attribute, scope) for name, attribute in attributes.items()}
            context = Node(opset, len(node.output), self._constants, wanted)
            results = _pick(operator.apply(self._graph, context, inputs, decoded), wanted)
        if scope.prefix is not None and not (operator and operator.gives_views):
            results = [if_tensor(self._computed, result) for result in results]
        return [if_tensor(self._constants.folded, result) for result in results]

    def _call(
        self,
        function: FunctionProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        wanted: list[int],
        caller: Scope,
    ) -> list[Value]:
        if len(inputs) > len(function.input):
            raise Error(f"it has {len(inputs)} inputs, but the function takes {len(function.input)}")
        scope = Scope(
            ChainMap(dict(itertools.zip_longest(function.input, inputs))),
            {**caller.opsets, **schemas.opset_versions(function)},
            {default.name: default for default in function.attribute_proto} | dict(attributes),
            caller.prefix,
            caller.depth + 1,
            caller.repeats,
        )
        return self.inline(function.node, _pick(function.output, wanted), scope)

    def _decoded(self, attribute: AttributeProto, scope: Scope) -> Any:
        value = schemas.plain_value(attribute)
        if isinstance(value, GraphProto):
            return self.subgraph(value, scope)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._stored(value)
        return value

    def _computed(self, result: Tensor) -> Tensor:
        """Dense and in memory of its own, whichever views the operator's decomposition ended in."""
        source = result._value
        while source not in self._operands and isinstance(source.owner, View):
            source = source.owner.input
        is_new = source not in self._operands
        is_dense = result._type.layout == Layout.dense(result.shape)
        return result if is_new and is_dense else self._graph.contiguous(result)


def _pick(outputs: Iterable[Any], positions: Sequence[int]) -> list[Any]:
    available = list(itertools.islice(outputs, positions[-1] + 1))
    if len(available) <= positions[-1]:
        raise Error(f"the model uses output {positions[-1] + 1}, but only {len(available)} can be computed")
    return [available[position] for position in positions]


@contextlib.contextmanager
def _refusing_malformed(what: str) -> Iterator[None]:
    """Schemas do not state ranks, lengths or ranges, so a node with wrong ones can fail in any way."""
    try:
        yield
    except (ArithmeticError, LookupError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise Error(f"{what} is malformed ({reason}); check it with onnx.checker") from error
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Error(f"{what} is malformed: {error}") from None
    except ir.MLIRError as error:
        raise Error(f"{what} has sizes that are too large") from error


def erase_dead_ops(graph: Graph) -> None:
    cleanup.erase_dead_ops(modules.main_graph(graph._finished()))
