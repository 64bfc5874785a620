"""Tiles of keys that a mask hides are skipped, and that changes no result."""

import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, normal
from stridewise.passes import key_ranges, score_bounds

HEADS, LENGTH = 4, 200
POSITIONS = np.arange(LENGTH)
BEHIND = POSITIONS[:, None] - POSITIONS
LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def small_masks_are_scanned(monkeypatch):
    monkeypatch.setattr(key_ranges, "_FEWEST_KEYS", 1)
    monkeypatch.setattr(key_ranges, "_FEWEST_SCORES", 1)


def tensors(dtype="f32", batch=(1, HEADS)):
    return [normal((*batch, LENGTH, 16), dtype, seed) for seed in range(3)]


def attend(g, q, k, v, score):
    return g.softmax(score(q @ g.transpose(k, (0, 1, 3, 2)) * 0.25)) @ v


def by_iotas(g):
    return g.iota((LENGTH,)) <= g.iota((LENGTH, 1))


CAUSAL = {
    "attribute": lambda g, q, k, v, keep: g.attention(q, k, v, causal=True),
    "iotas": lambda g, q, k, v, keep: attend(g, q, k, v, lambda s: g.where(by_iotas(g), s, -np.inf)),
    "iotas in the score function": lambda g, q, k, v, keep: g.attention(
        q, k, v, g.iota((LENGTH,)), g.iota((LENGTH, 1)), score=lambda g, s, j, i: g.where(j > i, -np.inf, s)
    ),
    "added triangle": lambda g, q, k, v, keep: attend(
        g, q, k, v, lambda s: s + np.where(BEHIND >= 0, 0, -np.inf).astype(np.float32)
    ),
    "lowest, from an input": lambda g, q, k, v, keep: attend(
        g, q, k, v, lambda s: g.where(keep, 0.0, float(LOWEST)) + s
    ),
    "filled and then scaled": lambda g, q, k, v, keep: attend(
        g, q, k, v, lambda s: g.where(~keep, -np.inf, s * 2) / 2
    ),
}


@pytest.mark.parametrize("spelling", CAUSAL)
def test_hidden_tiles_are_not_read(spelling):
    """If they were, their NaNs would reach the first queries."""
    q, k, v = tensors()
    g, feeds = checks.build(CAUSAL[spelling], q, k, v, BEHIND >= 0)
    (want,) = checks.interpret(g, feeds)
    k[..., 128:, :] = v[..., 128:, :] = np.nan
    _, (got,) = checks.compile_and_run(g, feeds)
    checks.assert_close(got[..., :128, :], want[..., :128, :])
    assert np.isnan(got[..., 128:, :]).all()


@pytest.mark.parametrize("by", ["window", "mask", "lengths"])
def test_tiles_before_a_window_and_after_the_length_are_not_read(by):
    def masked(g, q, k, v, keep, lengths):
        if by == "mask":
            return g.attention(q, k, v, keep, score=lambda g, s, keep: g.where(keep, s, -np.inf))
        options = {"window": (20, 3), "first_position": 90} if by == "window" else {"key_lengths": lengths}
        return g.attention(q, k, v, **options)

    q, k, v = tensors()
    keep = (POSITIONS >= 70) & (POSITIONS < 125)
    g, feeds = checks.build(masked, q[..., :30, :], k, v, keep, np.int32([100]))
    (want,) = checks.interpret(g, feeds)
    v[..., 128:, :] = v[..., : 0 if by == "lengths" else 64, :] = np.inf
    checks.assert_close(checks.compile_and_run(g, feeds)[1][0], want)


def random_mask(rng):
    """Bands, padding on either side, holes, and rows that see nothing."""
    keep = (-rng.choice([0, 5, LENGTH]) <= BEHIND) & (rng.choice([1, 70, LENGTH]) > BEHIND)
    keep = keep & (rng.choice([0, 0, 3, 130]) <= POSITIONS) & (rng.choice([0, 64, 150, LENGTH]) > POSITIONS)
    holes = np.random.default_rng(rng.randrange(99)).random(keep.shape) < rng.choice([0, 0, 0.002, 0.5])
    return keep & ~holes


@pytest.mark.parametrize(
    ("dtype", "fill", "causal"),
    [
        ("f32", LOWEST, False),
        ("f32", LOWEST, True),
        ("f32", -np.inf, False),
        ("f16", -65504, True),
        ("f32", -3, True),
    ],
)
def test_one_program_serves_any_mask(dtype, fill, causal):
    def masked(g, q, k, v, mask):
        return g.attention(q, k, v, mask, score=lambda g, s, x: s + g.cast(x, "f32"), causal=causal)

    rng, (q, k, v) = random.Random(0), tensors(dtype)
    g, feeds = checks.build(masked, q, k[:, :2], v[:, :2], np.zeros(BEHIND.shape, q.dtype))
    program = sw.compile(g, target=checks.TARGET)
    assert len(program.launches) == 2
    for _ in range(5):
        feeds["x3"] = np.where(random_mask(rng), 0, fill).astype(q.dtype)
        (got,) = program.run(feeds, device=checks.DEVICE).values()
        checks.assert_close(got, *checks.interpret(g, feeds), 1e-2 if dtype == "f16" else None)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_moderate_mask_does_not_hide_a_key_that_outscores_it(fill):
    q, k, v = tensors()
    q[..., 0], k[..., 0], k[..., -1, 0] = 1, 0, -8 * fill
    mask = np.where(BEHIND >= 0, 0, fill).astype(np.float32)
    g, feeds = checks.build(lambda g, q, k, v, mask: attend(g, q, k, v, lambda s: s + mask), q, k, v, mask)
    _, (got,) = checks.compile_and_run(g, feeds)
    checks.assert_close(got, np.broadcast_to(v[..., -1:, :], v.shape))


