"""NonZero and NonMaxSuppression, against ONNX Runtime's results and MIGraphX's padding."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import stridewise.migraphx as migraphx

Range = migraphx.shape.dynamic_dimension
LIMITS = "float[1] iou = {0.3}, float[1] least = {0.25}"


def model(text):
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text).SerializeToString()


def compiled(content, **keywords):
    """By way of a file."""
    p = migraphx.parse_onnx_buffer(content, **keywords)
    shapes = p.get_output_shapes()
    p.compile(migraphx.get_target("ref"))
    loaded = migraphx.load_buffer(migraphx.save_buffer(p))
    assert loaded.get_output_shapes() == shapes
    return loaded


def reference(content, feeds):
    return onnxruntime.InferenceSession(content).run(None, feeds)


def detections(images, classes, count, seed=0):
    """Crowded boxes, some of them flipped, with scores that tie."""
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 6, (images, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(-4, 4, corners.shape)], 2)
    return {"b": boxes.astype("f"), "s": (random.integers(0, 16, (images, classes, count)) / 16).astype("f")}


def test_nonzero_is_padded_unless_its_operand_is_constant():
    p = compiled(
        model("""g (float[2, 3] x) => (int64[2, ?] y, int64[1, ?] z) <float[3] c = {0, 2, 1}> {
            y = NonZero(x)
            z = NonZero(c)
        }""")
    )
    y, z = map(np.asarray, p.run({"x": np.float32([[0, 5, -0.0], [np.nan, 0, -1]])}))
    assert (y.tolist(), z.tolist()) == ([[0, 1, 1, 0, 0, 0], [1, 0, 2, 0, 0, 0]], [[1, 2]])


@pytest.mark.parametrize(
    ("most", "given", "centered"),
    [(4, "most, iou, least", 0), (2**63 - 1, "most, iou", 1), (1, "most", 0), (0, "most", 0)],
)
def test_suppression_is_padded_to_every_box_of_every_class(most, given, centered):
    content = model(f"""g (float[2, 19, 4] b, float[2, 3, 19] s) => (int64[?, 3] y)
        <int64[1] most = {{{most}}}, {LIMITS}> {{
            y = NonMaxSuppression<center_point_box = {centered}>(b, s, {given})
        }}""")
    feeds = detections(2, 3, 19)
    feeds["b"] = abs(feeds["b"]) if centered else feeds["b"]
    (want,) = reference(content, feeds)
    got = np.asarray(compiled(content).run(feeds)[0])
    np.testing.assert_array_equal(got, np.pad(want, [(0, 2 * 3 * 19 - len(want)), (0, 0)]))


def test_with_dynamic_operands_the_result_and_what_follows_have_their_true_sizes():
    content = model(f"""g (float[1, n, 4] b, float[1, 1, n] s, int64[1] most)
        => (int64[?, 3] y, int64[?, 3] z) <int64 two = {{2}}, float[1] strict = {{0.05}}, {LIMITS}> {{
            y = NonMaxSuppression(b, s, most, iou, least)
            chosen = Gather<axis = 1>(y, two)
            fewer = Gather<axis = 1>(b, chosen)
            theirs = Gather<axis = 2>(s, chosen)
            z = NonMaxSuppression(fewer, theirs, most, strict)
        }}""")
    p = compiled(content, default_dyn_dim_value=Range(1, 50))
    assert [s.dyn_dims() for s in p.get_output_shapes()] == [[Range(0, 50), Range(3, 3)]] * 2
    for count, most in ((23, 99), (23, 3), (1, 1), (5, 0)):
        feeds = detections(1, 1, count, seed=most) | {"most": np.int64([most])}
        for got, want in zip(p.run(feeds), reference(content, feeds), strict=True):
            np.testing.assert_array_equal(np.asarray(got), want, strict=True)


def test_the_operators_can_be_added_by_hand():
    p = migraphx.program()
    mm = p.get_main_module()
    boxes = mm.add_literal(np.float32([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]]))
    scores = mm.add_parameter("s", migraphx.shape(lens=[1, 1, 3]))
    limits = [mm.add_literal(x) for x in (np.int64([3]), np.float32([0.5]), np.float32([0.5]))]
    kept = [
        mm.add_instruction(migraphx.op("nonmaxsuppression", use_dyn_output=trims), [boxes, scores, *limits])
        for trims in (False, True)
    ]
    mm.add_return([*kept, mm.add_instruction(migraphx.op("nonzero"), [scores])])
    p.compile(migraphx.get_target("ref"))
    padded, trimmed, places = (np.asarray(x).tolist() for x in p.run({"s": np.float32([[[0, 0.9, 0.5]]])}))
    assert trimmed == [[0, 0, 1], [0, 0, 2]] and padded == [*trimmed, [0, 0, 0]]
    assert places == [[0, 0, 0], [0, 0, 0], [1, 2, 0]]
