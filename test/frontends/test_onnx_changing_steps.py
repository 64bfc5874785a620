"""Recurrent layers, Scan and Loop over a length that changes: one program, against ONNX Runtime."""

import dataclasses

import numpy as np
import onnx
import pytest

import stridewise as sw
from frontends.test_onnx_recurrent import GATES, layer
from helpers import checks, ranged_nodes
from helpers.onnx_models import assert_same, imported_ops, normal, parse_model
from stridewise import api
from stridewise.frontends.graph import module_of
from stridewise.frontends.onnx import import_model
from stridewise.passes.pipeline import default_pipeline, run_passes
from stridewise.runtime import sizing
from stridewise.runtime.program import plan_of
from stridewise.support import limits
from stridewise.tools.debugging import check_each_kernel
from stridewise.tools.verification import reference_outputs

# With so many rows, a recurrent layer takes a launch for each step.
RANGES = {"length": (0, 512), "batch": (1, 512)}


def compiled(model, dims=RANGES, **options):
    program = sw.compile(model, target=checks.TARGET, dims=dims, **options)
    return lambda feeds: program.run(feeds, device=checks.DEVICE)


def interpreted(model, dims=RANGES):
    return ranged_nodes.interpreted(model, dims=dims)


def check(model, run, all_feeds, **tolerances):
    for feeds in all_feeds:
        assert_same(run(feeds), reference_outputs(model, feeds), **tolerances)


def changing_layer(op_type, sizes=((1, 1), (4, 3), (7, 2)), with_lengths=False, **options):
    """A model whose inputs have the dimensions of RANGES, and feeds for each length and batch."""
    all_feeds = []
    for steps, batch in sizes:
        lengths = [(steps + 3 * n) % (steps + 1) for n in range(batch)] if with_lengths else None
        model, feeds = layer(op_type, steps, batch, lengths=lengths, **options)
        all_feeds.append(feeds)
    for value in model.graph.input:
        names = {"x0": ["length", "batch"], "x4": ["batch"]}.get(value.name, [None, "batch"])
        for axis, name in zip(value.type.tensor_type.shape.dim, names):
            if name:
                axis.dim_param = name
    return model, all_feeds


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("options", [{"full": False}, {"with_lengths": True}], ids=str)
def test_directions_and_lengths(op_type, direction, options):
    model, all_feeds = changing_layer(op_type, direction=direction, **options)
    check(model, interpreted(model), all_feeds)


@pytest.mark.parametrize(
    ("op_type", "options", "launches"),
    [
        ("RNN", {"size": 5}, 1),
        ("GRU", {"size": 3, "with_lengths": True}, 2),
        ("GRU", {"linear_before_reset": 1, "full": False}, 1),
        ("LSTM", {"size": 6}, 1),
    ],
)
def test_a_step_takes_as_many_launches_as_an_unrolled_one(op_type, options, launches):
    model, all_feeds = changing_layer(op_type, direction="bidirectional", **options)
    program = sw.compile(model, target=checks.TARGET, dims=RANGES)
    check(model, lambda feeds: program.run(feeds, device=checks.DEVICE), all_feeds)
    plan = plan_of(program)
    sized = sizing.for_shapes(plan, [x.shape for x in all_feeds[-1].values()])
    assert len(sized.launches) - len(plan.launches) == 6 * launches
    assert len(plan.launches) <= launches + 4


def test_no_steps_end_in_zeros():
    model, (feeds,) = changing_layer("LSTM", [(0, 3)])
    y, *last = compiled(model)(feeds).values()
    assert y.shape == (0, 1, 3, 4)
    np.testing.assert_array_equal(last, np.zeros((2, 1, 3, 4)))


def test_a_fixed_length_with_a_changing_batch():
    model, all_feeds = changing_layer("GRU", [(5, 1), (5, 3)])
    check(model, compiled(model, RANGES | {"length": 5}), all_feeds)


def test_a_fixed_length_that_is_too_long_to_unroll(monkeypatch):
    model, _ = layer("RNN", limits.STEPS.most + 1)
    assert len(imported_ops(model)) < 100
    monkeypatch.setattr(limits, "STEPS", dataclasses.replace(limits.STEPS, most=4))
    model, feeds = layer("RNN", 5)
    check(model, compiled(model, {}), [feeds])


