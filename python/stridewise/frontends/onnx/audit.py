"""Finds, without any shapes, everything in a model that the importer would refuse."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto
from onnx.defs import OpSchema

from stridewise.errors import Error
from stridewise.frontends.onnx import expansion, ordering, schemas, seeding, support, tensors
from stridewise.frontends.onnx.inputs import run_time_inputs
from stridewise.frontends.onnx.registry import OPERATORS

# Attributes that name an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# The data decides how large their results are.
_COUNTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


class Finding(NamedTuple):
    subject: str
    reason: str
    # A node, an input or the like.
    place: str
    # If so, only `sw.compile` refuses it.
    runs_in_session: bool = False


@dataclasses.dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    # The values that depend on the inputs' elements, and not just on their shapes.
    dynamic: set[str]
    attributes: Mapping[str, AttributeProto] = dataclasses.field(default_factory=dict)
    prefix: str = ""
    # The functions that are being looked into.
    calls: tuple[tuple[str, str], ...] = ()


def audit(model: onnx.ModelProto) -> Iterator[Finding]:
    """Both branches of an If are looked at, even if the shapes will rule one out."""
    expansion.require_every_branch_fits(model)
    newest = onnx.defs.onnx_opset_version()
    opsets = {schemas.domain_of(entry.domain): entry.version for entry in model.opset_import}
    if opsets.get("", 0) > newest:
        yield Finding(f"opset {opsets['']}", f"the installed onnx package stops at {newest}", "the model")
        opsets[""] = newest
    inputs = run_time_inputs(model.graph)
    for kind, values in (("input", inputs), ("output", model.graph.output)):
        for value in values:
            yield from _declared_type(value.type, f'{kind} "{value.name}"')
    for node in filter(seeding.is_random, model.graph.node):
        place = f'node "{ordering.label(node)}"'
        yield Finding(node.op_type, "it needs new random numbers in each run", place, runs_in_session=True)
    model = copy.deepcopy(model) if any(map(seeding.is_random, model.graph.node)) else model
    scope = _Scope(opsets, {*(value.name for value in inputs), *seeding.give_keys(model.graph)})
    yield from _Audit(support.local_functions(model)).graph(model.graph, scope)


def inlined_operator_names() -> list[str]:
    """The operators without a function of ours that ONNX defines in terms of those with one."""
    opsets = {"": onnx.defs.onnx_opset_version()}
    names = []
    for schema in onnx.defs.get_all_schemas():
        name = support.qualified_name(schema.domain, schema.name)
        if name not in OPERATORS and schemas.has_body(schema):
            node = onnx.helper.make_node(schema.name, ["x"] * schema.min_input, ["y"], domain=schema.domain)
            scope = _Scope({schema.domain: schema.since_version, **opsets}, set())
            names += [] if any(_Audit({}).definition(node, schema, {}, scope)) else [name]
    return sorted(names)


class _Audit:
    def __init__(self, functions: support.Functions) -> None:
        self._functions = functions

    def graph(self, graph: GraphProto, scope: _Scope) -> Iterator[Finding]:
        outputs = [value.name for value in graph.output]
        nodes = ordering.needed_nodes(graph.node, outputs)
        read = {*outputs, *(name for node in nodes for name in ordering.names_read(node))}
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            if tensor.name in read:
                yield from _element_type(tensor.data_type, f'initializer "{tensor.name}"')
        yield from self._nodes(nodes, scope)

    def definition(
        self, node: NodeProto, schema: OpSchema, attributes: Mapping[str, AttributeProto], scope: _Scope
    ) -> Iterator[str]:
        """What ONNX's definition of an operator needs and we lack, supposing that its inputs are f32."""
        types = [onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, None)] * len(node.input)
        try:
            body = schemas.body_for_types(schema, scope.opsets[schema.domain], node, types, attributes)
        except (Error, RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            return
        lacking = support.unsupported(body.node, {}, in_subgraphs=True)
        yield from dict.fromkeys(support.operator_name(inner) for inner in lacking)

    def _nodes(self, nodes: Iterable[NodeProto], scope: _Scope) -> Iterator[Finding]:
        for node in nodes:
            attributes = {each.name: each for each in schemas.resolved_attributes(node, scope.attributes)}
            if support.function_key(node) in self._functions:
                yield from self._call(node, attributes, scope)
                continue
            yield from self._node(node, attributes, scope)
            for graph in ordering.subgraphs(node):
                yield from self.graph(graph, dataclasses.replace(scope, dynamic=set(scope.dynamic)))
            reads_elements = node.op_type not in ("Shape", "Size")
            if reads_elements and not scope.dynamic.isdisjoint(ordering.names_read(node)):
                scope.dynamic.update(filter(None, node.output))

    def _call(
        self, node: NodeProto, attributes: Mapping[str, AttributeProto], caller: _Scope
    ) -> Iterator[Finding]:
        key, label = support.function_key(node), f"{caller.prefix}{ordering.label(node)}"
        if key in caller.calls:
            yield Finding(key[0], "the function calls itself", f'node "{label}"')
            return
        function = self._functions[key]
        scope = _Scope(
            {**caller.opsets, **{schemas.domain_of(o.domain): o.version for o in function.opset_import}},
            {inner for inner, outer in zip(function.input, node.input) if outer in caller.dynamic},
            {default.name: default for default in function.attribute_proto} | dict(attributes),
            f"{label}/",
            (*caller.calls, key),
        )
        yield from self._nodes(ordering.needed_nodes(function.node, function.output), scope)
        results = zip(function.output, node.output)
        caller.dynamic.update(outer for inner, outer in results if outer and inner in scope.dynamic)

    def _node(
        self, node: NodeProto, attributes: Mapping[str, AttributeProto], scope: _Scope
    ) -> Iterator[Finding]:
        name = support.operator_name(node)
        place = f'node "{scope.prefix}{ordering.label(node)}"'
        for attribute in attributes.values():
            if attribute.HasField("t"):
                yield from _element_type(attribute.t.data_type, place)
            elif attribute.name in _TYPE_ATTRIBUTES and attribute.i:
                yield from _element_type(attribute.i, place)
        is_dynamic = [each in scope.dynamic for each in node.input]
        if name in _COUNTING and any(is_dynamic):
            yield Finding(name, "the data decides the size of its result", place, runs_in_session=True)
            return
        if any(support.unsupported([node], {}, in_subgraphs=False)):
            yield Finding(name, "the operator is not supported", place)
            return
        try:
            _, schema = support.definition(node, scope.opsets)
            if schema is not None:
                schemas.check_attributes(schema, attributes)
        except Error as error:
            yield Finding(name, str(error), place)
            return
        if operator := OPERATORS.get(name):
            plain = {key: schemas.plain_value(attribute) for key, attribute in attributes.items()}
            for reason in operator.refusals([bool(each) for each in node.input], plain):
                yield Finding(name, reason, place)
            for needed in operator.constant_inputs(is_dynamic):
                yield Finding(name, f'"{needed}" is known only at run time', place, runs_in_session=True)
        elif schema is not None:
            for lacking in self.definition(node, schema, attributes, scope):
                yield Finding(name, f"ONNX defines it with {lacking}, which is not supported", place)


def _declared_type(declared: onnx.TypeProto, place: str) -> Iterator[Finding]:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        yield Finding(kind.removesuffix("_type"), "it is not a tensor", place, runs_in_session=True)
        yield from _declared_type(getattr(declared, kind).elem_type, place)
    elif kind not in (None, "tensor_type"):
        yield Finding(kind.removesuffix("_type"), "the type is not supported", place)
    elif declared.tensor_type.elem_type:
        yield from _element_type(declared.tensor_type.elem_type, place)


def _element_type(code: int, place: str) -> Iterator[Finding]:
    try:
        tensors.dtype_for(code)
    except Error:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else f"type {code}"
        yield Finding(name.lower(), "the element type is not supported", place)
