import math

import numpy as np
import pytest

import stridewise as sw
from stridewise import backend
from stridewise.frontends.onnx.audit import audit
from support import checks
from support.onnx_models import parse_model

NOISE = parse_model("""(float[N, 100] x) => (float[] normal, float[] other, float16[] uniform) {
    normal = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
    other = RandomNormalLike<seed = 7.0>(x)
    uniform = RandomUniform<shape = [50, 400], low = -1.0, high = 3.0, dtype = 10>()
}""")
FEEDS = {"x": np.zeros((200, 100), np.float32)}


def session():
    return sw.InferenceSession(NOISE, target=checks.TARGET, device=checks.DEVICE)


def largest_gap(sample, cdf):
    """Kolmogorov and Smirnov's statistic. With 20,000 draws, chance passes 0.025 less than once in 10¹⁰."""
    ordered = np.sort(sample.ravel().astype(np.float64))
    return abs(np.array(list(map(cdf, ordered))) - np.arange(ordered.size) / ordered.size).max()


def test_the_numbers_have_their_distribution_and_are_independent():
    normal, other, uniform = session().run(None, FEEDS)
    assert largest_gap(normal, lambda x: (1 + math.erf((x - 3) / 2 / 2**0.5)) / 2) < 0.025
    assert uniform.dtype == np.float16 and largest_gap(uniform, lambda x: (x + 1) / 4) < 0.025
    series = [normal.ravel(), np.roll(normal.ravel(), 1), other.ravel(), uniform.ravel()]
    assert abs(np.corrcoef(series) - np.eye(4)).max() < 0.05


def test_each_run_draws_anew_and_a_seed_repeats_the_runs():
    one, another = session(), session()
    assert [value.name for value in one.get_inputs()] == ["x"]
    first, second, again = (each.run(None, FEEDS) for each in (one, one, another))
    assert [np.array_equal(a, b) for a, b in zip(first, second)] == [False] * 3
    assert [np.array_equal(a, b) for a, b in zip(first, again)] == [False, True, False]


def test_everything_else_points_to_the_session():
    for refuser in (lambda: sw.compile(NOISE, dims={"N": 2}), lambda: backend.prepare(NOISE, "sim")):
        with pytest.raises(sw.Error, match=r"RandomNormalLike.*sw.InferenceSession"):
            refuser()
    assert [finding.runs_in_session for finding in audit(NOISE)] == [True] * 3


def test_a_loop_would_draw_the_same_numbers_in_each_step_and_is_refused():
    model = parse_model("""(float[2] x) => (float[3, 2] y) <int64 three = {3}> {
        y = Loop(three, "") <body = step (int64 i, bool go) => (bool again, float[2] z) {
            again = Identity(go)  z = RandomUniformLike(x)
        }>
    }""")
    with pytest.raises(sw.Error, match="only outside subgraphs"):
        sw.InferenceSession(model, target=checks.TARGET, device=checks.DEVICE).run(None, {"x": [0.0, 0.0]})
