"""Tokenizers and chat templates."""

import pytest
import tokenizers
from tokenizers import decoders

from stridewise.generation.chat import Chat

START, WORD, FIRST_BYTE, UNKNOWN = 0, 1, 2, 999


@pytest.fixture
def folder(tmp_path):
    """With a tokenizer like Llama 2's, which spells in bytes what it has no word for."""
    words = ["<s>", "▁a", *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def spelled(content):
    return [FIRST_BYTE + byte for byte in content]


@pytest.mark.parametrize(
    ("tokens", "pieces"),
    [
        (spelled("🦜\n日".encode()), ["🦜", "\n", "日"]),
        ([START, WORD, UNKNOWN, WORD], [" a", " a"]),
        ([*spelled(b"\n\xf0"), WORD, WORD], ["\n", "\ufffd a", " a"]),
        ([WORD, *spelled(b"\xf0\x9f")], [" a"]),
    ],
)
def test_text_streams_in_whole_characters(folder, tokens, pieces):
    assert list(filter(None, Chat(folder).pieces([START, WORD], tokens))) == pieces


def test_a_template_has_what_transformers_gives_it(folder):
    (folder / "chat_template.jinja").write_text(
        "{% if tools is none and documents is none %}{{ messages[0].content | tojson }}{% endif %}<s>"
    )
    assert Chat(folder).ask([{"role": "user", "content": "<é"}]) == [*spelled('"<é"'.encode()), START]
