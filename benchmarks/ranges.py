"""Compares a program for a range of sizes with programs for single sizes, on a GPU. Weights are random.

It reports speed and memory at each size, the cost of a size's first run, and the time to compile.
"""

import argparse
import functools
import gc
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import models
import numpy as np
from models import Feeds
from steps import Record, attempt

import stridewise as sw
from stridewise.runtime import devices, sizing, stopwatch
from stridewise.runtime.plan import Plan
from stridewise.runtime.program import plan_of

# A size has only one first run, so its median takes several programs.
_LOADS = 3
# Of each kind, in turns, since a shared host's speed drifts by a third.
_COMPILATIONS = 5


@dataclass(frozen=True)
class Case:
    ranges: dict[str, tuple[int, int]]
    # The dimension of each input's changing axes.
    axes: dict[int, str]
    # Takes a size for each dimension.
    feeds: Callable[..., Feeds]
    sizes: list[tuple[int, ...]]


def _tokens(batch: int, length: int) -> Feeds:
    return models.tokens(length, batch, padding=length // 8)


def _pictures(batch: int, height: int, width: int) -> Feeds:
    pixels = models.image(max(height, width) // 2 * 2 + 2)["pixel_values"][..., :height, :width]
    return {"pixel_values": np.repeat(pixels, batch, 0)}


def _steps(length: int, batch: int) -> Feeds:
    return {"x": np.random.default_rng(0).standard_normal((length, batch, 256), np.float32)}


_TEXT = Case(
    {"batch": (1, 64), "length": (1, 512)},
    {0: "batch", 1: "length"},
    _tokens,
    [(1, 1), (1, 13), (1, 128), (1, 509), (3, 67), (8, 129), (16, 256), (37, 45), (64, 384), (64, 512)],
)
_PICTURE_AXES = {0: "batch", 2: "height", 3: "width"}
CASES = {
    "minilm": _TEXT,
    "bert": _TEXT,
    "resnet50": Case(
        {"batch": (1, 64), "height": (32, 512), "width": (32, 512)},
        _PICTURE_AXES,
        _pictures,
        [
            (1, 32, 32),
            (1, 224, 224),
            (1, 509, 383),
            (3, 97, 161),
            (8, 224, 224),
            (17, 300, 200),
            (64, 224, 224),
            (64, 512, 512),
        ],
    ),
    "detr": Case(
        {"batch": (1, 8), "height": (64, 1344), "width": (64, 1344)},
        _PICTURE_AXES,
        _pictures,
        [(1, 64, 64), (1, 256, 256), (1, 800, 1066), (2, 481, 641), (5, 320, 193), (8, 1344, 1344)],
    ),
    "lstm": Case(
        {"length": (1, 256), "batch": (1, 64)},
        {0: "length", 1: "batch"},
        _steps,
        [(1, 1), (13, 1), (35, 20), (67, 3), (256, 64)],
    ),
}


def exported(name: str, folder: Path, exporter: str) -> Path:
    import torch

    case, path = CASES[name], folder / f"{name}-ranged-{exporter}.onnx"
    if not path.exists():
        if name == "lstm":
            module, exporter = torch.nn.LSTM(256, 256, 2, bidirectional=True), "torchscript"
        else:
            module = models.torch_module(models.MODELS[name], random_weights=True)
        # An exporter takes a size of 1 for fixed.
        feeds = case.feeds(*next(each for each in case.sizes if min(each) > 1))
        outputs = models.MODELS[name].outputs if name in models.MODELS else ("y", "h", "c")
        with models.appearing_whole(path) as partial:
            models.export(module, feeds, outputs, partial, exporter, case.axes)
    return path


def compile_to(path: Path, model: Path, dims: Mapping[str, Any], precision: str) -> float:
    """Gives the seconds that compiling took."""
    compile_model = sw.compile
    started = time.perf_counter()
    program = compile_model(model, dims=dims, precision=precision)
    seconds = time.perf_counter() - started
    program.save(path)
    return seconds


def cold_seconds(scratch: Path, model: Path, dims: Mapping[str, Any], precision: str) -> float:
    """In a new process with an empty cache."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder, _pool(1, STRIDEWISE_CACHE_DIR=folder) as pool:
        return pool.submit(compile_to, Path(folder, "cold.swx"), model, dims, precision).result()


def _pool(workers: int, **environment: str) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(workers, context, initializer=_set_environment, initargs=(environment,))


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)


def _on_device(feeds: Feeds) -> dict[str, Any]:
    import measuring
    import torch

    return {name: torch.from_numpy(np.ascontiguousarray(x)).to(measuring.DEVICE) for name, x in feeds.items()}


def first_runs(path: Path, case: Case) -> list[float]:
    """For each size in turn, the ms that a newly loaded program takes longer in its first run."""
    import torch

    def waited_for(inputs: dict[str, Any]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        ranged.run(inputs)
        torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1e3

    ranged, extras = sw.load(path), []
    # Or a collection of PyTorch's objects, which takes 100 ms, may fall within a first run.
    gc.collect()
    # Loading the weights and the kernels is not the cost of a new size.
    waited_for(_on_device(case.feeds(*(least + 1 for least, _ in case.ranges.values()))))
    for inputs in (_on_device(case.feeds(*sizes)) for sizes in case.sizes):
        first, *later = (waited_for(inputs) for _ in range(6))
        extras.append(first - min(later))
    return extras


def compare(ranged: sw.Program, fixed: sw.Program, feeds: Feeds, profile: bool) -> Record:
    import measuring

    inputs, results = _on_device(feeds), []
    row: Record = {}
    for kind, program in (("ranged", ranged), ("fixed", fixed)):
        plan = sizing.for_shapes(plan_of(program), [feeds[name].shape for name in program.inputs])
        with program.bind(inputs) as bound:
            is_long = measuring.milliseconds(bound.run, 1) > 2
            row[f"{kind}_ms"] = measuring.milliseconds(bound.run, 1 if is_long else 10)
            results.append([x.float() for x in measuring.tensors(bound.run().values())])
            if profile:
                row[f"{kind}_profile"] = _microseconds_by_launch(plan)
        row[f"{kind}_launches"] = len(plan.launches)
        row[f"{kind}_scratch_bytes"] = plan.arena_bytes + sum(plan.result_bytes)
        row[f"{kind}_bytes"] = row[f"{kind}_scratch_bytes"] + plan.constants.nbytes
    return row | {"difference": measuring.relative_error(*results)}


def _microseconds_by_launch(plan: Plan) -> list[tuple[str, float]]:
    """Each distinct one is timed apart from the others."""
    gpu, times = devices.find_gpu(plan.target), {}
    assert gpu
    with gpu.current():
        module = gpu.load(plan)
        for launch in {launch.kernel: launch for launch in plan.launches}.values():
            times[launch.kernel] = stopwatch.Operands(gpu, launch).seconds(module, launch) * 1e6
    return [(launch.kernel, times[launch.kernel]) for launch in plan.launches]


def summary(rows: list[Record]) -> str:
    lines = [
        f"{'model':11}{'sizes':17} ranged ms  fixed ms  speed  launches  memory  scratch  first run  error"
    ]
    for row in (row for row in rows if "ranged_ms" in row):
        lines.append(
            f"{row['model']:10} {'x'.join(map(str, row['sizes'])):16} "
            f"{row['ranged_ms']:10.3f}{row['fixed_ms']:10.3f}"
            f"{_speed(row):7.2f}{row['ranged_launches']:5} /{row['fixed_launches']:4}"
            f"{row['ranged_bytes'] / row['fixed_bytes']:7.2f}"
            f"{row['ranged_scratch_bytes'] / row['fixed_scratch_bytes']:9.2f}"
            f"{row['first_extra_ms']:+8.1f} ms{row['difference']:12.1e}"
        )
    for name in dict.fromkeys(row["model"] for row in rows):
        if speeds := [_speed(row) for row in rows if row["model"] == name and "ranged_ms" in row]:
            lines.append(f"{name}: speed {statistics.geometric_mean(speeds):.2f}, at worst {min(speeds):.2f}")
    for row in (row for row in rows if "ranged_seconds" in row):
        lines.append(
            "{model}: compiles in {ranged_seconds:.1f} s, fixed in {fixed_seconds:.1f} s".format(**row)
        )
    lines += ["{model} {sizes} failed: {failure}".format(**row) for row in rows if "failure" in row]
    return "\n".join(lines)


def _speed(row: Record) -> float:
    return row["fixed_ms"] / row["ranged_ms"]


def measure(options: argparse.Namespace, scratch: Path) -> list[Record]:
    rows: list[Record] = []
    with _pool(min(len(os.sched_getaffinity(0)), 12), OMP_NUM_THREADS="4") as pool:
        exports = {
            name: pool.submit(exported, name, options.folder, options.exporter) for name in options.names
        }
        files = {name: export.result() for name, export in exports.items()}
        jobs = [
            pool.submit(compile_to, scratch / f"{name}{sizes}.swx", files[name], dims, options.precision)
            for name in ([] if options.only_compile_time else files)
            for sizes, dims in _dims_by_sizes(CASES[name]).items()
        ]
        for job in jobs:
            job.result()
    for name in [] if options.only_compile_time else files:
        case, path = CASES[name], scratch / f"{name}{()}.swx"
        ranged, extras = sw.load(path), zip(*(first_runs(path, case) for _ in range(_LOADS)))
        for sizes, extra in zip(case.sizes, extras):
            fixed, feeds = sw.load(scratch / f"{name}{sizes}.swx"), case.feeds(*sizes)
            row = attempt(functools.partial(compare, ranged, fixed, feeds, options.profile))
            first = {"first_extra_ms": statistics.median(extra), "most_first_extra_ms": max(extra)}
            rows.append({"model": name, "sizes": sizes} | first | row)
            _write(rows, options.json)
    for name in files if options.compile_time or options.only_compile_time else []:
        case = CASES[name]
        middle = {dim: max(math.isqrt(least * greatest), 2) for dim, (least, greatest) in case.ranges.items()}
        turns = [
            [cold_seconds(scratch, files[name], dims, options.precision) for dims in (case.ranges, middle)]
            for _ in range(_COMPILATIONS)
        ]
        ranged_seconds, fixed_seconds = map(statistics.median, zip(*turns))
        rows.append({"model": name, "ranged_seconds": ranged_seconds, "fixed_seconds": fixed_seconds})
    return rows


def _write(rows: list[Record], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(rows, indent=1) + "\n")


def _dims_by_sizes(case: Case) -> dict[tuple[int, ...], Mapping[str, Any]]:
    return {(): case.ranges} | {sizes: dict(zip(case.ranges, sizes)) for sizes in case.sizes}


def main() -> None:
    parser = models.argument_parser(__doc__, list(CASES))
    parser.add_argument("--precision", choices=models.TOLERANCES, default="f16")
    parser.add_argument("--compile-time", action="store_true", help="also time cold compilations")
    parser.add_argument("--only-compile-time", action="store_true", help="time those alone, with no GPU")
    parser.add_argument("--profile", action="store_true", help="also put each kernel's time in the JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows here as they come")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = measure(options, Path(scratch))
    _write(rows, options.json)
    print(summary(rows))


if __name__ == "__main__":
    main()
