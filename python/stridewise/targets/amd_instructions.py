"""AMD's matrix instructions. Each swaps its factors, so that a lane's results are consecutive columns."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import amdgpu, arith, llvm, vector

from stridewise.support import dtypes
from stridewise.targets.primitives import call_intrinsic, compute_by_now, pieces, register_type
from stridewise.targets.target import Flushing, MatrixInstruction, ScaledOperand, lane_by_lane

_SCALED_FORMATS = {"f8e4m3fn": 0, "f8e5m2": 1, "f4e2m1fn": 4}


def mfma(operand: str, depth: int, *, reduced_precision: bool = False) -> MatrixInstruction:
    """CDNA's 16 × 16 × `depth`."""
    emit = functools.partial(amdgpu.mfma, reduce_precision=reduced_precision)
    return _sixteen_square("MFMA", emit, operand, depth, wave_size=64)


def flushing_f16_mfma() -> MatrixInstruction:
    """CDNA2's takes subnormal factors for zero, which its f32 MFMA does not."""
    flushing = Flushing(lambda a, b, total: amdgpu.mfma(16, 16, 4, b, a, total), _add_dot)
    return dataclasses.replace(mfma("f16", 16), flushing=flushing)


def rdna4_wmma(operand: str) -> MatrixInstruction:
    return _sixteen_square("WMMA", amdgpu.wmma, operand, 16, wave_size=32)


