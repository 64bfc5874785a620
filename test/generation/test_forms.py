"""Each published form of a key-value cache is recognised, and updated in place."""

import functools

import numpy as np
import onnxruntime
import pytest

import stridewise as sw
from helpers import checks, decoders
from stridewise.generation.decoder import DRAWN, LIKELIEST
from stridewise.runtime.plan import Space
from stridewise.runtime.pruning import without_outputs

PROMPT = [19, 42, 8, 28, 35, 40, 26, 19, 16]


@functools.cache
def compiled(form, **keywords):
    model = decoders.parse(decoders.text(form))
    return sw.Generator(
        model, max_length=decoders.POSITIONS, target=checks.TARGET, device=checks.DEVICE, **keywords
    )


def test_the_reference_is_onnx_runtime_s():
    session = onnxruntime.InferenceSession(decoders.parse(decoders.text("grouped")).SerializeToString())
    feeds = {x.name: np.zeros((1, 2, 0, 8), np.float32) for x in session.get_inputs()}
    ids = np.array([PROMPT])
    feeds |= {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": np.arange(ids.size)[None]}
    np.testing.assert_allclose(session.run(["logits"], feeds)[0][0, -1], decoders.logits(PROMPT), atol=1e-4)


@pytest.mark.parametrize("form", decoders.FORMS)
def test_two_turns(form):
    model = compiled(form)
    answer = list(model.generate(PROMPT, max_new_tokens=4))
    assert answer == decoders.greedy(PROMPT, 4)
    text = [*PROMPT, *answer, 17, 3, 25]
    assert list(model.generate(text, max_new_tokens=3)) == decoders.greedy(text, 3)
    assert list(model.generate([7], max_new_tokens=2)) == decoders.greedy([7], 2)
    assert model.compilations == 2


@pytest.mark.parametrize("form", decoders.FORMS)
def test_a_step_writes_one_row_of_each_cache_and_copies_none(form):
    plan, row = compiled(form)._decoder.step.plan, decoders.KEY_HEADS * decoders.HEAD
    written = [each for launch in plan.launches for each in launch.arguments if each.written]
    assert [each.spec.size for each in written if each.buffer.space is Space.INPUT] == [row] * 4
    assert max(each.spec.size for each in written) < decoders.POSITIONS * row // 4


@pytest.mark.parametrize("vocabulary", [decoders.VOCABULARY, 5000])
def test_a_greedy_step_does_not_sort(vocabulary):
    head = np.resize(decoders.weights()["head"], (decoders.WIDTH, vocabulary))
    model = decoders.parse(decoders.text("grouped").replace("[batch, new]", "[batch, 1]"), head=head)
    plan = sw.Generator(model, max_length=decoders.POSITIONS, target=checks.TARGET)._decoder.step.plan
    kernels = [" ".join(x.kernel for x in without_outputs(plan, way).launches) for way in (LIKELIEST, DRAWN)]
    assert ["sort" in each for each in kernels] == [True, False]


def test_a_text_that_fills_the_cache():
    text = np.random.default_rng(0).integers(0, decoders.VOCABULARY, decoders.POSITIONS).tolist()
    for length in 127, 255, decoders.POSITIONS - 3:
        got = list(compiled("grouped").generate(text[:length], max_new_tokens=3))
        assert got == decoders.greedy(text[:length], 3)


def test_a_narrow_precision_narrows_the_cache():
    model = compiled("concat", precision="f16")
    assert model._decoder.step.plan.inputs["past_k0"].dtype == np.float16
    assert list(model.generate(PROMPT, max_new_tokens=4)) == decoders.greedy(PROMPT, 4)


@pytest.mark.parametrize(("form", "large", "small"), [("concat", "wk1", "wq1"), ("grouped", "wv0", "wo0")])
def test_a_row_that_overflows_the_narrow_cache_is_reported(form, large, small):
    weights, gain = decoders.weights(), np.float32(4e4)
    scaled = {large: weights[large] * gain, small: weights[small] / gain}
    # One token's activations are too small to be narrowed, so only the cache is.
    model = decoders.parse(decoders.text(form).replace("[batch, new]", "[batch, 1]"), **scaled)
    options = {"max_length": decoders.POSITIONS, "target": checks.TARGET, "device": checks.DEVICE}
    with pytest.raises(sw.Error, match=r"node .* overflows f16"):
        list(sw.Generator(model, precision="f16", **options).generate(PROMPT, max_new_tokens=2))


def test_a_model_of_one_token_at_a_time_steps_through_its_prompt():
    model = decoders.parse(decoders.text("grouped").replace("[batch, new]", "[batch, 1]"))
    model = sw.Generator(model, max_length=decoders.POSITIONS, target=checks.TARGET, device=checks.DEVICE)
    assert list(model.generate(PROMPT[:4], max_new_tokens=2)) == decoders.greedy(PROMPT[:4], 2)
    assert model.compilations == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("input_ids", "pixels", 'no integer input "input_ids"'),
        ("[batch, new] input_ids", "[batch, 8] input_ids", "cannot take one token"),
        ("(past_k1, k1h)", "(k1h, past_k1)", 'input "past_k1" is not a cache'),
        ("new_values0 = Identity(", "new_values0 = Neg(", 'input "past_v0" is not a cache'),
        (
            "v1 = MatMul(x1, wv1)",
            "u = MatMul(x1, wv1) s = ReduceSum(past_v1) v1 = Add(u, s)",
            '"past_v1" is not',
        ),
        ("(int64", "(float[batch] bias, int64", 'input "bias" is not a cache'),
        ("logits = Identity(", "logits = ArgMax(", "is not the logits"),
    ],
)
def test_what_is_no_decoder_is_refused(old, new, message):
    text = decoders.text("concat").replace(old, new)
    with pytest.raises(sw.Error, match=f"no decoder that can generate.*{message}"):
        sw.Generator(decoders.parse(text), target="gfx942")


def test_a_plain_session_fed_its_growing_cache_stops_compiling():
    model = decoders.parse(decoders.text("grouped"))
    session = sw.InferenceSession(model, target=checks.TARGET, device=checks.DEVICE)
    names = [each.name for each in session.get_inputs()]
    text, cached, caches = list(PROMPT), 0, [np.zeros((1, 2, 0, 8), np.float32)] * 4
    for _ in range(4):
        feeds = [[text[cached:]], [[1] * len(text)], [list(range(cached, len(text)))], *caches]
        logits, *caches = session.run(None, dict(zip(names, feeds)))
        text, cached = [*text, int(logits[0, -1].argmax())], len(text)
    assert (text[len(PROMPT) :], session.compilations) == (decoders.greedy(PROMPT, 4), 2)
