"""The warnings of `stridewise compile --report`."""

import pytest

import stridewise as sw
from helpers.reports import fused_graph, report
from stridewise.dialects import module as modules
from stridewise.targets.chips import find_target
from stridewise.tools.report.hazards import hazards
from stridewise.tools.report.text import describe

METADATA = """
    .max_flat_workgroup_size: 256
    .vgpr_count: 8
    .sgpr_count: 8
    .group_segment_fixed_size: 0
    .private_segment_fixed_size: {scratch}
    .vgpr_spill_count: 0
    .sgpr_spill_count: 0
"""


def negation(size, step=1):
    g = sw.Graph()
    g.output("y", -g.input("x", (size, step), "f16")[:, 0])
    return g


def kinds(graph, workgroups, *instructions, scratch=0):
    assembly = "".join(f"\t{name} v0\n" for name in instructions) + METADATA.format(scratch=scratch)
    with fused_graph(graph) as fused:
        (call,) = modules.calls(fused)
        kernel = modules.kernels(fused)[call.callee.value]
        return [hazard.kind for hazard in hazards(kernel, workgroups, assembly, find_target("gfx942"))]


@pytest.mark.parametrize(
    ("size", "workgroups", "is_idle"), [(1 << 24, 152, True), (1 << 24, 153, False), (1 << 14, 1, False)]
)
def test_only_much_work_on_few_workgroups_idles_the_chip(size, workgroups, is_idle):
    assert kinds(negation(size), workgroups) == ["idle chip"] * is_idle


def test_a_gather_counts_only_the_rows_that_it_takes():
    g = sw.Graph()
    g.output("y", g.gather(g.input("table", (1 << 20, 64), "f16"), g.input("rows", (4,), "i64"), axis=0))
    assert kinds(g, 1, "global_load_ushort") == []


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        (["global_load_dwordx4", *["global_load_ushort"] * 7, "global_store_b64"], []),
        (["buffer_load_dwordx4 v0, s[0:3], 0 offen lds", "global_load_ushort", "global_store_b64"], []),
        (["global_load_b128", *["global_load_d16_hi_b16"] * 9, "global_store_dwordx2"], ["narrow loads"]),
        (["buffer_load_dwordx2", "global_store_dword"], ["narrow stores"]),
    ],
)
def test_the_width_that_moves_most_bytes_counts(instructions, expected):
    assert kinds(negation(1 << 24), 4096, *instructions) == expected


def test_scratch_memory_is_a_hazard():
    assert kinds(negation(64), 1, scratch=12) == ["spills"]


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_the_report_warns_of_a_strided_read(chip):
    (dense,), (strided,) = (report(negation(1 << 24, step), chip) for step in (1, 3))
    assert "warning" not in describe(dense)
    assert "warning         narrow loads: 33,554,432 bytes, mostly 2 at a time" in describe(strided)
