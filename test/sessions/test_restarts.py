"""What a session keeps in the disk cache, and what a later one reads from it."""

import stat

import numpy as np
import onnx
import onnxruntime
import pytest

from helpers.onnx_models import normal, parse_model
from helpers.sessions import Checked, open_session
from stridewise.sessions.compiling import compiler, sources
from stridewise.support import cache

WEIGHT = normal(512)
LAYER = "(float[N,512] x) => (float[N,512] y) { y = Mul(x, w) }"
STAGED = """(float[N,512] x) => (int64[2,?] at, float[?,512] y) {
    h = Mul(x, w)  r = Relu(h)  at = NonZero(r)
    n = Shape<end = 1>(x)  m = ArgMax<keepdims = 0>(n)  end = Add(m, n)  y = Slice(h, zero, end)
}"""


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Sessions get a cache of their own, while kernels stay in the shared one."""
    entry, directory = cache.entry, cache.directory
    monkeypatch.setattr(cache, "directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(
        cache,
        "entry",
        lambda kind, name: entry(kind, name) if kind == "sessions" else directory() / kind / name,
    )
    return lambda: sorted((tmp_path / "cache" / "sessions").glob("*"))


def opened(folder, text=LAYER, weight=WEIGHT, **keywords):
    model = parse_model(text, 21, {"w": weight, "zero": np.array([0])})
    onnx.save(model, folder / "m.onnx")
    check = Checked(model)
    check.session = open_session(folder / "m.onnx", **keywords)
    return check


def after(check, *rows):
    for each in rows:
        check(x=normal(each, 512))
    return check.session.compilations


@pytest.mark.parametrize("text", [LAYER, STAGED], ids=["one stage", "several"])
def test_a_restart_imports_nothing_and_starts_out_symbolic(text, tmp_path, entries, monkeypatch):
    assert after(opened(tmp_path, text), 2, 3) >= 2
    monkeypatch.delattr(sources, "import_fragment")
    monkeypatch.delattr(compiler, "run_passes")
    assert after(opened(tmp_path, text, sess_options=onnxruntime.SessionOptions()), 7, 2, 1) == 0
    assert [path.stat().st_size for path in entries()].count(WEIGHT.nbytes) == 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries()} == {0o600}


def test_a_change_between_two_processes_counts_as_one(tmp_path, entries):
    assert [after(opened(tmp_path), rows) for rows in (2, 2, 3, 4)] == [1, 0, 1, 0]


def test_declared_ranges_are_read_back(tmp_path, entries):
    assert [after(opened(tmp_path, dims={"N": (1, 8)}), 5) for _ in range(2)] == [1, 0]


def test_ranges_whose_usual_sizes_do_not_go_together(tmp_path, entries):
    text = "(float[A] a, float[B] b) => (float[B] y) { c = Concat<axis = 0>(a, a)  y = Add(c, b) }"
    for compilations in (1, 0):
        check = opened(tmp_path, text, dims={"A": (2, 20), "B": (2, 20)})
        check(a=normal(3), b=normal(6))
        assert check.session.compilations == compilations


def test_other_weights_and_options_have_entries_of_their_own(tmp_path, entries):
    assert after(opened(tmp_path), 2) == after(opened(tmp_path, weight=-WEIGHT), 2) == 1
    session = opened(tmp_path, precision="f16").session
    session.run(None, {"x": normal(2, 512)})
    assert session.compilations == 1


def test_an_entry_that_is_damaged_or_gone_costs_one_compilation(tmp_path, entries):
    after(opened(tmp_path), 2)
    for path in entries():
        for spoil in (path.unlink, lambda path=path: path.write_bytes(path.read_bytes()[:-1] + b"\xfe")):
            spoil()
            assert [after(opened(tmp_path), 2) for _ in range(2)] == [1, 0]


def test_weights_that_were_given_in_memory_stay_off_the_disk(tmp_path, entries):
    after(Checked(parse_model(LAYER, 21, {"w": WEIGHT})), 2)
    options, secret = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(2 * WEIGHT)
    options.add_initializer("w", secret)
    opened(tmp_path, sess_options=options).session.run(None, {"x": normal(2, 512)})
    assert not entries()


@pytest.mark.parametrize("bound", [WEIGHT.nbytes, 8192], ids=["weights that are too large", "trimmed"])
def test_the_cache_keeps_to_its_bound(bound, tmp_path, entries, monkeypatch):
    monkeypatch.setitem(cache.MOST_BYTES, "sessions", bound)
    assert [after(opened(tmp_path), 2) for _ in range(2)] == [1, 1]
    assert sum(path.stat().st_size for path in entries()) <= bound
