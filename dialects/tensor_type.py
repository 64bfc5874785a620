"""`tensor<2x4xf32, #sw.strides<[4, 1]>>`, to and from Python. One that changes has a dictionary instead."""

import functools
from dataclasses import dataclass

import numpy as np
from mlir import ir

from stridewise.dialects import size_attributes
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.uniqued import remembered
from stridewise.errors import Error
from stridewise.support import dtypes
from stridewise.support.sizes import Int, possible

_ELEMENT_TEXT = {
    name: name.upper().replace("F", "f", 1) if name[0] == "f" else name.replace("u", "ui")
    for name in dtypes.BY_NAME
} | {"bool": "i1"}
_ELEMENT_NAME = {text: name for name, text in _ELEMENT_TEXT.items()}
_STRIDES = "#sw.strides<"
_MOST_REMEMBERED = 1 << 14


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    layout: Layout

    @staticmethod
    def dense(dtype: np.dtype, shape: Shape) -> "TensorType":
        return TensorType(dtype, Layout.dense(shape))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def nbytes(self) -> Int:
        return self.layout.span * self.dtype.itemsize

    def matches(self, other: "TensorType") -> bool:
        return self.dtype == other.dtype and self.layout.matches(other.layout)

    def to_mlir(self) -> ir.Type:
        return ir.Type.parse(str(self))

    def __str__(self) -> str:
        return _encode(self.dtype, self.layout)


@functools.lru_cache(_MOST_REMEMBERED)
def _encode(dtype: np.dtype, layout: Layout) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in layout.shape)
    if layout.is_fixed:
        encoding = f"{_STRIDES}{list(layout.strides)}>"
    else:
        encoding = size_attributes.spell(sizes=layout.shape, strides=layout.strides)
    return f"tensor<{sizes}{_ELEMENT_TEXT[dtypes.NAMES[dtype]]}, {encoding}>"


def element_dtype(shaped: ir.ShapedType) -> np.dtype | None:
    return dtypes.BY_NAME.get(_ELEMENT_NAME.get(str(shaped.element_type), ""))


@remembered
def from_mlir(tensor: ir.Type) -> TensorType:
    if isinstance(tensor, ir.RankedTensorType) and isinstance(tensor.encoding, ir.DictAttr):
        return _decode_changing(tensor)
    is_static = isinstance(tensor, ir.RankedTensorType) and tensor.has_static_shape
    dtype, strides = (element_dtype(tensor), _strides(tensor.encoding)) if is_static else (None, None)
    if dtype is None or strides is None:
        raise Error(
            f"{tensor} is not a tensor of a supported element type with a static shape and #sw.strides"
        )
    if tensor.rank != len(strides):
        raise Error(f"{tensor} has {tensor.rank} axes but {len(strides)} strides")
    return TensorType(dtype, Layout(tuple(tensor.shape), strides))


def _decode_changing(tensor: ir.RankedTensorType) -> TensorType:
    shape, strides = (size_attributes.read(tensor.encoding, name) for name in ("sizes", "strides"))
    shown = [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in shape]
    is_sound = shown == tensor.shape and len(strides) == len(shape) and all(possible(x >= 0) for x in shape)
    if (dtype := element_dtype(tensor)) is None or not is_sound:
        raise Error(f"{tensor} needs a supported element type, and a size and a stride for each axis")
    return TensorType(dtype, Layout(shape, strides))


def _strides(encoding: ir.Attribute | None) -> Shape | None:
    if encoding is None or not (text := str(encoding)).startswith(_STRIDES):
        return None
    # The bindings cannot reach the parameter of an IRDL attribute, so it is parsed on its own.
    entries = list(ir.Attribute.parse(text[len(_STRIDES) : -1], encoding.context))
    are_integers = all(isinstance(each, ir.IntegerAttr) and str(each.type) == "i64" for each in entries)
    return tuple(each.value for each in entries) if are_integers else None


def type_of(value: ir.Value) -> TensorType:
    return from_mlir(value.type)


def layout_of(value: ir.Value) -> Layout:
    return type_of(value).layout


def shape_of(value: ir.Value) -> Shape:
    return type_of(value).shape


def dtype_of(value: ir.Value) -> np.dtype:
    return type_of(value).dtype
