"""Fused attention: one launch, whatever the lengths, head size and masks."""

from contextlib import nullcontext

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, normal
from helpers.reports import fused_graph
from helpers.schedules import choosing
from stridewise.dialects import module as modules
from stridewise.passes import split_attention

TOLERANCES = {"f32": 2e-5, "f16": 6e-3, "bf16": 5e-2}


def attend(g, q, k, v, score=lambda scores: scores):
    keys = g.transpose(k, (*range(k.ndim - 2), -1, -2))
    return g.softmax(score(q @ keys * q.shape[-1] ** -0.5)) @ v


def tensors(queries, keys, head, dtype="f32", batch=(2,), value_head=None):
    shapes = (queries, head), (keys, head), (keys, value_head or head)
    return [normal((*batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("sizes", [(64, 128, 64), (70, 131, 40), (1, 200, 32), (33, 1, 7), (20, 70, 256)])
def test_lengths_and_head_sizes(sizes, dtype):
    check(attend, *tensors(*sizes, dtype), tolerance=TOLERANCES[dtype], launches=1)


@pytest.mark.parametrize("precision", ["f16", "bf16", "tf32"])
def test_precision(precision):
    check(attend, *tensors(40, 90, 96, value_head=150), precision=precision, tolerance=5e-2, launches=1)


def test_an_additive_mask_and_a_capped_score():
    def masked(g, q, k, v, bias):
        return attend(g, q, k, v, lambda scores: bias + g.tanh(scores / 3) * 3)

    check(masked, *tensors(20, 75, 32), normal((2, 1, 75)) * 5, launches=1)


def test_a_causal_mask_leaves_whole_tiles_without_a_score():
    def causal(g, q, k, v):
        later = g.iota((150, 1)) > g.iota((1, 150), 1)
        return attend(g, q, k, v, lambda scores: g.where(later, -np.inf, scores))

    check(causal, *tensors(150, 150, 32), launches=1)


@pytest.mark.parametrize(("fill", "guarded"), [(-np.inf, False), (-np.inf, True), (-3.4e38, False)])
def test_fully_masked_rows_mean_what_the_graph_says(fill, guarded):
    def masked(g, q, k, v, keep):
        weights = g.softmax(g.where(keep, q @ g.transpose(k, (0, 2, 1)), fill))
        return (g.where(g.isnan(weights), 0, weights) if guarded else weights) @ v

    keep = np.arange(70) < np.arange(9)[:, None] * 8
    check(masked, *tensors(9, 70, 32), keep, launches=1)


@pytest.mark.parametrize("hidden", [0, 10])
def test_a_constant_mask_is_stored_only_as_far_as_it_varies(hidden):
    mask = np.tile(np.where(np.arange(90) < hidden, -np.inf, 0).astype(np.float32), (50, 1))
    program = check(
        lambda g, *qkv: attend(g, *qkv, lambda scores: scores + mask), *tensors(50, 90, 32), launches=1
    )
    assert program._plan.constants.nbytes == (512 if hidden else 0)


def test_a_scale_that_keeps_the_queries_within_f16_stays_on_them():
    q, k, v = tensors(8, 8, 8)
    check(
        lambda g, q, k, v: attend(g, q * 0.125, k, v), q * 1e5, k * 1e-4, v, precision="f16", tolerance=2e-2
    )


@pytest.mark.parametrize("scales", [(1 / 8, 1, 1), (1 / 2, 1 / 4, 1), (1, 1, 1 / 8)])
def test_f16_scores_that_are_compared_do_not_overflow_before_they_are_scaled(scales):
    def leaky(g, q, k, v):
        scores = (q * scales[0]) @ g.transpose(k * scales[1], (0, 2, 1)) * scales[2]
        return g.softmax(g.where(scores > 0, scores, scores / 8)) @ v

    q, v = np.full((1, 3, 64), 64, np.float16), normal((1, 3, 8), "f16")
    program, (got,) = checks.compile_and_run(*checks.build(leaky, q, q, v))
    np.testing.assert_allclose(got[0, 0], v[0].mean(0), atol=2e-3)
    assert len(program.launches) == 1


def test_grouped_heads_and_a_merged_result():
    def grouped(g, q, k, v):
        k, v = (g.reshape(g.broadcast(x[:, None], (2, 3, 30, 32)), (6, 30, 32)) for x in (k, v))
        return g.reshape(g.transpose(attend(g, q, k, v), (1, 0, 2)), (10, 192))

    program = check(grouped, normal((6, 10, 32), seed=9), *tensors(1, 30, 32)[1:], launches=1)
    assert program.launches[0].grid[0] == 2


def test_projections_merge_into_one_matmul():
    def layer(g, x):
        projections = (x @ (normal((64, 64), seed=n) / 8) + normal(64, seed=n) for n in range(3))
        q, k, v = (g.transpose(g.reshape(p, (2, 20, 2, 32)), (0, 2, 1, 3)) for p in projections)
        return attend(g, q * 0.5, k * 2, v)

    check(layer, normal((2, 20, 64)), launches=2)


def test_weights_that_are_also_returned_are_stored():
    def with_weights(g, q, k, v):
        weights = g.softmax(q @ g.transpose(k, (0, 2, 1)))
        return weights @ v, weights

    check(with_weights, *tensors(9, 12, 32), launches=3)


def test_memory_grows_linearly_with_length():
    def stored_bytes(length):
        g = sw.Graph()
        x = g.input("x", (2, length, 64), "f16")
        for _ in range(2):
            later = g.iota((length, 1)) < g.iota((1, length), 1)
            x = attend(g, x, x, x, lambda scores, later=later: g.where(later, -np.inf, scores))
        g.output("y", x)
        plan = sw.compile(g, target=checks.TARGET)._plan
        return plan.arena_bytes + plan.constants.nbytes

    assert stored_bytes(8192) <= 4 * stored_bytes(2048)


def one_key_above_the_rest(keys, lead, head=8, dtype=np.float16):
    """The first key scores `lead` and the others 0. Its value is 0 and theirs are 1."""
    q, k = np.zeros((1, 2, head), dtype), np.zeros((1, keys, head), dtype)
    q[..., 0], k[0, 0, 0] = 1, lead
    v = np.ones((1, keys, 8), dtype)
    v[0, 0] = 0
    return q, k, v


def unscaled(g, q, k, v):
    return g.softmax(q @ g.transpose(k, (0, 2, 1))) @ v


@pytest.mark.parametrize("lead", [10, 17])
@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, None), (np.float32, "f16")])
def test_weights_below_the_normal_f16_numbers_count(dtype, precision, lead):
    """gfx90a's matrix cores flush subnormal operands."""
    g, feeds = checks.build(unscaled, *one_key_above_the_rest(4096, lead, dtype=dtype))
    target = "gfx90a" if checks.DEVICE.startswith("sim") else checks.TARGET
    _, (got,) = checks.compile_and_run(g, feeds, precision=precision, target=target)
    np.testing.assert_allclose(got, 4095 / (4095 + np.exp(lead)), rtol=2e-3)


