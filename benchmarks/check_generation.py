"""Checks that `sw.Generator` gives ONNX Runtime's greedy tokens over two turns, for some published models."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import stridewise as sw
from stridewise.generation import folder
from stridewise.generation.chat import Chat

# With these, ONNX Runtime quantises the activations too, or needs a cache of the window's size.
_CLEARED = "accuracy_level", "sliding_window_cache"
_QUESTIONS = "Capital of France?", "And of Japan?"


class Reference:
    """It reads the whole text again for each token, so it has no cache to get wrong."""

    def __init__(self, path: Path) -> None:
        settings = folder.Settings(folder.home_of(path))
        model = onnx.load(folder.decoder_file(path, settings) if path.is_dir() else path)
        for node in model.graph.node:
            for attribute in [each for each in node.attribute if each.name in _CLEARED]:
                node.attribute.remove(attribute)
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model, f"{scratch}/model.onnx", save_as_external_data=True)
            self._session = onnxruntime.InferenceSession(f"{scratch}/model.onnx")
        self._head_size = settings.head_size

    def tokens(self, ids: list[int], count: int) -> list[int]:
        text = list(ids)
        for _ in range(count):
            feeds = {each.name: self._feed(each, np.array([text])) for each in self._session.get_inputs()}
            text.append(int(self._session.run(["logits"], feeds)[0][0, -1].argmax()))
        return text[len(ids) :]

    def _feed(self, declared: onnxruntime.NodeArg, ids: np.ndarray) -> np.ndarray:
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        known["use_cache_branch"] = np.array([False])
        if declared.name in known:
            return known[declared.name]
        empty = 1, 1, 0, self._head_size
        shape = [size if isinstance(size, int) else other for size, other in zip(declared.shape, empty)]
        return np.zeros(shape, np.float16 if "16" in declared.type else np.float32)


def agrees(path: Path, reference: Reference, target: str, options: argparse.Namespace) -> bool:
    model, chat = sw.Generator(path, target=target, device=options.device), Chat(folder.home_of(path))
    messages, is_right = [{"role": "system", "content": "Be brief."}], model.compilations <= 2
    for question in _QUESTIONS:
        ids = chat.ask(messages := [*messages, {"role": "user", "content": question}])
        tokens = list(model.generate(ids, max_new_tokens=options.tokens))
        is_same = tokens == reference.tokens(ids, len(tokens))
        messages.append({"role": "assistant", "content": (answer := "".join(chat.pieces(ids, tokens)))})
        verdict = "the same" if is_same else "DIFFERENT"
        print(f"{path}, {target}, {model.compilations} compilations: {answer!r}, {verdict}", flush=True)
        is_right &= is_same
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="+", type=Path, help="folders or ONNX files, with a chat template")
    parser.add_argument("--target", default="gfx942", metavar="CHIP,...")
    parser.add_argument("--device", default="sim")
    parser.add_argument("--tokens", type=int, default=8, help="the most in each answer")
    options, results = parser.parse_args(), []
    for path in options.models:
        reference = Reference(path)
        results += [agrees(path, reference, target, options) for target in options.target.split(",")]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
