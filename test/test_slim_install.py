"""What works, and how the rest is refused, when only the packages of slim/pyproject.toml can be imported."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import decoders
from helpers import released_session as released
from hip_double.harness import needs_hip_python, rocm_path
from runtime import plans
from stridewise.runtime.program import Program

pytestmark = needs_hip_python

# Every module that a slim install lacks is forgotten and barred, and Stridewise is imported anew. Only the
# double, which executes kernels on the simulator, still sees them.
SLIM = """
import sys
from unittest import mock
import numpy as np
from hip_double.control import Double
from stridewise.simulator import build

class Apart(Double):
    def _simulate(self, *arguments):
        with mock.patch.dict(sys.modules, hidden), mock.patch.object(sys, "meta_path", sys.meta_path[1:]):
            return super()._simulate(*arguments)

double = Apart(sys.argv[1])
x = np.load("x.npy")
KEPT = {"numpy", "hip", "rocm", "__main__", *sys.stdlib_module_names}
hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] not in KEPT}

class OnlySlim:
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] not in {*KEPT, "stridewise", "ml_dtypes"}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, OnlySlim)
import stridewise as sw
import stridewise.migraphx as migraphx
from stridewise.cli.main import main, opt
"""


@pytest.fixture
def slim(tmp_path):
    Program(plans.affine()).save(tmp_path / "m.swx")
    np.save(tmp_path / "x.npy", plans.sample())

    def run(code):
        path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
        environment = os.environ | {"PYTHONPATH": path, "STRIDEWISE_DEVICE": ""}
        command = [sys.executable, "-c", SLIM + code, rocm_path()]
        finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return finished

    return run


def test_a_saved_program_runs_on_the_gpu(slim, tmp_path):
    slim("""
import pickle
program = pickle.loads(pickle.dumps(sw.load("m.swx")))
np.savez("run.npz", **program.run({"x": x}))
np.savez("bind.npz", **program.bind({"x": x}).run())
np.savez("migraphx.npz", y=np.array(migraphx.load("m.swx").run({"x": x})[0]))
assert main(["run", "m.swx", "--input", "x=x.npy", "-o", "command.npz"]) == main(["devices"]) == 0
assert double.calls.count("hipModuleLoadData") == 3
assert "ml_dtypes" not in sys.modules, "it is slow to import, and this program has none of its types"
""")
    for way in ("run", "bind", "migraphx", "command"):
        np.testing.assert_array_equal(np.load(tmp_path / f"{way}.npz")["y"], plans.expected(plans.sample()))


def test_a_ranged_program_for_several_chips_runs_on_each(slim, tmp_path):
    Program([plans.ranged(chip) for chip in ("sm_90", "gfx942", "gfx1100")]).save(tmp_path / "m.swx")
    slim("""
from stridewise.runtime import devices
for chip, rows in ("gfx942", 8), ("gfx1100", 10):
    devices._gpus.clear()
    double.pretend(chip=chip)
    np.save("rows.npy", np.concatenate([x, x])[-rows:])
    assert main(["run", "m.swx", "--input", "x=rows.npy", "-o", f"{chip}.npz"]) == 0
assert main(["run", "m.swx"]) == main(["run", "m.swx", "--dim", "the rows=12"]) == 0
""")
    for chip in ("gfx942", "gfx1100"):
        np.testing.assert_array_equal(np.load(tmp_path / f"{chip}.npz")["y"], plans.expected(plans.sample()))


def test_a_saved_session_runs_on_the_gpu(slim, tmp_path):
    (tmp_path / "session.swx").write_bytes(released.CONTENT)
    np.savez(tmp_path / "feeds.npz", **released.feeds(9, True))
    slim("""
np.savez("session.npz", *sw.InferenceSession("session.swx").run(None, dict(np.load("feeds.npz"))))
assert main(["run", "session.swx", "--input", "feeds.npz", "-o", "outputs.npz"]) == 0
np.save("program.npy", *sw.InferenceSession("m.swx").run(None, {"x": x}))
""")
    released.assert_right(list(np.load(tmp_path / "session.npz").values()), released.feeds(9, True))
    np.testing.assert_array_equal(np.load(tmp_path / "program.npy"), plans.expected(plans.sample()))


def test_a_saved_generator_runs_on_the_gpu(slim, tmp_path):
    (tmp_path / "generator.swx").write_bytes(decoders.released())
    printed = slim("print(list(sw.Generator('generator.swx').generate([5, 9, 30], max_new_tokens=3)))").stdout
    assert printed.strip() == str(decoders.greedy([5, 9, 30], 3))


def test_compiling_and_simulating_say_what_to_install(slim):
    finished = slim("""
for attempt in (
    lambda: sw.compile("m.onnx"),
    lambda: sw.InferenceSession("m.onnx"),
    lambda: sw.Generator("m.onnx"),
    lambda: sw.load("m.swx").run({"x": x}, device="sim"),
    lambda: migraphx.parse_onnx("m.onnx"),
):
    try:
        attempt()
    except sw.Error as error:
        print(error)
assert main(["compile", "m.onnx"]) == opt(["m.mlir"]) == 1
""")
    assert (finished.stdout + finished.stderr).count("install stridewise with its dependencies") == 7
