"""Calibrates real models on a few inputs, and measures their distance from f32 on others.

The peer for 8 bits is ONNX Runtime's static int8 quantisation, with the same samples.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import models
import numpy as np
import quantized
from models import MODELS, Feeds, Model

import stridewise as sw
from stridewise.tools.verification import reference_outputs, relative_error

_LENGTH = 32
_CALIBRATION_SENTENCES = (
    "Translate to German: the train leaves at seven.",
    "A heron stood in the shallows until the light was gone.",
    "What is the boiling point of nitrogen?",
)
_OTHER_SENTENCES = (
    "Summarize: after 3 weeks of rain, the council closed both bridges and opened the school as a shelter.",
    "no",
    "def area(r): return 3.14 * r ** 2",
    "Is this review positive? I would not lend this book to my worst enemy!",
    "Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung.",
)
# They come with scikit-image.
_CALIBRATION_PHOTOGRAPHS = ("astronaut", "coffee", "hubble_deep_field", "immunohistochemistry")
_OTHER_PHOTOGRAPHS = ("chelsea", "rocket", "retina")
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_FLAN_T5 = Model(
    "google/flan-t5-small",
    "T5EncoderModel",
    lambda t: t.T5Config(),
    lambda: {name: x for name, x in models.tokens(_LENGTH, padding=5).items() if name != "token_type_ids"},
    ("last_hidden_state",),
)


def sentence(model: Model, text: str) -> Feeds:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.repository)
    encoded = tokenizer(text, padding="max_length", truncation=True, max_length=_LENGTH, return_tensors="np")
    return {name: encoded[name].astype(np.int64) for name in model.inputs()}


def photograph(model: Model, name: str) -> Feeds:
    import skimage

    pixels = skimage.transform.resize(getattr(skimage.data, name)(), (224, 224))
    pixels = (pixels - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
    return {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)}


@dataclass(frozen=True)
class Case:
    model: Model
    feeds: Callable[[Model, str], Feeds]
    calibration: tuple[str, ...]
    others: tuple[str, ...]
    precisions: tuple[str, ...]


CASES = {
    "flan-t5": Case(_FLAN_T5, sentence, _CALIBRATION_SENTENCES, _OTHER_SENTENCES, ("f16",)),
    "minilm": Case(MODELS["minilm"], sentence, _CALIBRATION_SENTENCES, _OTHER_SENTENCES, ("int8", "fp8")),
    "resnet50": Case(
        MODELS["resnet50"], photograph, _CALIBRATION_PHOTOGRAPHS, _OTHER_PHOTOGRAPHS, ("int8", "fp8")
    ),
}


def measure(name: str, options: argparse.Namespace) -> None:
    case = CASES[name]
    path, output = models.onnx_file(name, options.folder, model=case.model), case.model.outputs[0]
    samples, others = ([case.feeds(case.model, x) for x in each] for each in (case.calibration, case.others))
    exact = [reference_outputs(path, feeds)[output] for feeds in others]

    def show(title: str, run: Callable[[Feeds], Feeds], launches: object = "") -> None:
        errors = [relative_error(run(feeds)[output], want) for feeds, want in zip(others, exact)]
        print(
            f"| {name} | {title} | {statistics.mean(errors):.1e} | {max(errors):.1e} | {launches} |",
            flush=True,
        )

    shapes = {key: x.shape for key, x in samples[0].items()}
    for precision in case.precisions:
        program = sw.compile(
            path, target=options.target, shapes=shapes, precision=precision, calibration=samples
        )
        show(precision, partial(program.run, device=options.device), len(program.launches))
    with tempfile.TemporaryDirectory() as scratch:
        for per_channel in (False, True) if "int8" in case.precisions else ():
            theirs = Path(scratch, "int8.onnx")
            quantized.quantize(path, theirs, *samples, per_channel=per_channel)
            show(f"ONNX Runtime's int8{', per channel' * per_channel}", partial(reference_outputs, theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--device", default="sim")
    parser.add_argument(
        "--folder", type=Path, default=models.DEFAULT_FOLDER, help="where the ONNX files are kept"
    )
    options = parser.parse_args()
    print("| model | precision | mean error | largest | launches |\n|---|---|---|---|---|")
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
