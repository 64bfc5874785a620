"""From text to tokens and back, by a model folder's tokenizer and chat template."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from stridewise.errors import Error
from stridewise.generation.folder import read_json

Message = dict[str, str]
_TOKENIZER, _CONFIG, _SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, _TEMPLATE_IN_JSON = "chat_template.jinja", "chat_template.json"
_BROKEN = "\N{REPLACEMENT CHARACTER}"


def tokenizer_files(home: Path) -> list[Path]:
    """All that a chat may read."""
    return [home / name for name in (_TOKENIZER, _CONFIG, _SPECIAL_TOKENS, _TEMPLATE, _TEMPLATE_IN_JSON)]


class Chat:
    def __init__(self, home: Path) -> None:
        try:
            import tokenizers
        except ModuleNotFoundError as error:
            raise _lacking(error) from None
        if not (path := home / _TOKENIZER).is_file():
            raise Error(f'there is no "{path}"; name the folder that has the tokenizer with --tokenizer')
        content = json.dumps(read_json(path))
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(content)
        except Exception as error:
            raise Error(f'"{path}" is not a tokenizer: {error}') from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {number: token.content for number, token in added.items() if token.special}
        config = read_json(home / _SPECIAL_TOKENS) | read_json(home / _CONFIG)
        spelled = {key: x.get("content") if isinstance(x, dict) else x for key, x in config.items()}
        self._words = {key: x for key, x in spelled.items() if key.endswith("_token") and isinstance(x, str)}
        self._template = _template(home, config)

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def stop(self) -> list[int]:
        token = self._tokenizer.token_to_id(self._words.get("eos_token", ""))
        return [] if token is None else [token]

    def encode(self, text: str) -> list[int]:
        """As the start of a text, in which special tokens may be spelled out."""
        return self._tokenizer.encode(_checked(text)).ids

    def ask(self, messages: Sequence[Message]) -> list[int]:
        """Up to the next answer. A message that spells a special token cannot end its turn that way."""
        special = re.compile("|".join(map(re.escape, sorted(self._special.values(), reverse=True))) or "$^")
        blanked = [
            x | {"content": special.sub(lambda word: "_" * len(word[0]), x["content"])} for x in messages
        ]
        frame, encoded = self._rendered(blanked), self._encoded(self._rendered(messages))
        ids: list[int] = []
        for token, (start, end) in zip(encoded.ids, encoded.offsets):
            is_quoted = token in self._special and self._special[token] not in frame[start:end]
            ids += self._encoded(self._special[token], as_text=True).ids if is_quoted else [token]
        return ids

    def pieces(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Their text, as soon as its characters are whole."""
        # Whether a word starts with a space depends on what it follows.
        shown, held = list(filter(self._has_text, prompt)), list[int]()
        for token in filter(self._has_text, tokens):
            held.append(token)
            if not (text := self._text_after(shown, held)).endswith(_BROKEN):
                yield text
                shown, held = held, []
        yield self._text_after(shown, held).rstrip(_BROKEN)

    def _has_text(self, token: int) -> bool:
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def _text_after(self, earlier: list[int], tokens: list[int]) -> str:
        before, whole = self._tokenizer.decode(earlier), self._tokenizer.decode(earlier + tokens)
        # Where bytes are tokens, a stray one breaks the whole run of them, on which `DecodeStream` fails.
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(tokens)

    def _encoded(self, text: str, *, as_text: bool = False) -> Any:
        self._tokenizer.encode_special_tokens = as_text
        encoded = self._tokenizer.encode(_checked(text), add_special_tokens=False)
        self._tokenizer.encode_special_tokens = False
        return encoded

    def _rendered(self, messages: Sequence[Message]) -> str:
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ModuleNotFoundError as error:
            raise _lacking(error) from None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        # As in transformers. Jinja's own escapes for HTML.
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        # These mark the answers, for training.
        source = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", _as_condition, self._template or "")
        try:
            template = environment.from_string(source)
            return template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._words
            )
        except Exception as error:
            raise Error(f"the chat template failed: {error}; --raw does without it") from None


def _template(home: Path, config: dict[str, Any]) -> str | None:
    path = home / _TEMPLATE
    try:
        if path.exists():
            return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Error(f'cannot read "{path}": {error}') from None
    found = (read_json(home / _TEMPLATE_IN_JSON) or config).get("chat_template")
    if isinstance(found, list):
        found = next(
            (x.get("template") for x in found if isinstance(x, dict) and x.get("name") == "default"), None
        )
    return found if isinstance(found, str) else None


def _as_condition(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _refuse(message: str) -> NoReturn:
    raise Error(message)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise Error("the text is not in UTF-8") from None
    return text


def _lacking(error: ModuleNotFoundError) -> Error:
    return Error(
        f'"{error.name}" is not installed; text needs the extra "generate", as in pip install ".[generate]"'
    )
