"""With dynamic shapes, one program serves all the sizes that one of Dynamo's graphs does."""

import logging
import math

import pytest

from helpers.torch_checks import assert_close, check_each, compiled, normal, torch, watching

F = torch.nn.functional
SIZES = (5, 7), (9, 6), (2, 37)
MATRICES = [(normal(*shape),) for shape in SIZES]
INDEXED = [(x, (x.abs() * 7).long() % min(x.shape)) for (x,) in MATRICES]
IMAGES = [(normal(2, 4, rows + 4, columns + 4),) for rows, columns in SIZES]
CHANNELS_LAST = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in IMAGES]
torch.manual_seed(0)
CONV, UP = torch.nn.Conv2d(4, 4, 3, 2, 1), torch.nn.ConvTranspose2d(4, 2, 3, 2, 1)

CASES = {
    "numbers": (
        lambda x: (x / len(x), x / math.sqrt(x.shape[1]), x > len(x) / 7, len(x) * 2, len(x) / x.shape[1]),
        MATRICES,
    ),
    "views": (lambda x: ((x + 1).view(-1)[len(x) :], x[:, 1::2] * 2, x[-1].exp().expand(3, -1)), MATRICES),
    "rounded sizes": (lambda x: (x[:, : int(x.shape[1] * 0.7)] * 2, torch.arange(0, len(x), 0.7)), MATRICES),
    "rows": (lambda x: (x.std(1), x.argmax(0), x @ x.T), MATRICES),
    "movement": (lambda x: (torch.cat([x, -x]), x.roll(1, 1).tril(), F.pad(x, (2, -1))), MATRICES),
    "writes": (lambda x: (x[:, 1::2].mul_(2), x.select_scatter(x[0], 0, -1)), MATRICES),
    "indices": (lambda x, n: (x[n, -n], x.gather(1, n)), INDEXED),
    "windows": (lambda x: (UP(CONV(x)), F.max_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, 3)), IMAGES),
    "channels last": (lambda x: F.group_norm(CONV(x), 2), CHANNELS_LAST),
    "resizing": (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), IMAGES),
    "integers": (lambda x, n: x[:n] * n + x[n], [(normal(9, 3), n) for n in (3, 8, 2)]),
    "strided inputs": (torch.exp, [(normal(a + 1, b + 3)[1:, :b],) for a, b in SIZES]),
}


@pytest.mark.parametrize("name", CASES)
def test_compiles_once(name):
    assert len(check_each(*CASES[name], dynamic=True)) == 1


def test_dynamo_makes_a_size_dynamic_when_it_first_changes():
    programs = check_each(lambda x: x.softmax(1), [(normal(rows, 4),) for rows in (3, 5, 8, 70, 3)])
    assert [len(program.dims) for program in programs] == [0, 1]


def test_a_marked_axis_keeps_its_range_and_dynamo_gets_no_more_guards():
    first = normal(6, 4)
    torch._dynamo.mark_dynamic(first, 0, min=3, max=90)
    ours = compiled(lambda x: F.layer_norm(x, (4,)).T.reshape(-1))
    with watching() as programs:
        ours(first)
        with torch.compiler.set_stance("fail_on_recompile"):
            for x in (normal(3, 4), normal(90, 4)):
                assert_close(ours(x), F.layer_norm(x, (4,)).T.reshape(-1))
    ((dim,),) = (program.dims.values() for program in programs)
    assert (dim.least, dim.greatest, dim.usual) == (3, 90, 6)


def test_an_unbacked_axis_may_have_one_element_or_none():
    ours, inputs = compiled(lambda x: (x + 1, x.sum(0))), [normal(rows, 4) for rows in (5, 1, 0, 9)]
    torch._dynamo.decorators.mark_unbacked(inputs[0], 0)
    with watching() as programs:
        for x in inputs:
            assert_close(ours(x), (x + 1, x.sum(0)))
    assert len(programs) == 1


def test_pytorch_does_not_run_the_graph_again_for_new_sizes():
    ours = compiled(torch.erf, dynamic=True)
    ours(normal(3, 4))
    with torch.profiler.profile() as profile:
        ours(normal(5, 6))
    names = {event.name for event in profile.events()}
    assert "aten::empty_strided" in names and "aten::erf" not in names


def test_programs_on_both_sides_of_a_fallback_are_ranged():
    def function(x):
        return (torch.lgamma(x.abs() + 1).T * len(x)).cumsum(0)

    assert len(check_each(function, MATRICES, ["aten.lgamma"], dynamic=True)) == 2


def test_only_the_size_that_an_operator_needs_is_compiled_in(caplog, monkeypatch):
    monkeypatch.setattr("stridewise.pytorch.segments.MOST_SPECIALIZATIONS", 2)
    calls = [(normal(2, 3, length, width),) for length, width in ((5, 8), (9, 8), (6, 16), (7, 16), (7, 24))]
    with caplog.at_level(logging.INFO, "stridewise"):
        programs = check_each(
            lambda q: F.scaled_dot_product_attention(q, q, q), calls, ["2 sets of sizes"], dynamic=True
        )
    assert len(programs) == 2 and all(program.dims for program in programs)
    assert "compiled for each size of" in caplog.text and "aten._scaled_dot_product" in caplog.text


def test_sizes_that_a_program_refuses_get_their_own(caplog):
    """The decomposition needs windows that do not overlap, and then knows their size."""
    calls = [(normal(2, 3, side, 4),) for side in (6, 10, 6)]
    with caplog.at_level(logging.INFO, "stridewise"):
        programs = check_each(lambda x: F.adaptive_max_pool2d(x, 2), calls, dynamic=True)
    assert len(programs) == 2 and "aten.adaptive_max_pool2d" in caplog.text


def test_a_cache_grows():
    def step(q, cache):
        cache = torch.cat([cache, q], 2)
        return F.scaled_dot_product_attention(q, cache, cache), cache

    calls = [(normal(1, 2, 1, 16), normal(1, 2, length, 16)) for length in (3, 4, 5, 64, 65)]
    # Where the cache may be long, workgroups share its keys, and one more launch merges their results.
    assert [len(program.launches) for program in check_each(step, calls)] == [2, 3]
