"""The cache of whole programs never gives a stale one."""

import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers.onnx_models import parse_model
from stridewise import api
from stridewise.support import cache

X = np.ones(300, np.float32)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    done, assemble = [], api.assemble
    monkeypatch.setattr(api, "assemble", lambda *arguments: done.append(1) or assemble(*arguments))
    return done


def save(path, addend, external=False):
    weights = {"w": np.arange(300, dtype=np.float32) + addend}
    model = parse_model("(float[300] x) => (float[] y) { y = Add(x, w) }", initializers=weights)
    (path.parent / "w.bin").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="w.bin")
    return path


def first_result(path, **options):
    return sw.compile(path, target="gfx942", **options).run({"x": X}, device="sim")["y"][0]


@pytest.mark.parametrize("external", [False, True])
def test_a_model_is_compiled_again_only_when_its_weights_change(tmp_path, compilations, external):
    results = [first_result(save(tmp_path / "m.onnx", addend, external)) for addend in (1, 1, 5, 5, 1)]
    assert (results, len(compilations)) == ([2, 2, 6, 6, 2], 2)


def test_weights_replaced_while_compiling_are_not_remembered(tmp_path, compilations, monkeypatch):
    path, assemble = save(tmp_path / "m.onnx", 1, external=True), api.assemble
    with monkeypatch.context() as patch:
        patch.setattr(api, "assemble", lambda *args: (assemble(*args), save(path, 5, external=True))[0])
        assert first_result(path) == 2
    assert first_result(path) == 6


def test_other_options_get_another_program(tmp_path, compilations):
    path = save(tmp_path / "m.onnx", 1)
    for stride in (1, 2, 1):
        assert sw.compile(path, output_layout={"y": (stride,)}).outputs["y"].strides == (stride,)
    assert len(compilations) == 2


def test_a_damaged_entry_is_compiled_again(tmp_path, compilations):
    path = save(tmp_path / "m.onnx", 1)
    first_result(path)
    (entry,) = tmp_path.glob("cache/programs/*.swx")
    entry.write_bytes(entry.read_bytes()[:-1] + b"!")
    assert (first_result(path), len(compilations)) == (2, 2)


def test_the_least_recently_used_programs_are_dropped(tmp_path, compilations, monkeypatch):
    first_result(save(tmp_path / "m.onnx", 0))
    (entry,) = tmp_path.glob("cache/programs/*.swx")
    monkeypatch.setitem(cache.MOST_BYTES, "programs", (entry.stat().st_size // 4096 + 1) * 4096 * 2)
    for addend in (1, 2):
        first_result(save(tmp_path / "m.onnx", addend))
    assert (len(list(entry.parent.iterdir())), entry.exists()) == (2, False)


def test_a_ranged_program_is_cached_under_all_that_its_dimensions_say(tmp_path, compilations):
    onnx.save(parse_model("(float[n] x) => (float[] y) { y = Neg(x) }"), path := tmp_path / "m.onnx")
    options = ({"usual": 4}, {"usual": 6}, {"usual": 4, "multiple_of": 2})
    dims = [sw.Dim("n", 2, 400, **each) for each in options] + [sw.Dim("n", 2, 300, usual=4)]
    for dim in dims * 2:
        program = sw.compile(path, target="gfx942", dims={"n": dim})
        assert program.dims == {"n": dim}
    assert len(compilations) == len(dims)
    np.testing.assert_array_equal(program.run({"x": X}, device="sim")["y"], -X)
