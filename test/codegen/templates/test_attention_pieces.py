"""Few queries share their keys among workgroups, whose partial results are merged."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, normal
from stridewise.cli import stages
from stridewise.dialects import interpreter
from stridewise.dialects import module as modules
from stridewise.passes import key_ranges

KEYS = 1700


def tensors(queries=1, dtype="f32"):
    return [
        normal((2, heads, n, 16), dtype, n + heads + seed)
        for seed, (heads, n) in enumerate([(4, queries), (1, KEYS), (1, KEYS)])
    ]


def is_in_pieces(program):
    return program.launches[-2].kernel.startswith("attention") and program.launches[-2].grid[0] > 2


@pytest.mark.parametrize(
    ("queries", "dtype", "options"),
    [(1, "f16", {}), (3, "f32", {"causal": True, "window": (1000, 0), "masked_to_zero": False})],
)
@pytest.mark.parametrize("lengths", [[KEYS, 0], [130, 1100]])
def test_lengths_and_windows(queries, dtype, options, lengths):
    program = check(
        lambda g, q, k, v, n: g.attention(q, k, v, key_lengths=n, **options),
        *tensors(queries, dtype),
        np.int32(lengths)[:, None],
        tolerance=6e-3 if dtype == "f16" else None,
        launches=2,
    )
    assert is_in_pieces(program)


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
def test_a_row_that_is_wholly_masked_means_what_it_did(monkeypatch, fill):
    """NaN, or an even mix of pieces that differ in length."""
    monkeypatch.setattr(key_ranges, "_FEWEST_SCORES", 1)
    mask = np.where(np.arange(KEYS) >= np.array([1300, KEYS])[:, None, None, None], 0, fill).astype(
        np.float32
    )
    program = check(
        lambda g, *operands: g.attention(*operands, score=lambda g, s, x: s + x, masked_to_zero=False),
        *tensors(),
        mask,
        launches=3,
    )
    assert is_in_pieces(program)


def test_partial_results_stay_in_f32():
    q, k, v = tensors(queries=8)
    program = check(lambda g, *qkv: g.attention(*qkv), q * 0, k, v + 3000, precision="f16", tolerance=1e-3)
    assert is_in_pieces(program)


def test_a_cache_of_any_length():
    g = sw.Graph()
    q, k = g.input("q", (1, 2, 1, 16)), g.input("k", (1, 1, sw.Dim("keys", 0, 4096), 16))
    g.output("y", g.attention(q, k, k))
    program = sw.compile(g, target=checks.TARGET)
    assert is_in_pieces(program)
    for keys in (0, 1, 129, 4096):
        arrays = normal((1, 2, 1, 16)), normal((1, 1, keys, 16), seed=1)
        (want,) = checks.interpret(*checks.build(lambda g, q, k: g.attention(q, k, k), *arrays))
        checks.assert_close(program.run(dict(zip("qk", arrays)), device=checks.DEVICE)["y"], want)


def test_the_interpreter_merges_pieces_too():
    arrays = tensors(queries=2)
    g, feeds = checks.build(lambda g, *qkv: g.attention(*qkv, causal=True), *arrays)
    module = stages.module_at("graph", g)
    assert "pieces = " in str(module)
    checks.assert_close(
        *interpreter.interpret(modules.main_graph(module), arrays), *checks.interpret(g, feeds)
    )


def test_fused_ir_with_pieces_and_key_ranges_compiles_again(monkeypatch, tmp_path):
    monkeypatch.setattr(key_ranges, "_FEWEST_SCORES", 1)
    g, feeds = checks.build(
        lambda g, *operands: g.attention(*operands, score=lambda g, s, keep: g.where(keep, s, -np.inf)),
        *tensors(),
        np.arange(KEYS) < 900,
    )
    (path := tmp_path / "fused.mlir").write_text(text := str(stages.module_at("fused", g)))
    assert "pieces = " in text and "ranged_masks = " in text
    program, (got,) = checks.compile_and_run(path, feeds)
    checks.assert_close(got, *checks.interpret(g, feeds))
    assert len(program.launches) == 3


@pytest.mark.parametrize(("keys", "head", "launches"), [(150, 160, 2), (150, 32, 1)])
def test_few_f32_keys_are_divided_only_where_their_steps_are_long(keys, head, launches):
    q, k, v = (normal((1, 1, n, head), seed=seed) for seed, n in enumerate((37, keys, keys)))
    check(lambda g, q, k, v: g.attention(q, k, v, causal=True), q, k, v, launches=launches)
