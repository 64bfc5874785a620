"""A session that is given samples."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal
from helpers.onnx_models import parse_model
from helpers.perceptrons import perceptron, rows
from helpers.sessions import open_session, reference_session
from stridewise.sessions.session import running_of
from stridewise.tools.verification import relative_error

WEIGHTS = {"w0": normal((64, 96)) / 8, "w1": normal((96, 48), seed=1) / 8}


def error_of(session, model, feeds):
    return relative_error(session.run(None, feeds)[0], reference_session(model).run(None, feeds)[0])


def stored_types(session):
    (stage,) = running_of(session).steps[frozenset()].steps
    return {spec.dtype for spec in checks.written(*stage.versions[0].program.plan.launches)}


def test_samples_of_any_size_cure_an_overflow_at_any_size():
    model = perceptron(5e4)
    with pytest.raises(sw.Error, match="overflows f16"):
        open_session(model, precision="f16").run(None, rows(3))
    session = open_session(model, precision="f16", calibration=(rows(n, n) for n in (20, 31)))
    assert max(error_of(session, model, rows(3, n)) for n in (32, 7, 50)) < 2e-3
    assert session.compilations == 1


def test_int8_is_saved_and_needs_no_samples_afterwards(tmp_path):
    model = perceptron()
    session = open_session(model, precision="int8", calibration=[rows(1), rows(2)])
    assert max(error_of(session, model, rows(3, n)) for n in (32, 40)) < 0.03
    assert np.dtype(np.int8) in stored_types(session)
    session.save(path := tmp_path / "model.swx")
    assert error_of(open_session(path), model, rows(4, 9)) < 0.03
    with pytest.raises(sw.Error, match="already compiled"):
        open_session(path, calibration=[rows(1)])


def test_other_samples_are_not_answered_from_the_disk_cache(tmp_path):
    model = perceptron()
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    faint, fitting = (
        open_session(path, precision="int8", calibration=[{"x": rows(1)["x"] * gain}]) for gain in (0.01, 1)
    )
    assert error_of(faint, model, rows(3)) > 0.5
    assert error_of(fitting, model, rows(3)) < 0.03


def test_a_later_stage_runs_in_f16():
    model = parse_model(
        """(float[n, 64] x, bool[n] keep) => (float[m, 48] y) {
        p = MatMul(x, w0) kept = Compress<axis = 0>(p, keep) y = MatMul(kept, w1) }""",
        initializers=WEIGHTS,
    )
    samples = [rows(seed) | {"keep": np.arange(32) % 3 > 0} for seed in range(3)]
    session = open_session(model, precision="int8", calibration=samples[:2])
    assert 3e-3 < error_of(session, model, samples[2]) < 0.03


def test_a_size_that_must_be_fixed_needs_a_sample_of_its_own():
    model = parse_model(
        """(float[n, 64] x) => (y) { p = MatMul(x, w0) y = Squeeze(p) }""", initializers={"w0": WEIGHTS["w0"]}
    )
    session = open_session(model, precision="int8", calibration=[rows(1), rows(2, 40)])
    assert error_of(session, model, rows(3)) < 0.03
    with pytest.raises(sw.Error, match="no calibration sample has the sizes"):
        session.run(None, rows(3, 1))


@pytest.mark.parametrize(
    ("precision", "calibration", "message"),
    [
        ("int8", None, "needs `calibration`"),
        (None, [rows(1)], "no use without a `precision`"),
        ("f16", [], "has no samples"),
        ("f16", [rows(1), {}], 'sample 1: input "x" is missing'),
        ("f16", [{"x": normal((32, 63))}], r'sample 0: input "x" has shape \(32, 63\)'),
        ("f16", [rows(1, 0)], "sample 0: its inputs are empty"),
        ("f16", [{"x": np.full((1, 64), np.inf, "f")}], 'sample 0: input "x" holds a NaN or an infinity'),
    ],
)
def test_bad_samples_are_refused_on_opening(precision, calibration, message):
    with pytest.raises(sw.Error, match=message):
        open_session(perceptron(), precision=precision, calibration=calibration)
