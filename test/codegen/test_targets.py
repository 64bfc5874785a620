"""Each family of instructions on the simulator, and the machine code of every AMD chip."""

import dataclasses
import itertools
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal, small_integers
from helpers.reports import fused_graph, report
from helpers.schedules import choosing, kind
from stridewise.codegen import templates
from stridewise.codegen.compilation.assemble import compile_calls
from stridewise.support.code_object import read_metadata
from stridewise.targets import amd_chips
from stridewise.targets.chips import find_target
from stridewise.tools.report.assembly import by_kind, read_resources

# The other kernel tests cover gfx942.
FAMILIES = ["gfx908", "gfx950", "gfx1030", "gfx1100", "gfx1201"]
# These treat the other types as one of those chips does, or as they treat f16.
F16_FAMILIES = ["gfx90c", "gfx906", "gfx90a", "gfx1010"]
FAMILIES_AND_TYPES = [
    *itertools.product(FAMILIES, ["f32", "f16", "bf16"]),
    *((chip, "f16") for chip in F16_FAMILIES),
]
F16_INSTRUCTIONS = {
    "gfx90[0c]": "v_fma_f32",
    "gfx1010": "v_fma_mix_f32",
    "gfx9(08|0a|42)": "v_mfma_f32_16x16x16_?f16",
    "gfx950": "v_mfma_f32_16x16x32_f16",
    "gfx(906|101[12]|103.)": "v_dot2c?_f32_f16",
    "gfx1[12]..": "v_wmma_f32_16x16x16_f16",
}


def check_simulated(chip, function, *arrays, tolerance=None):
    g, feeds = checks.build(function, *arrays)
    results = sw.compile(g, target=chip).run(feeds, device="sim:check").values()
    for got, want in zip(results, checks.interpret(g, feeds), strict=True):
        checks.assert_close(got, want, tolerance)


def square_gemm(constant_weight=False, size=4096):
    g = sw.Graph()
    a = g.input("a", (size, size), "f16")
    if constant_weight:
        g.output("y", a @ np.resize(np.arange(7, dtype=np.float16), (size, size)))
    else:
        g.output("y", a @ g.input("b", (size, size), "f16"))
    return g


