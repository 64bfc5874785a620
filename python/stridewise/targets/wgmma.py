"""Hopper's wgmma: four waves, a warpgroup, multiply tiles in shared memory in the background."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import arith, llvm

from stridewise.support import dtypes
from stridewise.targets.primitives import assembly, register_type, shared_address

# A descriptor without its address: 1,024 bytes between groups of 8 rows, and the 128-byte swizzle.
_SWIZZLED_K_TILE = (1024 >> 4) << 16 | (1024 >> 4) << 32 | 1 << 62
# How many wgmmas, each 16 deep, one K tile takes.
_STEPS = 4


@dataclass(frozen=True)
class Wgmma:
    """Its fields mean what a `MatrixInstruction`'s do, though one wgmma spans up to 32 fragments of a row."""

    operand: np.dtype
    accumulator = dtypes.F32
    rows, columns, results_per_lane, run, threads = 64, 8, 4, 2, 128

    def results(self, thread: Any) -> list[tuple[Any, Any]]:
        return [(thread // 32 * 16 + thread % 32 // 4 + down, thread % 4 * 2) for down in (0, 8)]

    def wait_no_sooner_than(self, total: ir.Value) -> None:
        """ptxas would move a wait above the arithmetic that should overlap the products.

        It cannot pass this branch on an f32 which that arithmetic gives, and which is never negative.
        """
        text = "{ .reg .pred never; setp.lt.f32 never, $0, 0f00000000; @never nanosleep.u32 0; }"
        assembly(text, "f", [total])

    def publish(self) -> None:
        """wgmma reads shared memory by another path than threads write it."""
        assembly("fence.proxy.async.shared::cta;")

    def multiply(
        self, left: ir.Value, right: ir.Value, sums: Sequence[ir.Value] | int, depth: int = 16 * _STEPS
    ) -> list[ir.Value]:
        """Starts to add left × rightᵀ, from two K tiles, to a thread's share of the sums, or so many zeros.

        The tiles hold only zeros after `depth` elements.
        """
        # Each step takes the next 32 bytes of every row.
        steps = range(min(-(-depth // 16), _STEPS))
        factors = [(_descriptor(left, 32 * n), _descriptor(right, 32 * n)) for n in steps]
        return _wgmma(self.operand, sums, "{}, {}, {adds}, 1, 1, 0, 0", factors)

    def multiply_results(
        self, runs: Sequence[ir.Value], right: ir.Value, sums: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Starts to add left × right: columns of narrowed results, and as many rows with K down them."""
        words = [llvm.bitcast(register_type(dtypes.I32), run) for run in runs]
        # Each step takes the next 16 rows.
        factors = [(*words[4 * n : 4 * n + 4], _descriptor(right, 2048 * n)) for n in range(len(words) // 4)]
        return _wgmma(self.operand, sums, "{{{}, {}, {}, {}}}, {}, {adds}, 1, 1, 1", factors)

    def wait_group(self, sums: Sequence[ir.Value], in_flight: int) -> list[ir.Value]:
        """Waits until no more than so many of the products are still running."""
        return _updating(f"wgmma.wait_group.sync.aligned {in_flight};", sums)


def _wgmma(
    operand: np.dtype, sums: Sequence[ir.Value] | int, form: str, factors: Sequence[Sequence[ir.Value]]
) -> list[ir.Value]:
    """One group of products. `form` has a place for each of a step's factors, and then the flags."""
    count, tied = (sums, 0) if isinstance(sums, int) else (len(sums), len(sums))
    name = dtypes.NAMES[operand]
    registers = ", ".join(f"${n}" for n in range(count))
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{name}.{name} {{{registers}}}, "
    numbers = itertools.count(count + tied)
    steps = [
        product + form.format(*(f"${next(numbers)}" for _ in step), adds=int(n + tied > 0)) + ";"
        for n, step in enumerate(factors)
    ]
    text = "\n".join(["wgmma.fence.sync.aligned;", *steps, "wgmma.commit_group.sync.aligned;"])
    return _updating(text, sums, *itertools.chain(*factors))


def _updating(text: str, sums: Sequence[ir.Value] | int, *integers: ir.Value) -> list[ir.Value]:
    """Assembly that reads and writes the sums in place, so that nothing which uses them moves across it."""
    f32, (count, given) = (
        register_type(dtypes.F32),
        (sums, ()) if isinstance(sums, int) else (len(sums), sums),
    )
    kinds = ["l" if integer.type.width == 64 else "r" for integer in integers]
    constraints = ",".join(["=f"] * count + [str(n) for n in range(len(given))] + kinds)
    updated = assembly(
        text, constraints, [*given, *integers], llvm.StructType.get_literal([f32] * count)
    ).result
    return [llvm.extractvalue(f32, updated, [n]) for n in range(count)]


def _descriptor(k_tile: ir.Value, offset: int) -> ir.Value:
    """It counts in 16 bytes, and keeps 14 bits of that."""
    i32, i64 = register_type(dtypes.I32), register_type(dtypes.I64)
    start = arith.andi(
        arith.shrui(shared_address(k_tile), arith.constant(i32, 4)), arith.constant(i32, (1 << 14) - 1)
    )
    return arith.addi(arith.extui(i64, start), arith.constant(i64, _SWIZZLED_K_TILE + (offset >> 4)))
