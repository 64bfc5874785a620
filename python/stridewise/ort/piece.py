"""Some nodes of ONNX Runtime's graph, which a session's machinery compiles and runs as a model."""

import array
import weakref
from ctypes import c_void_p

import numpy as np
import onnx

from stridewise.frontends.onnx import snapshot
from stridewise.frontends.onnx.model_file import INLINE_BYTES
from stridewise.ort import c_api, tensor_memory
from stridewise.ort.c_api import Api, Handle
from stridewise.ort.graphs import WeightReader
from stridewise.runtime import gpu_array
from stridewise.sessions import signature, values
from stridewise.sessions.compiling.opened import OpenedModel
from stridewise.sessions.compiling.weights import Weights
from stridewise.sessions.ort.providers import Settings
from stridewise.sessions.values import Array

_PROGRAMS_FOR_A_STAGE = 32


class Piece:
    def __init__(
        self,
        reader: WeightReader,
        graph: Handle,
        node: Handle,
        settings: Settings,
        weights: Weights,
    ) -> None:
        """`node` stands for the graph, and has the order of the inputs and outputs."""
        api = self._api = reader.api
        model, defaults = _model(reader, graph, node)
        opened = OpenedModel(snapshot.load(model, reader.path), None)
        self._running = opened.start(settings, _PROGRAMS_FOR_A_STAGE, weights)
        declared = {**opened.signature.inputs, **opened.signature.overridable}
        self._inputs = [
            (n, name, np.dtype(declared[name].dtype), defaults.get(name))
            for n, name in enumerate(map(reader.name, api.listed("Node_GetInputs", node)))
            if name in declared
        ]

    def compute(self, context: Handle) -> None:
        """ONNX Runtime has checked the inputs' types and shapes."""
        api, running, feeds = self._api, self._running, {}
        for position, name, dtype, default in self._inputs:
            tensor = api.KernelContext_GetInput(context, position)
            if not (default and default.is_given_as(tensor)):
                shape = tensor_memory.layout_of(api, tensor)[1]
                feeds[name] = tensor_memory.array_at(api.GetTensorData(tensor), shape, dtype)
        running.engine.choose_device(())
        with running.engine.reporting_failures(waits=True):
            results = running.run(feeds)
            for position, (declared, result) in enumerate(zip(running.signature.outputs, results)):
                tensor = values.as_tensor(result, declared.name)
                signature.require_declared_type(declared, tensor.dtype)
                self._deliver(tensor, context, position)

    def _deliver(self, result: Array, context: Handle, position: int) -> None:
        api, shape = self._api, result.shape
        sizes = array.array("q", shape)
        output = api.KernelContext_GetOutput(context, position, *sizes.buffer_info())
        destination = tensor_memory.array_at(api.GetTensorMutableData(output), shape, result.dtype)
        if isinstance(result, np.ndarray):
            destination[...] = result
        else:
            gpu_array.download(result, destination)


class _Default:
    """An initializer that a run may replace. ONNX Runtime feeds it either way, and does not say which."""

    def __init__(self, api: Api, tensor: Handle) -> None:
        self._api, self._layout = api, tensor_memory.layout_of(api, tensor)
        self._address: int | None = None
        self._bytes: bytes | None = None
        if api.GetTensorSizeInBytes(tensor) <= INLINE_BYTES:
            self._bytes = tensor_memory.bytes_of(api, tensor).tobytes()
        else:
            # A sequence shares its tensors. So while this one lasts, no feed can have their address.
            holder = api.CreateValue((c_void_p * 1)(tensor), 1, c_api.ONNX_TYPE_SEQUENCE)
            weakref.finalize(self, api.ReleaseValue, holder).atexit = False
            self._address = api.GetTensorData(tensor)

    def is_given_as(self, tensor: Handle) -> bool:
        if self._address:
            return self._api.GetTensorData(tensor) == self._address
        is_alike = tensor_memory.layout_of(self._api, tensor) == self._layout
        return is_alike and tensor_memory.bytes_of(self._api, tensor).tobytes() == self._bytes


def _model(reader: WeightReader, graph: Handle, node: Handle) -> tuple[onnx.ModelProto, dict[str, _Default]]:
    api, model, defaults = reader.api, reader.model(graph), {}
    nodes = api.listed("Graph_GetNodes", graph)
    for each in nodes:
        reader.node(each, model.graph.node.add())
    written = {reader.name(value): value for each in nodes for value in reader.writes(each)}
    for name, value in {reader.name(value): value for each in nodes for value in reader.reads(each)}.items():
        if name in written:
            continue
        if not (is_constant := api.ValueInfo_IsConstantInitializer(value)):
            model.graph.input.append(reader.value(value))
        if is_constant or api.ValueInfo_IsOptionalGraphInput(value):
            reader.initializer(value, model.graph.initializer.add())
            if not is_constant and name not in reader.added:
                defaults[name] = _Default(api, api.ValueInfo_GetInitializerValue(value))
    model.graph.output.extend(reader.value(written[reader.name(value)]) for value in reader.writes(node))
    return model, defaults