def test_products_read_narrow_states_and_weights():
    model, all_feeds = changing_layer("LSTM", size=16)
    program = sw.compile(model, target=checks.TARGET, dims=RANGES, precision="f16")
    check(model, lambda feeds: program.run(feeds, device=checks.DEVICE), all_feeds, atol=1e-2)
    (loop,) = plan_of(program).loops
    assert [each.spec.dtype for each in program.launches[loop.first].arguments[:2]] == [np.float16] * 2


@pytest.mark.parametrize(("steps", "kernels_of_steps"), [(0, 0), (3, 1)])
def test_each_kernel_of_a_step_can_be_verified(steps, kernels_of_steps):
    model, (feeds,) = changing_layer("RNN", [(steps, 2)], size=5, direction="bidirectional")
    module = module_of(import_model(model, dims=RANGES))
    run_passes(module, default_pipeline())
    found = list(check_each_kernel(module, api.choose_target(checks.TARGET), feeds, checks.DEVICE))
    assert all(each.agrees for each in found)
    assert sum("tanh" in each.subject for each in found) == kernels_of_steps


def test_a_quantized_layer():
    """With a batch, ONNX Runtime's ranges depend on how its threads share the rows."""
    model, all_feeds = changing_layer("LSTM", [(1, 1), (6, 1)], direction="bidirectional")
    node, stored = model.graph.node[0], {each.name: each for each in model.graph.initializer}
    node.op_type, node.domain = "DynamicQuantizeLSTM", "com.microsoft"
    for name in ("x1", "x2"):
        codes = np.round(onnx.numpy_helper.to_array(stored[name]) * 25).astype(np.int8).swapaxes(1, 2)
        stored[name].CopyFrom(onnx.numpy_helper.from_array(codes, name))
    grid = {"scale": np.full(2, 0.04, np.float32), "zero": np.zeros(2, np.int8)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in grid.items())
    node.input.extend([*grid, *grid])
    check(model, compiled(model), all_feeds, atol=1e-4)


SEQUENCES = [{"x": normal(*shape, 3)} for shape in ((1, 1), (2, 5), (5, 2))]


def test_a_scan_along_any_axes_in_either_direction():
    model = parse_model(
        """(float[length, batch, 3] x) => (float[] total, float[] sums, float[] same, bool[] signs) {
            first = ReduceMax<keepdims = 0>(x, zero)
            turned = Transpose<perm = [1, 2, 0]>(x)
            total, sums, same, signs = Scan<num_scan_inputs = 2, scan_input_axes = [0, -1],
                    scan_input_directions = [0, 1], scan_output_axes = [1, 0, -1],
                    scan_output_directions = [1, 0, 0],
                    body = b (s, p, q) => (float[] t, float[] u, float[] v, bool[] w) {
                mixed = MatMul(s, weight)
                product = Mul(p, q)
                t = Add(mixed, product)
                u = Identity(t)
                v = Neg(first)
                w = Less(t, s)
            }>(first, x, turned)
        }""",
        initializers={"zero": np.array([0]), "weight": normal(3, 3) / 2},
    )
    check(model, compiled(model, RANGES | {"length": (1, 512)}), SEQUENCES)


def looping(
    body,
    carried="first",
    formal="float[] s",
    results="float[] t",
    after="y = Identity(last)",
    trips="count = Identity(length)",
):
    """A Loop over the length of x. Its body gives `more` and the results."""
    names = ["last", "rows", "others"][: results.count("[")]
    return parse_model(
        f"""(float[length, batch, 3] x) => (float[] y)
                <int64 zero = {{0}}, int64 one = {{1}}, int64[1] axis = {{0}}, float limit = {{1.5}}> {{
            shape = Shape(x)
            length = Gather(shape, zero)
            {trips}
            first = ReduceSum<keepdims = 0>(x, axis)
            empty = SequenceEmpty()
            {", ".join(names)} = Loop<body = b (int64 i, bool c, {formal}) => (bool more, {results}) {{
                {body}
            }}>(count, "", {carried})
            {after}
        }}""",
        initializers={"weight": normal(3, 3)},
    )


STEP = "row = Gather(x, i) mixed = MatMul(row, weight) sum = Add(s, mixed) t = Tanh(sum)"
GOES_ON = f"more = Identity(c) {STEP}"


def test_a_loop_that_counts_and_collects():
    body = f"{GOES_ON} n = Cast<to = 1>(i) u = Mul(t, n)"
    model = looping(body, results="float[] t, float[] u", after="y = Add(rows, last)")
    run = compiled(model)
    check(model, run, SEQUENCES)
    assert run({"x": normal(0, 2, 3)})["y"].shape == (0, 2, 3)