@pytest.mark.parametrize("lead", [10, 17])
@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, None), (np.float32, "f16")])
def test_small_weights_count_where_attention_is_not_fused(dtype, precision, lead):
    g, feeds = checks.build(unscaled, *one_key_above_the_rest(4096, lead, head=264, dtype=dtype))
    target = "gfx90a" if checks.DEVICE.startswith("sim") else checks.TARGET
    program, (got,) = checks.compile_and_run(g, feeds, precision=precision, target=target)
    np.testing.assert_allclose(got, 4095 / (4095 + np.exp(lead)), rtol=2e-3)
    assert len(program.launches) == 3


@pytest.mark.parametrize("softmax_in", ["f16", "f32"])
@pytest.mark.parametrize("head", [64, 512])
def test_f16_scores_do_not_overflow_between_kernels(head, softmax_in):
    def with_weights(g, q, k, v, mask):
        scores = q @ g.transpose(k, (0, 2, 1)) / 64 + mask
        weights = g.cast(g.softmax(g.cast(scores, softmax_in)), "f16")
        return weights @ v, weights

    q, k = np.full((1, 2, head), 64, np.float16), np.full((1, 3, head), 64, np.float16)
    k[0, 0, 0] += 1
    v, mask = normal((1, 3, 8), "f16"), np.float16([0, 0, -np.inf])
    program, (mixed, weights) = checks.compile_and_run(*checks.build(with_weights, q, k, v, mask))
    want = np.broadcast_to(np.array([np.e, 1, 0]) / (np.e + 1), (1, 2, 3))
    np.testing.assert_allclose(weights, want, atol=1e-3)
    np.testing.assert_allclose(mixed, want @ v, atol=2e-3)
    assert len(program.launches) == 3


