"""Changing sizes in a kernel. The host works out each product of them, and passes it as a parameter."""

import functools
import operator

import numpy as np
from mlir import ir
from mlir.dialects import arith

from stridewise.codegen.emit.registers import Vec
from stridewise.runtime.plan import SizeParameter
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int


class SizeParameters:
    def __init__(self, entry: ir.Block) -> None:
        self._entry = entry
        # They must follow all other parameters, so until the kernel is complete, ops stand in for them.
        self._stand_ins: dict[SizeParameter, ir.Value] = {}

    def value(self, size: Int, dtype: np.dtype) -> Vec:
        """As an integer, which wraps: a part may overflow where the whole does not."""

        def wrapped(number: int) -> int:
            bits = 8 * dtype.itemsize
            return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)

        parts = [
            Vec.constant(wrapped(factor), dtype)
            if product == 1
            else self._product(product).to(dtype) * wrapped(factor)
            for product, factor in sizes.monomials(size) or [(1, 0)]
        ]
        return functools.reduce(operator.add, parts)

    def divide(self, x: Vec, size: Int) -> Vec:
        """Of an i32 or i64 that is not negative. GPUs have no divider, so it multiplies by a reciprocal."""
        multiplier = self._read("multiplier32" if x.dtype == dtypes.I32 else "multiplier64", size).to(x.dtype)
        high = Vec(arith.MulUIExtendedOp(x.value, multiplier.value).high, x.dtype)
        return (high + x).combine(arith.ShRUIOp, self._read("shift", size).to(x.dtype))

    def declare(self) -> tuple[SizeParameter, ...]:
        """Adds the entry block's last arguments."""
        for stand_in in self._stand_ins.values():
            stand_in.replace_all_uses_with(self._entry.add_argument(stand_in.type, ir.Location.current))
            stand_in.owner.erase()
        return tuple(self._stand_ins)

    def _product(self, product: Int) -> Vec:
        return self._read("size", product)

    def _read(self, kind: str, size: Int) -> Vec:
        if (parameter := SizeParameter(kind, size)) not in self._stand_ins:  # type: ignore[arg-type]
            with ir.InsertionPoint.at_block_begin(self._entry):
                self._stand_ins[parameter] = Vec.constant(0, dtypes.I64).value
        return Vec(self._stand_ins[parameter], dtypes.I64)