def test_a_trip_count_that_is_computed_in_floats():
    """As PyTorch exports range(1, length)."""
    model = looping(
        GOES_ON, trips="n = Sub(length, one) f = Cast<to = 1>(n) c1 = Ceil(f) count = Cast<to = 7>(c1)"
    )
    check(model, interpreted(model), SEQUENCES)


ALL_OUTPUTS = "float[] rows, float[] last, int64[] end"
BREAKING = "a = Less(next, length) b = Less(t, limit) more = And(a, b)"


def counting(first, update, comparison, starts="Less(zero, length)", most='""', outputs=ALL_OUTPUTS):
    """A Loop whose condition compares `k`, or its next value, with the length."""
    return parse_model(
        f"""(float[length, 2] x) => ({outputs})
                <int64 zero = {{0}}, int64 one = {{1}}, int64 three = {{3}}, float limit = {{1}}> {{
            shape = Shape(x)
            length = Gather(shape, zero)
            starts = {starts}
            total = ReduceSum<keepdims = 0>(x)
            end, last, rows = Loop<body = b (int64 i, bool c, int64 k, float s)
                    => (bool more, int64 next, float t, float u) {{
                next = {update}
                n = Cast<to = 1>(k)
                t = Add(s, n)
                u = Sin(t)
                {comparison}
            }}>({most}, starts, {first}, total)
        }}"""
    )


@pytest.mark.parametrize(
    "loop",
    [
        ("zero", "Add(k, one)", "more = Less(next, length)"),
        ("one", "Add(three, k)", "more = LessOrEqual(k, length)", "Less(zero, one)"),
        ("length", "Sub(k, three)", "more = Greater(next, zero)", "Greater(length, one)"),
        ("length", "Identity(k)", "a = GreaterOrEqual(k, i) b = Less(i, three) more = And(a, b)"),
        ("zero", "Add(k, one)", "more = Less(next, length)", "Less(zero, length)", "three"),
        ("zero", "Add(k, one)", "more = Less(next, three)", "Less(zero, one)", "length"),
        ("zero", "Add(k, one)", "a = Cast<to = 1>(next) b = Cast<to = 1>(length) more = Less(a, b)"),
        ("zero", "Add(k, one)", BREAKING, "Less(total, limit)", '""', "float[] last, int64[] end"),
    ],
    ids=["up", "by threes", "down", "two bounds", "a fixed most", "a changing most", "in floats", "break"],
)
def test_a_bound_in_the_condition(loop):
    model = counting(*loop)
    all_feeds = [{"x": np.full((length, 2), -1, np.float32)} for length in (2, 3, 4, 6, 7, 11)]
    check(model, interpreted(model, {"length": (0, 512)}), all_feeds)


@pytest.mark.parametrize("length", [0, 1])
def test_a_first_condition_that_fails_leaves_no_rows(length):
    model = counting("length", "Sub(k, three)", "more = Greater(next, zero)", "Greater(length, one)")
    assert compiled(model, {"length": (0, 512)})({"x": normal(length, 2)})["rows"].shape == (0,)


def test_a_carried_counter_and_carried_weights_cost_no_launch():
    """As tf2onnx exports a recurrent layer."""
    body = "row = Gather(x, k) mixed = MatMul(row, w) t = Add(mixed, s) next = Add(k, one) same = Identity(w)"
    formal, results = "float[] s, int64 k, float[] w", "float[] t, int64[] next, float[] same"
    model = looping(f"{body} more = Less(next, length)", "first, zero, weight", formal, results)
    program = sw.compile(model, target=checks.TARGET, dims=RANGES)
    check(model, lambda feeds: program.run(feeds, device=checks.DEVICE), SEQUENCES)
    assert [len(loop.moves) for loop in plan_of(program).loops] == [1]


def test_a_counter_that_doubles_is_no_bound():
    with pytest.raises(sw.Error, match='give "length" a fixed size'):
        import_model(counting("one", "Add(k, k)", "more = Less(next, length)"), dims={"length": (1, 512)})


def test_a_loop_that_may_end_early_checks_only_the_steps_that_it_takes():
    body = "next = Add(i, one) row = Gather(x, next) t = Add(s, row) peak = ReduceMax<keepdims = 0>(row)"
    model = looping(f"{body} more = Less(peak, limit)")
    run, x = compiled(model), np.tanh(normal(6, 2, 3))
    with pytest.raises(sw.Error, match="index 6 is out of range for an axis of size 6"):
        run({"x": x})
    x[3, 0, 0] = 2
    check(model, run, [{"x": x}])


