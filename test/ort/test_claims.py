"""What the provider takes of a model, and what it says of the rest."""

import re

import numpy as np
import onnxruntime
import pytest

from helpers.onnx_models import normal, parse_model
from helpers.providers import check, executed, open_session, profiled, with_vendor_operators
from stridewise.sessions.compiling.opened import OpenedModel

X = normal(4, 4) + 4 * np.eye(4, dtype="f")
hands_over_control_flow = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 27)


@pytest.fixture
def ran(tmp_path):
    def run(model, **feeds):
        session = open_session(model, profiled(tmp_path))
        check(session, model, **feeds)
        return executed(session)

    return run


def said(capfd):
    return re.findall(r"Stridewise leaves [^\x1b\n]*", capfd.readouterr().err)


def test_a_model_that_we_can_compile_is_one_piece_and_nothing_is_said(ran, capfd):
    text = "(float[4, 4] x) => (float[4, 4] y, float[4, 4] a) { a = MatMul(x, w) y = Softmax(a) }"
    assert ran(parse_model(text, initializers={"w": normal(4, 4)}), x=X) == ["ours"]
    assert capfd.readouterr().err == ""


def test_the_rest_runs_on_the_cpu_between_as_few_pieces_as_possible(ran):
    model = with_vendor_operators("""(float[4, 4] x) => (float[4, 4] y) {
        a = Neg(x)  b = com.microsoft.Inverse(a)  c = Neg(b)
        d = Abs(x)  e = com.microsoft.Inverse(d)  f = Neg(e)
        y = Add(c, f)
    }""")
    assert ran(model, x=X) == ["ours", "Inverse", "Inverse", "ours"]


@pytest.mark.parametrize("last", ["Neg", "com.microsoft.Inverse"])
def test_what_is_left_is_said_once(capfd, last):
    model = with_vendor_operators(f"""(float[4, 4] x) => (float[4, 4] y) {{
        [first] a = com.microsoft.Inverse(x)  b = com.microsoft.Inverse(a)  y = {last}(b)
    }}""")
    session = open_session(model)
    for _ in range(3):
        check(session, model, x=X)
    count = 2 if last == "Neg" else 3
    assert said(capfd) == [
        f"Stridewise leaves {count} nodes to the CPU provider. "
        f'Inverse (node "first" and {count - 1} more): the operator is not supported'
    ]


def test_strings_stay_on_the_cpu(tmp_path, capfd):
    model = parse_model("(string[2] s) => (float[2] y) { x = Cast<to=1>(s) y = Neg(x) }")
    session = open_session(model, profiled(tmp_path))
    assert session.run(None, {"s": np.array(["1.5", "-2"])})[0].tolist() == [-1.5, 2]
    assert executed(session) == ["Cast", "ours"]
    assert "it works on strings" in said(capfd)[0]


def test_a_sequence_is_ours_unless_it_would_be_handed_over(ran, capfd):
    nodes = "a = Neg(x)  s = SequenceConstruct(a, x)  y = ConcatFromSequence<axis=0>(s)"
    assert ran(parse_model(f"(float[4, 4] x) => (float[8, 4] y) {{ {nodes} }}"), x=X) == ["ours"]
    session = open_session(parse_model(f"(float[4, 4] x) => (seq(float[4, 4]) s) {{ {nodes} }}"))
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], [-X, X])
    assert '"s" is not a tensor of whole bytes' in said(capfd)[0]


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_the_graph_comes_before_the_rewrites_for_the_cpu(monkeypatch, dtype):
    """Those would fuse the two nodes, change their layout, or cast them to f32."""
    seen, start = [], OpenedModel.start

    def watched(opened, *arguments):
        seen.append([node.op_type for node in opened._held.proto.graph.node])
        return start(opened, *arguments)

    monkeypatch.setattr(OpenedModel, "start", watched)
    weights = {"w": normal(16, 16, 3, 3, dtype={"float": "f4", "float16": "f2"}[dtype])}
    text = f"({dtype}[1, 16, 8, 8] x) => ({dtype}[1, 16, 6, 6] y) {{ a = Conv(x, w) y = Relu(a) }}"
    open_session(parse_model(text, initializers=weights))
    assert seen == [["Conv", "Relu"]]


def test_a_model_that_onnx_runtime_folds_away_still_runs(ran):
    assert ran(parse_model("(float[4, 4] x) => (int64[2] y) { y = Shape(x) }"), x=X) == []


def test_a_sequence_map_that_stays_has_its_body_in_our_kernels(tmp_path):
    model = parse_model("""(seq(float[4, 4]) s) => (seq(float[4, 4]) t) {
        t = SequenceMap(s) <body = each (float[4, 4] x) => (float[4, 4] y) { y = MatMul(x, x) }>
    }""")
    session = open_session(model, profiled(tmp_path))
    np.testing.assert_allclose(session.run(None, {"s": [X, -X]})[0], [X @ X] * 2, atol=1e-5)
    steps = executed(session)
    assert "ours" in steps and "MatMul" not in steps


def test_a_function_is_taken(ran):
    model = parse_model("""(float[4, 4] x) => (float[4, 4] y) { a = local.Twice(x) y = Neg(a) }
        <domain: "local", opset_import: ["": 21]> Twice(v) => (r) { r = Add(v, v) }""")
    assert ran(model, x=X) == ["ours"]


BRANCHES = """(float[4, 4] x, bool c) => (float[4, 4] y) {{
    a = Neg(x)
    b = If(c) <
        then_branch = yes () => (float[4, 4] t) {{ p = MatMul(a, w)  t = {}(p) }},
        else_branch = no () => (float[4, 4] e) {{ e = Mul(a, x) }}
    >
    y = Abs(b)
}}"""


@pytest.mark.parametrize("condition", [True, False])
def test_an_if_is_taken_with_its_branches(ran, condition):
    model = with_vendor_operators(BRANCHES.format("Relu"), w=X)
    steps = ["ours"] if hands_over_control_flow else ["ours", "ours", "If", "ours"]
    assert ran(model, x=X, c=np.array(condition)) == steps


def test_a_branch_with_a_foreign_node_still_has_its_product_in_our_kernels(ran, capfd):
    model = with_vendor_operators(BRANCHES.format("com.microsoft.Inverse"), w=X)
    assert ran(model, x=X, c=np.array(True)) == ["ours", "ours", "Inverse", "If", "ours"]
    assert len(said(capfd)) == 1


def test_a_loop_reads_weights_and_values_from_around_it(ran):
    text = """(float[4, 4] x, int64 n) => (float[4, 4] y, float[N, 4, 4] all) {
        y, all = Loop(n, "", x) <body = step (int64 i, bool go, float[4, 4] h)
            => (bool on, float[4, 4] next, float[4, 4] each) {
            on = Identity(go)  p = MatMul(h, w)  next = Tanh(p)  each = Add(next, x)
        }>
    }"""
    steps = ran(parse_model(text, initializers={"w": normal(4, 4)}), x=X, n=np.array(3))
    assert steps == (["ours"] if hands_over_control_flow else ["ours"] * 3 + ["Loop"])
