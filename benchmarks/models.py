"""The reference models: their inputs, and how to get each as an ONNX file.

Run as a script, it exports them. Only exporting needs PyTorch: `pip install "stridewise[models]"`.
"""

import argparse
import contextlib
import pkgutil
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

DEFAULT_FOLDER = Path(__file__).resolve().parent.parent / "build" / "models"
EXPORTERS = ("dynamo", "torchscript")
# The relative L2 error allowed in each output, at each precision.
TOLERANCES = {"f32": 1e-4, "f16": 2e-2}

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    # Where the real weights are, if they are published.
    repository: str | None
    # The class in `transformers`, or any `module:function`, and its argument for when there is no network.
    architecture: str
    config: Callable[[Any], Any]
    inputs: Callable[[], Feeds]
    outputs: tuple[str, ...]
    # A file in the repository that saves exporting.
    ready_onnx: str | None = None
    # The class in networks.py that takes the network, where its arguments are not just the inputs.
    adapter: str | None = None
    # If so, `architecture` is a function that writes the ONNX file from TensorFlow.
    by_tf2onnx: bool = False

    def fixed_exporter(self, random_weights: bool) -> str | None:
        """Where the file comes from, if not from an exporter of PyTorch's."""
        if self.ready_onnx and not random_weights:
            return "published"
        return "tf2onnx" if self.by_tf2onnx else None


