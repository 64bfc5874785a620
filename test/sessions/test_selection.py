"""The operators that count compile once, whatever sizes and counts follow."""

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import normal, parse_model
from helpers.ranged_nodes import interpreted
from helpers.sessions import Checked

SHAPES = [(3, 5), (1, 1), (0, 4), (2, 0), (9, 300)]


def rounded(shape):
    return {"x": normal(*shape).round()}


def with_condition(shape):
    return {"x": normal(*shape), "c": normal(shape[1] + shape[0] % 3) > 0}


def detections(shape):
    classes, count = shape
    corner = normal(2, count, 2) * 9
    boxes = np.concatenate([corner, corner + 5], 2)
    return {"boxes": boxes, "scores": normal(2, classes, count), "most": np.array([classes + 3])}


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        ("(float[A,B] x) => (int64[2,?] y) { y = NonZero(x) }", rounded),
        ("(float[A,B] x, bool[C] c) => (float[?,?] y) { y = Compress<axis = -1>(x, c) }", with_condition),
        (
            "(float[A,B] x) => (float[?] y, int64[?] i, int64[?] v, int64[?] c) { y, i, v, c = Unique(x) }",
            lambda shape: {"x": abs(normal(*shape)).round(1)},
        ),
        (
            """(float[2,N,4] boxes, float[2,C,N] scores, int64[1] most) => (int64[?,3] y) {
                y = NonMaxSuppression(boxes, scores, most)
            }""",
            detections,
        ),
    ],
    ids=["NonZero", "Compress", "Unique", "NonMaxSuppression"],
)
def test_the_first_run_compiles_for_all(model, feeds):
    check = Checked(parse_model(model))
    check(**feeds(SHAPES[0]))
    compilations = check.session.compilations
    for shape in SHAPES[1:]:
        check(**feeds(shape))
    assert check.session.compilations == compilations


def test_a_range_that_is_spelled_with_nonzero_needs_no_session():
    model = parse_model(
        """(float[N] x) => (int64[1,?] y) {
            n = Shape(x)  ones = ConstantOfShape<value = int64[1] {1}>(n)  y = NonZero(ones)
        }"""
    )
    run = interpreted(model, {"x": [sw.Dim("n", 0, 9)]})
    for size in (0, 1, 7):
        np.testing.assert_array_equal(run({"x": normal(size)})["y"], np.arange(size)[None], strict=True)


def test_a_constant_condition_selects_from_an_axis_that_changes():
    model = parse_model(
        "(float[N] x) => (float[2] y) { y = Compress(x, mask) }", 21, {"mask": np.array([True, False, True])}
    )
    run = interpreted(model, {"x": [sw.Dim("n", 1, 9)]})
    assert run({"x": np.arange(5, dtype="f")})["y"].tolist() == [0, 2]
    with pytest.raises(sw.Error, match="longer than the axis"):
        run({"x": normal(2)})
