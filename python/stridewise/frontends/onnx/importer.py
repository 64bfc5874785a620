"""Walks a model's resolved graph, and builds each node with its operator."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from mlir import ir
from onnx import AttributeProto

from stridewise.dialects import module as modules
from stridewise.dialects.building import loops
from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import View
from stridewise.errors import Error
from stridewise.frontends.dimensions import GivenDims, GivenShapes
from stridewise.frontends.graph import Graph, at_node, budgets_of, module_of
from stridewise.frontends.onnx import model_file, schemas, scopes, snapshot, strings, support, tensors
from stridewise.frontends.onnx.constants import Constants
from stridewise.frontends.onnx.inputs import Shapes, declare_inputs
from stridewise.frontends.onnx.registry import OPERATORS, Node, Operator
from stridewise.frontends.onnx.scopes import Initializers, ResolvedGraph, ResolvedNode
from stridewise.frontends.onnx.values import Value, if_tensor, kind_of, tensors_in
from stridewise.passes import cleanup
from stridewise.support.sizes import Undecided, dims_of


def import_model(
    model: model_file.ModelSource | snapshot.Model,
    *,
    shapes: GivenShapes | None = None,
    dims: GivenDims | None = None,
    input_strides: Shapes | None = None,
    operators: Mapping[str, Operator] = OPERATORS,
) -> Graph:
    """Builds the graph of an ONNX model, with sizes or ranges for its symbolic dimensions."""
    proto, path = snapshot.load(model)
    graph = Graph()
    with _refusing_malformed("the model"):
        main, coding = importable_graph(proto)
        strings.require_numbers(main, coding)
        inputs = declare_inputs(graph, proto.graph, shapes or {}, dims or {}, input_strides or {})
        results = import_graph(Importer(graph, path, Constants(inputs), operators), main, inputs.values())
        for value, result in {v.name: (v, r) for v, r in zip(proto.graph.output, results)}.values():
            if not isinstance(result, Tensor):
                raise Error(f'output "{value.name}" is {kind_of(result)}, but only tensors can be outputs')
            tensors.require_declared_type(value, result.dtype)
            graph.output(value.name, result)
    erase_dead_ops(graph)
    return graph


def import_graph(
    importer: "Importer", main: ResolvedGraph, inputs: Iterable[Value], outputs: Sequence[int] | None = None
) -> list[Value]:
    """Gives its outputs, or those at some positions."""
    with _refusing_malformed("the model"):
        return _Subgraph(importer, main, Frame())(*inputs, outputs=outputs)


def importable_graph(model: onnx.ModelProto) -> tuple[ResolvedGraph, strings.Coding]:
    """Refuses what no choice of shapes would help with."""
    graph = scopes.resolve(model, schemas.opset_versions(model))
    coding = strings.encode(graph)
    support.require_supported(graph.nodes)
    strings.require_declared_types(graph, coding)
    return graph, coding


@dataclasses.dataclass(frozen=True)
class Frame:
    # An initializer is a function until it is used. Each step of a loop replaces the values of the last.
    values: dict[str, Value | Callable[[], Tensor]] = dataclasses.field(default_factory=dict)
    # The nodes in ONNX's definition of an operator are not the model's.
    in_definition: bool = False
    # How many more times the loops around these nodes are going to import them, this time included.
    repeats: int = 1

    def __getitem__(self, name: str) -> Value:
        value = self.values[name]
        return value() if callable(value) else value


class Importer:
    def __init__(
        self,
        graph: Graph,
        path: tensors.DataSource,
        constants: Constants,
        operators: Mapping[str, Operator] = OPERATORS,
    ) -> None:
        self._graph, self._operators = graph, operators
        self._stored = functools.partial(tensors.stored_tensor, graph, model_path=path)
        self._constants = constants
        # The values that nodes have been given, which a computed result must not be a view of.
        self._operands: set[ir.Value] = set()

    def add_initializers(self, initializers: Initializers, frame: Frame) -> None:
        """Every step of a loop shares them."""
        for name, tensor in initializers.items():
            if name not in frame.values:
                frame.values[name] = functools.cache(functools.partial(self._stored, tensor))

    def inline(self, nodes: Sequence[ResolvedNode], outputs: Sequence[str], frame: Frame) -> list[Value]:
        needed = scopes.needed(nodes, outputs)
        budgets_of(self._graph).nodes.expect(frame.repeats * len(needed))
        support.require_supported(needed)
        used = {*outputs, *(name for node in needed for name in node.reads)}
        for node in needed:
            located = not frame.in_definition
            with at_node(self._graph, node.label, node.op_type) if located else contextlib.nullcontext():
                budgets_of(self._graph).nodes.spend(1)
                with _refusing_malformed("the node"):
                    wanted = [position for position, output in enumerate(node.output) if output in used]
                    results = self._results(node, wanted, frame)
                frame.values.update(zip((node.output[position] for position in wanted), results))
        return [frame[name] for name in outputs]

    def count_step(self, repeats: int) -> None:
        budgets_of(self._graph).steps.expect(repeats)
        budgets_of(self._graph).steps.spend(1)

    def _results(self, node: ResolvedNode, wanted: list[int], frame: Frame) -> list[Value]:
        """The node's outputs at the `wanted` positions."""
        inputs = [frame[name] if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        opset, schema = support.definition(node)
        if schema is not None:
            schemas.check(schema, inputs, node.attributes)
        if not frame.in_definition:
            self._operands.update(
                value_of(tensor) for name in node.reads for tensor in tensors_in(frame[name])
            )

        operator = self._operators.get(node.operator)
        if operator is None:
            assert schema is not None
            types = [schemas.type_of(frame[name]) if name else None for name in node.input]
            function = schemas.body(schema, opset, types, node.output, node.attributes)
            body = scopes.resolve_definition(function, node, _pick(function.output, wanted))
            inner = Frame(in_definition=True)
            results = _Subgraph(self, body, inner)(*(x for x in inputs if x is not None))
        else:
            shapes = [tensor.shape for name in node.reads for tensor in tensors_in(frame[name])]
            if not operator.ranged and (changing := dims_of(shapes)):
                raise Undecided("the shapes of this operator's inputs", changing)
            decoded = {name: self._decoded(attribute) for name, attribute in node.attributes.items()}
            decoded |= {name: _Subgraph(self, graph, frame) for name, graph in node.graphs.items()}
            random_key = functools.partial(self._random_key, node)
            context = Node(opset, len(node.output), self._constants, wanted, random_key)
            results = _pick(operator.apply(self._graph, context, inputs, decoded), wanted)
        if not frame.in_definition and not (operator and operator.gives_views):
            results = [if_tensor(self._computed, result) for result in results]
        return [if_tensor(self._constants.folded, result) for result in results]

    def _random_key(self, node: ResolvedNode) -> Tensor:
        if loops.is_in_a_step(self._graph):
            raise Error("each step needs a random key of its own")
        return self._constants.random_key(node)

    def _decoded(self, attribute: AttributeProto) -> Any:
        value = schemas.plain_value(attribute)
        return self._stored(value) if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto) else value

    def _computed(self, result: Tensor) -> Tensor:
        """Dense and in memory of its own, whichever views the operator's decomposition ended in."""
        source = value_of(result)
        while source not in self._operands and isinstance(source.owner, View):
            source = source.owner.input
        is_new = source not in self._operands
        is_dense = result.strides == Layout.dense(result.shape).strides
        return result if is_new and is_dense else self._graph.contiguous(result)


@dataclasses.dataclass(frozen=True)
class _Subgraph:
    importer: Importer
    graph: ResolvedGraph
    frame: Frame

    def __call__(
        self, *inputs: Value, outputs: Sequence[int] | None = None, steps_left: int = 0
    ) -> list[Value]:
        graph = self.graph
        frame = dataclasses.replace(self.frame, repeats=self.frame.repeats * steps_left or 1)
        frame.values.update(graph.bound(inputs))
        if steps_left:
            self.importer.count_step(frame.repeats)
        self.importer.add_initializers(graph.initializers, frame)
        wanted = graph.outputs if outputs is None else _pick(graph.outputs, outputs)
        return self.importer.inline(graph.nodes, wanted, frame)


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
    cleanup.erase_dead_ops(modules.main_graph(module_of(graph)))
