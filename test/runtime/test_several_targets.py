"""One program with kernels for several chips."""

import pickle

import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers.onnx_models import parse_model
from hip_double.control import gpu
from hip_double.harness import under_double
from runtime import plans
from stridewise import api
from stridewise.runtime import devices

CHIPS = ("sm_90", "gfx1100", "gfx942")
W = np.random.default_rng(0).integers(-9, 9, (48, 40)).astype(np.float32)
X = np.random.default_rng(1).integers(-9, 9, (5, 48)).astype(np.float32)


def compiled(target=CHIPS):
    g = sw.Graph()
    g.output("y", g.input("x", X.shape) @ W)
    return sw.compile(g, target=target)


def check(program, **options):
    np.testing.assert_array_equal(program.run({"x": X}, **options)["y"], X @ W)


def test_each_chip_has_the_kernels_that_it_would_have_alone():
    program = compiled()
    assert (program.target, program.targets) == ("sm_90", CHIPS)
    assert program.code_object == program.for_target("sm_90").code_object
    assert str(program) == "\n\n".join(str(compiled(chip)) for chip in CHIPS)
    for chip in CHIPS:
        assert program.for_target(chip).code_object == compiled(chip).code_object
    with pytest.raises(sw.Error, match=r"no kernels for 'gfx90a'.*gfx1100"):
        program.for_target("gfx90a")


@pytest.mark.parametrize("target", ["gfx942, gfx1100", ["gfx942:xnack-", "gfx1100", "gfx942"]])
def test_targets_are_named_as_one_is(target):
    assert compiled(target).targets == ("gfx942", "gfx1100")


@pytest.mark.parametrize("target", [["gfx942", "gfx1"], ["gfx942", None], "gfx942,", {"gfx942"}, [CHIPS]])
def test_a_bad_list_is_refused(target):
    with pytest.raises(sw.Error, match="target"):
        compiled(target)


def test_the_weights_are_stored_once(tmp_path):
    compiled().save(tmp_path / "m.swx")
    loaded = pickle.loads(pickle.dumps(sw.load(tmp_path / "m.swx")))
    assert loaded.targets == CHIPS
    (weights,) = {id(plan.constants): plan.constants for plan in loaded._plans}.values()
    assert (tmp_path / "m.swx").read_bytes().count(weights.tobytes()) == 1
    check(loaded, device="sim:check")


def test_the_passes_run_once_and_the_result_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    done, run_passes = [], api.run_passes
    monkeypatch.setattr(api, "run_passes", lambda *arguments: done.append(1) or run_passes(*arguments))
    model = parse_model("(float[5, 48] x) => (float[] y) { y = MatMul(x, w) }", initializers={"w": W})
    onnx.save(model, tmp_path / "m.onnx")
    for chips, total in ((CHIPS[1:], 1), (CHIPS[1:], 1), (CHIPS[2:], 2)):
        program = sw.compile(tmp_path / "m.onnx", target=chips)
        assert (program.targets, len(done)) == (chips, total)
        check(program, device="sim")


def test_the_simulator_takes_the_first_amd_chip():
    several = [plans.affine(target=chip) for chip in CHIPS]
    assert devices.plan_for(several, devices.choose(several, "sim", None)).target == "gfx1100"


@under_double
def test_each_gpu_runs_its_own_kernels(double):
    double.pretend(gpu("gfx90a"), gpu("gfx942"), gpu("gfx1100", 48))
    program = compiled()
    for device in (None, "hip", "hip:2"):
        check(program, device=device)
        np.testing.assert_array_equal(program.bind({"x": X}, device=device).run()["y"], X @ W)
    assert double.calls.count("hipModuleLoadData") == 2
    with pytest.raises(sw.Error, match=r'sm_90 and gfx1100 and gfx942, but hip:0 is a gfx90a; add "gfx90a"'):
        check(program, device="hip:0")


@under_double
def test_a_gpu_with_no_kernels_is_not_replaced_by_the_simulator(double):
    double.pretend(gpu("gfx90a"))
    with pytest.raises(sw.Error, match="hip:0 is a gfx90a"):
        plans.check_run(sw.Program([plans.affine(target=chip) for chip in CHIPS[1:]]))