def test_f16_scores_beside_a_sink_do_not_overflow():
    def with_sink(g, q, v, sink):
        scores = g.concat([q @ g.transpose(q, (0, 2, 1)) / 64, sink], -1)
        return g.softmax(scores)[..., :-1] @ v

    q, v = np.full((1, 3, 64), 64, np.float16), normal((1, 3, 8), "f16")
    _, (got,) = checks.compile_and_run(*checks.build(with_sink, q, v, np.full((1, 3, 1), 4096, np.float16)))
    np.testing.assert_allclose(got[0, 0], v[0].sum(0) / 4, atol=2e-3)


@pytest.mark.parametrize("head", [40, 128])
def test_the_schedules_for_many_queries(head):
    """Several strips of queries for a wave, more waves, and warpgroups that take turns."""
    arrays = tensors(140, 1030, head, "f16", batch=(1,))
    with choosing(lambda ranked: ranked[0]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(split_attention, "_MOST_PIECES", 1)
        check(lambda g, *qkv: g.attention(*qkv, causal=True), *arrays, tolerance=6e-3, launches=1)


def test_rotated_queries_are_loaded_without_their_scale():
    def layer(g, x):
        q, k = (x @ (normal((16, 16), seed=n) / 4) for n in range(2))
        q = q * normal((9, 16), seed=2) + q[..., ::-1] * normal((9, 16), seed=3)
        return g.softmax((q * 0.25) @ g.transpose(k, (0, 2, 1))) @ x

    with fused_graph(checks.build(layer, normal((2, 9, 16)))[0]) as graph:
        kernels = modules.kernels(graph).items()
        (attention,) = (kernel for name, kernel in kernels if name.startswith("attention"))
        assert "multiply" not in str(attention)


def test_keys_that_the_exporter_copies_are_loaded_without_their_scale():
    def layer(g, x):
        projections = (g.reshape(x @ normal((16, 16), seed=n), (2, 9, 2, 8)) for n in range(3))
        q, k, v = (g.transpose(each, (0, 2, 1, 3)) for each in projections)
        k = g.reshape(g.transpose(g.reshape(k, (4, 9, 8)), (0, 2, 1)), (2, 2, 8, 9))
        return g.softmax((q * 0.5) @ (k * 0.5)) @ v

    with fused_graph(checks.build(layer, normal((2, 9, 16)))[0]) as graph:
        kernels = modules.kernels(graph).items()
        (attention,) = (kernel for name, kernel in kernels if name.startswith("attention"))
        assert "multiply" not in str(attention)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("fills", [False, True])
@pytest.mark.parametrize(
    ("keys", "head"), [(100, 64), (256, 40), (390, 56), (520, 32), (520, 80), (400, 128)]
)
def test_the_schedules_with_longer_steps(keys, head, fills, is_causal):
    """On sm_90 they serve an idle chip, a single round of workgroups, and rows that straddle sectors."""
    arrays = tensors(130, keys, head, "f16", batch=(1,))
    with (
        pytest.MonkeyPatch.context() as patch,
        choosing(lambda ranked: ranked[0]) if fills else nullcontext(),
    ):
        patch.setattr(split_attention, "_MOST_PIECES", 1)
        check(lambda g, *qkv: g.attention(*qkv, causal=is_causal), *arrays, tolerance=6e-3, launches=1)
