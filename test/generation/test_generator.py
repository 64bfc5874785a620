"""What `sw.Generator` takes, refuses, keeps and saves."""

import collections
import json
import math
import shutil
from unittest import mock

import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers import checks, decoders
from hip_double.harness import under_double
from stridewise.generation.compiling import graphs
from stridewise.generation.decoding import Decoding
from stridewise.runtime import sizing
from stridewise.support import sizes

PROMPT = [19, 42, 8, 28, 35, 40, 26, 19, 16]
ANSWER = decoders.greedy(PROMPT, 6)
WHERE = {"target": checks.TARGET, "device": checks.DEVICE}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.write_folder(tmp_path_factory.mktemp("models") / "decoder")


@pytest.fixture(scope="module")
def model(folder):
    return sw.Generator(folder, **WHERE)


def test_a_folder_gives_the_limit_and_the_stop_tokens(model):
    assert (model.max_length, model.stop) == (decoders.POSITIONS, (1,))


def test_a_second_generator_reads_the_disk_cache(model, folder):
    again = sw.Generator(folder / "model.onnx", **WHERE)
    assert again.compilations == 0
    assert list(again.generate(PROMPT, max_new_tokens=2)) == ANSWER[:2]


def test_a_folder_of_onnxruntime_genai_s(tmp_path):
    onnx.save(decoders.parse(decoders.text("grouped").replace("input_ids", "ids")), tmp_path / "own.onnx")
    decoder = {"filename": "own.onnx", "inputs": {"input_ids": "ids"}}
    config = {
        "model": {"decoder": decoder, "eos_token_id": [ANSWER[1], 1], "context_length": decoders.POSITIONS}
    }
    (tmp_path / "genai_config.json").write_text(json.dumps(config), "utf-8-sig")
    assert list(sw.Generator(tmp_path, **WHERE).generate(PROMPT, max_new_tokens=6)) == ANSWER[:2]


def test_tokens_are_ints_and_end_with_the_stop_token(model):
    tokens = list(model.generate(np.array([PROMPT], np.int32), max_new_tokens=6, stop={ANSWER[2]}))
    assert tokens == ANSWER[: ANSWER.index(ANSWER[2]) + 1] and {type(token) for token in tokens} == {int}
    assert list(model.generate(PROMPT, max_new_tokens=0)) == []


def test_only_what_is_not_cached_is_computed(model):
    list(model.generate(PROMPT, max_new_tokens=3))
    edited = [*PROMPT[:4], 6, 7, 8]
    for text, filled in [
        ([*PROMPT, *ANSWER[:3], 4, 4], [ANSWER[2], 4, 4]),
        (edited, [6, 7, 8]),
        (edited, None),
        ([*edited[:-1], 9], None),
    ]:
        with mock.patch.object(Decoding, "_fill", autospec=True, side_effect=Decoding._fill) as fill:
            assert list(model.generate(text, max_new_tokens=2)) == decoders.greedy(text, 2)
        assert [call.args[1] for call in fill.call_args_list] == ([filled] if filled else [])


def test_a_prompt_computes_logits_for_its_last_token_alone(model):
    launches = sizing.at(model._decoder.prefill.plan, sizes.Point({"past": 0, "new": 100})).launches
    shapes = [x.spec.shape for launch in launches for x in launch.arguments if x.written]
    logits = {math.prod(shape) for shape in shapes if shape[-1:] == (model._decoder.vocabulary,)}
    assert logits == {model._decoder.vocabulary}
    # Nor does the last layer go on with the other tokens after its attention.
    last = max(n for n, launch in enumerate(launches) if launch.kernel.startswith("attention"))
    products = [launch for launch in launches[last + 1 :] if "matmul" in launch.kernel]
    assert len(products) > 1
    assert not any(100 in x.spec.shape for launch in products for x in launch.arguments if x.written)


def test_the_same_question_again_starts_with_no_run(model):
    """A step would round its last token otherwise than the prefill did."""
    for options, steps in [({}, 2), ({"temperature": 1e-9, "seed": 1}, 3)]:
        list(model.generate(PROMPT, max_new_tokens=5))
        with mock.patch.object(Decoding, "_enqueue", autospec=True, side_effect=Decoding._enqueue) as step:
            assert list(model.generate(PROMPT, max_new_tokens=3, **options)) == ANSWER[:3]
        assert step.call_count == steps


