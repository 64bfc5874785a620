"""Extreme values, and the roundings that decide a result, against eager PyTorch."""

import math

import pytest

from helpers.torch_checks import TOLERANCES, check, compiled, normal, torch, watching

F = torch.nn.functional


@pytest.mark.parametrize("masking", [{}, {"attn_mask": torch.ones(2, 3, dtype=torch.bool)}])
def test_f16_attention_with_a_head_too_large_to_fuse(masking):
    q, k = (torch.full((1, 1, length, 512), 12, dtype=torch.half) for length in (2, 3))
    v = normal(1, 1, 3, 512, dtype=torch.half)
    check(lambda *qkv: F.scaled_dot_product_attention(*qkv, **masking), q, k, v)


@pytest.mark.parametrize("shape", [(1, 1, 3, 8), (1, 1, 3, 264), (1, 3, 8)])
def test_nan_scores_stay_nan_beside_a_fully_masked_row(shape):
    q, k, v = (normal(*shape, seed=seed) for seed in range(3))
    q[..., 1, 0] = math.nan
    mask = torch.tensor([[False] * 3, [True] * 3, [True, False, True]])
    check(F.scaled_dot_product_attention, q, k, v, mask)


def assert_identical(function, *arguments):
    """To eager's results, down to the signs of zeros."""
    with watching():
        results = compiled(function)(*arguments)
    for got, want in zip(results, function(*arguments), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert ((got.signbit() == want.signbit()) | want.isnan()).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_arithmetic_rounds_as_eager_does_before_a_jump(dtype):
    def jumps(x, tenth):
        quotients = x.div(tenth, rounding_mode="trunc"), (x * tenth).div(0.1, rounding_mode="trunc")
        return (x * tenth).long(), (x * 0.1 + 0.5).floor(), x % 0.1, x.fmod(0.1), *quotients

    assert_identical(jumps, torch.arange(1000).to(dtype), torch.full((1000,), 0.1, dtype=dtype))


def test_a_sort_in_a_later_kernel_sees_the_keys_that_eager_has():
    def ordered(x, tenth):
        keys = x * tenth - x * 0.125
        return keys, keys.argsort(stable=True)

    assert_identical(ordered, normal(500, dtype=torch.half), torch.full((500,), 0.1, dtype=torch.half))


def test_signed_zeros_and_infinities():
    x = torch.tensor([0.0, -0.0, 4, -4, -1, math.inf, -math.inf])
    assert_identical(lambda x: (x % 2, x % -2, x // 8, x // -8, x**0.5, x**-0.5), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(dtype):
    twos, tens = (
        torch.tensor([base**n for n in range(count)], dtype=dtype) for base, count in ((2, 60), (10, 10))
    )
    assert_identical(lambda twos, tens: (twos.log2(), tens.log10()), twos, tens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_spread_is_finite_where_only_the_squares_are_not(dtype):
    x = (normal(4, 64) * torch.tensor([[1e19], [1e30], [1e-30], [1]])).to(dtype)
    with watching():
        got = compiled(lambda x: (x.var(1), *torch.std_mean(x, 1, correction=0)))(x)
    want = x.double().var(1), *torch.std_mean(x.double(), 1, correction=0)
    torch.testing.assert_close(got, [each.to(dtype) for each in want], rtol=TOLERANCES[dtype], atol=0)


def test_a_layernorm_written_with_var_is_still_one():
    def function(x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()

    (program,) = check(function, normal(4, 64))
    assert [launch.kernel.split("_")[0] for launch in program.launches] == ["layernorm"]