LEAST_F16 = {
    "added": lambda g, s, keep: s + g.where(keep, g.constant(0, "f16"), -65504),
    "added in f32": lambda g, s, keep: (
        g.cast(s, "f32") + g.cast(g.where(keep, g.constant(0, "f16"), -65504), "f32")
    ),
    "filled": lambda g, s, keep: g.where(keep, s, -65504),
}


def masked_in_f16(spelling, q, k, v):
    def masked(g, q, k, v, keep):
        scores = q @ g.transpose(k, (0, 1, 3, 2))
        return g.cast(g.softmax(LEAST_F16[spelling](g, scores, keep)), "f16") @ v

    return checks.build(masked, q, k, v, BEHIND >= 0)


@pytest.mark.parametrize("share", [0, np.inf], ids=["unbounded", "bounded"])
@pytest.mark.parametrize("spelling", LEAST_F16)
def test_the_least_f16_does_not_hide_a_key_that_outscores_it(spelling, share, monkeypatch):
    monkeypatch.setattr(score_bounds, "_MOST_SHARE_OF_THE_TIME", share)
    q, k, v = tensors("f16")
    q[:, 1], k[:, 1] = 0, 0
    # A mask that takes the score's place gives the hidden keys an even mix.
    is_filled = spelling == "filled"
    q[:, 1, :, 0], k[:, 1, :, 0], k[:, 1, -1, 0] = 32, -2047 if is_filled else -1500, 1500
    g, feeds = masked_in_f16(spelling, q, k, v)
    _, (got,) = checks.compile_and_run(g, feeds)
    want = v[:, 1].mean(1, dtype=np.float32) if is_filled else v[:, 1, -1]
    checks.assert_close(got[:, 1, :-1], np.broadcast_to(want, (1, LENGTH - 1, 16)).astype(np.float16), 1e-2)


@pytest.mark.parametrize("spelling", LEAST_F16)
def test_the_least_f16_hides_tiles_from_scores_that_lie_close(spelling, monkeypatch):
    monkeypatch.setattr(score_bounds, "_MOST_SHARE_OF_THE_TIME", np.inf)
    q, k, v = tensors("f16")
    g, feeds = masked_in_f16(spelling, q, k, v)
    (want,) = checks.interpret(g, feeds)
    v[..., 128:, :] = np.nan
    _, (got,) = checks.compile_and_run(g, feeds)
    checks.assert_close(got[..., :128, :], want[..., :128, :], 1e-2)


def test_a_finite_mask_does_not_hide_where_a_bias_sinks_the_other_keys():
    def masked(g, q, k, v, bias):
        return attend(g, q, k, v, lambda s: g.where(by_iotas(g), s + bias, float(LOWEST)))

    check(masked, *tensors(), np.full((HEADS, LENGTH, LENGTH), LOWEST))


def test_a_finite_mask_does_not_hide_where_a_mask_as_large_as_the_scores_hides_the_other_keys():
    def score(g, s, of_query, of_key):
        for keep in (g.equal(of_query, of_key), of_query > 0, of_key > 0):
            s = g.where(keep, s, float(LOWEST))
        return s

    segments = np.full((LENGTH, 1), 2), (POSITIONS < 20).astype(np.int64)
    check(lambda g, *inputs: g.attention(*inputs, score=score), *tensors(batch=(1, 1)), *segments)


def test_a_later_choice_undoes_a_mask():
    def masked(g, q, k, v, keep):
        return attend(g, q, k, v, lambda s: g.where(keep, g.where(by_iotas(g), s, -np.inf), 1))

    check(masked, *tensors(), POSITIONS < 190)


def test_layers_share_one_scan_and_a_constant_needs_none():
    def layers(g, x, keep=BEHIND >= 0):
        for _ in range(2):
            x = attend(g, x, x, x, lambda s: g.where(keep, s, -np.inf))
        return x

    check(layers, tensors()[0], BEHIND >= 0, launches=3)
    check(layers, tensors()[0], launches=2)


def test_changing_sizes():
    g, (queries, keys) = sw.Graph(), (sw.Dim(name, 0, 300) for name in ("queries", "keys"))
    q, k, keep = (
        g.input("q", (1, 4, queries, 8)),
        g.input("k", (1, 4, keys, 8)),
        g.input("keep", (keys,), "bool"),
    )
    mask = g.where(keep & (g.iota((keys,)) <= g.iota((queries, 1)) + (keys - queries)), 0.0, float(LOWEST))
    g.output("y", g.attention(q, k, k, mask, score=lambda g, s, x: s + x))
    program = sw.compile(g, target=checks.TARGET)
    for m, n in [(0, 5), (3, 0), (1, 1), (1, 257), (150, 192), (130, 70)]:
        feeds = {"q": normal((1, 4, m, 8)), "k": normal((1, 4, n, 8), seed=1), "keep": np.arange(n) >= n // 3}
        scores = feeds["q"] @ feeds["k"].swapaxes(2, 3) / np.float32(np.sqrt(8))
        scores = np.where(feeds["keep"] & (np.arange(n) <= np.arange(m)[:, None] + n - m), scores, LOWEST)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        want = weights / weights.sum(-1, keepdims=True) @ feeds["k"]
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y"], want)


@pytest.mark.parametrize("step", [0.05, 3, 1e6])
def test_scores_that_keep_growing(step):
    """The softmax rescales a row only now and then, and treats large scores apart."""
    q, k, v = tensors(batch=(1, 1))
    q[..., 0], k[..., 0] = 4, POSITIONS * step
    check(lambda g, *qkv: g.attention(*qkv), q, k, v, tolerance=2e-4)
