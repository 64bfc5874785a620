"""Small files that describe something huge. Each is refused by a limit's name, or left to kernels."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

import stridewise as sw
from helpers import checks
from helpers.capped import compile_capped
from helpers.onnx_models import one_node, parse_model, simulate
from stridewise.frontends.onnx.audit import audit
from stridewise.support import limits

HUGE = 1 << 40
X = np.zeros((1, 1, 4), np.float32)


def ints(name, *numbers):
    return f"{name} = Constant <value_ints = {list(numbers)}> ()\n"


def number(name, value):
    return f"{name} = Constant <value_int = {value}> ()\n"


def filled(name, *shape):
    return (
        ints(f"{name}_shape", *shape) + f"{name} = ConstantOfShape <value = float[1] {{1}}> ({name}_shape)\n"
    )


def model(body, functions="", x="float[4]"):
    return parse_model(f"({x} x) => (y) {{ {body} }} {functions}")


def function(name, body):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (a) => (b) {{ {body} }}\n'


def nested_functions(depth, calls=2, wrap=str):
    """Each calls the one below, once or twice."""

    def body(below):
        return f"b = local.f{below}(a)" if calls == 1 else f"t = local.f{below}(a) b = local.f{below}(t)"

    functions = [function(f"f{n}", wrap(body(n - 1))) for n in range(1, depth + 1)]
    return model(f"y = local.f{depth}(x)", function("f0", "b = Identity(a)") + "".join(functions))


def in_a_branch(body):
    return f"""yes = Constant <value = bool {{1}}> ()
        b = If(yes) <then_branch = g () => (r) {{ {body.replace("b =", "r =")} }},
                     else_branch = h () => (s) {{ s = Identity(a) }}>"""


def loops(*counts, step="Neg", source="x", result="y"):
    if not counts:
        return f"{result} = {step}({source})\n"
    n = len(counts)
    inner = loops(*counts[1:], step=step, source=f"v{n}", result=f"w{n}")
    body = f"g{n} (int64 i{n}, bool c{n}, v{n}) => (d{n}, w{n}) {{ d{n} = Identity(c{n}) {inner} }}"
    return number(f"m{n}", counts[0]) + f'{result} = Loop(m{n}, "", {source}) <body = {body}>\n'


def deciding_a_shape(body):
    """The largest element of `c`, which `body` computes, is the shape of the output."""
    return model(
        body
        + ints("one", 1)
        + "top = ReduceMax <keepdims = 0> (c) n = Cast <to = 7> (top) s = Reshape(n, one) y = Expand(x, s)"
    )


def chain(op, count, first="c0", last="c"):
    names = [first, *(f"link{n}" for n in range(count - 1)), last]
    return "".join(f"{new} = {op.format(old)}\n" for old, new in itertools.pairwise(names))


def pooled(result):
    pads = f"kernel_shape = [{HUGE}], pads = [{HUGE - 1}, 0]"
    return filled("small", 1, 1, 1) + f"{result} = MaxPool <{pads}> (small)\n"


RANGE = number("zero", 0) + number("end", HUGE) + number("step", 1) + "c = Range(zero, end, step)\n"
TREE = """y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = {targets}, nodes_treeids = {zeros},
    nodes_nodeids = {ids}, nodes_featureids = {zeros}, nodes_values = {values}, nodes_modes = {modes},
    nodes_truenodeids = {next}, nodes_falsenodeids = {next},
    target_treeids = [0], target_nodeids = [{last}], target_ids = [0], target_weights = [1.0]> (x)"""


def tree(levels, targets=1):
    modes = str(["BRANCH_LT"] * (levels - 1) + ["LEAF"]).replace("'", '"')
    lists = {"zeros": [0] * levels, "ids": [*range(levels)], "next": [*range(1, levels), 0]}
    text = TREE.format(targets=targets, values=[0.0] * levels, modes=modes, last=levels - 1, **lists)
    forest = model(text, x="float[1, 4]")
    forest.opset_import.add(domain="ai.onnx.ml", version=3)
    return forest


REFUSED = {
    "Unsqueeze": (limits.RANK, lambda: one_node("Unsqueeze", X, range(30))),
    "ConstantOfShape": (limits.ELEMENTS, lambda: model(filled("y", HUGE, HUGE))),
    "Tile": (limits.ELEMENTS, lambda: one_node("Tile", X, [HUGE, 1, HUGE])),
    "Einsum": (
        limits.ELEMENTS,
        lambda: model('y = Einsum <equation = "a,b,c,d->abcd"> (x, x, x, x)', x="float[65536]"),
    ),
    "Pad": (limits.WORKGROUPS, lambda: one_node("Pad", X, [0, 0, 0, 0, 0, HUGE])),
    "Range": (limits.WORKGROUPS, lambda: model(RANGE + "y = Identity(c)")),
    "TopK": (limits.POSITIONS, lambda: model(ints("k", 1) + "y, i = TopK(x, k)", x=f"float[{HUGE}]")),
    "doubling functions": (limits.NODES, lambda: nested_functions(40)),
    "doubling functions in branches": (limits.NODES, lambda: nested_functions(30, wrap=in_a_branch)),
    "a long body in a long loop": (
        limits.NODES,
        lambda: model(loops(4000, step="local.f"), function("f", chain("Neg({})", 1000, "a", "b"))),
    ),
    "a recursive function": (
        limits.NESTING,
        lambda: model("y = local.f(x)", function("f", "b = local.f(a)")),
    ),
    "a chain of functions": (limits.NESTING, lambda: nested_functions(2000, calls=1)),
    "a chain of branches": (limits.NESTING, lambda: nested_functions(2000, calls=1, wrap=in_a_branch)),
    "an endless loop": (limits.STEPS, lambda: model(loops((1 << 63) - 1))),
    "LSTM": (
        limits.ALL_STEPS,
        lambda: model(
            filled("w", 1, 4, 1) + "y = LSTM <hidden_size = 1> (x, w, w)", x=f"float[{HUGE}, 1, 1]"
        ),
    ),
    "nested loops": (limits.ALL_STEPS, lambda: model(loops(100, 100, 100, 100))),
    "Split": (
        limits.LIST_LENGTH,
        lambda: model(filled("c", 1 << 27) + "parts = Cast <to = 7> (c) y, z = Split(x, parts)"),
    ),
    "SplitToSequence": (
        limits.SEQUENCE_LENGTH,
        lambda: model("s = SplitToSequence(x) y = ConcatFromSequence <axis = 0> (s)", x=f"float[{HUGE}]"),
    ),
    "a deep tree": (limits.TREE_LEVELS, lambda: tree(300)),
    "Det": (limits.DETERMINANT_ROWS, lambda: model("y = Det(x)", x="float[100000, 100000]")),
    "a shape from ConstantOfShape": (limits.FOLDED_ELEMENTS, lambda: deciding_a_shape(filled("c", HUGE))),
    "a shape from Range": (limits.FOLDED_ELEMENTS, lambda: deciding_a_shape(RANGE)),
    "a shape from a window": (limits.FOLDED_ELEMENTS, lambda: deciding_a_shape(pooled("c"))),
    "a shape from a product": (
        limits.FOLDING_WORK,
        lambda: deciding_a_shape(filled("m", 1 << 14, 1 << 14) + "c = MatMul(m, m)"),
    ),
    "a shape from many ops": (
        limits.FOLDING_WORK,
        lambda: deciding_a_shape(filled("c0", 1 << 28) + chain("Neg({})", 100)),
    ),
    "Resize": (limits.TABLE_LENGTH, lambda: one_node("Resize", X, None, None, [1, 1, HUGE])),
    "DFT": (limits.TABLE_LENGTH, lambda: one_node("DFT", X[..., None], HUGE, opset=20)),
    "antialiasing": (
        limits.TABLE_ENTRIES,
        lambda: model(
            ints("s", 2) + 'y = Resize <mode = "linear", antialias = 1> (x, "", "", s)', x=f"float[{HUGE}]"
        ),
    ),
    "Col2Im": (
        limits.TABLE_ENTRIES,
        lambda: one_node("Col2Im", X[..., :1], [HUGE, 1], [1, 1], strides=[HUGE, 1]),
    ),
    "a tree's targets": (limits.TABLE_ENTRIES, lambda: tree(2, targets=HUGE)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_limit(name):
    limit, make = REFUSED[name]
    message = compile_capped(make())
    assert f"the limit on {limit.name} is" in str(message)
    assert len(message) < 500


def sparse(size):
    parts = (numpy_helper.from_array(np.array(each), "c") for each in (np.float32([2, 3]), [1, size - 1]))
    total = model(SUMMED)
    total.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return total


ADDED = "y = Add(x, c)"
SUMMED = "total = ReduceSum <keepdims = 0> (c) y = Add(x, total)"
COMPILED = {
    "a sum of ConstantOfShape": lambda: model(filled("c", 1 << 34) + SUMMED),
    "a sum of Tile": lambda: model(
        ints("n", 1 << 31) + "t = Constant <value_floats = [1.0, 2.0]> () c = Tile(t, n)" + SUMMED
    ),
    "a product of constants": lambda: model(
        filled("a", 1, 1 << 32) + filled("b", 1 << 32, 1) + "c = MatMul(a, b)" + ADDED
    ),
    "an empty product": lambda: model(
        filled("a", 1 << 16, 0) + filled("b", 0, 1 << 16) + "c = MatMul(a, b)" + SUMMED
    ),
    "a window over padding": lambda: model(pooled("c") + ADDED),
    "an average with a long axis": lambda: model(
        "y = AveragePool <kernel_shape = [3], pads = [1, 1]> (x)", x=f"float[1, 1, {1 << 31}]"
    ),
    "doubling by Concat": lambda: model(
        "c0 = Constant <value_floats = [1.0, 2.0]> ()" + chain("Concat <axis = 0> ({0}, {0})", 31) + SUMMED
    ),
    "a sparse tensor": lambda: sparse(1 << 29),
    "Expand": lambda: one_node("Expand", X, [HUGE, 1, 1]),
}


@pytest.mark.parametrize("name", COMPILED)
def test_a_huge_constant_is_left_to_kernels(name):
    outcome = compile_capped(COMPILED[name](), precision="f16")
    assert not isinstance(outcome, str), outcome
    assert outcome[1] <= 64 << 20


def test_a_constant_that_is_left_to_kernels_is_right(monkeypatch):
    monkeypatch.setattr("stridewise.passes.analysis.compile_time._ALLOWANCE", (0, 0))
    monkeypatch.setattr("stridewise.passes.analysis.compile_time._ALLOWANCE_FOR_A_WEIGHT", (0, 0))
    weight = checks.small_integers((40, 40), seed=1)
    checks.check(
        lambda g, x: x @ g.cumsum(weight, 0), checks.small_integers((8, 40)), tolerance=0, launches=2
    )


def test_a_sparse_tensor_that_is_left_to_kernels_is_right():
    assert simulate(sparse((1 << 20) + 8), {"x": np.ones(4, np.float32)})["y"].tolist() == [6] * 4


def test_a_branch_that_is_not_taken_may_hold_anything():
    doubling = nested_functions(40)
    main = model(
        "a = Identity(x)" + in_a_branch("b = Neg(a)").replace("Identity", "local.f40") + "y = Abs(b)"
    )
    main.functions.extend(doubling.functions)
    assert simulate(main, {"x": np.arange(4, dtype=np.float32)})["y"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("depth", "calls", "name"), [(40, 2, "nodes"), (2000, 1, "nesting")])
def test_sessions_and_audits_count_functions_too(depth, calls, name):
    functions = nested_functions(depth, calls)
    for take in (sw.InferenceSession, lambda model: list(audit(model))):
        with pytest.raises(sw.Error, match=f"the limit on {name} is"):
            take(functions)


def test_mlir_text_has_limits(tmp_path):
    def refusal(text):
        (tmp_path / "m.mlir").write_text(text)
        with pytest.raises(sw.Error) as caught:
            sw.compile(tmp_path / "m.mlir", target="gfx942")
        return str(caught.value)

    def function(header, op, count):
        ops = "".join(f"%v{n + 1} = {op}(%v{n}) : ({t}) -> {t}\n" for n in range(count))
        ops = ops.replace(") : (", ') {kind = "abs"} : (')
        return f"func.func {header}(%v0: {t}) -> {t} {{ {ops} return %v{count} : {t} }}"

    t = f"tensor<{HUGE}xf32, #sw.strides<[1]>>"
    constant = f'%c = "sw.constant"() {{value = dense<1.0> : tensor<{HUGE}xf32>}} : () -> {t}'
    assert "limit on repeats" in refusal(f"func.func @main() -> {t} {{ {constant} return %c : {t} }}")
    calls = function("private @f", '"sw.unary"', 1000) + function("@main", "call @f", 3000)
    assert "limit on ops" in refusal(calls)


def test_a_graph_has_a_limit_on_ops():
    g = sw.Graph()
    x = g.input("x", (4,))
    g._budgets.ops.spend(limits.OPS.most - 1)
    x = -x
    with pytest.raises(sw.Error, match="the limit on ops is"):
        g.exp(x)


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = dict(re.findall(r"^\| ([a-z ]+) \| ([\d,]+) \|", page, re.MULTILINE))
    defined = (each for each in vars(limits).values() if isinstance(each, limits.Limit))
    assert stated == {each.name: f"{each.most:,}" for each in defined}
