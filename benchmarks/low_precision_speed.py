"""Times int8 and fp8 on a GPU: products beside the vendor's library, and models beside our own f16.

Weights are random, so it needs no network.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import models
import numpy as np
from cases import CASES, ModelCase
from steps import Record, in_process
from suite import SUITE

import stridewise as sw
from stridewise.support import dtypes

_SIDE, _RUNS_PER_SAMPLE = 4096, 10
_BERT_LARGE = ModelCase(
    "", "BERT-large 32×384", SUITE["bert-large"].model, partial(models.tokens, 384, batch=32)
)
MODELS: dict[str, tuple[Any, str]] = {
    "resnet50": (CASES["resnet50-64"], "int8"),
    "bert-large": (_BERT_LARGE, "fp8"),
}
PRODUCTS = {"gemm-int8": "i8", "gemm-fp8": "f8e4m3fn"}
# It keeps a product of fp8 within f16.
_SCALE = 2.0**-12


def export(name: str, folder: Path) -> Record:
    return {"path": MODELS[name][0].onnx_file(folder)}


def compile_model(name: str, path: Path, precision: str, saved: Path) -> Record:
    samples = None if precision == "f16" else [{key: x[:1] for key, x in MODELS[name][0].inputs().items()}]
    started = time.perf_counter()
    sw.compile(path, precision=precision, calibration=samples).save(saved)
    return {"seconds": time.perf_counter() - started}


def prepare(name: str, folder: Path, scratch: Path) -> dict[str, Record]:
    path, precisions = in_process(export, name, folder)["path"], ("f16", MODELS[name][1])

    def compiled(precision: str) -> Record:
        saved = scratch / f"{name}-{precision}.swx"
        return in_process(compile_model, name, path, precision, saved) | {"saved": saved}

    with ThreadPoolExecutor() as threads:
        return dict(zip(precisions, threads.map(compiled, precisions)))


def timed(program: sw.Program, feeds: dict[str, Any], runs_per_sample: int) -> tuple[float, Any]:
    """The milliseconds, and the first output."""
    import measuring
    import torch

    bound = program.bind(feeds, stream=(stream := torch.cuda.Stream()))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        ms = measuring.milliseconds(bound.run, runs_per_sample)
        return ms, measuring.tensors(bound.run().values())[0].float().cpu()


def show_model(name: str, prepared: dict[str, Record]) -> None:
    import measuring
    import torch

    case, precision = MODELS[name]
    feeds = {key: torch.from_numpy(x).to(measuring.DEVICE) for key, x in case.inputs().items()}
    (peer, want), (ours, got) = (timed(sw.load(each["saved"]), feeds, 1) for each in prepared.values())
    error, seconds = measuring.relative_error([got], [want]), prepared[precision]["seconds"]
    show(f"{case.title}, {precision}", ours, peer, "our f16", error, f"{seconds:.0f}")


def show_product(type_name: str) -> None:
    import measuring
    import torch

    normal = np.random.default_rng(0).standard_normal((2, _SIDE, _SIDE), np.float32)
    arrays, is_int8 = (normal * 30).clip(-127, 127).astype(dtypes.BY_NAME[type_name]), type_name == "i8"
    g, wide = sw.Graph(), "i32" if is_int8 else "f32"
    product = g.cast(g.input("x", arrays[0].shape, type_name), wide) @ g.transpose(
        g.cast(g.constant(arrays[1]), wide)
    )
    g.output("y", product if is_int8 else g.cast(product * _SCALE, "f16"))

    x, w = (
        torch.from_numpy(arrays.view(np.int8))
        .to(measuring.DEVICE)
        .view(torch.int8 if is_int8 else torch.float8_e4m3fn)
    )
    scales = torch.tensor(_SCALE, device=measuring.DEVICE), torch.tensor(1.0, device=measuring.DEVICE)
    theirs = (
        partial(torch._int_mm, x, w.T)
        if is_int8
        else partial(torch._scaled_mm, x, w.T, *scales, out_dtype=torch.float16)
    )
    ours, got = timed(sw.compile(g), {"x": x}, _RUNS_PER_SAMPLE)
    exact = (x.double() @ w.double().T * (1 if is_int8 else _SCALE)).cpu()
    peer, error = measuring.milliseconds(theirs, _RUNS_PER_SAMPLE), measuring.relative_error([got], [exact])
    show(f"GEMM {_SIDE}³, {'int8' if is_int8 else 'fp8'}", ours, peer, "cuBLAS", error)


def show(title: str, ours: float, peer: float, which: str, error: float, seconds: str = "") -> None:
    print(
        f"| {title} | {ours:.3f} | {peer:.3f} | {which} | {peer / ours:.2f} | {error:.1e} | {seconds} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*PRODUCTS, *MODELS], default=[*PRODUCTS, *MODELS])
    parser.add_argument(
        "--folder", type=Path, default=models.DEFAULT_FOLDER, help="where the ONNX files are kept"
    )
    options = parser.parse_args()
    print("| case | ours | peer | which | ratio | error | compile, s |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        names = (name for name in options.cases if name in MODELS)
        preparing = {name: threads.submit(prepare, name, options.folder, Path(scratch)) for name in names}
        for name in options.cases:
            if name in PRODUCTS:
                show_product(PRODUCTS[name])
            else:
                show_model(name, preparing[name].result())


if __name__ == "__main__":
    main()
