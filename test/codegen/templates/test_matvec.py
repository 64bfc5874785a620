"""Products of a few rows by a wide weight, and what a decoder's step fuses into them."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import assert_close, compile_and_run, normal, small_integers
from helpers.llama_layers import Layers
from helpers.onnx_models import interpret
from helpers.quantized_models import codes
from helpers.reports import fused_graph
from helpers.schedules import choosing, kind
from stridewise.codegen.compilation.assemble import ConstantPacker, constant_bytes
from stridewise.codegen.kernel import compile_kernel
from stridewise.dialects import module as modules
from stridewise.support import dtypes
from stridewise.targets.chips import TARGETS
from stridewise.tools.report.assembly import main_loop, read_resources


def on(chip):
    """The simulator can be any chip."""
    return chip if checks.DEVICE.startswith("sim") else checks.TARGET


def looping(on_matrix_cores, staged):
    """Picks the schedule of this kind whose waves divide K and make the most trips."""

    def pick(ranked):
        own = [x for x in ranked if kind(x) == "matvec"]
        return min(
            own,
            key=lambda x: (
                bool(x.lanes) == on_matrix_cores,
                x.staged != staged,
                x.slices != 2,
                x.unrolled * (x.lanes or 1),
            ),
        )

    return choosing(pick)


@pytest.mark.parametrize(
    ("chip", "dtype", "code", "block", "rows", "depth", "on_matrix_cores", "staged"),
    [
        ("gfx942", "f16", "u4", 32, 1, 1056, False, True),
        ("gfx1100", "f32", "i4", 16, 3, 1104, False, False),
        ("gfx90a", "f16", "i8", 64, 5, 576, False, True),
        ("gfx950", "f16", "i4", 128, 13, 640, True, False),
        ("gfx1100", "f16", "u2", 32, 2, 704, True, True),
        ("gfx1201", "bf16", "u4", 256, 16, 512, True, True),
        ("gfx942", "f32", "u8", 32, 7, 352, True, False),
    ],
)
def test_quantised_weights_are_exact(chip, dtype, code, block, rows, depth, on_matrix_cores, staged):
    shape = 35, depth // block
    scales = np.exp2(small_integers((*shape, 1))).astype(dtypes.as_dtype(dtype))

    def product(g, x):
        weight, zeros = (g.cast(g.constant(codes((35, shape[1], n), code)), "f32") for n in (block, 1))
        weight = g.reshape((weight - zeros) * g.cast(g.constant(scales), "f32"), (35, depth))
        return x @ g.transpose(g.cast(weight, dtype))

    with looping(on_matrix_cores, staged):
        checks.check(product, small_integers((rows, depth), dtype), tolerance=0, launches=1, target=on(chip))


@pytest.mark.parametrize(
    ("dtype", "form", "block", "depth"),
    [
        ("f16", "nbits_zeros", 32, 1100),
        ("f32", "nbits", 128, 200),
        ("f16", "i8", 0, 100),
        ("f32", "u4", 16, 136),
    ],
)
def test_onnx_forms_with_a_last_block_that_is_short(dtype, form, block, depth):
    layers, feeds = Layers(dtype, form, block), {"x": normal((2, depth), dtype)}
    model = layers.model((2, depth), layers.product("x", depth, 67))
    with choosing(lambda ranked: next(x for x in ranked if kind(x) == "matvec")):
        _, (got,) = compile_and_run(model, feeds)
    assert_close(got, *interpret(model, feeds).values())


def test_rows_that_change_take_the_template_up_to_sixteen():
    layers = Layers("f16", "nbits")
    model = layers.model(("n", 96), layers.product("x", 96, 40))
    program = sw.compile(model, target=checks.TARGET, dims={"n": (1, 20)})
    for rows in (1, 16, 17):
        feeds = {"x": normal((rows, 96), "f16")}
        assert_close(*program.run(feeds, device=checks.DEVICE).values(), *interpret(model, feeds).values())


@pytest.mark.parametrize(
    ("dtype", "centered", "rows", "depth", "on_matrix_cores", "staged"),
    [
        ("f16", False, 1, 1000, True, True),
        ("f32", True, 3, 2056, False, False),
        ("bf16", True, 4, 264, False, True),
    ],
)
def test_a_norm_is_the_prologue_of_its_product(dtype, centered, rows, depth, on_matrix_cores, staged):
    # In f16, these overflow if they are squared, or scaled before they are normalised.
    x = (normal((rows, depth)) * 9000 + 5000).astype(dtypes.as_dtype(dtype))
    scale, bias, weight = 8 * normal(depth, dtype, 1), normal(depth, dtype, 2), normal((depth, 19), dtype, 3)

    with looping(on_matrix_cores, staged):
        checks.check(lambda g, x: g.layernorm(x, scale, bias, centered=centered) @ weight, x, launches=1)


def test_a_norm_that_is_also_needed_elsewhere_keeps_its_launch():
    def layer(g, x):
        normalized = g.layernorm(x)
        return normalized @ normal((64, 64)) + normalized

    with fused_graph(checks.build(layer, normal((1, 64)))[0]) as graph:
        assert [call.callee.value for call in modules.calls(graph)] == ["layernorm_0", "matmul_0"]


def test_quantised_weights_whose_columns_are_reversed_stay_apart():
    def product(g, x, seed):
        stored = np.roll(codes((32, 4, 16), "u4"), seed)
        weight = g.cast(g.constant(stored), "f32") * g.constant(normal((32, 4, 1), "f32", seed) / 64)
        return x @ g.transpose(g.reshape(weight, (32, 64)))[:, ::-1]

    checks.check(lambda g, x: g.tanh(product(g, x, 1)) * product(g, x, 2), normal((2, 64)))


def test_an_infinite_weight_stays_in_its_column():
    weight = np.abs(normal((136, 20), "f16"))
    weight[-1, 7] = np.inf
    with looping(False, True):
        checks.check(
            lambda g, x: g.layernorm(x, centered=False) @ weight, 1 + np.abs(normal((1, 136), "f16"))
        )


def test_a_step_of_a_llama_takes_a_launch_for_each_product():
    model, feeds = Layers("f32", "nbits_zeros").llama(1), {"x": normal((1, 1, 128))}
    program, (got,) = compile_and_run(model, feeds)
    assert_close(got, *interpret(model, feeds).values())
    # Four products in the layer and one for the logits, the rotation, and attention.
    assert len(program.launches) == 7


@pytest.mark.parametrize(
    ("dtype", "form", "block"), [("f16", "float", 0), ("f16", "nbits_zeros", 32), ("f32", "i8", 0)]
)
def test_a_step_and_a_prompt_pack_their_weights_alike(dtype, form, block):
    def packed(rows, **options):
        with fused_graph(Layers(dtype, form, block).llama(rows, 256, 704), **options) as graph:
            calls = [call for call in modules.calls(graph) if call.callee.value.startswith("matmul")]
            constants, images = modules.input_free_values(graph), set()
            for value in (x for call in calls for x in call.operands if x in constants):
                ConstantPacker().pack(value, image := np.zeros(constant_bytes(value), np.uint8))
                images.add(image.tobytes())
            return len(calls), images

    (products, of_step), (_, of_prompt) = packed(1), packed("n", dims={"n": (1, 64)})
    assert products == 5
    # The step's products also read the norms' scales.
    assert of_prompt < of_step and len(of_step - of_prompt) == 3


def test_scales_of_16_bits_are_stored_so():
    layers = Layers("f16", "nbits")
    with fused_graph(layers.model((1, 256), layers.product("x", 256, 64))) as graph:
        (call,) = modules.calls(graph)
        assert sum(constant_bytes(x) for x in call.operands if x not in graph.arguments) == 64 * 256 * 9 // 16


@pytest.fixture(scope="module")
def large_products():
    """A 7B Llama's gate with its norm, in each type of activation."""
    graphs = {}
    for dtype in ("f16", "f32"):
        layers = Layers(dtype, "nbits_zeros")
        x = layers.node("SimplifiedLayerNormalization", "x", layers.floats(0.5, 1.5, 4096))
        graphs[dtype] = layers.model((1, 4096), layers.product(x, 4096, 11008))
    with fused_graph(graphs["f16"]) as f16, fused_graph(graphs["f32"]) as f32:
        yield {name: modules.kernels(graph)["matmul_0"] for name, graph in (("f16", f16), ("f32", f32))}


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_four_bits_take_two_vector_instructions_a_weight(large_products, chip, dtype):
    # A large chip may hold the whole weight in registers, and need no loop.
    with choosing(lambda ranked: next(x for x in ranked if x.slices * x.unrolled * (x.lanes or 4) < 64)):
        assembly = compile_kernel(large_products[dtype], TARGETS[chip], "asm").code.decode()
    loop = main_loop(assembly)
    weights = 32 * (loop["global_load_dwordx4"] + loop["global_load_b128"])
    assert 0 < sum(count for name, count in loop.items() if name.startswith("v_")) <= 2 * weights
    assert read_resources(assembly).scratch_bytes == 0


def test_weights_load_before_the_wait_for_the_earlier_kernel(large_products):
    early, _, late = compile_kernel(large_products["f16"], TARGETS["sm_90"]).code.partition(
        b"griddepcontrol.wait"
    )
    assert b"ld.global.nc.v4" in early and early.count(b"ld.global") == early.count(b"ld.global.nc")
    assert b"griddepcontrol.wait" not in late