def test_a_loop_of_no_steps_checks_nothing_and_keeps_its_values():
    divisor = "whole = Cast<to = 7>(first) ratio = Div(one, whole) real = Cast<to = 1>(ratio)"
    model = looping(f"more = Identity(c) {divisor} t = Add(s, real)")
    np.testing.assert_array_equal(compiled(model)({"x": normal(0, 2, 3)})["y"], np.zeros((2, 3)))


@pytest.mark.parametrize(
    "reading",
    [
        "y = ConcatFromSequence<axis = 1, new_axis = 1>(rows)",
        "y = ConcatFromSequence<axis = -1>(rows)",
        "n = SequenceLength(rows) at = Sub(n, one) y = SequenceAt(rows, at)",
        "longer = SequenceInsert(rows, first) y = ConcatFromSequence<axis = 0>(longer)",
    ],
)
def test_a_loop_reads_one_list_and_appends_to_another(reading):
    """As TorchScript exports a recurrent layer that is written out."""
    body = """more = Identity(c) items = SplitToSequence<keepdims = 0>(x, one) row = SequenceAt(items, i)
        t = Add(s, row) once = SequenceInsert(list, t) u = SequenceInsert(once, row)"""
    formal, results = "float[] s, seq(float[]) list", "float[] t, seq(float[]) u"
    model = looping(body, "first, empty", formal, results, reading)
    check(model, interpreted(model, RANGES | {"length": (1, 512)}), SEQUENCES)
    check(model, interpreted(model, RANGES | {"length": 5}), SEQUENCES[-1:])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (looping("more = Identity(c) t = Concat<axis = 1>(s, s)"), "a step turns float32 of shape"),
        (
            looping(
                """more = Identity(c) n = Unsqueeze(i, axis) part = Slice(x, axis, n)
                t = ReduceSum<keepdims = 0>(part, axis)"""
            ),
            '"ends" must be known',
        ),
        (
            looping(
                f"{STEP} peak = ReduceMax<keepdims = 0>(t) more = Less(peak, limit) u = Neg(t)",
                results="float[] t, float[] u",
                after="y = Identity(rows)",
            ),
            "its condition decides the shape of an output",
        ),
        (
            looping(
                """more = Identity(c)
                t = Loop<body = inner (int64 j, bool d, float[] v) => (bool e, float[] w) {
                    e = Identity(d) w = Sin(v)
                }>(count, "", s)"""
            ),
            "a loop within a loop",
        ),
    ],
    ids=["a growing state", "a growing slice", "rows until the end", "nested"],
)
def test_what_only_unrolling_can_do_names_the_dimension(model, reason):
    with pytest.raises(sw.Error, match=f'{reason}.*give "length" a fixed size'):
        import_model(model, dims=RANGES)


def test_a_session_compiles_no_more_once_the_length_has_changed():
    model, all_feeds = changing_layer("LSTM", [(2, 2), (3, 3), (9, 1), (1, 4)], direction="bidirectional")
    session = sw.InferenceSession(model.SerializeToString(), target=checks.TARGET, device=checks.DEVICE)
    names = [output.name for output in model.graph.output]
    check(model, lambda feeds: dict(zip(names, session.run(None, feeds))), all_feeds)
    assert session.compilations <= 2


def test_a_session_compiles_a_loop_over_a_list_whole():
    trips = "items = SplitToSequence<keepdims = 0>(x) count = SequenceLength(items)"
    model = looping("more = Identity(c) row = SequenceAt(items, i) t = Max(s, row)", trips=trips)
    session = sw.InferenceSession(model.SerializeToString(), target=checks.TARGET, device=checks.DEVICE)
    check(model, lambda feeds: {"y": session.run(None, feeds)[0]}, SEQUENCES)
    assert session.compilations <= 2


def test_each_step_draws_its_own_random_numbers():
    body = "more = Identity(c) t = Identity(s) u = RandomUniform<shape = [4]>()"
    model = looping(body, results="float[] t, float[] u", after="y = Identity(rows)")
    session = sw.InferenceSession(model.SerializeToString(), target=checks.TARGET, device=checks.DEVICE)
    for length in (2, 3):
        (y,) = session.run(None, {"x": normal(length, 1, 3)})
        assert len(np.unique(y)) == 4 * length
