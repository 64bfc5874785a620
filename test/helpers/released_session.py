"""A session that a release saved, for gfx942 with N from 1 to 64, and its model. Never regenerate it."""

import lzma
from pathlib import Path

import numpy as np

from helpers.onnx_models import assert_same, parse_model
from helpers.sessions import reference_session

CONTENT = lzma.decompress((Path(__file__).parents[1] / "sessions" / "session.swx.xz").read_bytes())
TEXT = """(float[N] x, float[1,N,4] boxes, float[1,1,N] scores, float end, bool flag)
    => (float[?] y, float[?] sums, float[1,?] rows, float[?] distinct, int64[?,3] kept) {
    keep = Greater(x, nothing)  some = Compress(x, keep)  steps = Range(nothing, end, half)
    chosen = If(flag) <then_branch = a () => (float[?] t) { t = Concat<axis = 0>(some, steps) },
                       else_branch = b () => (float[?] e) { e = Sqrt(some) }>
    y, sums = Loop("", yes, chosen) <
        body = doubling (int64 i, bool c, float[?] v) => (bool d, float[?] w, float s) {
            w = Add(v, v)  s = ReduceSum<keepdims = 0>(w)  d = Less(s, limit)
        }>
    rows = Scan<num_scan_inputs = 1, scan_output_axes = [1], body = each (float r) => (float[1] z) {
        pair = Mul(r, signs)  at = NonZero(pair)  flat = Squeeze(at, zero)  z = Gather(pair, flat)
    }>(x)
    distinct = Unique(x)
    kept = NonMaxSuppression(boxes, scores, most, half)
}"""


def model():
    numbers = {"nothing": 0, "half": 0.5, "limit": 100, "signs": [0, -1]}
    constants = {name: np.array(value, np.float32) for name, value in numbers.items()}
    return parse_model(
        TEXT, 21, constants | {"yes": np.array(True), "most": np.array([4]), "zero": np.array([0])}
    )


def feeds(size, flag):
    random = np.random.default_rng(size)
    x = np.append(random.choice([-2, 1, 3], size - 1), 2).astype(np.float32)
    boxes, scores = random.random((1, size, 4), np.float32), random.random((1, 1, size), np.float32)
    return {
        "x": x,
        "boxes": boxes,
        "scores": scores,
        "end": np.array(size, np.float32),
        "flag": np.array(flag),
    }


def assert_right(results, given):
    expected = reference_session(model()).run(None, given)
    assert_same(*({str(n): x for n, x in enumerate(each)} for each in (results, expected)))