def test_an_interrupted_step_is_not_taken_for_cached(model):
    tokens = model.generate([16, 17], max_new_tokens=4)
    text = [16, 17, next(tokens), 7]
    with (
        mock.patch.object(Decoding, "_enqueue", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        list(tokens)
    assert list(model.generate(text, max_new_tokens=3)) == decoders.greedy(text, 3)


@pytest.mark.parametrize("head", ["Flatten<axis = 1>(each)", "Reshape(each, one_row)"])
def test_a_head_for_one_token_is_left_to_the_step(head, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_AT_ONCE", 3)
    text = decoders.text("grouped").replace(
        "scored = MatMul(x2, head)", f"each = MatMul(x2, head) scored = {head}"
    )
    graph = text.replace("float[batch, new, 48] logits", "float[batch, n] logits")
    model = sw.Generator(decoders.parse(graph, one_row=[1, 48]), max_length=16, **WHERE)
    assert list(model.generate(PROMPT, max_new_tokens=2)) == ANSWER[:2]


def test_a_long_prompt_is_read_in_parts(tmp_path):
    (tmp_path / "m.swx").write_bytes(decoders.released("generator-choosing"))
    model = sw.Generator(tmp_path / "m.swx", device="sim:check")
    # The file's prefill takes eight tokens at a time.
    for text in (PROMPT, PROMPT[::-1] * 2):
        assert list(model.generate(text, max_new_tokens=2)) == decoders.greedy(text, 2)


def test_texts_may_be_generated_in_turns(model):
    first, second = (model.generate(text, max_new_tokens=3) for text in (PROMPT, [6, 7]))
    assert list(zip(first, second)) == list(zip(ANSWER, decoders.greedy([6, 7], 3)))


def test_running_out_of_room_is_an_error_after_the_tokens_that_fit(tmp_path):
    (tmp_path / "m.swx").write_bytes(decoders.released())
    model, tokens = sw.Generator(tmp_path / "m.swx", max_length=11, device="sim:check"), []
    with pytest.raises(sw.Error, match="reached 11 tokens, and `max_length` is 11"):
        tokens.extend(model.generate(PROMPT, max_new_tokens=6))
    assert tokens == ANSWER[:2] == list(model.generate(PROMPT, max_new_tokens=2))
    with pytest.raises(sw.Error, match="has 18 tokens, and `max_length` is 11"):
        model.generate(PROMPT * 2, max_new_tokens=1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ids": []}, "is empty"),
        ({"ids": "text"}, "list of token ids"),
        ({"ids": [1.5]}, "list of token ids"),
        ({"ids": [[1], [2]]}, "list of token ids"),
        ({"ids": [1, -1]}, "holds -1, but the model's tokens are from 0 to 47"),
        ({"ids": [48]}, "holds 48"),
        ({"max_new_tokens": -1}, "`max_new_tokens` must be"),
        ({"temperature": float("nan")}, "`temperature` must be"),
        ({"top_k": 0}, "`top_k` must be"),
        ({"top_p": 1.5}, "`top_p` must be"),
        ({"seed": "x"}, "`seed` must be"),
        ({"stop": ["end"]}, "`stop` must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(model, given, message):
    with pytest.raises(sw.Error, match=message):
        model.generate(**{"ids": PROMPT, "max_new_tokens": 1} | given)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_length": 1}, "`max_length` must be an integer of 2 or more"),
        ({"max_length": 10**10}, "can be at most 1,073,741,823"),
        ({"shapes": {}}, 'no keyword "shapes"'),
        ({"dims": {"past": (1, 4)}}, "fixed sizes"),
        ({"precision": "f12"}, "not known"),
    ],
)
def test_bad_keywords_are_refused(folder, keywords, message):
    with pytest.raises(sw.Error, match=message):
        sw.Generator(folder, **keywords)


def test_bad_folders_are_refused(folder, tmp_path):
    with pytest.raises(sw.Error, match=r"has no model\.onnx.*files are none"):
        sw.Generator(tmp_path)
    shutil.copytree(folder, tmp_path / "cut")
    (tmp_path / "cut/config.json").write_text('{"max_pos')
    with pytest.raises(sw.Error, match=r"cannot read .*config\.json"):
        sw.Generator(tmp_path / "cut")


def test_a_table_of_positions_limits_the_length():
    placing = """ends = Slice(sizes, second, two) rows = Slice(places, first, ends) real = Cast<to = 1>(every)
        column = Unsqueeze(real, second) shown = Add(rows, column) placed = Gather(shown, position_ids)"""
    text = decoders.text("grouped").replace("placed = Gather(places, position_ids)", placing)
    with pytest.raises(sw.Error, match="`max_length` can be at most 401 for this model"):
        sw.Generator(decoders.parse(text), max_length=500, target="gfx942")


def test_logits_that_overflow_are_an_error_that_spoils_no_later_text():
    words = decoders.weights()["words"].copy()
    words[PROMPT[-1]] = np.nan
    model = sw.Generator(decoders.parse(decoders.text("masked"), words=words), **WHERE)
    for temperature in 0, 1:
        with pytest.raises(sw.Error, match="after 9 tokens, the model's logits hold NaN"):
            next(model.generate(PROMPT, max_new_tokens=1, temperature=temperature))
    assert list(model.generate(PROMPT[:3], max_new_tokens=1)) == decoders.greedy(PROMPT[:3], 1)


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(3, None, None), (8, 6, 0.8)])
def test_draws_follow_the_distribution(model, temperature, top_k, top_p):
    scores, count = decoders.logits([5]) / temperature, 200
    order = np.argsort(-scores)[:top_k]
    chances = np.exp(scores[order]) / np.exp(scores[order]).sum()
    chances = chances[chances.cumsum() - chances < (top_p or 2)]
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    draws = collections.Counter(
        next(model.generate([5], max_new_tokens=1, seed=n, **options)) for n in range(count)
    )
    assert len(chances) > 2 and set(draws) <= set(order[: len(chances)].tolist())
    # Kolmogorov and Smirnov's test, at a level of 0.001.
    found = np.cumsum([draws[token] for token in order[: len(chances)]]) / count
    assert np.abs(found - chances.cumsum() / chances.sum()).max() < 1.95 / count**0.5


def test_a_seed_repeats_and_each_position_draws_anew(model):
    def drawn(seed):
        return list(model.generate([5], max_new_tokens=12, temperature=1e6, seed=seed, stop=()))

    assert drawn(1) == drawn(1) != drawn(None)
    assert len(set(drawn(2))) > 6


def test_saving(model, folder, tmp_path):
    model.save(tmp_path / "m.swx")
    again = sw.Generator(tmp_path / "m.swx", device=checks.DEVICE)
    assert (list(again.generate(PROMPT, max_new_tokens=3)), again.compilations) == (ANSWER[:3], 0)
    content = (tmp_path / "m.swx").read_bytes()
    assert content.count(decoders.weights()["wo0"].T.tobytes()) == 1
    for attempt, message in [
        (lambda: sw.load(tmp_path / "m.swx"), "holds a generator"),
        (lambda: sw.InferenceSession(tmp_path / "m.swx"), "holds a generator"),
        (lambda: sw.Generator(tmp_path / "m.swx", precision="f16"), "already compiled"),
        (lambda: sw.Generator(tmp_path / "m.swx", target="gfx1010"), "no kernels for"),
        (lambda: sw.Generator(tmp_path / "m.swx", max_length=401), "takes no more"),
        (lambda: model.save(folder / "model.onnx"), "would overwrite"),
    ]:
        with pytest.raises(sw.Error, match=message):
            attempt()


@under_double
def test_on_a_gpu_a_token_is_one_replay(double, tmp_path):
    (tmp_path / "m.swx").write_bytes(decoders.released())
    model = sw.Generator(tmp_path / "m.swx", device="hip")
    tokens = model.generate(PROMPT, max_new_tokens=6)
    answer, before = [next(tokens)], len(double.calls)
    answer += [next(tokens) for _ in range(3)]
    calls = collections.Counter(double.calls[before:])
    assert answer == ANSWER[:4]
    assert calls["hipGraphLaunch"] == 3
    assert not [name for name in calls if "HtoD" in name or "LaunchKernel" in name or "Malloc" in name]
    # The step that ran ahead must not spoil a text that goes another way.
    text = [*PROMPT, *ANSWER[:3], 20, 21]
    assert list(model.generate(text, max_new_tokens=3)) == decoders.greedy(text, 3)
