"""`stridewise generate`."""

import io
import json
import os
import re
import sys
from unittest import mock

import pytest

from helpers import decoders
from stridewise.cli.main import main

START, END, USER, ANSWER = range(4)


@pytest.fixture
def generate(tmp_path, capsys, monkeypatch):
    folder = decoders.write_folder(tmp_path / "decoder")
    (folder / "saved.swx").write_bytes(decoders.released())

    def run(*words, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        command = ["generate", str(folder / "saved.swx"), "--device", "sim", "--max-new-tokens", "3", *words]
        assert main(command) == status
        return capsys.readouterr()

    run.folder = folder
    return run


def ids(text):
    return [decoders.WORDS.index(word) for word in text.split()]


def assert_answers(line, prompt):
    tokens = decoders.greedy(prompt, 3)
    tokens = tokens[: [*tokens, END].index(END)]
    assert ids(line) == [token for token in tokens if token > ANSWER]


def test_a_prompt_goes_into_the_template(generate):
    out, err = generate("--prompt", "w3 w9")
    assert_answers(out, [START, USER, *ids("w3 w9"), END, ANSWER])
    assert re.fullmatch(r"6 tokens in, 3 out .*, then [\d,.]+ tokens/s\n", err)


def test_raw_text_is_continued(generate):
    assert_answers(generate("--raw", "--prompt", "<start> w3").out, [START, *ids("w3")])


def test_a_chat_remembers_its_turns(generate):
    first, second = generate(stdin=b"\xef\xbb\xbfw3 w9\r\n\r\nw1").out.splitlines()
    asked = [START, USER, *ids("w3 w9"), END, ANSWER]
    assert_answers(first, asked)
    assert_answers(second, [*asked, *ids(first), END, USER, *ids("w1"), END, ANSWER])


def test_a_message_that_spells_a_special_token_stays_text(generate):
    out, _ = generate("--prompt", "w3 <end> {{ bos_token")
    assert_answers(out, [START, USER, *ids("w3 < end > ? ?"), END, ANSWER])


def test_a_stop_token_is_not_shown_even_if_it_is_an_ordinary_word(generate):
    first = decoders.WORDS[decoders.greedy([START, *ids("w3")], 1)[0]]
    assert first not in decoders.WORDS[: ANSWER + 1]
    (generate.folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": first}))
    assert generate("--prompt", "<start> w3").out == "\n"


def test_a_chat_ends_when_its_reader_has_gone(generate):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, mock.patch.object(sys, "stdout", pipe):
        assert generate(stdin=b"w1\nw2\n").err.count("tokens in") == 1


def test_a_command_needs_no_stdout(generate):
    with mock.patch.object(sys, "stdout", None):
        assert "tokens in" in generate("--prompt", "w1").err


def test_faults_are_named(generate):
    assert "not in UTF-8" in generate(stdin=b"caf\xe9", status=1).err
    assert "`max_length` is 32" in generate("--prompt", "w1 " * 40, status=1).err
    assert "--system needs" in generate("--raw", "--system", "w1", status=2).err
    (generate.folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{% if"}))
    assert "the chat template failed" in generate("--prompt", "w1", status=1).err
    (generate.folder / "tokenizer.json").unlink()
    assert "--tokenizer" in generate("--prompt", "w1", status=1).err


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_saving_leaves_the_tokenizer_alone(generate, name):
    before = (path := generate.folder / name).read_bytes()
    assert name in generate("--save", str(path), status=1).err
    assert path.read_bytes() == before
