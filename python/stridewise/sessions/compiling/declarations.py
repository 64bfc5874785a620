"""Reads a model's signature, and narrows it to the sizes and ranges that the session is given."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from stridewise.dialects.building.arguments import integers
from stridewise.errors import Error
from stridewise.frontends import dimensions
from stridewise.frontends.onnx import inputs, ordering, strings
from stridewise.frontends.onnx.scopes import ResolvedGraph
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.runtime import arguments
from stridewise.sessions import signature
from stridewise.sessions.packaging import Coding
from stridewise.sessions.signature import Declared, ModelMetadata, Signature
from stridewise.support.sizes import Dim, Size

# For each input, by axis.
Ranges = dict[str, dict[int, Dim]]


def fix_dimensions(graph: onnx.GraphProto, shapes: Any, dims: Any, strides: Mapping[str, Any]) -> Ranges:
    """Writes the fixed sizes into the graph, and gives the ranges."""
    declared = {value.name: _input(value, "", {}) for value in inputs.run_time_inputs(graph)}
    names = {size: None for each in declared.values() for size in each.shape or () if isinstance(size, str)}
    inputs.require_known("shapes", shapes, "input", declared)
    inputs.require_known("dims", dims, "symbolic dimension", names)
    inputs.require_known("input_strides", strides, "input", declared)
    for name, given in strides.items():
        _require_strides_fit(declared[name], given)
    axes = {name: dimensions.without_loose_names(declared[name].shape or (), shapes[name]) for name in shapes}
    for value in inputs.run_time_inputs(graph):
        for dimension, kept in zip(value.type.tensor_type.shape.dim, axes.get(value.name, ())):
            if kept is None:
                dimension.Clear()
    shapes, dims = dimensions.normalized(shapes, dims, axes)
    # A range for a named axis is also for the axes of that name in other inputs.
    named = (pair for name, shape in shapes.items() for pair in zip(axes[name], shape))
    dims = {name: size for name, size in named if isinstance(name, str) and isinstance(size, Size)} | dims

    for value in (*graph.input, *graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            if isinstance(size := dims.get(dimension.dim_param), int):
                dimension.dim_value = size
    ranges: Ranges = {}
    for value in inputs.run_time_inputs(graph):
        held = value.type.tensor_type.shape.dim
        if value.name in shapes:
            signature.require_shape(shapes[value.name], _input(value, "", {}))
            value.type.tensor_type.shape.SetInParent()
            held.extend([onnx.TensorShapeProto.Dimension()] * (len(shapes[value.name]) - len(held)))
        for axis, size in enumerate(shapes.get(value.name) or [dims.get(each.dim_param) for each in held]):
            if isinstance(size, Size):
                dim = ranges.setdefault(value.name, {})[axis] = signature.range_of(size)
                held[axis].dim_param = held[axis].dim_param or dim.name
            elif size is not None:
                held[axis].dim_value = size
    return ranges


def signature_of(
    model: onnx.ModelProto, resolved: ResolvedGraph, coding: strings.Coding, ranges: Ranges
) -> Signature:
    graph, required = model.graph, {value.name for value in inputs.run_time_inputs(model.graph)}
    fed = []
    for value in graph.input:
        # The required ones have been checked. A default of a type that no feed can have stays as it is.
        with contextlib.suppress(Error):
            fed.append(_input(value, resolved.names[value.name], ranges.get(value.name, {})))
    about = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
    return Signature(
        {each.name: each for each in fed if each.name in required},
        {each.name: each for each in fed if each.name not in required},
        list(map(_output, graph.output, resolved.outputs)),
        Coding(coding.codes, sorted(coding.strings.intersection(resolved.outputs)), coding.maps),
        ModelMetadata(*about, model.model_version, {each.key: each.value for each in model.metadata_props}),
        ordering.weight_names(graph),
    )


def _input(value: onnx.ValueInfoProto, name: str, ranges: Mapping[int, Dim]) -> Declared:
    element, kind = _element(value.type, ["optional_type", "sequence_type"]), _type_name(value.type)
    try:
        if not element.HasField("tensor_type"):
            raise Error(f"type {kind} is not supported; use tensors, or sequences of them")
        dtype = None if strings.holds_strings(value.type) else dtype_for(element.tensor_type.elem_type)
    except Error as error:
        raise Error(f"{arguments.input_label(value.name)}: {error}") from None
    return Declared(value.name, name, kind, dtype, _shape(value), ranges)


def _output(value: onnx.ValueInfoProto, name: str) -> Declared:
    code = value.type.tensor_type.elem_type
    dtype = dtype_for(code) if code and not strings.holds_strings(value.type) else None
    return Declared(value.name, name, _type_name(value.type), dtype, _shape(value), {})


def _shape(value: onnx.ValueInfoProto) -> list[int | str | None] | None:
    tensor = _element(value.type, ["optional_type"]).tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    ]


def _require_strides_fit(declared: Declared, strides: Sequence[int]) -> None:
    """They are only checked: every feed is read with the strides that it has."""
    label = arguments.input_label(declared.name)
    count = len(integers(strides, f"the strides of {label}"))
    if declared.shape is not None and count != len(declared.shape):
        raise Error(f"{label} has {len(declared.shape)} axes, but `input_strides` gives {count} strides")


def _element(declared: onnx.TypeProto, containers: Sequence[str]) -> onnx.TypeProto:
    for container in containers:
        if declared.WhichOneof("value") == container:
            declared = getattr(declared, container).elem_type
    return declared


def _type_name(declared: onnx.TypeProto) -> str:
    kind = declared.WhichOneof("value")
    if kind == "sequence_type":
        return f"seq({_type_name(declared.sequence_type.elem_type)})"
    if kind == "optional_type":
        return f"optional({_type_name(declared.optional_type.elem_type)})"
    if kind == "map_type":
        return f"map({_element_name(declared.map_type.key_type)},{_type_name(declared.map_type.value_type)})"
    if kind not in (None, "tensor_type"):
        return str(kind).removesuffix("_type")
    return f"tensor({_element_name(declared.tensor_type.elem_type)})"


def _element_name(code: int) -> str:
    names = onnx.TensorProto.DataType
    return names.Name(code).lower() if code in names.values() else str(code)
