"""A session raises for an index or a divisor of the model's, and never for what lies past a count."""

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import parse_model
from helpers.sessions import Checked
from hip_double.harness import under_double

# After the chosen numbers come zeros, which are no divisor and, less nine, no index.
CHOSEN = """(int64[N] x, bool[N] keep, int64[3] table, int64 back) => (int64[?] y, int64 z) {
    chosen = Compress(x, keep)  nine = Constant <value_int = 9> ()  at = Sub(chosen, nine)
    [lookup] row = Gather(table, at)  [divide] y = Div(row, chosen)  [last] z = Gather(chosen, back)
}"""


def feeds(count, back=-1, wrong=10):
    x = np.full(100, 10)
    x[count - 1] = wrong
    return {"x": x, "keep": np.arange(100) < count, "table": np.int64([50, 70, 90]), "back": np.array(back)}


def test_one_program_checks_every_count():
    run = Checked(parse_model(CHOSEN))
    run(**feeds(5))
    compiled = run.session.compilations
    for count in (2, 40):
        run(**feeds(count))
        with pytest.raises(sw.Error, match=r'"lookup" \(Gather\): index 3 is out of range'):
            run.session.run(None, feeds(count, wrong=12))
        with pytest.raises(
            sw.Error, match=rf'"last".*index {count} is out of range for an axis of size {count};'
        ):
            run.session.run(None, feeds(count, back=count))
        with pytest.raises(sw.Error, match=r'"divide" \(Div\)'):
            run.session.run(None, feeds(count, wrong=0))
        run(**feeds(count, back=-count))
    assert run.session.compilations == compiled


@under_double
def test_a_later_stage_fails_the_run_that_it_is_part_of(double):
    session = sw.InferenceSession(parse_model(CHOSEN), device="hip")
    with pytest.raises(sw.Error, match="index 3 is out of range"):
        session.run(None, feeds(2, wrong=12))
    np.testing.assert_array_equal(session.run(["y"], feeds(2))[0], [7, 7])
