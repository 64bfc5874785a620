"""What check_gpu.py times: single layers, and whole models. None of them needs PyTorch to run."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import models
from models import Feeds

import stridewise as sw
from stridewise.runtime.samples import seeded_inputs
from stridewise.tools import verification
from stridewise.tools.self_test.layers import Layer, attention, conv, layer

_SMALL_DETR = Path(__file__).resolve().parent.parent / "examples" / "small_detr.py"


@dataclass(frozen=True)
class Workload:
    program: sw.Program
    feeds: Feeds
    reference: Feeds
    tolerance: float
    # What peers.py calls it, if it has it.
    peer_layer: str | None = None


def _layer(layer: Layer, peer_layer: str | None = None, *, target: str) -> Workload:
    program, tolerance = sw.compile(layer.graph(), target=target), models.TOLERANCES[layer.dtype]
    return Workload(program, layer.feeds(), {"y": layer.expected()}, tolerance, peer_layer)


def _small_detr(*, target: str) -> Workload:
    model = runpy.run_path(str(_SMALL_DETR))["build"]()
    program = sw.compile(model, target=target, precision="f16")
    feeds = seeded_inputs(program.inputs)
    return Workload(program, feeds, verification.reference_outputs(model, feeds), models.TOLERANCES["f16"])


def _reference_model(name: str, *, target: str) -> Workload:
    path, feeds = models.onnx_file(name), models.MODELS[name].inputs()
    shapes = {key: feed.shape for key, feed in feeds.items()}
    program = sw.compile(path, target=target, shapes=shapes, precision="f16")
    return Workload(program, feeds, verification.reference_outputs(path, feeds), models.TOLERANCES["f16"])


# Each takes the target.
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "gemm-f16": partial(_layer, layer(sw.Graph.matmul, "f16", (4096, 4096), (4096, 4096)), "matmul"),
    "gemm-f32": partial(_layer, layer(sw.Graph.matmul, "f32", (2048, 2048), (2048, 2048)), "matmul"),
    "conv": partial(_layer, layer(conv, "f16", (8, 56, 56, 128), (128, 3, 3, 128)), "conv"),
    "attention": partial(_layer, layer(attention, "f16", *[(16, 1024, 64)] * 3), "attention"),
    "attention-128": partial(_layer, layer(attention, "f16", *[(20, 2048, 128)] * 3), "attention"),
    "softmax": partial(_layer, layer(sw.Graph.softmax, "f32", (8192, 1024))),
    "small-detr": _small_detr,
    **{name: partial(_reference_model, name) for name in models.MODELS},
}


def at_hand() -> list[str]:
    """All but the reference models that would first have to be downloaded or exported."""
    absent = [name for name in models.MODELS if not (models.DEFAULT_FOLDER / f"{name}.onnx").exists()]
    return [name for name in WORKLOADS if name not in absent]
