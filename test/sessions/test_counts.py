"""Shapes that the data decides: the operators, and what is compiled for the nodes after them."""

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import normal, parse_model
from helpers.sessions import Checked
from stridewise.sessions import suppression

INTEGERS = {name: np.array([n]) for name, n in {"zero": 0, "one": 1, "two": 2, "five": 5, "last": -1}.items()}

DETECTOR = """(float[1,N,4] boxes, float[1,N,6] features, float[1] threshold) => (float[?,6] found) {
    logits = MatMul(features, weight)
    chances = Sigmoid(logits)
    scores = Transpose<perm = [0, 2, 1]>(chances)
    selected = NonMaxSuppression(boxes, scores, most, iou, threshold)
    class = Gather<axis = 1>(selected, one)
    index = Gather<axis = 1>(selected, two)
    flat = Reshape(index, last)
    all = Squeeze(boxes, zero)
    box = Gather(all, flat)
    picked = GatherND(scores, selected)
    score = Unsqueeze(picked, one)
    label = Cast<to = 1>(class)
    found = Concat<axis = 1>(box, score, label)
}"""


def random_boxes(batch, count, seed=0):
    random = np.random.default_rng(seed)
    corner = random.uniform(0, 100, (batch, count, 2))
    return np.concatenate([corner, corner + random.uniform(-30, 30, corner.shape)], 2).astype(np.float32)


def with_positives(count, size=100):
    x = -np.abs(normal(size, 3)) - 0.1
    x[np.random.default_rng(count).permutation(size)[:count], 0] *= -1
    return x


def test_a_detector_compiles_nothing_for_a_new_count(compiled):
    constants = {"weight": normal(6, 3), "most": np.array([20]), "iou": np.float32([0.4])}
    check = Checked(parse_model(DETECTOR, 21, INTEGERS | constants))
    feeds = {"boxes": random_boxes(1, 60), "features": normal(1, 60, 6)}
    counts = [len(check(**feeds, threshold=np.float32([0.9]))[0])]
    compiled.clear()
    counts += [len(check(**feeds, threshold=np.float32([t]))[0]) for t in (0.5, 0.8, 0.95, 0.99)]
    assert len(set(counts)) == 5
    assert not compiled
    assert len(check(**feeds, threshold=np.float32([2]))[0]) == 0
    assert not any("matmul" in launch.kernel for program in compiled for launch in program.plan.launches)


def suppression_model(centered=0):
    return parse_model(
        f"""(float[B,N,4] boxes, float[B,C,N] scores, int64 most, float iou) => (int64[?,3] y) {{
            y = NonMaxSuppression<center_point_box = {centered}>(boxes, scores, most, iou)
        }}"""
    )


def test_suppression_over_many_blocks_with_ties(monkeypatch):
    monkeypatch.setattr(suppression, "_BLOCK", 16)
    check = Checked(suppression_model())
    boxes, scores = random_boxes(2, 60), normal(2, 3, 60).round(1)
    boxes[0, :5, 2] = boxes[0, :5, 0]
    for most, iou in [(2**62, 0.1), (7, 0.0), (40, 1.0), (0, 0.5)]:
        check(boxes=boxes, scores=scores, most=np.array(most), iou=np.array(iou, np.float32))

    # Each box overlaps only its neighbours, so every decision waits for the one before it.
    left = np.arange(60, dtype=np.float32)
    boxes = np.broadcast_to(np.stack([0 * left, left, 0 * left + 1, left + 2], 1), (2, 60, 4)).copy()
    scores = np.broadcast_to(-left, (2, 3, 60)).copy()
    (kept,) = check(boxes=boxes, scores=scores, most=np.array(60), iou=np.array(0.2, np.float32))
    assert kept[:30, 2].tolist() == list(range(0, 60, 2))


FILTERED = """(float[100,3] x) => ({type} y) {{
    first = Gather<axis = 1>(x, scalar)
    mask = Greater(first, nothing)
    rows = Compress<axis = 0>(x, mask)
    {tail}
}}"""


def filtered(tail, type="float[?,?]"):
    constants = {
        "scalar": np.array(0),
        "nothing": np.float32(0),
        "weight": normal(3, 4),
        "ends": np.array([0, -1]),
    }
    return Checked(parse_model(FILTERED.format(tail=tail, type=type), 21, INTEGERS | constants))


