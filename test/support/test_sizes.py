"""The size algebra, against brute force over small ranges."""

import itertools
import math
import operator
import pickle
import random

import numpy as np
import pytest

import stridewise as sw
from stridewise.support import size_text, sizes
from stridewise.support.sizes import Dim, Point, Size, Undecided

DIMS = Dim("a", 1, 9), Dim("b c", 0, 6), Dim("min", 4, 24, multiple_of=4)
BY_NAME = {dim.name: dim for dim in DIMS}
VALUES = list(itertools.product(*(range(d.least, d.greatest + 1, d.multiple_of) for d in DIMS)))
POINTS = [Point(dict(zip(BY_NAME, values))) for values in VALUES]
FUNCTIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
FUNCTIONS += [(sizes.minimum, np.minimum), (sizes.maximum, np.maximum)]
FUNCTIONS += [(lambda a, b: sizes.bit_length(a - b), lambda xs, ys: np.frexp(np.maximum(xs - ys, 0))[1])]


def expression(chance, depth):
    """With its value at every point."""
    if depth == 0 or chance.random() < 0.15:
        if chance.random() < 0.4:
            return (number := chance.choice([-3, -1, 1, 2, 3, 4, 8])), np.full(len(VALUES), number)
        return DIMS[n := chance.randrange(len(DIMS))], np.array(VALUES)[:, n]
    ours, numpys = chance.choice(FUNCTIONS)
    (a, xs), (b, ys) = expression(chance, depth - 1), expression(chance, depth - 1)
    if ours in (operator.floordiv, operator.mod) and not ys.all():
        b, ys = 4, np.full(len(VALUES), 4)
    return ours(a, b), numpys(xs, ys)


@pytest.mark.parametrize("seed", range(8))
def test_random_expressions_agree_with_brute_force(seed):
    chance = random.Random(seed)
    for _ in range(60):
        (a, xs), (b, ys) = expression(chance, 3), expression(chance, 2)
        assert [point(a) for point in POINTS] == xs.tolist(), a
        low, high = sizes.bounds(a)
        assert low <= xs.min() and xs.max() <= high, a
        assert not (xs % (sizes.divisor(a) or 1)).any()
        for condition, holds in ((a >= b, xs >= ys), (a < b, xs < ys), (sizes.equal(a, b), xs == ys)):
            assert holds.all() or not sizes.known(condition), condition
            assert sizes.possible(condition) or not holds.any(), condition
            if isinstance(condition, sizes.Condition):
                parsed = size_text.parse_condition(str(condition), BY_NAME)
                assert [point(parsed) for point in POINTS] == holds.tolist(), condition
        if (xs >= 0).all() and (ys >= 0).all():
            bound = sizes.greatest_quotient(tiles := -(-a * b // 8) * 8, b)
            assert all(point(tiles) // max(point(b), 1) <= point(bound) for point in POINTS), (a, b)
        assert b == 0 or sizes.quotient(a * b, b) == a
        for copy in (size_text.parse_size(str(a), BY_NAME), pickle.loads(pickle.dumps(a))):
            assert [point(copy) for point in POINTS] == xs.tolist(), a


def test_what_layouts_and_tiles_rely_on_is_proved():
    n, h = Dim("n", 1, 64), Dim("h", 1, 4096)
    tiles = -(-n * h // 128)
    assert ((h + 1) // 2 + 1) // 2 == (h + 3) // 4
    assert (n * h - 1) // h == n - 1 and -(-h // 128) == (h + 127) // 128
    assert sizes.known(tiles * 128 >= n * h) and sizes.known((tiles - 1) * 128 < n * h)
    assert sizes.known((n - 1) * h + h - 1 < n * h) and sizes.known(h // 2 * 2 <= h)
    assert sizes.bounds(h % 8) == (0, 7) and sizes.bounds(h % n) == (0, 63)
    assert sizes.minimum(h, 4096) == h and sizes.maximum(sizes.minimum(h, 9), 1) == sizes.minimum(h, 9)
    assert sizes.divisor(n * h * 64) == 64 and not sizes.possible(sizes.equal(2 * h, 7))


def test_a_dimension_of_one_size_is_a_number_in_arithmetic():
    n, four = Dim("n", 1, 33), Dim("four", 4, 4)
    for function in (sizes.minimum, sizes.maximum, divmod, operator.add, operator.mul):
        for a, b in ((n, four), (four, n), (four, 1), (1, four), (four, four)):
            assert function(a, b) == function(*(4 if x is four else x for x in (a, b)))


def test_a_divisor_may_change_sign():
    a, b = DIMS[2] - 9, 2 * DIMS[1] - 5
    assert all(point(divmod(a, b)) == divmod(point(a), point(b)) for point in POINTS)


def test_a_stack_of_windows_has_one_clamp():
    size, lengths = DIMS[2] + DIMS[0], np.array(VALUES)[:, 2] + np.array(VALUES)[:, 0]
    for window, stride in [(3, 2), (3, 1), (2, 2), (5, 1)]:
        size = sizes.maximum((size - window) // stride, 0) + 1
        lengths = np.maximum((lengths - window) // stride, 0) + 1
        assert [point(size) for point in POINTS] == lengths.tolist() and str(size).count("max") <= 1


def test_sizes_print_readably():
    n, side = Dim("n", 1, 64), Dim("side", 32, 640, multiple_of=32)
    assert str((n, 4 * n + 1, (n + 1) // 2, side // 2, 3 * side, 9 - n)) == (
        "(n, 4*n + 1, (n + 1)//2, side//2, 3*side, 9 - n)"
    )
    assert (str(n), str(n <= 40)) == ("n", "n <= 40")


@pytest.mark.parametrize("use", [int, float, range, math.sqrt, lambda n: n / 2, lambda n: bool(n > 1)])
def test_a_changing_size_is_never_taken_for_a_number(use):
    with pytest.raises(Undecided, match='"n"'):
        use(Dim("n", 1, 64) + 0)
    assert isinstance(Dim("n", 1, 64) * np.int64(2), Size)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sw.Dim("", 1, 2),
        lambda: sw.Dim(3, 1, 2),
        lambda: sw.Dim("n", 5, 2),
        lambda: sw.Dim("n", -1, 2),
        lambda: sw.Dim("n", 1, 2.5),
        lambda: sw.Dim("n", 1, 8, usual=9),
        lambda: sw.Dim("n", 1, 7, multiple_of=8),
        lambda: sw.Dim("n", 1, 7, multiple_of=0),
        *(
            lambda t=t: size_text.parse_size(t, BY_NAME)
            for t in ("z", "a**9", "a//0", "f(a)", "(" * 999, "1.5")
        ),
    ],
)
def test_bad_ranges_and_text_are_refused(make):
    with pytest.raises(sw.Error):
        make()
