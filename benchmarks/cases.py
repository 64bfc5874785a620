"""What latency.py times: whole models with random weights, and single kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import models
import numpy as np
from models import MODELS, Feeds, Model, normal, words
from suite import SUITE

import stridewise as sw
from stridewise.support import cache

Shape = tuple[int, ...]
DTYPES = {"f16": np.float16, "f32": np.float32}
_RECIPES = ("cases.py", "generators.py", "models.py", "networks.py")


@dataclass(frozen=True)
class ModelCase:
    group: str
    title: str
    model: Model
    inputs: Callable[[], Feeds]

    def onnx_file(self, folder: Path, module: Any = None, exporter: str = models.EXPORTERS[0]) -> Path:
        """Exports the model, unless the folder already has it."""
        # A file whose weights were made in another way would not match PyTorch's module.
        recipe = cache.digest(b"".join(Path(__file__).with_name(name).read_bytes() for name in _RECIPES))[:8]
        parts = [*self.title.lower().replace("×", "x").split(), exporter, recipe]
        path = folder / f"{'-'.join(parts)}.onnx"
        if not path.exists():
            module = module or models.torch_module(self.model, random_weights=True)
            with models.appearing_whole(path) as unfinished:
                models.export(module, self.inputs(), self.model.outputs, unfinished, exporter)
        return path


@dataclass(frozen=True)
class KernelCase:
    group: str
    title: str
    # Given a graph or `torch.nn.functional`, then the inputs, then the weights.
    ours: Callable[..., Any]
    pytorch: Callable[..., Any]
    input_shapes: tuple[Shape, ...]
    weight_shapes: tuple[Shape, ...] = ()

    def weights(self, precision: str) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        scaled = (random.standard_normal(shape) * shape[-1] ** -0.5 for shape in self.weight_shapes)
        return [weight.astype(DTYPES[precision]) for weight in scaled]

    def graph(self, precision: str) -> "sw.Graph":
        g = sw.Graph()
        inputs = [g.input(f"x{n}", shape, precision) for n, shape in enumerate(self.input_shapes)]
        g.output("y", self.ours(g, *inputs, *map(g.constant, self.weights(precision))))
        return g


Case = ModelCase | KernelCase

_WHISPER_ENCODER = Model(
    "openai/whisper-tiny",
    "models.whisper.modeling_whisper.WhisperEncoder",
    lambda t: t.WhisperConfig(),
    partial(normal, input_features=(1, 80, 3000)),
    ("last_hidden_state",),
)
_DISTILGPT2 = Model(
    "distilbert/distilgpt2",
    "GPT2Model",
    lambda t: t.GPT2Config(n_layer=6, use_cache=False),
    lambda: {"input_ids": models.tokens(128, batch=16)["input_ids"]},
    ("last_hidden_state",),
)
# Conformer-L's sizes, on ten seconds of speech at four frames to a token.
_CONFORMER = Model(
    None,
    "Wav2Vec2BertModel",
    lambda t: t.Wav2Vec2BertConfig(
        hidden_size=512,
        num_hidden_layers=17,
        num_attention_heads=8,
        intermediate_size=2048,
        feature_projection_input_dim=320,
    ),
    partial(normal, input_features=(1, 250, 320)),
    ("last_hidden_state",),
)
# HiFi-GAN V1, on five seconds of speech.
_VOCODER = Model(
    None,
    "SpeechT5HifiGan",
    lambda t: t.SpeechT5HifiGanConfig(
        upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4], normalize_before=False
    ),
    partial(normal, spectrogram=(1, 431, 80)),
    ("waveform",),
    adapter="OneResult",
)
# Four of TinyLlama's layers.
_LLAMA = Model(
    None,
    "LlamaModel",
    lambda t: t.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    ),
    lambda: {"input_ids": words(1, 2048)},
    ("last_hidden_state",),
)
_DIFFUSION = Model(
    None,
    "generators:DiffusionUNet",
    lambda _: (320, 640, 1280),
    partial(normal, latent=(2, 4, 64, 64), step=(2, 320), prompt=(2, 77, 768)),
    ("noise",),
)
_VAE = Model(
    None,
    "generators:VaeDecoder",
    lambda _: (512, 512, 256, 128),
    partial(normal, latent=(1, 4, 64, 64)),
    ("image",),
)
_UPSCALER = Model(None, "generators:Upscaler", lambda _: 6, partial(models.image, 256), ("image",))
_RESNEXT = replace(SUITE["resnext50"].model, adapter="OneResult")
_CONVNEXT = replace(_RESNEXT, config=lambda _: "convnext_tiny")
_LSTM = SUITE["lstm"].model
# In f16, 256 MiB.
_ROWS = (131072, 1024)


def _gemm(m: int, n: int, k: int) -> KernelCase:
    return KernelCase(
        "compute",
        f"GEMM {m}×{n}×{k}",
        lambda g, x, weight: x @ g.transpose(weight, (1, 0)),
        lambda f, x, weight: f.linear(x, weight),
        ((m, k),),
        ((n, k),),
    )


CASES: dict[str, Case] = {
    "bert": ModelCase("batch-1", "BERT-base 1×128", MODELS["bert"], models.tokens),
    "resnet50": ModelCase("batch-1", "ResNet-50 1×224×224", MODELS["resnet50"], partial(models.image, 224)),
    "detr": ModelCase("batch-1", "DETR 1×800×800", MODELS["detr"], partial(models.image, 800)),
    "whisper": ModelCase("batch-1", "Whisper-tiny encoder", _WHISPER_ENCODER, _WHISPER_ENCODER.inputs),
    "convnext": ModelCase("batch-1", "ConvNeXt-T 1×224×224", _CONVNEXT, _CONVNEXT.inputs),
    "conformer": ModelCase("batch-1", "Conformer-L 1×250", _CONFORMER, _CONFORMER.inputs),
    "vocoder": ModelCase("batch-1", "HiFi-GAN 1×431", _VOCODER, _VOCODER.inputs),
    "upscaler": ModelCase("batch-1", "ESRGAN 1×256×256", _UPSCALER, _UPSCALER.inputs),
    "diffusion": ModelCase("batch-1", "Diffusion U-Net 2×64×64", _DIFFUSION, _DIFFUSION.inputs),
    "vae": ModelCase("batch-1", "VAE decoder 1×64×64", _VAE, _VAE.inputs),
    "llama": ModelCase("batch-1", "Llama prefill 1×2048", _LLAMA, _LLAMA.inputs),
    "lstm": ModelCase("batch-1", "LSTM language model 1×35", _LSTM, _LSTM.inputs),
    "minilm": ModelCase("small", "MiniLM 1×128", MODELS["minilm"], models.tokens),
    "distilgpt2": ModelCase("large-batch", "DistilGPT-2 16×128", _DISTILGPT2, _DISTILGPT2.inputs),
    "resnet50-64": ModelCase(
        "large-batch", "ResNet-50 64×224×224", MODELS["resnet50"], partial(models.image, 224, batch=64)
    ),
    "bert-64": ModelCase(
        "large-batch", "BERT-base 64×384", MODELS["bert"], partial(models.tokens, 384, batch=64)
    ),
    "resnext50-16": ModelCase(
        "large-batch", "ResNeXt-50 16×224×224", _RESNEXT, partial(models.image, 224, batch=16)
    ),
    "convnext-32": ModelCase(
        "large-batch", "ConvNeXt-T 32×224×224", _CONVNEXT, partial(models.image, 224, batch=32)
    ),
    "add-layernorm": KernelCase(
        "bandwidth",
        "add + layernorm 131072×1024",
        lambda g, x, y, scale, bias: g.layernorm(x + y, scale, bias, epsilon=1e-5),
        lambda f, x, y, scale, bias: f.layer_norm(x + y, scale.shape, scale, bias, eps=1e-5),
        (_ROWS, _ROWS),
        (_ROWS[1:], _ROWS[1:]),
    ),
    "softmax": KernelCase(
        "bandwidth", "softmax 131072×1024", lambda g, x: g.softmax(x), lambda f, x: f.softmax(x, -1), (_ROWS,)
    ),
    "transpose": KernelCase(
        "bandwidth",
        "transpose 16384×8192",
        lambda g, x: g.contiguous(g.transpose(x, (1, 0))),
        lambda f, x: x.T.contiguous(),
        ((16384, 8192),),
    ),
    "gemm-square": _gemm(4096, 4096, 4096),
    "gemm-tall": _gemm(24576, 3072, 768),
    "attention": KernelCase(
        "compute",
        "attention 4×16×2048×64",
        lambda g, q, k, v: g.softmax(q @ g.transpose(k, (0, 1, 3, 2)) * q.shape[-1] ** -0.5) @ v,
        lambda f, q, k, v: f.scaled_dot_product_attention(q, k, v),
        ((4, 16, 2048, 64),) * 3,
    ),
}
GROUPS = list(dict.fromkeys(case.group for case in CASES.values()))


def select(names: list[str]) -> list[str]:
    """The cases that these names of cases and groups stand for. No name stands for all."""
    return [name for name, case in CASES.items() if not names or name in names or case.group in names]
