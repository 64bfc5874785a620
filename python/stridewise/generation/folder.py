"""A decoder as onnxruntime-genai or Optimum publishes it: an ONNX file, with its settings beside it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stridewise.errors import Error, quoted

# Optimum's names for the files that take a cache, best first.
_DECODERS = ("model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")
_SUBFOLDER = "onnx"
_GENAI, _GENERATION, _MODEL = "genai_config.json", "generation_config.json", "config.json"


def home_of(path: Path) -> Path:
    """Where the settings and the tokenizer of a folder or a file are."""
    folder = path if path.is_dir() else path.parent
    is_nested = folder.absolute().name == _SUBFOLDER and not any(
        (folder / x).exists() for x in (_GENAI, _MODEL)
    )
    return folder.absolute().parent if is_nested else folder


def read_json(path: Path) -> dict[str, Any]:
    """A file that is absent says nothing."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f'cannot read "{path}": {getattr(error, "strerror", error)}') from None
    if not isinstance(content, dict):
        raise Error(f'cannot read "{path}": it is not a JSON object')
    return content


class Settings:
    """Those of a model in memory are all absent."""

    def __init__(self, home: Path | None) -> None:
        self.files = [home / name for name in (_GENAI, _GENERATION, _MODEL)] if home else []
        self.contents = {path.name: read_json(path) for path in self.files}
        decoder = _GENAI, "model", "decoder"
        self.file_name: str | None = self._first(str, (*decoder, "filename"))
        self.head_size: int | None = self._first(int, (*decoder, "head_size"), (_MODEL, "head_dim"))
        self.context_length: int | None = self._first(
            int,
            (_GENAI, "model", "context_length"),
            (_MODEL, "max_position_embeddings"),
            (_MODEL, "n_positions"),
        )
        names = self._first(dict, (*decoder, "inputs")) or {}
        # The usual name of each input that the model calls something else.
        self.roles: Mapping[str, str] = {name: role for role, name in names.items() if isinstance(name, str)}
        self.logits: str = self._first(str, (*decoder, "outputs", "logits")) or "logits"
        end = "eos_token_id"
        stop = self._first(int | list, (_GENAI, "model", end), (_GENERATION, end), (_MODEL, end))
        self.stop: list[int] = stop if isinstance(stop, list) else [] if stop is None else [stop]
        if not all(isinstance(token, int) for token in self.stop):
            raise Error(f'"{end}" in "{home}" must be an integer or a list of them, not {stop!r:.80}')

    def _first(self, kind: Any, *places: tuple[str, ...]) -> Any:
        for place in places:
            found: Any = self.contents
            for key in place:
                found = found.get(key) if isinstance(found, dict) else None
            if found is not None and not isinstance(found, kind):
                raise Error(f'"{place[-1]}" in {place[0]} cannot be {found!r:.80}')
            if found is not None:
                return found
        return None


def decoder_file(folder: Path, settings: Settings) -> Path:
    if settings.file_name:
        return folder / settings.file_name
    places = folder, folder / _SUBFOLDER
    present = sorted(path for place in places for path in place.glob("*.onnx"))
    usual = [place / name for name in _DECODERS for place in places if place / name in present]
    if not usual and len(present) != 1:
        names = quoted(str(path.relative_to(folder)) for path in present)
        raise Error(f'"{folder}" has no model.onnx; name the decoder\'s file. Its ONNX files are {names}')
    return (usual or present)[0]
