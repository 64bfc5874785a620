"""Every elementwise kind and cast, on ordinary and special values."""

import numpy as np
import pytest

from helpers.checks import build, check, compile_and_run, interpret, normal
from stridewise.dialects.building.checks import only_if
from stridewise.dialects.elementwise import KINDS, admits
from stridewise.support import dtypes

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.0,
    2.5,
    -3.0,
    88.0,
    -87.0,
    3e38,
    -3e38,
    np.inf,
    -np.inf,
    np.nan,
]
# In units of f32's rounding error. exp's grows with its argument, and sinh and cosh are built on it.
ALLOWED_ERROR = {"exp": 128, "expm1": 128, "sigmoid": 128, "sinh": 128, "cosh": 128}


def float_samples(seed):
    random = np.random.default_rng(seed)
    spread = random.standard_normal(2000) * 10.0 ** random.uniform(-12, 12, 2000)
    return np.concatenate([random.uniform(-1, 1, 1000), random.uniform(-20, 20, 1000), spread]).astype(
        np.float32
    )


def operands_for(arity, ordinary, special):
    grids = np.meshgrid(*[special] * arity)
    return [np.concatenate([ordinary(seed), grid.ravel()]) for seed, grid in enumerate(grids)]


@pytest.mark.parametrize("kind", [name for name, row in KINDS.items() if admits(row.accepts, dtypes.F32)])
def test_f32_kinds_are_accurate_element_by_element(kind):
    operands = operands_for(KINDS[kind].arity, float_samples, np.float32(SPECIAL))
    g, feeds = build(lambda g, *xs: g.elementwise(kind, *xs), *operands)
    (got,), (want,) = compile_and_run(g, feeds)[1], interpret(g, feeds)
    np.testing.assert_allclose(got, want, rtol=ALLOWED_ERROR.get(kind, 8) * 2.0**-24, atol=2e-38, strict=True)


@pytest.mark.parametrize("name", ["i8", "u8", "i16", "i32", "u32", "i64", "u64"])
def test_integer_kinds_are_exact(name):
    dtype = dtypes.as_dtype(name)
    info = np.iinfo(dtype)
    special = np.array(
        [n for n in (0, 1, 2, 3, 7, 64, -1, -2, -7) if n >= info.min] + [info.min, info.max], dtype
    )
    operands = operands_for(
        2, lambda seed: np.random.default_rng(seed).integers(info.min, info.max, 100, dtype), special
    )
    kinds = {kind: row for kind, row in KINDS.items() if admits(row.accepts, dtype)}

    def every_kind(g, *xs):
        # A branch that is not taken may divide by zero, so the ops themselves must be safe.
        with only_if(g, False):
            return [g.elementwise(kind, *xs[: row.arity]) for kind, row in kinds.items()]

    check(every_kind, *operands)


def test_boolean_kinds():
    kinds = {kind: row for kind, row in KINDS.items() if admits(row.accepts, dtypes.BOOL)}
    x, y = np.array([[0, 0, 1, 1] * 4, [0, 1, 0, 1] * 4], bool)
    check(lambda g, *xs: [g.elementwise(kind, *xs[: row.arity]) for kind, row in kinds.items()], x, y)


# test_narrow_types.py has the others.
ORDINARY_TYPES = [name for name, dtype in dtypes.BY_NAME.items() if not dtypes.is_narrow(dtype)]


@pytest.mark.parametrize("name", ORDINARY_TYPES)
def test_casts_to_every_type(name):
    x = np.array([0, 1, 2.5, 0.4, 3.7, 100.9, 127, 64.001] * 2).astype(dtypes.as_dtype(name))
    check(lambda g, x: [g.cast(x, other) for other in ORDINARY_TYPES], x, tolerance=0)


def test_casts_of_negative_and_special_values():
    check(
        lambda g, x: [g.cast(x, t) for t in ("i8", "i32", "i64", "bool")],
        np.float32([-0.9, -1.5, -100.7, -0.0]),
    )
    check(
        lambda g, x: [g.cast(x, t) for t in ("f16", "bf16", "f64", "bool")], np.float32(SPECIAL), tolerance=0
    )
    check(
        lambda g, x: [g.cast(x, t) for t in ("u8", "i32", "f32", "bool")], np.int64([-1, 2**40 + 5, -(2**62)])
    )


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_a_cast_inside_a_kernel_still_rounds(name):
    check(lambda g, x: x - g.cast(g.cast(x, name), "f32"), normal(64), tolerance=0, launches=1)


@pytest.mark.parametrize("name", ["f16", "bf16", "f64"])
def test_arithmetic_in_other_floats(name):
    x, y = normal((3, 40), name), normal(40, name, seed=1)
    check(lambda g, x, y: [x * y, x / y, g.exp(x), g.tanh(x), g.log(abs(x)), g.maximum(x, y), x < y], x, y)


@pytest.mark.parametrize("kind", ["erf", "sin", "cos", "tan", "arcsin", "arccos", "arctan"])
def test_f64_functions_are_accurate_everywhere(kind):
    any_size = np.random.default_rng(0).integers(0, 1 << 64, 3001, np.uint64).view(np.float64)
    quarter_turns = np.arange(-200, 200) * (np.pi / 2)
    x = np.concatenate([any_size, quarter_turns, normal(3000, "f64") * 2, np.float64([*SPECIAL, 5e-324])])
    g, feeds = build(lambda g, x: g.elementwise(kind, x), x)
    _, (got,) = compile_and_run(g, feeds)
    np.testing.assert_allclose(got, interpret(g, feeds)[0], rtol=16 * 2.0**-53, atol=0)