@pytest.mark.parametrize(("chip", "dtype"), FAMILIES_AND_TYPES)
def test_products_whose_sizes_do_not_divide_the_tiles(chip, dtype):
    # The first product is split along K, and the second staged in tiles.
    shapes = (5, 1100), (1100, 21), (270, 72), (72, 1100), (1, 8, 7, 9), (19, 8, 3, 3)
    arrays = (small_integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
    check_simulated(
        chip, lambda g, a, b, c, d, x, w: (a @ b, c @ d, g.conv(x, w, padding=1)), *arrays, tolerance=0
    )


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("chip", ["gfx950", "gfx1100", "gfx1201"])
def test_rows_within_and_across_waves(chip, dtype):
    short, long = normal((5, 77), dtype), normal((3, 2501), dtype)
    check_simulated(chip, lambda g, x, y: (g.softmax(x), g.sum(y, -1)), short, long)


def masked_attention(g, q, k, v, mask):
    return g.softmax(q @ g.transpose(k) / q.shape[-1] ** 0.5 + mask) @ v


@pytest.mark.parametrize(("chip", "dtype"), FAMILIES_AND_TYPES)
def test_attention(chip, dtype):
    tolerance = {"f32": None, "f16": 6e-3, "bf16": 5e-2}[dtype]
    shapes = (37, 72), (90, 72), (90, 40), (90,)
    arrays = (normal(shape, dtype, seed) for seed, shape in enumerate(shapes))
    check_simulated(chip, masked_attention, *arrays, tolerance=tolerance)


@pytest.mark.parametrize(
    ("chip", "head"),
    [*itertools.product(["gfx1030", "gfx1100", "gfx1201"], [32, 128, 256]), ("gfx906", 64), ("gfx1010", 64)],
)
def test_attention_does_not_spill(chip, head):
    g, _ = checks.build(masked_attention, *[normal((128, head), "f16")] * 3, normal(128, "f16"))
    (kernel,) = report(g, chip)
    assert (kernel.resources.scratch_bytes, kernel.resources.spills) == (0, 0)


def test_an_offset_that_all_lanes_share_compiles():
    """It is computed from the thread's number, so it is uniform but in a vector register."""
    g = sw.Graph()
    g.output("y", g.input("x", (1, 576), "f16") @ np.ones((576, 1536), np.float16))
    with choosing(lambda ranked: next(x for x in ranked if kind(x) == "split")):
        (kernel,) = report(g, "gfx1103")
    assert kernel.resources.spills == 0


def test_a_row_that_all_lanes_load_fits_the_scalar_registers():
    g = sw.Graph()
    g.output("y", g.input("x", (1, 768), "f32") @ np.ones((768, 768), np.float32))
    with choosing(lambda ranked: max((x for x in ranked if kind(x) == "split"), key=lambda x: x.unrolled)):
        (kernel,) = report(g, "gfx1103", precision="f16")
    assert kernel.resources.spills == 0


@pytest.mark.parametrize("target", amd_chips.CHIPS, ids=lambda target: target.name)
def test_every_chip_uses_its_own_instruction_and_no_scratch(target):
    (kernel,) = report(square_gemm(), target.name)
    (expected,) = (name for chips, name in F16_INSTRUCTIONS.items() if re.fullmatch(chips, target.name))
    assert any(re.match(expected, name) for name in kernel.main_loop)
    assert (kernel.resources.scratch_bytes, kernel.resources.spills) == (0, 0)


@pytest.mark.parametrize(("chip", "precision"), [("gfx1030", None), ("gfx1100", "bf16"), ("gfx1201", "f16")])
def test_large_products_that_load_single_elements_do_not_spill(chip, precision):
    g = sw.Graph()
    g.output("y", g.conv(g.input("x", (4, 3, 400, 400), "f32"), normal((64, 3, 7, 7)), strides=2, padding=3))
    g.output("z", g.input("a", (3000, 1001), "f32") @ g.input("b", (1001, 3001), "f32"))
    assert {kernel.resources.scratch_bytes for kernel in report(g, chip, precision=precision)} == {0}


@pytest.mark.parametrize(("schedule", "layout"), [("split", (1, 4096)), ("thin", (4096, 1))])
def test_eight_waves_on_vega_keep_to_half_of_the_registers(schedule, layout):
    g = sw.Graph()
    g.output("y", g.input("x", (8, 4096), "f32") @ g.input("w", (4096, 4096), "f32", layout))
    with choosing(lambda ranked: next(x for x in ranked if kind(x) == schedule and x.waves == 8)):
        (kernel,) = report(g, "gfx900")
    assert (kernel.resources.threads, kernel.resources.scratch_bytes) == (512, 0)


def test_vega_avoids_the_multiply_add_that_flushes_subnormals():
    """The simulator would not notice, since it is LLVM's back end that would choose the instruction."""
    g, _ = checks.build(
        lambda g, a, b: (a @ b, a * a + a), normal((4, 2048), "f16"), normal((2048, 16), "f16")
    )
    with fused_graph(g) as graph:
        _, kernels = compile_calls(graph, find_target("gfx900"), "asm")
    assembly = b"".join(kernel.code for kernel in kernels.values())
    assert b"v_fma_f32" in assembly and b"v_mad_mix" not in assembly


@pytest.mark.parametrize("chip", ["gfx900", "gfx906", "gfx90c", "gfx1012"])
def test_a_code_object_runs_with_xnack_on_or_off(chip):
    program = sw.compile(checks.build(lambda g, x: x + x, normal(8))[0], target=f"{chip}:xnack-")
    metadata = read_metadata(program.code_object)
    assert metadata.chip == chip
    assert {kernel.wave_size for kernel in metadata.kernels.values()} == {find_target(chip).wave_size}
    (flags,) = struct.unpack_from("<I", program.code_object, 48)
    xnack_mask, xnack_any = 0x300, 0x100
    assert flags & xnack_mask == xnack_any


@pytest.mark.parametrize("constant_weight", [False, True])
@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_a_large_gemm_loads_16_bytes_at_a_time_without_bank_conflicts(chip, constant_weight):
    (kernel,) = report(square_gemm(constant_weight), chip, count_accesses=True)
    assert set(by_kind(kernel.main_loop)["global load"]) <= {"buffer_load_dwordx4", "buffer_load_b128"}
    assert kernel.accesses.lds_accesses > 0
    assert kernel.accesses.bank_conflicts == 0


@pytest.mark.parametrize("target", amd_chips.CHIPS, ids=lambda target: target.name)
def test_occupancy_agrees_with_llvm(target):
    for registers, lds_bytes in [(20, 16), (70, 16), (130, 16), (230, 16), (20, 24 << 10), (20, 64 << 10)]:
        source = f"""
            @lds = addrspace(3) global [{lds_bytes} x i8] poison
            define amdgpu_kernel void @k(ptr addrspace(1) %p) "amdgpu-flat-work-group-size"="256,256" {{
              store volatile i8 0, ptr addrspace(3) @lds
              %t = call i32 @llvm.amdgcn.workitem.id.x()
              %at = getelementptr i32, ptr addrspace(1) %p, i32 %t
              {" ".join(f"%x{n} = load volatile i32, ptr addrspace(1) %at" for n in range(registers))}
              {" ".join(f"store volatile i32 %x{n}, ptr addrspace(1) %at" for n in range(registers))}
              ret void
            }}"""
        machine = target.backend.machine(target.name)
        machine.set_asm_verbosity(True)
        assembly = machine.emit_assembly(target.backend.optimize(source, target.name))
        assert read_resources(assembly).occupancy(target) == int(re.search(r"Occupancy: (\d+)", assembly)[1])


@pytest.mark.parametrize("size", [{"compute_units": 2}, {"chiplets": 6}])
def test_the_size_of_the_gpu_reaches_the_templates_and_the_cache(size):
    def code(target):
        with fused_graph(square_gemm(size=512)) as graph:
            _, kernels = compile_calls(graph, target, "gpu")
        return [kernel.code for kernel in kernels.values()]

    assert code(find_target("gfx942")) != code(dataclasses.replace(find_target("gfx942"), **size))


def test_feature_suffixes_are_ignored():
    assert find_target("gfx90a:sramecc+:xnack-") is find_target("gfx90a")


def test_no_template_names_an_architecture():
    sources = {path: path.read_text() for path in Path(templates.__file__).parent.rglob("*.py")}
    named = re.compile(r"""["'](gfx|sm_)|target\.name ?(==|!=|in\b|\.)|instruction\.name|AmdGpu|NvPtx""")
    assert "multipliers.py" in {path.name for path in sources}
    assert [name for name, source in sources.items() if named.search(source)] == []


def test_a_narrow_bf16_product_with_a_ragged_depth_compiles_for_rdna3():
    a, b = small_integers((2, 3, 260), "bf16"), small_integers((2, 260, 1), "bf16", seed=1)
    g, feeds = checks.build(lambda g, a, b: a @ b, a, b)
    (got,) = sw.compile(g, target="gfx1100").run(feeds, device="sim:check").values()
    checks.assert_close(got, *checks.interpret(g, feeds))
