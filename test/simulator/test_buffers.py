"""Buffer loads, loads to LDS with their waits, and transposing reads, in LLVM IR that no template wrote."""

import numpy as np
import pytest

from helpers.llvm_kernels import BARRIER, buffers, code_object, kernel, load, simulate, store
from stridewise.errors import Error
from stridewise.simulator import Simulator

RAW, RAW_ON_RDNA = 0x27000, 0x31027000
VECTOR = "<4 x i32>"
TILE = f"@tile = addrspace(3) global [256 x {VECTOR}] undef, align 16"
X = np.arange(1, 1025, dtype=np.int32)


def descriptor(nbytes, flags=RAW):
    fields = f"ptr addrspace(1) %x, i16 0, i64 {nbytes}, i32 {flags}"
    return f"%r = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc({fields})\n%at = mul i32 %t, 16\n"


def run(body, chip="gfx950", threads=64, checked=True):
    y = np.zeros((threads, 4), np.int32)
    module = kernel("x y", body + store("%v", VECTOR, "%y", "%t"), preamble=TILE)
    simulate(module, X, y, threads=threads, checked=checked, chip=chip)
    return y.ravel()


def buffer_load(scalar_offset=0):
    operands = f"ptr addrspace(8) %r, i32 %at, i32 {scalar_offset}, i32 0"
    return f"%v = call {VECTOR} @llvm.amdgcn.raw.ptr.buffer.load({operands})"


def copy(slot, source=0):
    """Every lane names a place of its own, but only the first lane's counts."""
    return f"""
        %twice{slot} = mul i32 %t, 2
        %slot{slot} = add i32 %twice{slot}, {slot}
        %to{slot} = getelementptr {VECTOR}, ptr addrspace(3) @tile, i32 %slot{slot}
        call void @llvm.amdgcn.raw.ptr.buffer.load.lds(
            ptr addrspace(8) %r, ptr addrspace(3) %to{slot}, i32 16, i32 %at, i32 {source}, i32 0, i32 0)
    """


def wait(vmcnt):
    return f"call void @llvm.amdgcn.s.waitcnt(i32 {0x0F70 | vmcnt & 15 | vmcnt >> 4 << 14})\n"


def read(slot):
    return f"%from = add i32 %t, {slot}" + load("%v", VECTOR, "@tile", "%from", 3)


@pytest.mark.parametrize(("chip", "flags", "words"), [("gfx942", RAW, 26), ("gfx1100", RAW_ON_RDNA, 24)])
def test_each_word_past_the_end_is_zero_and_only_rdna_checks_the_scalar_offset(chip, flags, words):
    got = run(descriptor(104, flags) + buffer_load(scalar_offset=8), chip)
    np.testing.assert_array_equal(got, np.pad(X[2 : 2 + words], (0, 256 - words)))


@pytest.mark.parametrize(("nbytes", "accesses"), [(0, 1), (64, 2)])
def test_a_load_that_is_out_of_range_in_every_lane_is_not_counted(nbytes, accesses):
    module = kernel("x y", descriptor(nbytes) + buffer_load() + store("%v", VECTOR, "%y", "%t"))
    y = np.zeros_like(X)
    counts = Simulator(code_object(module)).count_accesses("k", (1, 1, 1), (64, 1, 1), buffers(X, y))
    assert (counts.global_accesses, counts.uncoalesced) == (accesses, 0)


def test_a_descriptor_does_not_excuse_a_load_outside_its_argument():
    with pytest.raises(Error, match="outside the 4096 bytes of argument 0"):
        run(descriptor(1 << 20) + buffer_load(scalar_offset=4000))


def test_a_word_that_straddles_the_end_is_refused():
    with pytest.raises(Error, match="straddles"):
        run(descriptor(102) + buffer_load())


@pytest.mark.parametrize(("chip", "flags"), [("gfx942", 0), ("gfx942", RAW_ON_RDNA), ("gfx1201", RAW)])
def test_a_descriptor_for_another_family_or_with_no_format_is_refused(chip, flags):
    with pytest.raises(Error, match="only descriptors of raw buffers"):
        run(descriptor(64, flags) + buffer_load(), chip)


@pytest.mark.parametrize("checked", [False, True])
def test_a_wave_s_load_to_lds_is_consecutive_and_writes_zeros_past_the_end(checked):
    got = run(descriptor(160) + copy(0) + wait(0) + read(0), checked=checked)
    np.testing.assert_array_equal(got, np.pad(X[:40], (0, 216)))


def test_loads_to_lds_land_in_order():
    both = descriptor(4096) + copy(0, source=16) + copy(64) + wait(1)
    np.testing.assert_array_equal(run(both + read(0)), X[4:260])
    with pytest.raises(Error, match="has waited for its load"):
        run(both + read(64))


@pytest.mark.parametrize("waiting", ["", wait(1), wait(16), BARRIER])
def test_a_pending_load_is_poison(waiting):
    body = descriptor(4096) + store("zeroinitializer", VECTOR, "@tile", "%t", 3) + copy(0) + waiting + read(0)
    assert (run(body, checked=False) == -1).all()
    with pytest.raises(Error, match=r"reads offset \d+ of LDS @tile, before thread \d+ has waited"):
        run(body)


def test_another_wave_needs_the_wait_and_then_a_barrier():
    other = "%other = xor i32 %t, 64\n%wave = and i32 %other, 64\n%slot = add i32 %other, %wave"
    start, finish = descriptor(4096) + copy(0), other + load("%v", VECTOR, "@tile", "%slot", 3)
    got = run(start + wait(0) + BARRIER + finish, threads=128)
    np.testing.assert_array_equal(got, np.roll(X[:512], 256))
    for between in (wait(0), BARRIER, BARRIER + wait(0)):
        with pytest.raises(Error, match=r"race|has waited"):
            run(start + between + finish, threads=128)


def test_a_load_to_lds_races_with_an_earlier_read():
    with pytest.raises(Error, match="race"):
        run(descriptor(4096) + read(128) + copy(0), threads=128)


def test_a_transposing_read_deals_out_the_elements_of_each_16_lanes():
    body = load("%own", "i64", "%x", "%t") + store("%own", "i64", "@tile", "%t", 3)
    body += "%v = call <4 x i16> @llvm.amdgcn.ds.read.tr16.b64(ptr addrspace(3) %put.own.in.tile.t)"
    x, y = np.arange(256, dtype=np.int16), np.zeros((4, 16, 4), np.int16)
    module = kernel("x y", body + store("%v", "<4 x i16>", "%y", "%t"), preamble=TILE)
    simulate(module, x, y, checked=True, chip="gfx950")
    np.testing.assert_array_equal(y, x.reshape(4, 4, 16).transpose(0, 2, 1))
