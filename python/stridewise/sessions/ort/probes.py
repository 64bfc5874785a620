"""Models with no nodes, which make ONNX Runtime hand back the tensors that its options hold.

Its Python objects take weights, adapters and sizes, but have no method that reads them.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from onnx import TensorProto, ValueInfoProto, helper
from onnxruntime.capi import onnxruntime_inference_collection

from stridewise.sessions.ort import ort_values

# To run an application unchanged, users put our class in the place of `onnxruntime.InferenceSession`.
Session: TypeAlias = onnxruntime_inference_collection.InferenceSession
# ONNX Runtime's severity for fatal errors. The others reach the user as exceptions.
QUIET = 4
# No real tensor has this shape.
_PLACEHOLDER_SHAPE = [0] * 9


def placeholder(name: str, element_type: int = TensorProto.FLOAT) -> TensorProto:
    return TensorProto(name=name, data_type=element_type, dims=_PLACEHOLDER_SHAPE)


def model(inputs: Iterable[ValueInfoProto], tensors: Iterable[TensorProto]) -> bytes:
    """Its outputs are its initializers, of which there must be one."""
    stored = list(tensors) or [placeholder("stridewise:nothing")]
    outputs = [helper.make_tensor_value_info(tensor.name, tensor.data_type, None) for tensor in stored]
    graph = helper.make_graph([], "probe", list(inputs), outputs, stored)
    opsets = [helper.make_opsetid("", 21)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def results(session: Session, feeds: Mapping[str, Any], run_options: Any = None) -> dict[str, TensorProto]:
    """The outputs of a probe, less the placeholders that nothing replaced."""
    values = session.run_with_ort_values(None, feeds, run_options)
    return {
        output.name: ort_values.as_tensor(output.name, value)
        for output, value in zip(session.get_outputs(), values)
        if value.shape() != _PLACEHOLDER_SHAPE
    }
