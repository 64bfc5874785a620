"""Finds the values that rounding to f16 makes infinite, for one instruction an element or less.

Each thread keeps the largest size that it has rounded, and looks at it once, as the kernel ends.
"""

import functools
import math
from collections.abc import Callable, Iterable

from mlir import ir
from mlir.dialects import llvm

from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.checks import StatusWords
from stridewise.codegen.emit.index import Mask
from stridewise.codegen.emit.registers import Vec, where
from stridewise.support import dtypes
from stridewise.targets.primitives import compute_by_now

# Halfway from f16's largest value to the next power of two.
_LEAST_OVERFLOWING = 65520.0


class Overflows:
    def __init__(self, builder: KernelBuilder, watched: Iterable[ir.Value], first_entry: int) -> None:
        self._builder = builder
        self._entries = {value: first_entry + n for n, value in enumerate(watched)}
        self._peaks: dict[ir.Value, ir.Value] = {}

    def watch(self, value: ir.Value, x: Vec, width: int, mask: Mask) -> Callable[[], None]:
        """Gives the function that counts these elements of a value, as far as they are inside the mask."""
        if value not in self._entries or x.dtype == dtypes.F16:
            return lambda: None
        x = x.to(dtypes.F32)
        ragged = tuple(bound for bound in mask if bound.varies)
        sizes = where(self._builder.holds(ragged, width), abs(x), 0) if ragged else abs(x)
        largest = functools.reduce(_larger, (sizes[n] for n in range(sizes.width)))

        def count() -> None:
            if value not in self._peaks:
                self._peaks[value] = self._builder.mutable(0, dtypes.F32)
            peak, whole = self._peak(value), tuple(bound for bound in mask if not bound.varies)
            raised = _larger(largest, peak)
            llvm.StoreOp(where(self._builder.holds(whole), raised, peak).value, self._peaks[value])

        return count

    def watch_factor(self, value: ir.Value, x: Vec, width: int, mask: Mask) -> None:
        self.watch(value, x, width, mask)()
        if value in self._peaks:
            # Left for the kernel's end, the maxima would keep every f32 of a tile in registers.
            compute_by_now([self._peak(value).value])

    def report(self, status: StatusWords) -> None:
        for value in self._peaks:
            peak = self._peak(value)
            # An infinity was one before it was rounded.
            fits = (peak < _LEAST_OVERFLOWING) | peak.equals(math.inf)
            status.report(
                self._entries[value], fits, [peak.to(dtypes.I64), Vec.constant(0, dtypes.I64)], 1, ()
            )

    def _peak(self, value: ir.Value) -> Vec:
        return Vec(llvm.LoadOp(ir.F32Type.get(), self._peaks[value]).result, dtypes.F32)


def _larger(a: Vec, b: Vec) -> Vec:
    """It passes over a NaN."""
    return a.intrinsic("maxnum", b)
