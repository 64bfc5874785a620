"""Numbers that the model holds."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from mlir import ir

from stridewise.dialects import op
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import Literal, require
from stridewise.dialects.tensor_type import TensorType
from stridewise.dialects.weight_files import Span
from stridewise.support import dtypes, limits, packing, sizes


def _written_as(dtype: np.dtype) -> np.dtype:
    """The bindings cannot pass bf16 or a narrow type through a buffer, and a wider one holds it exactly."""
    return dtypes.F32 if dtypes.is_bf16(dtype) else dtypes.wider(dtype)


def _dense_attribute(array: np.ndarray) -> ir.Attribute:
    array = np.require(array, _written_as(array.dtype), ["C", "ALIGNED"])
    return ir.DenseElementsAttr.get(array, signless=array.dtype.kind != "u")


def _read_dense_attribute(attribute: ir.Attribute) -> np.ndarray:
    require(str(attribute.type.element_type) != "bf16", "a bf16 constant must be written as f32 values")
    is_narrow = re.fullmatch(r"f[468]E.*|u?i[24]", str(attribute.type.element_type))
    require(not is_narrow, "a constant of a narrow type must be written as f32, i8 or ui8 values")
    is_readable = re.fullmatch(r"i1|f(16|32|64)|[su]?i(8|16|32|64)|index", str(attribute.type.element_type))
    require(is_readable, f"a constant cannot hold {attribute.type.element_type} values")
    if attribute.is_splat:
        limits.REPEATS.check(math.prod(attribute.type.shape), "a constant repeats one value {} times")
    if attribute.is_splat and str(attribute.type.element_type) == "i1":
        # The bindings would unpack only the first eight.
        return np.full(attribute.type.shape, bool(attribute.get_splat_value().value))
    return np.array(attribute)


class Constant(Literal, name="constant"):
    value = op.Parameter("dense_int_or_fp_elements", _read_dense_attribute, _dense_attribute)
    dtype = op.result_dtype()

    @staticmethod
    def infer(*, value: np.ndarray, dtype: np.dtype) -> TensorType:
        held = (dtype, _written_as(dtype))
        require(value.dtype in held, f"a constant of {dtype} cannot hold {value.dtype} values")
        return TensorType.dense(dtype, value.shape)

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> ir.Value:
        return cls.build(value=np.asarray(value, dtype), dtype=dtype)


class Weight(Literal, name="weight"):
    """Little-endian data at a byte offset in a file, read when it is needed. Under a byte, packed."""

    file = op.path()
    offset = op.integer()
    # What the bytes must hash to, if it is given.
    digest = op.text()
    shape = op.result_shape()
    dtype = op.result_dtype()

    @property
    def span(self) -> Span:
        return Span(Path(self.file), self.offset, packing.nbytes(math.prod(self.shape), self.dtype))

    @staticmethod
    def infer(
        *, file: str, offset: int, shape: Shape, dtype: np.dtype, digest: str | None = None
    ) -> TensorType:
        require(offset >= 0, f"offset {offset} into {file} is negative")
        require(sizes.is_fixed(shape), f"a weight cannot have the changing shape {shape}")
        return TensorType.dense(dtype, shape)
