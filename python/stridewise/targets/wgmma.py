"""Hopper's wgmma: four waves, a warpgroup, multiply tiles in shared memory in the background."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import arith, llvm

from stridewise.support import dtypes
from stridewise.support.sizes import Int, possible
from stridewise.targets.primitives import assembly, register_type, shared_address

# So many rows of a factor follow each other in shared memory. Such groups may be any distance apart.
ROWS_TOGETHER = 8
# A descriptor's code for the swizzle, by the bytes in a row. It goes by addresses, so any row can be first.
_SWIZZLES = {128: 1, 64: 2, 32: 3}
# How deep one wgmma is.
_STEP_BYTES = 32
_BYTE_TYPES = {"i8": "k32.s32.s8.s8", "f8e4m3fn": "k32.f32.e4m3.e4m3"}


class SharedOperand(NamedTuple):
    """A K tile's depth of a factor in shared memory."""

    pointer: ir.Value
    # Where K runs down the rows, the bytes from each 64 elements of a row to the next 64.
    panel_bytes: int = 0
    row_bytes: int = 128
    # From each `ROWS_TOGETHER` to the next, and from the pointer to the first.
    group_bytes: int = 1024
    skipped_bytes: int = 0

    def descriptor(self, step: int) -> ir.Value:
        """It counts in 16 bytes, and keeps 14 bits of that. A step takes 16 rows, or 32 bytes of each."""
        i32, i64 = register_type(dtypes.I32), register_type(dtypes.I64)
        start = arith.shrui(shared_address(self.pointer), arith.constant(i32, 4))
        start = arith.extui(i64, arith.andi(start, arith.constant(i32, (1 << 14) - 1)))
        offset = self.skipped_bytes + step * (2048 if self.panel_bytes else _STEP_BYTES)
        strides = self.group_bytes >> 4 << 32 | (self.panel_bytes or 1024) >> 4 << 16
        fixed = _SWIZZLES[self.row_bytes] << 62 | strides | offset >> 4
        return arith.addi(start, arith.constant(i64, fixed - (fixed >> 63 << 64)))


@dataclass(frozen=True)
class Wgmma:
    """Its fields mean what a `MatrixInstruction`'s do, though one wgmma spans up to 32 fragments of a row."""

    operand_name: str
    accumulator: np.dtype = dtypes.F32
    # Its sums of fp8 keep only 14 bits, so one with more terms than this is made of pieces, added in f32.
    longest_sum: int | None = None
    rows, columns, results_per_lane, run, threads = 64, 8, 4, 2, 128

    @property
    def operand(self) -> np.dtype:
        return dtypes.BY_NAME[self.operand_name]

    @property
    def transposes(self) -> bool:
        """Whether it can read a tile that has K down its rows."""
        return self.operand.itemsize == 2

    def promotes(self, depth: Int) -> bool:
        return self.longest_sum is not None and possible(depth > self.longest_sum)

    def results(self, thread: Any) -> list[tuple[Any, Any]]:
        return [(thread // 32 * 16 + thread % 32 // 4 + down, thread % 4 * 2) for down in (0, 8)]

    def wait_no_sooner_than(self, total: ir.Value) -> None:
        """ptxas would move a wait above the arithmetic that should overlap the products.

        It cannot pass this branch on an f32 which that arithmetic gives, and which is never negative.
        """
        text = "{ .reg .pred never; setp.lt.f32 never, $0, 0f00000000; @never nanosleep.u32 0; }"
        assembly(text, "f", [total])

    def await_turn(self, warpgroup: ir.Value) -> None:
        """This one of two waits until the other has given it the turn. Barrier 0 is for all threads."""
        assembly(f"{{ .reg .u32 n; add.u32 n, $0, 1; bar.sync n, {2 * self.threads}; }}", "r", [warpgroup])

    def give_turn(self, warpgroup: ir.Value) -> None:
        """To that one, without waiting for it."""
        assembly(f"{{ .reg .u32 n; add.u32 n, $0, 1; bar.arrive n, {2 * self.threads}; }}", "r", [warpgroup])

    def publish(self) -> None:
        """wgmma reads shared memory by another path than threads write it."""
        assembly("fence.proxy.async.shared::cta;")

    def multiply(
        self,
        left: SharedOperand,
        right: SharedOperand,
        sums: Sequence[ir.Value] | int,
        depth: int | None = None,
    ) -> list[ir.Value]:
        """Starts to add left × rightᵀ, from two K tiles, to a thread's share of the sums, or so many zeros.

        The tiles hold only zeros after `depth` elements.
        """
        nbytes = min(depth * self.operand.itemsize, left.row_bytes) if depth else left.row_bytes
        steps = -(-nbytes // _STEP_BYTES)
        factors = [(left.descriptor(n), right.descriptor(n)) for n in range(steps)]
        flags = "" if self.operand == dtypes.I8 else ", 1, 1"
        flags += f", {int(left.panel_bytes > 0)}, {int(right.panel_bytes > 0)}" if self.transposes else ""
        return _wgmma(self.operand, sums, "{}, {}, {adds}" + flags, factors)

    def multiply_results(
        self, runs: Sequence[ir.Value], right: ir.Value, sums: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Starts to add left × right: columns of narrowed results, and as many rows with K down them."""
        words = [llvm.bitcast(register_type(dtypes.I32), run) for run in runs]
        panel = SharedOperand(right, panel_bytes=1024)
        factors = [(*words[4 * n : 4 * n + 4], panel.descriptor(n)) for n in range(len(words) // 4)]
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
    types = _BYTE_TYPES.get(name, f"k16.f32.{name}.{name}")
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * count}{types} {{{registers}}}, "
    numbers = itertools.count(count + tied)
    steps = [
        product + form.format(*(f"${next(numbers)}" for _ in step), adds=int(n + tied > 0)) + ";"
        for n, step in enumerate(factors)
    ]
    text = "\n".join(["wgmma.fence.sync.aligned;", *steps, "wgmma.commit_group.sync.aligned;"])
    return _updating(text, sums, *itertools.chain(*factors))


def _updating(text: str, sums: Sequence[ir.Value] | int, *integers: ir.Value) -> list[ir.Value]:
    """Assembly that reads and writes the sums in place, so that nothing which uses them moves across it."""
    count, given = (sums, ()) if isinstance(sums, int) else (len(sums), sums)
    scalar = given[0].type if given else register_type(dtypes.F32)
    result = "=f" if scalar == register_type(dtypes.F32) else "=r"
    kinds = ["l" if integer.type.width == 64 else "r" for integer in integers]
    constraints = ",".join([result] * count + [str(n) for n in range(len(given))] + kinds)
    updated = assembly(
        text, constraints, [*given, *integers], llvm.StructType.get_literal([scalar] * count)
    ).result
    return [llvm.extractvalue(scalar, updated, [n]) for n in range(count)]
