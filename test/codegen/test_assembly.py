"""Finding the main loop in assembly, and estimating its times."""

import pytest

from stridewise.targets.chips import find_target
from stridewise.tools.report.assembly import by_kind, main_loop
from stridewise.tools.report.loop_times import loop_times


def loop_of(*lines):
    return main_loop("\n".join(line if line.endswith(":") else f"\t{line}" for line in lines))


def test_a_jump_back_that_closes_no_cycle_is_no_loop():
    lines = "s_branch .LBB0_2", ".LBB0_1:", "v_nop", "s_endpgm", ".LBB0_2:", "v_nop", "s_branch .LBB0_1"
    assert not loop_of(*lines)


def test_the_longest_loop_with_its_blocks_wherever_they_lie():
    short = ".LBB0_1:", "v_nop", "s_cbranch_scc1 .LBB0_1"
    long = ".LBB0_2:", "ds_read_b32 v0, v1", "s_cbranch_execz .LBB0_4", ".LBB0_3:", "s_cbranch_scc1 .LBB0_2"
    aside = ".LBB0_4:", "ds_read_b32 v0, v1", "s_branch .LBB0_3"
    assert by_kind(loop_of(*short, *long, "v_nop", "s_endpgm", *aside)) == {
        "LDS read": {"ds_read_b32": 2},
        "scalar": {"s_cbranch_execz": 1, "s_cbranch_scc1": 1, "s_branch": 1},
    }


def test_a_path_that_a_wave_rarely_takes_is_left_out_with_its_loops():
    usual = "s_cbranch_vccnz .LBB0_3", ".LBB0_2:", "v_nop"
    rare = ".LBB0_3:", *["ds_read_b32 v0, v1"] * 9, "s_cbranch_scc1 .LBB0_3", "s_branch .LBB0_2"
    looped = loop_of(".LBB0_1:", *usual, "s_cbranch_scc1 .LBB0_1", "s_endpgm", *rare)
    assert looped == {"s_cbranch_vccnz": 1, "v_nop": 1, "s_cbranch_scc1": 1}
    assert not loop_of(*usual, "s_endpgm", *rare)


def test_a_loop_behind_a_branch_still_counts():
    lines = "s_cbranch_scc1 .LBB0_1", "s_endpgm", ".LBB0_1:", "v_nop", "s_cbranch_scc1 .LBB0_1", "s_endpgm"
    assert loop_of(*lines) == {"v_nop": 1, "s_cbranch_scc1": 1}


@pytest.mark.parametrize(
    ("chip", "line", "clocks"),
    [
        ("gfx908", "v_mfma_f32_16x16x8bf16 a[0:3], v0, v1, a[0:3]", 32),
        ("gfx90a", "v_mfma_f32_16x16x16bf16_1k a[0:3], v[0:1], v[2:3], a[0:3]", 32),
        ("gfx942", "v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]", 16),
        ("gfx942", "v_mfma_f32_32x32x8_bf16 a[0:15], v[0:1], v[2:3], a[0:15]", 32),
        ("gfx942", "v_mfma_f32_16x16x8_xf32 a[0:3], v[0:1], v[2:3], a[0:3]", 16),
        ("gfx950", "v_mfma_f32_16x16x4_f32 a[0:3], v0, v1, a[0:3]", 32),
        ("gfx1100", "v_wmma_i32_16x16x16_iu8 v[0:7], v[8:11], v[12:15], v[0:7]", 32),
        ("gfx1201", "v_wmma_f32_16x16x16_f16 v[0:7], v[8:11], v[12:15], v[0:7]", 16),
    ],
)
def test_a_matrix_instruction_takes_the_clocks_that_amd_gives(chip, line, clocks):
    loop = loop_of(".LBB0_1:", line, "s_cbranch_scc1 .LBB0_1")
    assert loop_times(loop, find_target(chip)) == (clocks, 0, 0)


def test_lds_time_counts_loads_that_bypass_the_registers():
    accesses = (
        "ds_read_b128 v[0:3], v4",
        "ds_read2_b32 v[0:1], v4",
        "buffer_load_dwordx4 v0, s[0:3], 0 offen lds",
    )
    arithmetic = "v_mfma_f32_16x16x32_f16", "v_exp_f32_e32 v0, v0", "v_add_f32_e32 v0, v0, v1"
    loop = loop_of(".LBB0_1:", *accesses, *arithmetic, "s_cbranch_scc1 .LBB0_1")
    # Four waves of 64 lanes read 24 bytes each at 256 a clock, and write 16 at 128.
    assert loop_times(loop, find_target("gfx950")) == (16, 24 + 32, 16 + 4)
    assert loop_times(loop_of(".LBB0_1:", *accesses, "s_cbranch_scc1 .LBB0_1"), find_target("gfx950")) is None
