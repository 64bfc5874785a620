"""What ONNX's own definition of an operator says: which nodes are well formed, and how to expand them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto
from onnx.defs import OpSchema

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.onnx.tensors import ELEMENT_TYPES
from stridewise.frontends.onnx.values import TensorSequence, Value, kind_of
from stridewise.support import dtypes

_TYPE_NAMES = {
    dtype: f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" for dtype, code in ELEMENT_TYPES.items()
}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def qualified_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain_of(domain) else name


def opset_versions(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    versions = {domain_of(entry.domain): entry.version for entry in owner.opset_import}
    if versions.get("", 0) > onnx.defs.onnx_opset_version():
        raise Error(
            f"the model uses opset {versions['']}, but the installed onnx package only defines those up to "
            f"{onnx.defs.onnx_opset_version()}; upgrade it, or export with an older opset"
        )
    return versions


@functools.cache
def find(op_type: str, domain: str, opset: int) -> OpSchema | None:
    if opset.bit_length() >= 32:
        return None
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def check(schema: OpSchema, inputs: Sequence[Value | None], attributes: Mapping[str, AttributeProto]) -> None:
    check_attributes(schema, attributes)
    if len(inputs) > schema.max_input:
        raise Error(f"it has {len(inputs)} inputs, but takes at most {schema.max_input}")
    _check_inputs(schema.inputs, inputs)


def check_attributes(schema: OpSchema, attributes: Mapping[str, AttributeProto]) -> None:
    defined = schema.attributes
    for name, attribute in attributes.items():
        if name not in defined:
            raise Error(f'version {schema.since_version} of the operator has no attribute "{name}"')
        if attribute.type != (wanted := defined[name].type.value):  # type: ignore[attr-defined]
            raise Error(f'attribute "{name}" must be of type {AttributeProto.AttributeType.Name(wanted)}')
    for name, definition in defined.items():
        if definition.required and name not in attributes:
            raise Error(f'attribute "{name}" is missing')


def plain_value(attribute: AttributeProto) -> Any:
    """With strings for bytes and tuples for lists. Graphs and tensors stay as they are."""
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(item.decode(errors="replace") if isinstance(item, bytes) else item for item in value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _check_inputs(formals: Sequence[OpSchema.FormalParameter], inputs: Sequence[Value | None]) -> None:
    first_of_type: dict[str, Tensor] = {}
    for position in range(max(len(formals), len(inputs))):
        formal = formals[min(position, len(formals) - 1)]
        tensor = inputs[position] if position < len(inputs) else None
        if tensor is None:
            is_optional = formal.option == OpSchema.FormalParameterOption.Optional
            is_optional |= position >= len(inputs) and formal.min_arity == 0
            # Exporters leave out Resize's "roi" and "scales" even in the opsets that require them.
            require(is_optional or formal.name in ("roi", "scales"), f'input "{formal.name}" is missing')
            continue
        if not isinstance(tensor, Tensor):
            container = "seq(" if isinstance(tensor, TensorSequence) else "optional("
            if not any(container in name for name in formal.types):
                raise Error(f'input "{formal.name}" cannot be {kind_of(tensor)}')
            continue
        # Exporters also use an operator on widths, such as bf16, that only a later opset allows.
        is_float = dtypes.is_float(tensor.dtype)
        similar = (
            d for d in _TYPE_NAMES if (dtypes.is_float(d) if is_float else d.kind == tensor.dtype.kind)
        )
        allowed = {name.removeprefix("optional(").replace("))", ")") for name in formal.types}
        if not any(_TYPE_NAMES[dtype] in allowed for dtype in similar):
            raise Error(f'input "{formal.name}" cannot be {dtypes.NAMES[tensor.dtype]}')
        first = first_of_type.setdefault(formal.type_str, tensor)
        if formal.is_homogeneous and first.dtype != tensor.dtype:
            have, want = dtypes.NAMES[tensor.dtype], dtypes.NAMES[first.dtype]
            raise Error(f'input "{formal.name}" is {have}, but must be {want} like the input before it')


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, Tensor):
        shape = [size if isinstance(size, int) else str(size) for size in value.shape]
        return onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[value.dtype], shape)
    return onnx.TypeProto()


def body(
    schema: OpSchema,
    opset: int,
    types: Sequence[onnx.TypeProto | None],
    outputs: Sequence[str],
    attributes: Mapping[str, AttributeProto],
) -> FunctionProto:
    """The operator in terms of others, for one node. An input that is left out has no type."""
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = fixed or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if fixed:
        encoded = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        inputs = ["" if each is None else f"input{n}" for n, each in enumerate(types)]
        call = NodeProto(op_type=schema.name, input=inputs, output=outputs, attribute=attributes.values())
        encoded = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version,
            call.SerializeToString(),
            [(each or onnx.TypeProto()).SerializeToString() for each in types],
        )
    function = FunctionProto.FromString(encoded)
    if not function.node:
        raise Error("ONNX does not define the operator for these inputs and attributes")
    function.attribute_proto.extend(
        a.default_value for a in schema.attributes.values() if a.default_value.type
    )
    return function
