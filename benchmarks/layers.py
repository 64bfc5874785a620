"""Draws layers at random, checks them, and ranks our time against PyTorch's best and the roofline.

All cores export, compile and check at once. One process then times, with the GPU to itself.
"""

import argparse
import importlib.util
import itertools
import json
import logging
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import layer_contest as contest
import layer_survey
import layer_table
import torch
from layer import Layer
from layer_draws import FAMILIES, FIXED, drawn
from steps import Record, in_workers

# How long one layer may take, in seconds, before its process counts as hung.
_PATIENCE = {contest.prepare: 120, contest.race: 15, contest.profile: 15}
_INDUCTOR_PATIENCE = 120
# Of the time allowed for timing, what is kept for profiling.
_PROFILING_SHARE = 0.15


def select(options: argparse.Namespace) -> list[Layer]:
    fixed = [layer for layer in FIXED if options.fixed and layer.family in (options.families or FAMILIES)]
    layers = [*fixed, *itertools.islice(drawn(options.seed, options.families), options.count)]
    return list({layer.title: layer for layer in layers if options.match in layer.title}.values())


def _take(
    step: contest.Step, layers: Sequence[Layer], options: argparse.Namespace, deadline: float
) -> Iterator[tuple[Layer, Record]]:
    workers = options.jobs if step is contest.prepare else 1
    patience = _PATIENCE[step] + _INDUCTOR_PATIENCE * options.inductor
    started, count = time.monotonic(), 0
    for layer, record in in_workers(
        partial(contest.take, step, options), layers, workers, patience, deadline
    ):
        count += 1
        yield layer, record
    print(
        f"{step.__name__}: {count} of {len(layers)} layers in {time.monotonic() - started:.0f} s",
        file=sys.stderr,
    )


def _record_file(layer: Layer, options: argparse.Namespace) -> Path:
    return contest.saved(layer, options).with_suffix(".json")


def prepare(layers: Sequence[Layer], options: argparse.Namespace) -> bool:
    """Whether all went well."""
    options.folder.mkdir(parents=True, exist_ok=True)
    for layer in layers:
        _record_file(layer, options).unlink(missing_ok=True)
    is_well = True
    for layer, record in _take(contest.prepare, layers, options, time.monotonic() + options.seconds):
        _record_file(layer, options).write_text(json.dumps(record))
        if "failure" in record:
            is_well = False
            print(f"FAILED {layer.title}: {record['failure']}", file=sys.stderr)
    return is_well


def measure(layers: Sequence[Layer], rows: dict[str, Record], options: argparse.Namespace) -> None:
    """Adds to each layer's row as it goes, so that an interrupted run keeps its results."""
    started, ready = time.monotonic(), []
    for layer in (layer for layer in layers if _record_file(layer, options).exists()):
        rows[layer.title] |= json.loads(_record_file(layer, options).read_text())
        ready += [layer] * ("failure" not in rows[layer.title])
    for layer, record in _take(
        contest.race, ready, options, started + options.seconds * (1 - _PROFILING_SHARE)
    ):
        rows[layer.title] |= record
    # The profiler goes last, since launches stay slower once it has been attached.
    slow = [
        row
        for row in layer_table.worst_first(list(rows.values()))
        if layer_table.ratio(row) < layer_table.SLOW
    ]
    by_title = {layer.title: layer for layer in layers}
    several = [by_title[row["title"]] for row in slow if len(row["launches"]) > 1]
    for layer, record in _take(contest.profile, several, options, started + options.seconds):
        rows[layer.title]["kernels"] = record.get("kernels", [])


def survey(layers: Sequence[Layer], options: argparse.Namespace) -> int:
    step, deadline = partial(layer_survey.survey, chips=options.survey), time.monotonic() + options.seconds
    found = in_workers(step, layers, options.jobs, _PATIENCE[contest.prepare], deadline)
    records = {layer.title: record for layer, record in found}
    rows = [{"title": x.title, "family": x.family} | records[x.title] for x in layers if x.title in records]
    print(layer_survey.report(rows, options.survey))
    _write(rows, options)
    return int(any("failure" in row for row in rows))


def _write(rows: Sequence[Record], options: argparse.Namespace) -> None:
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


def argument_parser() -> argparse.ArgumentParser:
    def known(word: str) -> str:
        if word not in FAMILIES:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(FAMILIES)}")
        return word

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("families", nargs="*", type=known, help=", ".join(FAMILIES))
    add("--seed", type=int, default=0)
    add("--count", type=int, default=200, help="how many layers to draw")
    add("--fixed", action="store_true", help="also take the fixed list of hard layers")
    add("--match", default="", metavar="TEXT", help="keep only the layers whose titles have this")
    add("--target", metavar="CHIP", help="by default, the GPU's own")
    add("--inductor", action="store_true", help="also time Inductor with freezing")
    add("--no-cudnn-benchmark", action="store_true", help="do not let PyTorch time convolution algorithms")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many layers to prepare at once")
    add("--seconds", type=float, default=math.inf, help="for preparing, and again for timing")
    add("--folder", type=Path, help="where the programs are kept between --prepare and --time")
    add("--json", type=Path, metavar="FILE", help="write the rows here")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--list", action="store_true", help="only name the layers")
    only("--survey", nargs="+", metavar="CHIP", help="only list the hazards on these AMD chips; needs no GPU")
    only("--prepare", action="store_true", help="only compile and check")
    only("--time", action="store_true", help="only time what was prepared")
    return parser


def run(options: argparse.Namespace) -> int:
    layers = select(options)
    if options.list:
        print(*(layer.title for layer in layers), sep="\n")
        return 0
    if options.survey:
        return survey(layers, options)
    if not options.time:
        is_well = prepare(layers, options)
        if options.prepare:
            return int(not is_well)
    rows = {x.title: {"title": x.title, "family": x.family, "is_fixed": x in FIXED} for x in layers}
    try:
        measure(layers, rows, options)
    finally:
        print(layer_table.report(list(rows.values())), flush=True)
        _write(list(rows.values()), options)
    return int(any("failure" in row for row in rows.values()))


def _has_gpu() -> bool:
    """Asked in a worker, since a process that has asked cannot fork any that use the GPU."""
    ((_, record),) = in_workers(lambda _: {"has": torch.cuda.is_available()}, [None], 1, 60, math.inf)
    return record.get("has", False)


def main() -> int:
    parser = argument_parser()
    options = parser.parse_args()
    if (options.prepare or options.time) and not options.folder:
        parser.error("--prepare and --time need --folder")
    if options.jobs < 1 or options.count < 0:
        parser.error("--jobs must be positive, and --count cannot be negative")
    if not (options.list or options.time or importlib.util.find_spec("onnxscript")):
        parser.error('PyTorch\'s exporter needs onnxscript; install it, or the extra "models"')
    if not (options.list or options.survey or options.time or _has_gpu()):
        parser.error("PyTorch finds no GPU; --survey needs none")
    # Each worker has one core.
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    logging.disable(logging.WARNING)
    # Unwinding ends the workers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        return run(options)


if __name__ == "__main__":
    sys.exit(main())