def tokens(length: int = 128, batch: int = 1, padding: int = 19) -> Feeds:
    """A pair of sentences as BERT's tokenizer gives them."""
    pad, start, separator, first_word, vocabulary = 0, 101, 102, 1996, 30522
    used = length - padding
    positions = np.tile(np.arange(length), (batch, 1))
    ids = np.random.default_rng(0).integers(first_word, vocabulary, (batch, length))
    ids[:, [0, used // 2, used - 1]] = start, separator, separator
    ids[:, used:] = pad
    return {
        "input_ids": ids,
        "attention_mask": (positions < used).astype(np.int64),
        "token_type_ids": ((positions > used // 2) & (positions < used)).astype(np.int64),
    }


def image(side: int, batch: int = 1) -> Feeds:
    """Normalised pixels whose spectrum falls with frequency, like a photograph's."""
    noise = np.random.default_rng(0).standard_normal((batch, 3, side, side))
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    pixels = np.fft.irfft2(np.fft.rfft2(noise) / (frequency + 1 / side))
    return {"pixel_values": ((pixels - pixels.mean()) / pixels.std()).astype(np.float32)}


def normal(**shapes: tuple[int, ...]) -> Feeds:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def words(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(300, 30000, shape)


MODELS = {
    "minilm": Model(
        "Xenova/all-MiniLM-L6-v2",
        "BertModel",
        lambda t: t.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        tokens,
        ("last_hidden_state",),
        ready_onnx="onnx/model.onnx",
    ),
    "bert": Model(
        "google-bert/bert-base-uncased",
        "BertModel",
        lambda t: t.BertConfig(),
        tokens,
        ("last_hidden_state", "pooler_output"),
    ),
    "resnet50": Model(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        lambda t: t.ResNetConfig(num_labels=1000),
        lambda: image(224),
        ("logits",),
    ),
    "detr": Model(
        "facebook/detr-resnet-50",
        "DetrForObjectDetection",
        lambda t: t.DetrConfig(backbone_config=t.ResNetConfig(out_features=["stage4"]), num_labels=91),
        lambda: image(256),
        ("logits", "pred_boxes"),
    ),
}


def onnx_file(
    name: str,
    folder: Path = DEFAULT_FOLDER,
    exporter: str = "dynamo",
    *,
    random_weights: bool = False,
    model: Model | None = None,
) -> Path:
    """Downloads or exports the model, unless the folder already has it."""
    model = model or MODELS[name]
    random_weights = random_weights or not model.repository
    fixed = model.fixed_exporter(random_weights)
    variant = ["random"] * random_weights + [exporter] * (exporter != EXPORTERS[0] and not fixed)
    path = folder / f"{'-'.join([name, *variant])}.onnx"
    if path.exists():
        return path
    with appearing_whole(path) as partial:
        if fixed == "published":
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(model.repository, model.ready_onnx), partial)
        elif fixed:
            convert = pkgutil.resolve_name(model.architecture)
            convert(None if random_weights else model.repository, model.inputs(), model.outputs, partial)
        else:
            module = torch_module(model, random_weights=random_weights)
            export(module, model.inputs(), model.outputs, partial, exporter)
    return path


@contextlib.contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Where to write the file and those beside it, so that an interrupted export does not look finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        yield partial
        for file in sorted(Path(scratch).iterdir(), key=partial.__eq__):
            file.replace(path.parent / file.name)


def export(
    module: Any,
    feeds: Feeds,
    outputs: Sequence[str],
    path: Path,
    exporter: str = "dynamo",
    axes: dict[int, str] | None = None,
) -> None:
    """`axes` names the dimensions that change, which are the same in every input."""
    import torch

    dynamo = exporter == "dynamo"
    changing: dict[str, Any] = (
        {"dynamic_shapes": ((axes,) * len(feeds),)}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(feeds, axes)}
    )
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        output_names=list(outputs),
        dynamo=dynamo,
        opset_version=None if dynamo else 17,
        verbose=False,
        **(changing if axes else {}),
    )


def torch_module(model: Model, *, random_weights: bool = False) -> Any:
    """A module from the model's inputs, in order, to a tuple of its outputs. Random weights are seeded."""
    import networks
    import torch
    import transformers

    feeds = model.inputs()
    in_transformers = ":" not in model.architecture
    architecture = pkgutil.resolve_name("transformers." * in_transformers + model.architecture)
    torch.manual_seed(0)
    module = (
        architecture(model.config(transformers))
        if random_weights
        else architecture.from_pretrained(model.repository, dtype=torch.float32)
    )
    if model.adapter:
        module = getattr(networks, model.adapter)(module)
    elif in_transformers:
        module = networks.Positional(module, list(feeds), model.outputs)
    module.eval().requires_grad_(False)
    if random_weights:
        _randomize(module, [torch.from_numpy(feed) for feed in feeds.values()])
    return module


def _randomize(module: Any, inputs: list[Any]) -> None:
    """Default weights would hide errors: biases are zero, attention is flat, and deep sums overflow f16."""
    import torch
    from transformers.pytorch_utils import Conv1D as TransposedLinear

    def calibrate(norm: Any, arguments: tuple[Any, ...]) -> None:
        # Taking out the whole mean would make the network amplify rounding errors layer by layer.
        mean = 0.1 * arguments[0].mean((0, *range(2, arguments[0].ndim)), keepdim=True)
        norm.running_mean.copy_(mean.flatten())
        variance = (arguments[0] - mean).square().mean()
        norm.running_var.uniform_(0.8, 1.25).mul_(variance)

    hooks = []
    tables = {id(layer.weight) for layer in module.modules() if isinstance(layer, torch.nn.Embedding)}
    for name, layer in module.named_modules():
        is_batch_norm = hasattr(layer, "running_var")
        if is_batch_norm:
            hooks.append(layer.register_forward_pre_hook(calibrate))
        if is_batch_norm or type(layer).__name__.endswith(("LayerNorm", "RMSNorm", "GroupNorm")):
            layer.weight.uniform_(0.7, 1.3)
        elif id(getattr(layer, "weight", None)) in tables:
            # Also a head that is tied to an embedding, which would otherwise shrink it.
            layer.weight.normal_()
        elif isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
            gain = 1.6 if name.endswith(("query", "key", "q_proj", "k_proj")) else 0.7
            layer.weight.normal_(0, gain * layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, torch.nn.ConvTranspose1d):
            layer.weight.normal_(0, (layer.weight[:, 0].numel() / layer.stride[0]) ** -0.5)
        elif isinstance(layer, TransposedLinear):
            layer.weight.normal_(0, len(layer.weight) ** -0.5)
        if isinstance(getattr(layer, "gamma", None), torch.Tensor):
            # ConvNeXt's scale of a whole block, which starts at next to nothing.
            layer.gamma.uniform_(0.2, 0.5)
        if isinstance(getattr(layer, "bias", None), torch.Tensor):
            layer.bias.normal_(0, 0.05)
    if hooks:
        module(*inputs)
    for hook in hooks:
        hook.remove()


def argument_parser(
    description: str | None, names: Sequence[str] = tuple(MODELS), exporters: Sequence[str] = EXPORTERS
) -> argparse.ArgumentParser:
    """The options that the scripts in this folder share."""

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", type=known, default=list(names), help=", ".join(names))
    parser.add_argument("--exporter", choices=exporters, default=EXPORTERS[0], help="PyTorch's exporter")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where the ONNX files are kept")
    return parser


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--random-weights", action="store_true", help="build from a configuration, offline")
    options = parser.parse_args()
    for name in options.names:
        print(onnx_file(name, options.folder, options.exporter, random_weights=options.random_weights))


if __name__ == "__main__":
    main()
