"""Products whose epilogue joins several parts of their columns."""

import functools
import operator

import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, normal, small_integers
from helpers.schedules import choosing, kind


def parts(x, count, interleaved=False):
    size = x.shape[-1] // count
    return [x[..., n::count] if interleaved else x[..., n * size : (n + 1) * size] for n in range(count)]


def mixed(gates):
    """No two gates can be swapped unnoticed."""
    return functools.reduce(lambda total, gate: total * 2 - gate, gates)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(("rows", "depth", "size"), [(3, 264, 13), (70, 40, 24)])
def test_gates_take_one_launch(rows, depth, size, count, interleaved):
    def layer(g, x, w, bias, state):
        return mixed(parts(x @ w + bias, count, interleaved)) + state

    shapes = (rows, depth), (count * size, depth), (count * size,), (rows, size)
    x, w, bias, state = (small_integers(shape, "f16", seed) for seed, shape in enumerate(shapes))
    check(layer, x, w.T, bias, state, launches=1, tolerance=0)


@pytest.mark.parametrize("wanted", ["split", "registers", "async", "tma"])
@pytest.mark.parametrize(("count", "interleaved"), [(2, True), (4, True), (3, False)])
def test_gates_under_each_kind_of_schedule(wanted, count, interleaved):
    x, w = small_integers((150, 256), "f16"), small_integers((count * 48, 256), "f16", 1)

    def pick(ranked):
        return next((each for each in ranked if kind(each) == wanted), None) or pytest.skip(
            "no such schedule"
        )

    with choosing(pick):
        check(lambda g, x, w: mixed(parts(x @ w, count, interleaved)), x, w.T, launches=1, tolerance=0)


@pytest.mark.parametrize("target", ["gfx1030", "gfx1100", "gfx1201"])
def test_gates_on_rdna(target):
    if checks.DEVICE != "sim:check":
        pytest.skip("needs the simulator")
    x, w = small_integers((33, 72), "f16"), small_integers((72, 60), "f16", 1)
    check(lambda g, x, w: mixed(parts(x @ w, 3)), x, w, launches=1, tolerance=0, target=target)


def test_the_whole_product_and_each_gate_can_be_stored_as_well():
    def layer(g, x, w):
        whole = g.reshape(x @ w + 1, (5, 4, 36))
        a, b = (gate * 3 for gate in parts(whole, 2))
        return whole, a, g.contiguous(g.transpose(a - b, (2, 0, 1)))

    check(layer, small_integers((20, 16)), small_integers((16, 36), seed=1), launches=1, tolerance=0)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 5, 8), (2, 8, 12)), ((5, 8), (3, 8, 12)), ((3, 5, 8), (8, 12))]
)
def test_gates_of_a_batch(left, right):
    x, w = small_integers(left), small_integers(right, seed=1)
    check(lambda g, x, w: mixed(parts(x @ w, 3)), x, w, launches=1, tolerance=0)


def test_a_convolutions_channels_are_gates():
    def layer(g, x, w):
        y = g.conv(x, w, padding=[(1, 1)])
        return g.tanh(y[:, :10]) * g.sigmoid(y[:, 10:])

    check(layer, normal((2, 6, 19)), normal((20, 6, 3), seed=1), launches=1)


@pytest.mark.parametrize("biased", [False, True])
def test_two_projections_that_meet_become_one_product(biased):
    def layer(g, x):
        gate, up = (x @ g.constant(normal((24, 40), seed=n)) for n in (1, 2))
        if biased:
            gate, up = gate + g.constant(normal(40, seed=3)), up + g.constant(normal(40, seed=4))
        return gate * g.sigmoid(gate) * up

    check(layer, normal((2, 9, 24)), launches=1)


def test_parts_that_are_shifted_or_do_not_line_up_are_not_gates():
    def layer(g, x, w):
        y = x @ w
        a, b = parts(y, 2)
        return a * g.transpose(b, (1, 0)), y[:, 1:9] + y[:, 8:], a[::-1] - b

    check(layer, small_integers((8, 5)), small_integers((5, 16), seed=1), tolerance=0)


def test_the_parts_of_a_residual_are_not_gates():
    def layer(g, x, w, z):
        residual = z * z
        return x @ w + residual, mixed(parts(residual, 2))

    shapes = (5, 8), (8, 12), (5, 12)
    check(layer, *(small_integers(shape, seed=n) for n, shape in enumerate(shapes)), tolerance=0)


def test_gates_with_changing_rows():
    g = sw.Graph()
    x = g.input("x", (sw.Dim("n", 0, 500), 16))
    g.output("y", functools.reduce(operator.mul, parts(x @ g.constant(small_integers((16, 28))), 4)))
    program = sw.compile(g, target=checks.TARGET)
    assert len(program.launches) == 1
    for rows in (0, 1, 67, 500):
        feeds = {"x": small_integers((rows, 16))}
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y"], *checks.interpret(g, feeds))
