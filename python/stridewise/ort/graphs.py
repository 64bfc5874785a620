"""Reads the graph that ONNX Runtime hands a provider, back into ONNX's messages."""

import contextlib
import ctypes
from collections.abc import Callable, Container, Mapping
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from stridewise.errors import Error
from stridewise.ort import c_api, tensor_memory
from stridewise.ort.c_api import Api, Handle
from stridewise.sessions.ort import ort_values

# For each kind of attribute that is read as bytes: ONNX's kind, and its field.
_PLAIN: dict[int, tuple[Any, str, Callable[[bytes], Any]]] = {
    c_api.ORT_OP_ATTR_INT: (AttributeProto.INT, "i", lambda x: np.frombuffer(x, "i8").item()),
    c_api.ORT_OP_ATTR_INTS: (AttributeProto.INTS, "ints", lambda x: np.frombuffer(x, "i8").tolist()),
    c_api.ORT_OP_ATTR_FLOAT: (AttributeProto.FLOAT, "f", lambda x: np.frombuffer(x, "f4").item()),
    c_api.ORT_OP_ATTR_FLOATS: (AttributeProto.FLOATS, "floats", lambda x: np.frombuffer(x, "f4").tolist()),
    c_api.ORT_OP_ATTR_STRING: (AttributeProto.STRING, "s", bytes),
    c_api.ORT_OP_ATTR_STRINGS: (AttributeProto.STRINGS, "strings", lambda x: x.split(b"\0")[:-1]),
}


class Reader:
    """Initializers get only their names and types. `WeightReader` gives their data too."""

    def __init__(self, api: Api) -> None:
        self.api = api

    def model(self, graph: Handle) -> onnx.ModelProto:
        """With the graph's opsets, and nothing in it yet."""
        count = self.api.Graph_GetNumOperatorSets(graph)
        domains, versions = (c_char_p * count)(), (c_int64 * count)()
        self.api.Graph_GetOperatorSets(graph, domains, versions, count)
        opsets = [onnx.helper.make_opsetid(_text(name), version) for name, version in zip(domains, versions)]
        return onnx.ModelProto(opset_import=opsets)

    def name(self, value: Handle | None) -> str:
        return _text(self.api.GetValueInfoName(value)) if value else ""

    def reads(self, node: Handle) -> list[Handle]:
        """Its inputs, and what its graphs take from around them."""
        inputs = self.api.listed("Node_GetInputs", node) + self.api.listed("Node_GetImplicitInputs", node)
        return list(filter(None, inputs))

    def writes(self, node: Handle) -> list[Handle]:
        return list(filter(None, self.api.listed("Node_GetOutputs", node)))

    def label(self, node: Handle) -> tuple[str, str]:
        """Its name in messages, and its operator."""
        operator = _text(self.api.Node_GetOperatorType(node))
        return _text(self.api.Node_GetName(node)) or next(map(self.name, self.writes(node)), ""), operator

    def node(self, node: Handle, into: NodeProto) -> None:
        api = self.api
        into.name, into.op_type = _text(api.Node_GetName(node)), _text(api.Node_GetOperatorType(node))
        into.domain = _text(api.Node_GetDomain(node))
        into.input.extend(map(self.name, api.listed("Node_GetInputs", node)))
        into.output.extend(map(self.name, api.listed("Node_GetOutputs", node)))
        count = api.Node_GetNumSubgraphs(node)
        handles, names = (c_void_p * count)(), (c_char_p * count)()
        api.Node_GetSubgraphs(node, handles, count, names)
        graphs = dict(zip(names, handles))
        attributes = {api.OpAttr_GetName(each): each for each in api.listed("Node_GetAttributes", node)}
        for name, attribute in sorted(attributes.items()):
            added = into.attribute.add(name=_text(name))
            if name in graphs:
                added.type = AttributeProto.GRAPH
                self._graph(graphs[name], added.g)
            else:
                self._attribute(attribute, added)

    def value(self, value: Handle) -> ValueInfoProto:
        declared = ValueInfoProto(name=self.name(value))
        if info := self.api.GetValueInfoTypeInfo(value):
            self._type(info, declared.type)
        return declared

    def initializer(self, value: Handle, into: TensorProto) -> None:
        into.name, into.data_type = self.name(value), self.value(value).type.tensor_type.elem_type

    def _graph(self, graph: Handle, into: GraphProto) -> None:
        into.name = _text(self.api.Graph_GetName(graph))
        into.input.extend(map(self.value, self.api.listed("Graph_GetInputs", graph)))
        into.output.extend(map(self.value, self.api.listed("Graph_GetOutputs", graph)))
        for value in sorted(self.api.listed("Graph_GetInitializers", graph), key=self.name):
            self.initializer(value, into.initializer.add())
        for node in self.api.listed("Graph_GetNodes", graph):
            self.node(node, into.node.add())

    def _attribute(self, attribute: Handle, into: AttributeProto) -> None:
        kind = self.api.OpAttr_GetType(attribute)
        if kind == c_api.ORT_OP_ATTR_TENSOR:
            into.type = AttributeProto.TENSOR
            with contextlib.ExitStack() as held:
                tensor = self.api.OpAttr_GetTensorAttributeAsOrtValue(attribute)
                held.callback(self.api.ReleaseValue, tensor)
                self._tensor(tensor, into.t)
        elif kind in _PLAIN:
            size = c_size_t()
            # It says how much room it needs only by failing.
            with contextlib.suppress(Error):
                self.api.ReadOpAttr(attribute, kind, None, 0, ctypes.byref(size))
            data = ctypes.create_string_buffer(size.value)
            self.api.ReadOpAttr(attribute, kind, data, len(data), ctypes.byref(size))
            onnx_kind, field, decoded = _PLAIN[kind]
            into.MergeFrom(AttributeProto(type=onnx_kind, **{field: decoded(data.raw)}))
        else:
            raise Error(f'ONNX Runtime does not show a provider its attribute "{into.name}"')

    def _tensor(self, tensor: Handle, into: TensorProto) -> None:
        code, shape = tensor_memory.layout_of(self.api, tensor)
        _require_numbers(code)
        into.data_type = code
        into.dims.extend(shape)
        into.raw_data = tensor_memory.bytes_of(self.api, tensor).tobytes()

    def _type(self, info: Handle, into: TypeProto) -> None:
        api = self.api
        kind = api.GetOnnxTypeFromTypeInfo(info)
        if kind == c_api.ONNX_TYPE_TENSOR:
            return self._tensor_type(api.CastTypeInfoToTensorInfo(info), into.tensor_type)
        if kind == c_api.ONNX_TYPE_SEQUENCE:
            inner, holder = (
                api.GetSequenceElementType(api.CastTypeInfoToSequenceTypeInfo(info)),
                "sequence_type",
            )
        elif kind == c_api.ONNX_TYPE_OPTIONAL:
            inner = api.GetOptionalContainedTypeInfo(api.CastTypeInfoToOptionalTypeInfo(info))
            holder = "optional_type"
        else:
            raise Error("it works on maps, or on sparse or opaque values")
        try:
            return self._type(inner, getattr(into, holder).elem_type)
        finally:
            api.ReleaseTypeInfo(inner)

    def _tensor_type(self, info: Handle, into: TypeProto.Tensor) -> None:
        into.elem_type = self.api.GetTensorElementType(info)
        _require_numbers(into.elem_type)
        if self.api.TensorTypeAndShape_HasShape(info):
            into.shape.SetInParent()
            rank = self.api.GetDimensionsCount(info)
            sizes, names = (c_int64 * rank)(), (c_char_p * rank)()
            self.api.GetDimensions(info, sizes, rank)
            self.api.GetSymbolicDimensions(info, names, rank)
            for size, name in zip(sizes, names):
                into.shape.dim.add(**{"dim_value": size} if size >= 0 else {"dim_param": _text(name) or None})


