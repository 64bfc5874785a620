"""Values in registers, with Python's operators. Each builds its op at the current insertion point."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import arith, llvm, vector

from stridewise.codegen.emit import narrow_types
from stridewise.support import dtypes
from stridewise.targets.primitives import call_intrinsic, register_type

U32 = np.dtype(np.uint32)


def _arithmetic(on_floats: Any, on_integers: Any, *, reflected: bool = False) -> Any:
    def apply(self: "Vec", other: "Vec | float") -> "Vec":
        a, b = unify(other, self) if reflected else unify(self, other)
        build = on_floats if dtypes.is_float(a.dtype) else on_integers
        return Vec(build(a.value, b.value).result, a.dtype, a.width)

    return apply


def _comparison(float_predicate: str, integer_predicate: str) -> Any:
    def apply(self: "Vec", other: "Vec | float") -> "Vec":
        a, b = unify(self, other)
        if dtypes.is_float(a.dtype):
            result = arith.CmpFOp(arith.CmpFPredicate[float_predicate], a.value, b.value)
        else:
            sign = "" if integer_predicate in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
            result = arith.CmpIOp(arith.CmpIPredicate[sign + integer_predicate], a.value, b.value)
        return Vec(result.result, dtypes.BOOL, a.width)

    return apply


class Vec:
    """A thread's vector of `width` elements. Width 1 is a scalar, and stands for any width."""

    def __init__(self, value: ir.Value, dtype: np.dtype, width: int = 1) -> None:
        self.value, self.dtype, self.width = value, dtype, width

    @staticmethod
    def constant(number: float, dtype: np.dtype) -> "Vec":
        scalar = register_type(dtype)
        if dtypes.is_narrow(dtype):
            code = np.array(number, dtypes.wider(dtype)).astype(dtype).view(np.uint8)
            return Vec.constant(code.item(), dtypes.U8).bits_as(dtype)
        if dtypes.is_float(dtype):
            attribute = ir.FloatAttr.get(scalar, float(number))
        else:
            # MLIR's integers have no sign, and its bindings take them as signed.
            signed = np.array(int(number), dtype).view(f"i{dtype.itemsize}").item()
            attribute = ir.IntegerAttr.get(scalar, signed)
        return Vec(arith.ConstantOp(scalar, attribute).result, dtype)

    @staticmethod
    def join(parts: Sequence["Vec"]) -> "Vec":
        if len(parts) == 1:
            return parts[0]
        elements = [part[position].value for part in parts for position in range(part.width)]
        joined = vector.FromElementsOp(register_type(parts[0].dtype, len(elements)), elements)
        return Vec(joined.result, parts[0].dtype, len(elements))

    def __getitem__(self, position: int) -> "Vec":
        return self if self.width == 1 else Vec(vector.extract(self.value, [], [position]), self.dtype)

    def part(self, start: int, width: int) -> "Vec":
        return self if width == self.width else Vec.join([self[start + n] for n in range(width)])

    def spread(self, width: int) -> "Vec":
        if width == self.width:
            return self
        return Vec(vector.BroadcastOp(register_type(self.dtype, width), self.value).result, self.dtype, width)

    def fold(self, combine: Callable[["Vec", "Vec"], "Vec"]) -> "Vec":
        """Combines the elements into a scalar."""
        elements = [self[position] for position in range(self.width)]
        while len(elements) > 1:
            elements = [combine(a, b) for a, b in zip(elements[::2], elements[1::2], strict=True)]
        return elements[0]

    def widened(self) -> "Vec":
        """Arithmetic on 16-bit floats is done in f32."""
        return self.to(dtypes.computed_in(self.dtype))

    def to(self, dtype: np.dtype) -> "Vec":
        old = self.dtype
        if dtype == old:
            return self
        if dtypes.is_narrow(old):
            return narrow_types.decode(self).to(dtype)
        if dtypes.is_narrow(dtype):
            source = narrow_types.rounded_to_odd(self) if old == dtypes.F64 else self
            return narrow_types.encode(source.to(dtypes.wider(dtype)), dtype)
        if dtype == dtypes.BOOL:
            return self.widened().differs(0)
        if dtypes.F32 not in (old, dtype) and (
            dtypes.computed_in(old) != old or dtypes.computed_in(dtype) != dtype
        ):
            return self.to(dtypes.F32).to(dtype)
        if dtypes.is_float(old) and dtypes.is_float(dtype):
            return self._convert(arith.ExtFOp if dtype.itemsize > old.itemsize else arith.TruncFOp, dtype)
        if dtypes.is_float(dtype):
            return self._convert(arith.SIToFPOp if old.kind == "i" else arith.UIToFPOp, dtype)
        if dtypes.is_float(old):
            # Saturating, since a plain conversion out of range is undefined behaviour.
            wide = dtype if dtype.itemsize >= 4 else dtypes.I32
            name = "llvm.fptosi.sat" if wide.kind == "i" else "llvm.fptoui.sat"
            return Vec(
                call_intrinsic(name, register_type(wide, self.width), self.value), wide, self.width
            ).to(dtype)
        if old == dtypes.BOOL or dtype.itemsize > old.itemsize:
            return self._convert(arith.ExtSIOp if old.kind == "i" else arith.ExtUIOp, dtype)
        if dtype.itemsize < old.itemsize:
            return self._convert(arith.TruncIOp, dtype)
        return Vec(self.value, dtype, self.width)

    def bits_as(self, dtype: np.dtype) -> "Vec":
        return self._convert(arith.BitcastOp, dtype)

    def regrouped(self, dtype: np.dtype) -> "Vec":
        """The same bits, as elements of any size."""
        width = self.width * self.dtype.itemsize // dtype.itemsize
        return Vec(llvm.bitcast(register_type(dtype, width), self.value), dtype, width)

    def choose(self, if_true: "Vec | float", if_false: "Vec | float") -> "Vec":
        return where(self, if_true, if_false)

    def intrinsic(self, name: str, *others: "Vec | float") -> "Vec":
        """Calls an LLVM intrinsic whose operands and result have one type."""
        operands = unify(self, *others)
        first = operands[0]
        result = call_intrinsic(f"llvm.{name}", first.value.type, *(operand.value for operand in operands))
        return Vec(result, first.dtype, first.width)

    def combine(self, build: Any, other: "Vec | float") -> "Vec":
        """Applies a binary op of the `arith` dialect."""
        return _arithmetic(build, build)(self, other)

    __add__ = _arithmetic(arith.AddFOp, arith.AddIOp)
    __radd__ = _arithmetic(arith.AddFOp, arith.AddIOp, reflected=True)
    __sub__ = _arithmetic(arith.SubFOp, arith.SubIOp)
    __rsub__ = _arithmetic(arith.SubFOp, arith.SubIOp, reflected=True)
    __mul__ = _arithmetic(arith.MulFOp, arith.MulIOp)
    __rmul__ = _arithmetic(arith.MulFOp, arith.MulIOp, reflected=True)
    __truediv__ = _arithmetic(arith.DivFOp, None)
    __rtruediv__ = _arithmetic(arith.DivFOp, None, reflected=True)
    __and__ = _arithmetic(None, arith.AndIOp)
    __or__ = _arithmetic(None, arith.OrIOp)
    __xor__ = _arithmetic(None, arith.XOrIOp)
    __lshift__ = _arithmetic(None, arith.ShLIOp)
    __lt__, __le__ = _comparison("OLT", "lt"), _comparison("OLE", "le")
    __gt__, __ge__ = _comparison("OGT", "gt"), _comparison("OGE", "ge")
    equals, differs = _comparison("OEQ", "eq"), _comparison("UNE", "ne")

    def __rshift__(self, amount: "Vec | int") -> "Vec":
        return self.combine(arith.ShRSIOp if self.dtype.kind == "i" else arith.ShRUIOp, amount)

    def __neg__(self) -> "Vec":
        return (
            Vec(arith.negf(self.value), self.dtype, self.width) if dtypes.is_float(self.dtype) else 0 - self
        )

    def __abs__(self) -> "Vec":
        return self.intrinsic("fabs") if dtypes.is_float(self.dtype) else where(self < 0, -self, self)

    def __invert__(self) -> "Vec":
        return self ^ np.invert(np.zeros((), self.dtype)).item()

    def _convert(self, build: Any, dtype: np.dtype) -> "Vec":
        return Vec(build(register_type(dtype, self.width), self.value).result, dtype, self.width)


def unify(*operands: Vec | float) -> list[Vec]:
    """Brings numbers and vectors to one type and width. Types differ only where a float is still narrow."""
    vectors = [operand for operand in operands if isinstance(operand, Vec)]
    kinds = {operand.dtype for operand in vectors}
    dtype = kinds.pop() if len(kinds) == 1 else dtypes.F32
    width = max(operand.width for operand in vectors)
    return [(x.to(dtype) if isinstance(x, Vec) else Vec.constant(x, dtype)).spread(width) for x in operands]


def where(condition: Vec, if_true: Vec | float, if_false: Vec | float) -> Vec:
    a, b = unify(if_true, if_false)
    width = max(a.width, condition.width)
    return Vec(arith.select(condition.value, a.spread(width).value, b.spread(width).value), a.dtype, width)
