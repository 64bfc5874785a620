"""A size that a kernel reads from memory, so that one graph can be replayed as that size changes."""

import functools
import operator
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith, func, llvm

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.emit.size_parameters import SizeParameters
from stridewise.dialects import size_attributes
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Dim, Int
from stridewise.targets.primitives import register_type

# On a kernel, which then takes one more pointer, to an i32 that no launch of the run writes.
_ATTRIBUTE = "sw.stored_size"


class StoredSize(NamedTuple):
    dim: Dim
    # The bytes that the kernel itself adds to the pointer of each argument and result.
    shifts: tuple[Int, ...]

    @staticmethod
    def of(kernel: func.FuncOp) -> "StoredSize | None":
        if (attribute := kernel.attributes.get(_ATTRIBUTE)) is None:
            return None
        (dim,) = size_attributes.read_dims(attribute).values()
        return StoredSize(dim, size_attributes.read(attribute, "shifts"))

    def mark(self, kernel: func.FuncOp) -> None:
        text = size_attributes.spell(size=[self.dim], shifts=self.shifts)
        kernel.attributes[_ATTRIBUTE] = ir.Attribute.parse(text, kernel.context)


class LoadedSizes(SizeParameters):
    """The kernel works out for itself what the host would pass it."""

    def __init__(self, entry: ir.Block, pointer: ir.Value, dim: Dim) -> None:
        super().__init__(entry)
        loaded = llvm.LoadOp(register_type(dtypes.I32), pointer, alignment=4, invariant=True)
        # Every index was proved safe for the dimension's range alone.
        self._size = Vec(loaded.result, dtypes.I32).combine(arith.MinUIOp, dim.greatest).to(dtypes.I64)

    def divide(self, x: Vec, size: Int) -> Vec:
        return x.combine(arith.DivUIOp, self.value(sizes.maximum(size, 1), x.dtype))

    def _product(self, product: Int) -> Vec:
        return functools.reduce(operator.mul, (self._factor(*each) for each in sizes.factors(product)))

    def _factor(self, kind: str, operands: tuple[Int, ...]) -> Vec:
        if kind == "dim":
            return self._size
        x, *others = (self.value(each, dtypes.I64) for each in operands)
        if kind == "bit_length":
            bits = (where(x >= 1 << n, 1, 0 * x) for n in range(sizes.greatest(operands[0]).bit_length()))
            return functools.reduce(operator.add, bits)
        if kind == "//":
            return mathlib.truncate_divide(x - mathlib.remainder(x, *others), *others)
        return (mathlib.minimum if kind == "min" else mathlib.maximum)(x, *others)
