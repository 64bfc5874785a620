"""Barriers, shuffles and matrix instructions."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from helpers.llvm_kernels import BARRIER, kernel, load, simulate, store
from stridewise.errors import Error

DTYPES = {"half": np.float16, "bfloat": bfloat16, "i16": bfloat16, "float": np.float32}
LANE = np.arange(64)


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("threads", [100, 1024])
def test_barriers_order_lds_between_waves(checked, threads):
    body = f"""
        %base = mul i32 %g, {threads}
        %i = add i32 %base, %t
        %mirror = sub i32 {threads - 1}, %t
        {load("%first", "i32", "%x", "%i")}
        br label %loop
    loop:
        %v = phi i32 [%first, %entry], [%w, %loop]
        %step = phi i32 [0, %entry], [%next, %loop]
        {store("%v", "i32", "@tile", "%t", 3)} {BARRIER}
        call void @llvm.amdgcn.sched.barrier(i32 0)
        {load("%w", "i32", "@tile", "%mirror", 3)} {BARRIER}
        %next = add i32 %step, 1
        %again = icmp ule i32 %next, %g
        br i1 %again, label %loop, label %done
    done:
        {store("%w", "i32", "%x", "%i")}
    """
    x = np.arange(3 * threads, dtype=np.int32).reshape(3, threads)
    expected = [x[0, ::-1].copy(), x[1].copy(), x[2, ::-1].copy()]
    tile = f"@tile = internal addrspace(3) global [{threads} x i32] undef"
    simulate(kernel("x", body, preamble=tile), x, threads=threads, workgroups=3, checked=checked)
    np.testing.assert_array_equal(x, expected)


def shuffled(instruction: str, *, live: str = "true", chip: str = "gfx942") -> np.ndarray:
    """What each of 128 threads receives, when each offers `%v`, its index plus 1000."""
    body = f"""
        %low = call i32 @llvm.amdgcn.mbcnt.lo(i32 -1, i32 0)
        %lane = call i32 @llvm.amdgcn.mbcnt.hi(i32 -1, i32 %low)
        %v = add i32 %t, 1000
        %third = mul i32 %lane, 12
        %late = icmp uge i32 %t, 70
        br i1 {live}, label %work, label %done
    work:
        %w = {instruction}
        {store("%w", "i32", "%y", "%t")}
        br label %done
    done:
    """
    y = np.full(128, -1, np.int32)
    simulate(kernel("y", body), y, threads=128, chip=chip)
    return y


@pytest.mark.parametrize(
    ("intrinsic", "source"),
    [
        ("ds.bpermute(i32 %third, i32 %v)", 3 * LANE % 64),
        (f"ds.swizzle(i32 %v, i32 {5 << 10 | 2 << 5 | 27})", (LANE & (32 | 27) | 2) ^ 5),
        (f"ds.swizzle(i32 %v, i32 {0x8000 | 0b00_11_11_01})", LANE // 4 * 4 + np.tile([1, 3, 3, 0], 16)),
        ("readlane.i32(i32 %v, i32 41)", np.full(64, 41)),
        ("readfirstlane.i32(i32 %v)", np.zeros(64)),
    ],
)
def test_shuffles(intrinsic, source):
    y = shuffled(f"call i32 @llvm.amdgcn.{intrinsic}")
    np.testing.assert_array_equal(y, np.concatenate([1000 + source, 1064 + source]))


def test_the_wave_size_follows_the_chip():
    y = shuffled("call i32 @llvm.amdgcn.ds.bpermute(i32 %third, i32 %v)", chip="gfx1100")
    np.testing.assert_array_equal(y.reshape(4, 32), 1000 + 32 * np.arange(4)[:, None] + 3 * LANE[:32] % 32)


def test_a_permute_across_rows_follows_its_selectors():
    operands = f"i32 poison, i32 %v, i32 {0x87654321 - 2**32}, i32 {0x0FEDCBA9}, i1 false, i1 false"
    y = shuffled(f"call i32 @llvm.amdgcn.permlanex16.i32({operands})", chip="gfx1100")
    threads = np.arange(128)
    np.testing.assert_array_equal(y, 1000 + (threads // 16 ^ 1) * 16 + (threads + 1) % 16)


def test_lanes_that_have_returned_take_no_part():
    first = shuffled("call i32 @llvm.amdgcn.readfirstlane.i32(i32 %v)", live="%late")
    assert first.tolist() == [-1] * 70 + [1070] * 58
    permuted = shuffled("call i32 @llvm.amdgcn.ds.bpermute(i32 %third, i32 %v)", live="%late")
    source = 3 * LANE[6:] % 64
    np.testing.assert_array_equal(permuted[70:], np.where(source < 6, 0, 1064 + source))


def multiply(chip: str, intrinsic: str, element: str, a, b, c) -> np.ndarray:
    """Runs one matrix instruction on operands that are indexed by lane and element."""
    (lanes, inputs), outputs = a.shape, c.shape[1]
    operand, result = f"<{inputs} x {element}>" if inputs > 1 else element, f"<{outputs} x float>"
    modifiers = ", i32 0, i32 0, i32 0" if intrinsic.startswith("mfma") else ""
    body = (
        load("%av", operand, "%a", "%t") + load("%bv", operand, "%b", "%t") + load("%cv", result, "%c", "%t")
    )
    body += (
        f"%d = call {result} @llvm.amdgcn.{intrinsic}({operand} %av, {operand} %bv, {result} %cv{modifiers})"
    )
    a, b = (np.ascontiguousarray(each, DTYPES[element]) for each in (a, b))
    c = np.array(c, np.float32, order="C")
    simulate(kernel("a b c", body + store("%d", result, "%c", "%t")), a, b, c, threads=lanes, chip=chip)
    return c


def integer_matrices(side: int, depth: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.integers(-9, 10, shape) for shape in ((side, depth), (depth, side), (side, side))]


@pytest.mark.parametrize(
    ("chip", "side", "depth", "suffix", "element"),
    [
        *(("gfx90a", side, 64 // side, "f32", "float") for side in (16, 32)),
        *(("gfx942", side, 256 // side, "f16", "half") for side in (16, 32)),
        *(("gfx942", side, 256 // side, "bf16.1k", "i16") for side in (16, 32)),
        *(("gfx942", side, 128 // side, ".xf32", "float") for side in (16, 32)),
        *(("gfx908", side, 128 // side, "bf16", "i16") for side in (16, 32)),
        *(("gfx950", side, 512 // side, ".f16", "half") for side in (16, 32)),
        *(("gfx950", side, 512 // side, ".bf16", "bfloat") for side in (16, 32)),
    ],
)
def test_mfma(chip, side, depth, suffix, element):
    def inputs(matrix):
        return matrix.reshape(side, 64 // side, -1).swapaxes(0, 1).reshape(64, -1)

    def outputs(matrix):
        # Rows are dealt out four at a time to each group of `side` lanes.
        return matrix.reshape(-1, 64 // side, 4, side).transpose(1, 3, 0, 2).reshape(64, -1)

    a, b, c = integer_matrices(side, depth)
    d = multiply(chip, f"mfma.f32.{side}x{side}x{depth}{suffix}", element, inputs(a), inputs(b.T), outputs(c))
    np.testing.assert_array_equal(d, outputs(a @ b + c))


@pytest.mark.parametrize("chip", ["gfx908", "gfx90a", "gfx942", "gfx950"])
def test_only_gfx90a_flushes_f16_factors_and_the_sums_beside_them(chip):
    def product(a, b, c=0):
        operands = (np.full((64, 4), x) for x in (a, b, c))
        return np.unique(multiply(chip, "mfma.f32.16x16x16f16", "half", *operands)).item()

    keeps, largest_subnormal = chip != "gfx90a", 2**-14 - 2**-24
    assert product(2**-14, -(2**-14)) == -16 * 2**-28
    assert product(largest_subnormal, 4) == product(4, largest_subnormal) == keeps * 64 * largest_subnormal
    assert product(0, 0, 2**-130) == keeps * 2**-130


@pytest.mark.parametrize(
    ("chip", "intrinsic", "element", "width", "keeps"),
    [
        ("gfx908", "16x16x8bf16", "i16", 2, True),
        ("gfx90a", "16x16x8bf16", "i16", 2, False),
        ("gfx90a", "16x16x16bf16.1k", "i16", 4, False),
        ("gfx90a", "16x16x4f32", "float", 1, True),
        ("gfx942", "16x16x16bf16.1k", "i16", 4, True),
    ],
)
def test_subnormal_factors_and_results_with_f32s_range(chip, intrinsic, element, width, keeps):
    for a, b in [(2**-130, 2.0**100), (2**-70, 2**-70)]:
        factors = (np.full((64, width), x) for x in (a, b))
        d = multiply(chip, f"mfma.f32.{intrinsic}", element, *factors, np.zeros((64, 4)))
        assert (d == keeps * 4 * width * a * b).all()


@pytest.mark.parametrize(("chip", "keeps"), [("gfx906", True), ("gfx90a", False), ("gfx1030", True)])
def test_subnormal_factors_of_a_packed_dot(chip, keeps):
    body = load("%v", "<2 x half>", "%x", "%t")
    body += "%d = call float @llvm.amdgcn.fdot2(<2 x half> %v, <2 x half> splat (half 4.0), float 0.0, i1 0)"
    x, y = np.array([2**-20, 2**-14], np.float16), np.zeros(1, np.float32)
    simulate(kernel("x y", body + store("%d", "float", "%y", "%t")), x, y, threads=1, chip=chip)
    assert y == 2**-12 + keeps * 2**-18


def test_a_ballot_has_a_bit_for_each_live_lane_that_votes():
    ballot = f"""
        %odd = trunc i32 %t to i1
        %late = icmp uge i32 %t, 70
        br i1 %late, label %work, label %done
    work:
        %mask = call i64 @llvm.amdgcn.ballot.i64(i1 %odd)
        {store("%mask", "i64", "%y", "%t")}
        br label %done
    done:
    """
    y = np.zeros(128, np.uint64)
    simulate(kernel("y", ballot), y, threads=128)
    assert y.tolist() == [0] * 70 + [0xAAAAAAAAAAAAAA80] * 58


def test_xf32_drops_mantissa_bits():
    a, b = np.full((64, 2), 1 + 2**-10 + 2**-11), np.ones((64, 2))
    d = multiply("gfx942", "mfma.f32.16x16x8.xf32", "float", a, b, np.zeros((64, 4)))
    assert (d == 8 * (1 + 2**-10)).all()


@pytest.mark.parametrize(("name", "element"), [("f16", "half"), ("bf16", "i16")])
def test_gfx11_wmma(name, element):
    def outputs(matrix):
        return np.vstack([matrix[0::2].T, matrix[1::2].T])

    a, b, c = integer_matrices(16, 16)
    intrinsic = f"wmma.f32.16x16x16.{name}"
    d = multiply("gfx1100", intrinsic, element, np.vstack([a, a]), np.vstack([b.T, b.T]), outputs(c))
    np.testing.assert_array_equal(d, outputs(a @ b + c))
    with pytest.raises(Error, match="lanes 16 to 31 must hold the same B"):
        multiply("gfx1100", intrinsic, element, np.vstack([a, a]), np.vstack([b.T, b]), outputs(c))


@pytest.mark.parametrize(("name", "element"), [("f16", "half"), ("bf16", "i16")])
def test_gfx12_wmma(name, element):
    def inputs(matrix):
        return np.vstack([matrix[:, np.r_[0:4, 8:12]], matrix[:, np.r_[4:8, 12:16]]])

    def outputs(matrix):
        return np.vstack([matrix[:8].T, matrix[8:].T])

    a, b, c = integer_matrices(16, 16)
    d = multiply("gfx1200", f"wmma.f32.16x16x16.{name}", element, inputs(a), inputs(b.T), outputs(c))
    np.testing.assert_array_equal(d, outputs(a @ b + c))


def test_gfx12_splits_its_barrier():
    body = f"""
        {store("%t", "i32", "@tile", "%t", 3)}
        call void @llvm.amdgcn.s.barrier.signal(i32 -1)
        call void @llvm.amdgcn.s.barrier.wait(i16 -1)
        %mirror = sub i32 63, %t
        {load("%w", "i32", "@tile", "%mirror", 3)} {store("%w", "i32", "%y", "%t")}
    """
    y = np.zeros(64, np.int32)
    tile = "@tile = internal addrspace(3) global [64 x i32] undef"
    simulate(kernel("y", body, preamble=tile), y, chip="gfx1200", checked=True)
    np.testing.assert_array_equal(y, LANE[::-1])
