"""The waits in AMD's machine code. The simulator runs LLVM's IR, and cannot see what the back end loses."""

import re

import pytest

import stridewise as sw
from helpers.reports import assemblies

_LABEL = r"\.LBB\d+_\d+"
_STARTS = {"access": r"ds_(read|write|load|store)", "copy": r"buffer_load.* lds$"}
_WAITS = {
    "access": r"s_waitcnt .*lgkmcnt\(0\)|s_wait_(\w+_)?dscnt 0x(0|\w+00)$",
    "copy": r"s_waitcnt vmcnt\(0\)",
}


def passes_a_barrier(kind, assembly):
    """Whether some path leads from such a use of LDS to a barrier, with no wait for it on the way."""
    lines = [line.partition(";")[0].strip() for line in assembly.splitlines()]
    pending, seen = [n for n, line in enumerate(lines) if re.match(_STARTS[kind], line)], set()
    while pending:
        if (n := pending.pop()) in seen or re.match(_WAITS[kind], lines[n]):
            continue
        seen.add(n)
        if lines[n].startswith("s_barrier"):
            return True
        pending += [lines.index(f"{label}:") for label in re.findall(_LABEL, lines[n])]
        pending += [] if lines[n].startswith(("s_branch", "s_setpc", "s_endpgm")) else [n + 1]
    return False


def check(g, chip):
    for assembly in assemblies(g, chip):
        assert "s_barrier" in assembly
        assert not any(passes_a_barrier(kind, assembly) for kind in _STARTS)
    return assembly


def test_a_wait_is_missed_on_the_way_round_a_loop():
    loop = (
        "s_waitcnt lgkmcnt(0)\n.LBB0_1:\ns_barrier\nds_write_b32 v0, v1\n{}\ns_cbranch_scc1 .LBB0_1\ns_endpgm"
    )
    assert passes_a_barrier("access", loop.format("s_waitcnt lgkmcnt(1)"))
    assert not passes_a_barrier("access", loop.format("s_waitcnt lgkmcnt(0)"))


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_a_loop_that_is_entered_with_nothing_pending_still_waits(chip):
    """The load of a size ahead of the loop also waits for the first tile's writes."""
    g, length = sw.Graph(), sw.Dim("length", 32, 320)
    g.output("y", g.attention(*(g.input(x, (2, length, 32), "f16") for x in "qkv"), causal=True))
    check(g, chip)


@pytest.mark.parametrize(("chip", "transposed"), [("gfx942", True), ("gfx950", True), ("gfx950", False)])
def test_the_interleaved_loop_finishes_with_lds_before_each_barrier(chip, transposed):
    g = sw.Graph()
    a, b = (g.input(x, (4096, 4096), "f16") for x in "ab")
    g.output("y", a @ (g.transpose(b) if transposed else b))
    loop = re.search(rf"({_LABEL}):(.*)s_cbranch_scc. \1\b", check(g, chip), re.DOTALL)[2]
    if chip == "gfx950":
        # Only that barrier waits for the copies, which would otherwise not overlap the products.
        assert loop.count("vmcnt") == 1


@pytest.mark.parametrize(("chip", "wait"), [("gfx950", r"vmcnt\(0\)"), ("sm_80", r"cp\.async\.wait_group 0")])
def test_no_copy_outlasts_the_interleaved_loop(chip, wait):
    """Those for a step past the last could land in shared memory that is by then another workgroup's."""
    g = sw.Graph()
    a, b = (g.input(x, (4096, 4096), "f16") for x in "ab")
    g.output("y", a @ g.transpose(b))
    (assembly,) = assemblies(g, chip)
    assert re.search(wait, re.split(r"buffer_load.* lds\n|cp\.async\.cg", assembly)[-1])
