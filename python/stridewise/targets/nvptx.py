"""NVIDIA's chips: mma.sync, lowering through NVVM, and one PTX module."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from mlir import ir
from mlir.dialects import arith, gpu, vector
from mlir.dialects import llvm as llvm_dialect

from stridewise.support import dtypes
from stridewise.targets.primitives import assembly, call_intrinsic, pieces, register_type, shared_address
from stridewise.targets.target import VECTOR_BYTES, AsyncCopy, Backend, MatrixInstruction, Rates, Target
from stridewise.targets.tma import Tma, with_maps_by_value
from stridewise.targets.wgmma import Wgmma

_FP8, _U16 = "f8e4m3fn", np.dtype(np.uint16)
_END_OF_HEADER = b".address_size 64\n"
# Half of the last place that tf32 keeps. The hardware drops the rest, so adding it rounds.
_TF32_ROUNDING = 1 << 12
_INTEGER_NEGATION = re.compile(r"neg\.s(?P<bits>\d+)\s+(?P<result>%\w+), (?P<operand>[^;]+);")
_AS_COMPLEMENT = r"sub.s\g<bits> \g<result>, \g<operand>, 1; not.b\g<bits> \g<result>, \g<result>;"


class NvPtx(Backend):
    triple = "nvptx64-nvidia-cuda"
    features = "+ptx83"
    flushing_exp2 = "nvvm.ex2.approx.ftz"
    flushing_reciprocal = "nvvm.rcp.approx.ftz.f"
    lowering = "convert-scf-to-cf,convert-gpu-to-nvvm,convert-vector-to-llvm"

    def barrier(self) -> None:
        gpu.BarrierOp()

    def scheduling_barrier(self) -> None:
        """PTX has no such hint, but ptxas moves nothing across an event for the profiler's counters."""
        assembly("pmevent 0;")

    def in_any_lane(self, flag: ir.Value, wave_size: int) -> ir.Value:
        every_lane = arith.constant(register_type(dtypes.I32), -1)
        return call_intrinsic("llvm.nvvm.vote.any.sync", flag.type, every_lane, flag)

    def and_or(self, word: ir.Value, mask: ir.Value, bits: ir.Value) -> ir.Value:
        """Given two constants, ptxas would spend an instruction on each."""
        text = f"lop3.b32 $0, $1, $2, $3, {0xF0 & 0xCC | 0xAA};"
        return llvm_dialect.InlineAsmOp(word.type, [word, mask, bits], text, "=r,r,r,r").result

    def most_blocks(self, threads: int) -> int:
        return (1 << 31) - 1

    def optimize(self, llvm_ir: str, chip: str) -> llvm.ModuleRef:
        return super().optimize(with_maps_by_value(llvm_ir), chip)

    def machine(self, chip: str) -> llvm.TargetMachine:
        # wgmma exists only in the variant that no later chip runs.
        return super().machine("sm_90a" if chip == "sm_90" else chip)

    def assembly(self, module: llvm.ModuleRef, chip: str) -> str:
        """With -x spelt ~(x - 1), in the text because LLVM would undo it.

        ptxas 13.0 folds a negation into the `min` or `max` that reads it, and then loses it when it joins
        two of those into one instruction with three operands.
        """
        return _INTEGER_NEGATION.sub(_AS_COMPLEMENT, super().assembly(module, chip))

    def object_code(self, module: llvm.ModuleRef, chip: str) -> bytes:
        return self.assembly(module, chip).encode()

    def link(self, objects: Sequence[bytes], bitcode: dict[str, bytes], chip: str) -> bytes:
        """PTX is text, and every symbol has its kernel's name in it, so the bodies go under one header."""
        header = self.object_code(self.optimize("", chip), chip)
        return header + b"".join(code.partition(_END_OF_HEADER)[2] for code in objects)