class WeightReader(Reader):
    def __init__(
        self, api: Api, path: Path | None, added: Mapping[str, Any], replaced: Container[str]
    ) -> None:
        """Given the model's path, it leaves external data in its files. `added` has `OrtValue`s, by name."""
        super().__init__(api)
        self.path, self.added, self._replaced = path, added, replaced

    def initializer(self, value: Handle, into: TensorProto) -> None:
        api, into.name = self.api, self.name(value)
        if into.name in self.added:
            into.CopyFrom(ort_values.as_tensor(into.name, self.added[into.name]))
            return
        if into.name in self._replaced:
            raise Error(
                f'initializer "{into.name}" was added to the options where the provider cannot read it; '
                "call stridewise.ort.register() before add_initializer"
            )
        tensor = api.ValueInfo_GetInitializerValue(value)
        if not (self.path and (info := api.ValueInfo_GetExternalInitializerInfo(value))):
            self._tensor(tensor, into)
            return
        into.data_type, shape = tensor_memory.layout_of(api, tensor)
        into.dims.extend(shape)
        into.data_location = TensorProto.EXTERNAL
        into.external_data.add(key="location", value=_text(api.ExternalInitializerInfo_GetFilePath(info)))
        into.external_data.add(key="offset", value=str(api.ExternalInitializerInfo_GetFileOffset(info)))
        api.ReleaseExternalInitializerInfo(info)


def _require_numbers(element_type: int) -> None:
    if element_type == TensorProto.STRING:
        raise Error("it works on strings")


def _text(name: bytes | None) -> str:
    try:
        return (name or b"").decode()
    except UnicodeDecodeError:
        raise Error(f"the name {name!r:.80} is not UTF-8") from None