@pytest.mark.parametrize(
    ("tail", "type"),
    [
        ("h = MatMul(rows, weight)  y = Softmax(h)", "float[?,?]"),
        ("s = Shape(rows)  e = Expand(nothing, s)  r = Add(rows, e)  y = Transpose(r)", "float[?,?]"),
        ("y = ReduceMean(rows, zero)", "float[?,?]"),
        ("m = ReduceMax(rows)  c = Concat<axis = 0>(rows, x, rows)  y = Sub(c, m)", "float[?,?]"),
        ("n = Size(rows)  f = Cast<to = 1>(n)  y = Div(rows, f)", "float[?,?]"),
        ("n = Shape<end = 1>(rows)  k = Min(n, five)  y, i = TopK<axis = 0>(rows, k)", "float[?,?]"),
        ("y = Gather(rows, ends)", "float[?,?]"),
        ("big = Less(rows, nothing)  y = NonZero(big)", "int64[?,?]"),
        ("t = Transpose(rows)  y = MatMul(t, rows)", "float[?,?]"),
        ("y = Softmax<axis = 0>(rows)", "float[?,?]"),
        ("y = Slice(rows, last, five)", "float[?,?]"),
        ("y = Gather(rows, last)", "float[?,?]"),
        ("t = Transpose(rows)  y = Flatten<axis = 0>(t)", "float[?,?]"),
    ],
)
def test_one_program_serves_every_count(tail, type, compiled):
    check = filtered(tail, type)
    check(x=with_positives(9))
    compiled.clear()
    for count in (1, 2, 40, 97):
        check(x=with_positives(count))
    assert not compiled


def test_a_count_decides_a_branch_that_holds_another_count():
    tail = """n = Size(rows)  enough = Greater(n, five)
        y = If(enough) <
            then_branch = a () => (float[?,?] some) {
                second = Gather<axis = 1>(rows, scalar)  m = Greater(second, limit)
                some = Compress<axis = 0>(rows, m)
            },
            else_branch = b () => (float[?,?] none) { none = Slice(x, zero, zero) }>"""
    check = filtered("limit = Constant<value = float {1.0}>()" + tail)
    assert [len(check(x=with_positives(count))[0]) > 0 for count in (30, 1, 20)] == [True, False, True]


def test_a_function_may_hold_a_count():
    model = parse_model(
        """(float[N] x) => (float[?,?] y) { z = local.Where(x)  y = Cast<to = 1>(z) }
        <domain: "local", opset_import: ["": 21]>
        Where(a) => (b) { r = Relu(a)  b = NonZero(r) }"""
    )
    Checked(model)(x=normal(12))


def test_a_long_input_is_counted_in_pieces():
    check = Checked(parse_model("(bool[A,B] x) => (int64[2,?] y) { y = NonZero(x) }"))
    check(x=normal(3, 7001) > 2)


@pytest.mark.parametrize("attributes", ["sorted = 0", "sorted = 0, axis = 1"])
def test_unique(attributes):
    outputs = "float[?,?] y" if "axis" in attributes else "float[?] y"
    outputs += ", int64[?] i, int64[?] v, int64[?] c"
    model = parse_model(f"(float[A,B] x) => ({outputs}) {{ y, i, v, c = Unique<{attributes}>(x) }}")
    Checked(model)(x=np.abs(normal(2, 30)).round())


def test_compile_points_to_the_session():
    model = parse_model("(float[4] x) => (int64[1,?] y) { y = NonZero(x) }")
    with pytest.raises(sw.Error, match=r'\(NonZero\).*input "x".*sw.InferenceSession'):
        sw.compile(model)
    with pytest.raises(sw.Error, match=r"\(NonMaxSuppression\).*sw.InferenceSession"):
        sw.compile(suppression_model(), dims={"B": 1, "C": 1, "N": 4})


def test_compile_takes_a_constant_count():
    model = parse_model(
        "(float[3] x) => (float[2] y) { y = Compress(x, mask) }", 21, {"mask": np.array([True, False, True])}
    )
    assert sw.compile(model, target="gfx942").run({"x": [1, 2, 3]}, device="sim")["y"].tolist() == [1, 3]