def test_int64_stays_exact():
    check(lambda g, x: (x * 3 + (2**60 + 1)) % (2**61 - 1), np.int64([2**53 + 1, -(2**55) - 3, 7]))


def test_folding_and_kernels_saturate_casts_alike():
    x = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 1e30, -1.5])
    check(lambda g, x: [g.cast(x, name) for name in ("i32", "u32", "i64", "u64")], x)


def test_a_comparison_agrees_with_the_stored_value():
    check(lambda g, x: [x * x, g.isinf(x * x)], np.float16([300, 2]), launches=1)


def test_dividing_by_a_constant_rounds_as_division_does():
    x = np.concatenate([np.arange(-3000, 3000, dtype=np.float32), float_samples(0), np.float32(SPECIAL)])
    check(lambda g, x: [x / divisor for divisor in (3, 7, 255, 0.1, 32**0.5, -49, 0.0)], x, tolerance=0)


@pytest.mark.parametrize("kind", ["erf", "tanh"])
def test_one_plus_a_function_is_as_accurate_as_the_sum(kind):
    x = np.concatenate([float_samples(0), np.linspace(-6, 6, 4000, dtype=np.float32), np.float32(SPECIAL)])
    (got,) = compile_and_run(*build(lambda g, x: 1 + g.elementwise(kind, x), x))[1]
    np.testing.assert_allclose(got, 1 + KINDS[kind].numpy(x.astype(np.float64)), rtol=0, atol=4 * 2.0**-24)
    # A GELU multiplies it by x, however large.
    assert not got[x < -50].any()


def assert_identical(function, *arrays):
    """To the interpreter, down to the signs of zeros."""
    g, feeds = build(function, *arrays)
    for got, want in zip(compile_and_run(g, feeds)[1], interpret(g, feeds), strict=True):
        np.testing.assert_array_equal(got.astype(float), want.astype(float))
        assert ((np.signbit(got) == np.signbit(want)) | np.isnan(want)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact_whatever_the_quotient(dtype):
    def any_size(seed):
        return np.frombuffer(np.random.default_rng(seed).bytes(4096), dtype)

    info = np.finfo(dtype)
    special = np.array([*SPECIAL, info.max, info.tiny, 3 * info.smallest_subnormal], dtype)
    assert_identical(lambda g, x, y: [g.fmod(x, y), x % y], *operands_for(2, any_size, special))


def test_zeros_and_infinities_keep_their_meaning():
    x = np.float32([0.0, -0.0, -np.inf, np.inf])
    assert_identical(lambda g, x: [g.sign(x), g.sin(x), g.tan(x), x**0.5], x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_powers_and_logarithms_come_out_whole(dtype):
    bases, exponents = np.array(
        [(base, n) for base in range(2, 60) for n in range(54) if base**n < 2 ** np.finfo(dtype).nmant]
    ).T
    powers = (bases**exponents).astype(dtype)

    def function(g, x, n, y):
        return x**n, g.log2(y), g.log10(y)

    got = compile_and_run(*build(function, bases.astype(dtype), exponents.astype(dtype), powers))[1]
    np.testing.assert_array_equal(got[0], powers)
    for logarithms, base in zip(got[1:], (2, 10)):
        np.testing.assert_array_equal(logarithms[bases == base], exponents[bases == base])


def test_f64_powers_and_exponentials_are_accurate_up_to_their_limits():
    random = np.random.default_rng(0)
    logarithm = random.uniform(-700, 700, 2000)
    x = np.exp(random.standard_normal(2000) * 10.0 ** random.uniform(-6, 2, 2000))
    g, feeds = build(lambda g, x, y, t: [x**y, g.exp(t), g.log2(x)], x, logarithm / np.log(x), logarithm)
    for got, want in zip(compile_and_run(g, feeds)[1], interpret(g, feeds)):
        np.testing.assert_allclose(got, want, rtol=4 * 2.0**-53)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_step_before_a_jump_is_rounded(name):
    def jumps(g, x, tenth, half):
        def steps():
            return x * tenth + half

        direct = [g.cast(x * tenth, "i64"), g.floor(x * tenth), g.ceil(x * tenth), g.sign(x * tenth - 3)]
        return [*direct, g.rint(steps()), steps() % 1, steps() > 3.5, g.floor(g.cast(x * tenth, "f32"))]

    dtype = dtypes.as_dtype(name)
    assert_identical(jumps, *(np.array(x).astype(dtype) for x in (np.arange(1000), 0.1, 0.5)))


def test_folding_and_kernels_reach_16_bits_through_f32_alike():
    x = np.float64([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 2**25 + 2**17 + 1])
    assert_identical(lambda g, x: [g.cast(x, "f16"), g.cast(x, "bf16"), g.cast(g.cast(x, "i32"), "bf16")], x)


def test_wide_integers_beside_a_16_bit_float_become_f32():
    (got,) = compile_and_run(*build(lambda g, n, x: n * x, np.int32([70001]), np.float16([0.5])))[1]
    np.testing.assert_array_equal(got, np.float32([35000.5]), strict=True)
