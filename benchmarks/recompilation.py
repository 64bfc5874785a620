"""Counts a session's compilations while real clients change its sizes, and checks it against ONNX Runtime.

No session is told any size. A job fails if a result differs, or if it compiles more than it may.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime

import stridewise as sw
from stridewise.tools.verification import relative_error

_TOLERANCE = 2e-3
_MOST_COMPILATIONS = 3
_SENTENCES = ["Hello.", "Good day to you.", "It works.", "No.", "One voice, any length.", "Why not?"]
_Reference = onnxruntime.InferenceSession


class Shadowed:
    """A session of ours, each of whose runs ONNX Runtime repeats."""

    def __init__(self, name: str, model: Any, *arguments: Any, **keywords: Any) -> None:
        self.name, self._session = name, sw.InferenceSession(model, *arguments, **keywords)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._reference = _Reference(model, options, providers=["CPUExecutionProvider"])
        self.is_random = False
        # After how many runs it must compile nothing. Otherwise, it may compile three times in all.
        self.warm_after: int | None = None
        self.compiled: list[int] = []
        self.shapes: set[object] = set()
        self.error = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, names: Any, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        before = self._session.compilations
        results = self._session.run(names, feeds)
        self.compiled.append(self._session.compilations - before)
        self.shapes.add(tuple(x.shape for x in (*feeds.values(), *results)))
        for got, want in [] if self.is_random else zip(results, self._reference.run(names, feeds)):
            error = relative_error(got, want) if got.shape == want.shape else np.inf
            self.error = max(self.error, np.inf if np.isnan(error) else error)
        return results

    @property
    def passes(self) -> bool:
        if self.warm_after is None:
            return self.error < _TOLERANCE and sum(self.compiled) <= _MOST_COMPILATIONS
        return self.error < _TOLERANCE and not any(self.compiled[self.warm_after :])


class Jobs:
    def __init__(self, folder: Path, **keywords: Any) -> None:
        self._folder, self._keywords = folder, keywords
        self._random = np.random.default_rng(0)

    def minilm(self) -> Iterator[Shadowed]:
        yield self._on_text(self._open("MiniLM", _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))

    def bert(self) -> Iterator[Shadowed]:
        tokens = np.ones((2, 5), np.int64)
        feeds = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), tokens)
        path = self._exported(
            "bert", _pretrained("google-bert/bert-base-uncased"), feeds, {0: "batch", 1: "length"}
        )
        yield self._on_text(self._open("BERT-base", path))

    def resnet50(self) -> Iterator[Shadowed]:
        yield self._on_images("ResNet-50", "resnet50", "microsoft/resnet-50")

    def detr(self) -> Iterator[Shadowed]:
        yield self._on_images("DETR", "detr", "facebook/detr-resnet-50")

    def lstm(self) -> Iterator[Shadowed]:
        def layer() -> Any:
            import torch

            torch.manual_seed(0)
            return torch.nn.LSTM(32, 48, num_layers=2, bidirectional=True)

        path = self._exported("lstm", layer, {"input": self._normal(5, 1, 32)}, {0: "length"})
        session = self._open("a two-way LSTM", path)
        for length in (7, 12, 1, 33, 100, 2):
            session.run(None, {session.get_inputs()[0].name: self._normal(length, 1, 32)})
        yield session

    def decoder(self) -> Iterator[Shadowed]:
        sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
        example, path = importlib.import_module("generate"), self._folder / "decoder.onnx"
        if not path.exists():
            example.export(example.load("distilbert/distilgpt2"), path)
        session = self._open("DistilGPT-2 with a growing cache", path)
        for prompt, count in ([464, 1266, 835], 4), ([15496], 2), ([40, 588, 284, 2193, 257], 2):
            list(example.generate(session, prompt, count))
        yield session

    def rapidocr(self) -> Iterator[Shadowed]:
        import cv2
        import rapidocr
        from rapidocr.inference_engine.onnxruntime import main as engine

        sessions: list[Shadowed] = []

        def opened(path: str, **keywords: Any) -> Shadowed:
            sessions.append(self._open(f"RapidOCR's {Path(path).stem}", path, **keywords))
            return sessions[-1]

        pages = [
            ["sizes"],
            ["compile once", "run"],
            ["a much longer line of plain text"],
            ["one", "two", "three"],
        ]
        with mock.patch.object(engine, "InferenceSession", opened):
            # It would otherwise enlarge each picture to 736 pixels, which takes a simulator minutes.
            reader = rapidocr.RapidOCR(params={"Det.limit_side_len": 64, "Global.log_level": "error"})
            for lines in pages:
                picture = np.full((24 + 40 * len(lines), 40 + 13 * max(map(len, lines)), 3), 255, np.uint8)
                for row, line in enumerate(lines):
                    cv2.putText(
                        picture, line, (12, 40 + 40 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 0, 0), 2
                    )
                print(f"read {reader(picture).txts}", file=sys.stderr)
        yield from sessions

    def piper(self) -> Iterator[Shadowed]:
        import piper

        name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        path, _ = (_download("rhasspy/piper-voices", name + ending) for ending in ("", ".json"))
        with mock.patch.object(onnxruntime, "InferenceSession", lambda *a, **k: self._open("Piper", *a, **k)):
            voice = piper.PiperVoice.load(path)
        voice.session.warm_after = 2
        for number, sentence in enumerate(_SENTENCES):
            # The random numbers are not ONNX Runtime's, so only speech without noise can be compared.
            voice.session.is_random = number >= len(_SENTENCES) - 2
            quiet = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
            list(voice.synthesize(sentence, None if voice.session.is_random else quiet))
        yield voice.session

    def _open(self, name: str, model: Any, *arguments: Any, **keywords: Any) -> Shadowed:
        return Shadowed(name, model, *arguments, **keywords, **self._keywords)

    def _normal(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32)

    def _on_text(self, session: Shadowed) -> Shadowed:
        for batch, length in (1, 8), (1, 13), (3, 13), (2, 1), (1, 65), (4, 7):
            ids = self._random.integers(1000, 20000, (batch, length))
            mask = (np.arange(length) <= self._random.integers(length // 2, length, (batch, 1))).astype(
                np.int64
            )
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
        return session

    def _on_images(self, title: str, name: str, source: str) -> Shadowed:
        feeds, axes = {"pixel_values": self._normal(2, 3, 96, 128)}, {0: "batch", 2: "height", 3: "width"}
        session = self._open(title, self._exported(name, _pretrained(source), feeds, axes))
        for batch, height, width in (1, 64, 64), (2, 64, 64), (1, 97, 64), (1, 64, 75), (1, 33, 50):
            session.run(None, {session.get_inputs()[0].name: self._normal(batch, 3, height, width)})
        return session

    def _exported(
        self, name: str, make: Callable[[], Any], feeds: dict[str, np.ndarray], axes: dict[int, str]
    ) -> Path:
        if not (path := self._folder / f"{name}.onnx").exists():
            import torch

            class First(torch.nn.Module):
                def __init__(self) -> None:
                    super().__init__()
                    self.model = make()

                def forward(self, *tensors: Any) -> Any:
                    return self.model(**dict(zip(feeds, tensors)))[0]

            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                tensors = tuple(map(torch.from_numpy, feeds.values()))
                names = {"input_names": list(feeds), "dynamic_axes": dict.fromkeys(feeds, axes)}
                torch.onnx.export(First().eval(), tensors, path, **names, dynamo=False)
        return path


def _download(repository: str, name: str) -> str:
    import huggingface_hub

    return huggingface_hub.hf_hub_download(repository, name)


def _pretrained(name: str) -> Callable[[], Any]:
    return lambda: importlib.import_module("transformers").AutoModel.from_pretrained(name)


def main() -> int:
    known = [name for name in vars(Jobs) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--device")
    parser.add_argument("--target")
    parser.add_argument("--models", type=Path, default=Path("build/changing"), help="where exports are kept")
    parser.add_argument("--cache", help="a disk cache to start from, instead of an empty one")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(known):
        parser.error(f"there is no job {min(unknown)}")
    options.models.mkdir(parents=True, exist_ok=True)
    jobs, passes = Jobs(options.models, device=options.device, target=options.target), True
    print("| model | sets of shapes | compilations in each run | error | passes |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as empty:
        os.environ["STRIDEWISE_CACHE_DIR"] = options.cache or empty
        for name in options.jobs or known:
            started = time.perf_counter()
            for session in getattr(jobs, name)():
                counts, verdict = " ".join(map(str, session.compiled)), "yes" if session.passes else "NO"
                cells = session.name, len(session.shapes), counts, f"{session.error:.0e}", verdict
                print("|", " | ".join(map(str, cells)), "|", flush=True)
                passes &= session.passes
            print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return int(not passes)


if __name__ == "__main__":
    sys.exit(main())
