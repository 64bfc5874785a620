"""`stridewise exec`, and the variables that do the same, give an unchanged application our provider."""

import json
import os

import numpy as np
import onnx
import pytest

from helpers.onnx_models import normal, parse_model
from helpers.providers import CPU, OURS, python
from stridewise.cli.main import main
from stridewise.ort import takeover

MIGRAPHX, ROCM, CUDA = (f"{name}ExecutionProvider" for name in ("MIGraphX", "ROCM", "CUDA"))
W = normal(20, 16)
EXEC = "-m", "stridewise", "exec"
# As Immich and InsightFace do, it filters what is available through a list, and derives from the session.
APPLICATION = f"""
import json, sys, numpy, onnxruntime

class Session(onnxruntime.InferenceSession):
    pass

names = [name for name in ("{MIGRAPHX}", "{CPU}") if name in onnxruntime.get_available_providers()]
options = [json.loads(sys.argv[1]) if name != "{CPU}" else {{}} for name in names]
session = Session("m.onnx", providers=names, provider_options=options)
y = session.run(None, {{"x": numpy.eye(20, dtype="f")}})[0]
print(json.dumps([session.get_providers(), y.tolist()]))
"""


@pytest.fixture
def folder(tmp_path):
    text = "(float[20, 20] x) => (float[20, 16] y) { y = MatMul(x, w) }"
    onnx.save(parse_model(text, initializers={"w": W}), tmp_path / "m.onnx")
    (tmp_path / "app.py").write_text(APPLICATION)
    return tmp_path


def printed(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def test_installing_us_changes_no_other_program(folder):
    assert printed(python("app.py", "{}", cwd=folder))[0] == [CPU]


def test_migraphxs_options_are_honoured(folder):
    options = {"device_id": 0, "migraphx_fp16_enable": "1", "migraphx_model_cache_dir": "kept"}
    providers, y = printed(python(*EXEC, "app.py", json.dumps(options), cwd=folder))
    assert providers == [OURS, CPU] and any((folder / "kept").iterdir())
    np.testing.assert_array_equal(y, W.astype("f2"))


def test_a_gpu_that_is_not_there_is_an_error(folder):
    finished = python(*EXEC, "-m", "app", '{"device_id": 99}', cwd=folder, STRIDEWISE_DEVICE="")
    assert finished.returncode == 1 and "Stridewise: " in finished.stderr and not finished.stdout


def test_a_container_gets_the_same_from_its_environment_and_keeps_its_sitecustomize(
    folder, capsys, monkeypatch
):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("open('customised', 'w').close()")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
    assert main(["exec", "--print-env"]) == 0
    variables = dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines())
    providers, y = printed(python("app.py", "{}", cwd=folder, **variables))
    assert providers == [OURS, CPU] and (folder / "customised").exists()
    np.testing.assert_array_equal(y, W)


def test_children_inherit_it_and_the_status_and_arguments_pass_through(folder):
    (folder / "parent.py").write_text("""
import subprocess, sys
assert "stridewise" not in sys.modules and sys.argv[1:] == ["--replace", "-m", "--help"]
listing = "import onnxruntime; print(*onnxruntime.get_available_providers()[:4])"
sys.exit(3 + subprocess.call([sys.executable, "-c", listing]))
""")
    finished = python(*EXEC, "--replace", "CUDA", "parent.py", "--replace", "-m", "--help", cwd=folder)
    assert (finished.returncode, finished.stdout.split()) == (3, [OURS, MIGRAPHX, ROCM, CUDA])


@pytest.mark.parametrize(
    ("asked", "further", "given"),
    [
        ({CPU: {}}, [], None),
        ({CUDA: {}, CPU: {}}, [], None),
        ({CUDA: {}, ROCM: {"device_id": "1"}}, [], {CUDA: {}, OURS: {"gpu_index": "1"}}),
        ({MIGRAPHX: {"device_id": "1"}, ROCM: {"device_id": "2"}}, [], {OURS: {"gpu_index": "1"}}),
        ({MIGRAPHX: {"migraphx_model_cache_dir": ""}, CPU: {}}, [], {OURS: {}, CPU: {}}),
        ({CPU: {"use_arena": "0"}}, [CPU], {OURS: {}, CPU: {"use_arena": "0"}}),
    ],
)
def test_only_the_providers_that_we_replace_change(asked, further, given):
    found = takeover._translated(asked, [OURS, MIGRAPHX, ROCM, *further])
    assert found == given and list(found or ()) == list(given or ())


def test_wrong_usage_is_refused(folder, capsys):
    assert main(["exec"]) == main(["exec", "--print-env", "app.py"]) == 2
    assert capsys.readouterr().err.count("give a script") == 2
    finished = python(*EXEC, "app.py", "{}", cwd=folder, STRIDEWISE_REPLACE="CPU,Abacus")
    assert finished.returncode == 1 and 'STRIDEWISE_REPLACE has "Abacus"' in finished.stderr
