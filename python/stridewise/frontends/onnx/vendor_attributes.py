"""Checks the attributes of an operator that has no schema against the annotations of its function."""

import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from onnx import AttributeProto

from stridewise.dialects.building.tensor import Tensor
from stridewise.errors import Error
from stridewise.frontends.onnx.registry import Ints, Operator, Sizes

_TYPE_NAMES: dict[Any, Sequence[str]] = {
    bool: ("INT",),
    int: ("INT",),
    float: ("FLOAT", "INT"),
    str: ("STRING",),
    Ints: ("INTS",),
    Sizes: ("INTS",),
    Sequence[float]: ("FLOATS",),
    Sequence[str]: ("STRINGS",),
    Tensor: ("TENSOR",),
}


def check(operator: Operator, attributes: Iterable[AttributeProto]) -> None:
    for attribute in attributes:
        parameter = operator.signature.parameters.get(attribute.name)
        if parameter is None:
            continue
        annotation = parameter.annotation
        members = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
        allowed = [name for member in members for name in _TYPE_NAMES.get(member, ())]
        if allowed and AttributeProto.AttributeType.Name(attribute.type) not in allowed:
            raise Error(f'attribute "{attribute.name}" must be of type {allowed[0]}')