def fp8_mfma(operand: str) -> MatrixInstruction:
    """CDNA3 reads its bytes as FNUZ and CDNA4 as OCP, so `operand` must be the chip's own format."""

    def emit(rows: int, columns: int, depth: int, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        words = (llvm.bitcast(register_type(dtypes.I64), x) for x in (a, b))
        modifiers = [arith.constant(register_type(dtypes.I32), 0)] * 3
        return call_intrinsic("llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8", total.type, *words, total, *modifiers)

    return _sixteen_square("MFMA", emit, operand, 32, wave_size=64)


def scaled_mfma(left: ScaledOperand, right: ScaledOperand, total: ir.Value) -> ir.Value:
    """CDNA4's."""
    word = register_type(dtypes.I32)
    formats = [arith.constant(word, _SCALED_FORMATS[x.type_name]) for x in (right, left)]
    lowest_byte = arith.constant(word, 0)
    scales = lowest_byte, right.scale, lowest_byte, left.scale
    name = "llvm.amdgcn.mfma.scale.f32.16x16x128.f8f6f4"
    return call_intrinsic(name, total.type, right.words, left.words, total, *formats, *scales)


def wide_fp8_mfma() -> MatrixInstruction:
    """The scaled one with scales of 1, which is twice as fast as CDNA4's plain one."""
    plain = fp8_mfma("f8e4m3fn")

    def operand(vectors: Sequence[ir.Value]) -> ScaledOperand:
        words = vector.bitcast(register_type(dtypes.I32, 8), vector.shuffle(*vectors, list(range(32))))
        return ScaledOperand(plain.operand_name, words, arith.constant(register_type(dtypes.I32), 127))

    return dataclasses.replace(
        plain,
        name="MFMA 16x16x128",
        vectors_deep=8,
        vectors=lambda lane: [lane // 16, lane // 16 + 4],
        multiply=lambda left, right, total: scaled_mfma(operand(left), operand(right), total),
    )


def ocp_on_fnuz(instruction: MatrixInstruction) -> MatrixInstruction:
    """OCP factors are halved as they load, which FNUZ holds exactly."""
    return dataclasses.replace(instruction, scale=4)


def fp8_wmma() -> MatrixInstruction:
    def emit(rows: int, columns: int, depth: int, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        words = (vector.bitcast(register_type(dtypes.I32, 2), x) for x in (a, b))
        return call_intrinsic("llvm.amdgcn.wmma.f32.16x16x16.fp8.fp8", total.type, *words, total)

    return _sixteen_square("WMMA", emit, "f8e4m3fn", 16, wave_size=32)


def rdna3_wmma(operand: str) -> MatrixInstruction:
    """As on RDNA4, except that both halves of the wave hold all of K."""
    vectors = range(1 if operand == "i8" else 2)

    def multiply(left: Sequence[ir.Value], right: Sequence[ir.Value], total: ir.Value) -> ir.Value:
        a, b = (vector.shuffle(row[0], row[-1], list(range(16))) for row in (left, right))
        total = amdgpu.wmma(16, 16, 16, b, a, total)
        # An operand takes eight registers, and LLVM would read so many of them ahead that it spills.
        compute_by_now([total])
        return total

    return dataclasses.replace(
        rdna4_wmma(operand),
        vectors_deep=len(vectors),
        vectors=lambda lane: list(vectors),
        # The hardware deals columns to the two halves in turn. Interleaving them first undoes that.
        right_rows=lambda lane: [lane % 2 * 8 + lane % 16 // 2],
        multiply=multiply,
        swap_halves=_swap_halves,
    )


def packed_dot(wave_size: int) -> MatrixInstruction:
    """Two f16 products and an f32 sum in one instruction, for chips without matrix cores."""
    return lane_by_lane("packed dot", dtypes.F16, dtypes.F32, wave_size, 2, _add_dot)


def byte_dot(wave_size: int) -> MatrixInstruction:
    """Four i8 products and an i32 sum in one instruction."""

    def add_product(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        words = (llvm.bitcast(total.type, x) for x in (a, b))
        clamp = arith.constant(register_type(dtypes.BOOL), 0)
        return call_intrinsic("llvm.amdgcn.sdot4", total.type, *words, total, clamp)

    return lane_by_lane("packed dot", dtypes.I8, dtypes.I32, wave_size, 4, add_product)


def mixed_multiply_add(wave_size: int) -> MatrixInstruction:
    """v_fma_mix_f32, which widens its f16 factors for nothing, so that they stay narrow in LDS."""

    def add_product(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        factors = (arith.extf(total.type, x) for x in (a, b))
        return call_intrinsic("llvm.fma", total.type, *factors, total)

    return lane_by_lane("mixed multiply-add", dtypes.F16, dtypes.F32, wave_size, 1, add_product)


def multiply_add_24(wave_size: int) -> MatrixInstruction:
    """v_mad_i32_i24 on widened bytes. A 32-bit multiplication takes four times as long."""

    def add_product(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        # These shifts emit nothing: they tell LLVM that the top byte holds only the sign.
        byte = arith.constant(total.type, 8)
        factors = (arith.shrsi(arith.shli(x, byte), byte) for x in (a, b))
        total = arith.addi(arith.muli(*factors), total)
        # Or LLVM merges two additions, and leaves both multiplications on their own.
        compute_by_now([total])
        return total

    return lane_by_lane("24-bit multiply-add", dtypes.I32, dtypes.I32, wave_size, 1, add_product)


def _swap_halves(whole: ir.Value) -> ir.Value:
    word, no = register_type(dtypes.I32), arith.constant(register_type(dtypes.BOOL), 0)
    # Four bits for each lane of a half name the lane of the other half that it reads.
    same_lanes = [arith.constant(word, bits) for bits in (0x76543210, 0xFEDCBA98 - (1 << 32))]
    words = vector.bitcast(register_type(dtypes.I32, 4), whole)
    swapped = [
        call_intrinsic("llvm.amdgcn.permlanex16", word, llvm.mlir_poison(word), x, *same_lanes, no, no)
        for x in pieces(words, 1)
    ]
    return vector.bitcast(whole.type, vector.from_elements(words.type, swapped))


def _add_dot(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    clamp = arith.constant(register_type(dtypes.BOOL), 0)
    return call_intrinsic("llvm.amdgcn.fdot2", total.type, a, b, total, clamp)


def _sixteen_square(
    family: str, emit: Callable[..., ir.Value], operand: str, depth: int, wave_size: int
) -> MatrixInstruction:
    """Each group of 16 lanes holds an equal share of K, and of the result's columns."""
    groups = wave_size // 16

    def multiply(left: Sequence[ir.Value], right: Sequence[ir.Value], total: ir.Value) -> ir.Value:
        for a, b in zip(pieces(left[0], depth // groups), pieces(right[0], depth // groups)):
            total = emit(16, 16, depth, b, a, total)
        return total

    return MatrixInstruction(
        name=f"{family} 16x16x{depth}",
        operand_name=operand,
        accumulator=dtypes.I32 if operand == "i8" else dtypes.F32,
        rows=16,
        columns=16,
        vectors_deep=groups,
        vectors=lambda lane: [lane // 16],
        left_rows=lambda lane: [lane % 16],
        right_rows=lambda lane: [lane % 16],
        results=lambda lane: [(lane % 16, lane // 16 * (16 // groups))],
        results_per_lane=16 // groups,
        multiply=multiply,
    )