def _mma(operand: str, nbytes: int, intrinsic: str) -> MatrixInstruction:
    """16 × 8, twice for each pair of vectors. Each of its operand registers is one 32-bit word."""
    accumulator = dtypes.I32 if operand == "i8" else dtypes.F32

    def words(whole: ir.Value) -> list[ir.Value]:
        if operand == "f16":
            return pieces(whole, 2)
        if operand == _FP8:
            return [_as_f16(pair) for pair in pieces(vector.bitcast(register_type(_U16, 8), whole), 1)]
        found = pieces(vector.bitcast(register_type(dtypes.I32, 4), whole), 1)
        if operand == "f32":
            # Rounding a NaN could carry into its sign and leave a zero.
            half = arith.constant(register_type(dtypes.I32), _TF32_ROUNDING)
            numbers = (arith.cmpf(arith.CmpFPredicate.ORD, x, x) for x in pieces(whole, 1))
            return [
                arith.select(number, arith.addi(word, half), word) for word, number in zip(found, numbers)
            ]
        return found

    def multiply(left: Sequence[ir.Value], right: Sequence[ir.Value], total: ir.Value) -> ir.Value:
        upper, lower, column = words(left[0]), words(left[1]), words(right[0])
        totals, one_sum = pieces(total, 1), register_type(accumulator)
        four_sums = llvm_dialect.StructType.get_literal([one_sum] * 4)
        for k in range(0, len(column), 2):
            factors = (upper[k], lower[k], upper[k + 1], lower[k + 1], column[k], column[k + 1])
            result = call_intrinsic(f"llvm.nvvm.mma.{intrinsic}", four_sums, *factors, *totals)
            totals = [llvm_dialect.extractvalue(one_sum, result, [n]) for n in range(4)]
        return vector.from_elements(total.type, totals)

    return MatrixInstruction(
        name=f"mma.sync 16x8x{32 // nbytes}",
        operand_name=operand,
        accumulator=accumulator,
        rows=16,
        columns=8,
        vectors_deep=4,
        vectors=lambda lane: [lane % 4],
        left_rows=lambda lane: [lane // 4, lane // 4 + 8],
        right_rows=lambda lane: [lane // 4],
        results=lambda lane: [(lane // 4, lane % 4 * 2), (lane // 4 + 8, lane % 4 * 2)],
        results_per_lane=4,
        multiply=multiply,
        read_shared=functools.partial(_ldmatrix, operand, False),
        read_transposed=functools.partial(_ldmatrix, operand, True) if nbytes == 2 else None,
    )


def _as_f16(pair: ir.Value) -> ir.Value:
    return call_intrinsic("llvm.nvvm.e4m3x2.to.f16x2.rn", register_type(dtypes.F16, 2), pair)


def _encode_integers(kind: str, floats: Sequence[ir.Value]) -> ir.Value:
    """ptxas makes this two instructions."""
    rounding = "".join(f"cvt.rni.s32.f32 n{n}, ${n + 1}; " for n in range(4))
    pack = f"cvt.pack.sat.{kind}.s32.b32"
    text = f"{{ .reg .b32 n<4>; {rounding}{pack} $0, n3, n2, 0; {pack} $0, n1, n0, $0; }}"
    return llvm_dialect.InlineAsmOp(register_type(dtypes.I32), list(floats), text, "=r,f,f,f,f").result


def _encode_fp8(floats: Sequence[ir.Value]) -> ir.Value:
    name, half = "llvm.nvvm.ff.to.e4m3x2.rn", register_type(_U16)
    pairs = [call_intrinsic(name, half, floats[n + 1], floats[n]) for n in (0, 2)]
    return llvm_dialect.bitcast(
        register_type(dtypes.I32), vector.from_elements(register_type(_U16, 2), pairs)
    )


def _ldmatrix(
    type_name: str, transposes: bool, pointer: Callable[[Any, Any], ir.Value], lane: Any, rows: int
) -> list[ir.Value]:
    """It deals out words as `mma.sync` wants them, where those of whole vectors would have to be moved."""
    operand = dtypes.BY_NAME[type_name]
    word, width, found = register_type(dtypes.I32), VECTOR_BYTES // operand.itemsize, []
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.b16"
    for first in range(0, 4, 32 // rows):
        # Each eight lanes point to the vectors of one square.
        row, k = lane % rows // 8 * 8, (lane // rows + first) * width
        place = pointer(row, k + lane % 8) if transposes else pointer(lane % rows, k)
        squares = call_intrinsic(name, llvm_dialect.StructType.get_literal([word] * 4), place)
        found += [llvm_dialect.extractvalue(word, squares, [n]) for n in range(4)]
    by_row = (found[n :: rows // 8] for n in range(rows // 8))
    joined = (vector.from_elements(register_type(dtypes.I32, 4), words) for words in by_row)
    return [vector.bitcast(register_type(operand, width), each) for each in joined]


_MMA_SYNC = {
    "f16": _mma("f16", 2, "m16n8k16.row.col.f32.f32"),
    "bf16": _mma("bf16", 2, "m16n8k16.row.col.bf16"),
    "tf32": _mma("f32", 4, "m16n8k8.row.col.tf32"),
    "i8": _mma("i8", 1, "m16n8k32.row.col.s8"),
}

_ENCODERS = {"i8": functools.partial(_encode_integers, "s8"), "u8": functools.partial(_encode_integers, "u8")}

_CP_ASYNC = AsyncCopy(
    start=lambda destination, source, nbytes: assembly(
        "cp.async.cg.shared.global [$0], [$1], 16, $2;",
        "r,l,r",
        [shared_address(destination), source, nbytes],
    ),
    commit_group=lambda: assembly("cp.async.commit_group;"),
    wait_group=lambda in_flight: assembly(f"cp.async.wait_group {in_flight};"),
)

_ampere = functools.partial(
    Target,
    backend=NvPtx(),
    wave_size=32,
    shared_bytes=48 << 10,
    matrix_instructions=_MMA_SYNC,
    registers=255,
    rounds_to_bf16=True,
    encoders=_ENCODERS,
    async_copy=_CP_ASYNC,
)
_hopper = functools.partial(
    _ampere,
    # Only wgmma multiplies fp8. A wave widens it as it reads.
    matrix_instructions=_MMA_SYNC | {_FP8: _mma(_FP8, 1, "m16n8k16.row.col.f32.f32")},
    encoders=_ENCODERS | {_FP8: _encode_fp8},
    tma=Tma(),
    warpgroup_instructions={
        "f16": Wgmma("f16"),
        "bf16": Wgmma("bf16"),
        "i8": Wgmma("i8", dtypes.I32),
        _FP8: Wgmma(_FP8, longest_sum=1024),
    },
    # Letting the next kernel start only after the wait keeps a long chain of waiting kernels off the chip.
    dependent_launch=lambda: assembly("griddepcontrol.wait; griddepcontrol.launch_dependents;"),
    prefetch=lambda pointer: assembly("prefetch.global.L2 [$0];", "l", [pointer]),
)


def _rates(gigahertz: float, cache_reads: int, flops: int, lanes: int) -> Rates:
    by_type = {"f16": flops, "bf16": flops, "tf32": flops // 2, "i8": 2 * flops}
    return Rates(gigahertz, cache_reads, by_type, lanes, shared_reads=128, shared_writes=128)


_A100, _A40, _RTX_4090 = _rates(1.4, 47, 2048, 64), _rates(1.7, 24, 1024, 128), _rates(2.5, 16, 512, 128)
CHIPS = [
    _ampere("sm_80", compute_units=108, dynamic_shared_bytes=163 << 10, rates=_A100),
    _ampere("sm_86", compute_units=84, dynamic_shared_bytes=99 << 10, rates=_A40),
    _ampere("sm_89", compute_units=128, dynamic_shared_bytes=99 << 10, rates=_RTX_4090),
    _hopper("sm_90", compute_units=132, dynamic_shared_bytes=227 << 10),  # H100
]
