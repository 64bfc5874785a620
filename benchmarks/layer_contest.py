"""The steps that layers.py takes for one layer, each in a worker process."""

import argparse
import contextlib
import functools
import gc
import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import measuring
import torch
from layer import DTYPES, Layer
from layer_export import exported
from measuring import DEVICE, Run
from steps import Record, attempt
from torch import Tensor

import stridewise as sw
from stridewise.support import cache

# The relative L2 error allowed, which is a few roundings of the type. Integers must be equal.
TOLERANCES = {"f32": 1e-4, "f16": 4e-3, "bf16": 3e-2, "i8": 0}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_GEMM_SIZE = 4096

Step = Callable[[Layer, argparse.Namespace], Record]


def saved(layer: Layer, options: argparse.Namespace) -> Path:
    name = cache.digest(f"{layer.title} {options.target}".encode())[:16]
    return options.folder / f"{name}.swx"


def take(step: Step, options: argparse.Namespace, layer: Layer) -> Record:
    """Takes a step, and tells whether it left the GPU unusable."""
    started = time.perf_counter()
    _set_up()
    record = attempt(step, layer, options)
    record[f"{step.__name__}_s"] = time.perf_counter() - started
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return {"failure": str(error).partition("\n")[0]} | record | {"spoilt": True}
    return record


@functools.cache
def _set_up() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # So that each collection has little to look at, the compilers' modules included.
    importlib.import_module("torch._inductor.compile_fx")
    gc.freeze()


def prepare(layer: Layer, options: argparse.Namespace) -> Record:
    """Compiles and checks, which can share the GPU."""
    started = time.perf_counter()
    model, keywords = exported(layer)
    export_s = time.perf_counter() - started
    program = sw.compile(model, target=options.target, **keywords)
    program.save(saved(layer, options))
    record = {
        "target": program.target,
        "export_s": export_s,
        "compile_s": time.perf_counter() - started - export_s,
    }
    record["launches"] = [[each.kernel, each.grid[0], each.block[0]] for each in program.launches]
    arguments = layer.arguments(DEVICE)
    wanted = _reference(layer, arguments)
    with _bound(program, arguments) as run:
        error = record["error"] = _error(layer, arguments, measuring.tensors(run()), wanted)
        if not error <= TOLERANCES[layer.dtype]:
            record["failure"] = f"the error is {error:.1e}"
        elif not measuring.is_repeatable(run):
            record["failure"] = "two runs differ"
    # This also fills the caches of PyTorch's compilers, so that timing takes less long.
    for peer in _peers(layer, arguments, options.inductor).values():
        attempt(peer)
    return record


def race(layer: Layer, options: argparse.Namespace) -> Record:
    """Times us and the peers, which needs the GPU to itself."""
    torch.backends.cudnn.benchmark = not options.no_cudnn_benchmark
    arguments = layer.arguments(DEVICE)
    with _bound(sw.load(saved(layer, options)), arguments) as run:
        nbytes = sum(x.nbytes for x in (*arguments, *measuring.tensors(run())))
        record: Record = {"us": measuring.cold_microseconds(run), "peers": {}}
    gc.collect()
    for name, peer in _peers(layer, arguments, options.inductor).items():
        timed = attempt(lambda peer=peer: {"us": measuring.cold_microseconds(measuring.as_graph(peer))})
        if "us" in timed:
            record["peers"][name] = timed["us"]
    nbytes += (layer.weight_count() - layer.unread) * DTYPES[layer.dtype].itemsize
    floors = (
        nbytes * _microseconds_per_byte(),
        layer.flops and layer.flops * _microseconds_per_flop(layer.dtype),
    )
    machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    return record | {"roofline_us": _launch_microseconds() + max(floors), "machine": machine}


def profile(layer: Layer, options: argparse.Namespace) -> Record:
    program = sw.load(saved(layer, options))
    with _bound(program, layer.arguments(DEVICE)) as run:
        return {"kernels": measuring.profile(run, program)}


@contextlib.contextmanager
def _bound(program: sw.Program, arguments: Sequence[Tensor]) -> Iterator[Run]:
    torch.cuda.synchronize()
    inputs = {name: arguments[int(name.removeprefix("x"))] for name in program.inputs}
    with torch.cuda.stream(_stream()), program.bind(inputs, stream=_stream()) as bound:
        yield lambda: bound.run().values()
        torch.cuda.synchronize()


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _reference(layer: Layer, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    """From the same rounded weights and inputs, in the next wider type."""
    wider = torch.float64 if layer.dtype == "f32" else torch.float32
    widened = [x.to(wider) if x.is_floating_point() else x for x in arguments]
    return layer.comparable(widened, layer.module(DEVICE).to(wider)(*widened))


def _error(
    layer: Layer, arguments: Sequence[Tensor], results: Sequence[Tensor], wanted: Sequence[Tensor]
) -> float:
    pairs = list(zip(layer.comparable(arguments, results), wanted, strict=True))
    if any(
        got.shape != want.shape or not (want.is_floating_point() or got.equal(want)) for got, want in pairs
    ):
        return torch.inf
    floats = [pair for pair in pairs if pair[1].is_floating_point()]
    return measuring.relative_error(*zip(*floats)) if floats else 0


def _peers(layer: Layer, arguments: Sequence[Tensor], inductor: bool) -> dict[str, Run]:
    """They all take the very arrays that we do."""
    module, last = layer.module(DEVICE), layer.module(DEVICE)
    formats = [_CHANNELS_LAST[x.ndim] for x in module.parameters() if x.ndim in _CHANNELS_LAST]
    if formats:
        last.to(memory_format=formats[0])
    if layer.inputs[0].order:
        module = last
    peers: dict[str, Run] = {"eager": functools.partial(module, *arguments)}
    if formats and module is not last:
        peers["channels last"] = lambda: [result.contiguous() for result in last(*arguments)]
    if inductor:
        torch.compiler.reset()
        peers["Inductor"] = functools.partial(measuring.frozen(module), *arguments)
    return peers


@functools.cache
def _launch_microseconds() -> float:
    return measuring.cold_microseconds(measuring.as_graph(torch.ones(1, device=DEVICE).neg_))


@functools.cache
def _microseconds_per_byte() -> float:
    return measuring.cold_microseconds(measuring.copy_moving(2 * measuring.COPY_BYTES)) / (
        2 * measuring.COPY_BYTES
    )


@functools.cache
def _microseconds_per_flop(dtype: str) -> float:
    """Of the vendor's product of two large squares."""
    x = (torch.randn(_GEMM_SIZE, _GEMM_SIZE, device=DEVICE) * 8).to(DTYPES[dtype])
    product = torch._int_mm if dtype == "i8" else torch.mm
    return measuring.cold_microseconds(lambda: product(x, x.T)) / (2 * _GEMM_SIZE**3)
