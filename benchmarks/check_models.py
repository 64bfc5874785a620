"""Exports the model suite, compiles it, runs it, and compares with ONNX Runtime."""

import argparse
import importlib.util
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import models
import steps
import suite
import suite_table
from models import EXPORTERS, TOLERANCES
from steps import Record
from suite import SUITE

# A compilation starts a worker for each core that it may use, which is wasted where all are busy.
_CORES_FOR_A_JOB = 3
# Not in the `models` extra, since it is large and only one model needs it.
_CONVERTER = "`pip install tensorflow tf2onnx`"


def export(name: str, exporter: str, options: argparse.Namespace) -> Record:
    started = time.perf_counter()
    try:
        path = suite.onnx_file(name, options.folder, exporter, options.random_weights)
    except (ImportError, OSError) as error:
        needed = _CONVERTER if SUITE[name].model.by_tf2onnx else '"stridewise[models]"'
        return {"failure": f"{error}; exporting needs {needed}, and real weights the network"}
    return {"file": str(path), "export_s": time.perf_counter() - started}


def check(name: str, path: Path, precisions: list[str], target: str, device: str | None) -> Record:
    from checking import Check

    each = Check(SUITE[name], path, target, device)
    return {precision: steps.attempt(each.at, precision) for precision in precisions}


def confined(
    cores: list[int], deadline: float | None, step: Callable[..., Record], *arguments: Any
) -> Record:
    """Runs in a step's own process. Exporters are talkative, and stdout is for the table."""
    os.sched_setaffinity(0, cores)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if deadline is None:
        return steps.attempt(step, *arguments)
    with steps.interrupted_at(deadline):
        return steps.attempt(step, *arguments)


def rows_of(name: str, exporter: str, cores: list[int], options: argparse.Namespace) -> list[Record]:
    """One for each target and precision."""

    def in_process(step: Callable[..., Record], *arguments: Any) -> Record:
        if options.deadline is not None and time.monotonic() > options.deadline:
            return {"failure": "the deadline passed"}
        return steps.in_process(confined, cores, options.deadline, step, *arguments)

    entry = SUITE[name]
    precisions = [each for each in entry.precisions if options.precision in (None, each)]
    if not precisions:
        return []
    too_slow = entry.large and options.device.startswith("sim") and name not in options.names
    device = None if too_slow or options.device == "none" else options.device
    row = {
        "model": name,
        "weights": "real" if entry.model.repository and not options.random_weights else "random",
        "exporter": entry.model.fixed_exporter(options.random_weights) or exporter,
        "device": device,
    }
    row |= in_process(export, name, exporter, options)
    rows = []
    for target in options.targets:
        results = row
        if "failure" not in row:
            results = in_process(check, name, Path(row["file"]), precisions, target, device)
        rows += [row | {"target": target, "precision": x} | results.get(x, results) for x in precisions]
    return rows


def jobs(options: argparse.Namespace) -> list[tuple[str, str]]:
    """Models and exporters, with the slowest first so that none is left to finish alone."""
    found = []
    for name in sorted(
        options.names or SUITE, key=lambda name: not (SUITE[name].large or SUITE[name].has_cache)
    ):
        entry = SUITE[name]
        if entry.only_published and options.random_weights:
            print(f"{name} is left out: it exists only with its real weights", file=sys.stderr)
            continue
        if entry.needs_session and options.device == "none":
            print(f"{name} is left out: a session compiles only as it runs", file=sys.stderr)
            continue
        if entry.model.by_tf2onnx and not options.names and not importlib.util.find_spec("tf2onnx"):
            print(f"{name} is left out: it needs {_CONVERTER}", file=sys.stderr)
            continue
        exporters = [each for each in EXPORTERS if options.exporter in (each, "both")]
        is_fixed = entry.model.fixed_exporter(options.random_weights)
        found += [(name, each) for each in exporters[: 1 if is_fixed else None]]
    return found


def chips_named(text: str) -> list[str]:
    if text != "amd":
        return text.split(",")
    from stridewise.targets import amd_chips

    return [chip.name for chip in amd_chips.CHIPS]


def parse_options() -> argparse.Namespace:
    parser = models.argument_parser(__doc__, list(SUITE), (*EXPORTERS, "both"))
    parser.set_defaults(names=[])
    add = parser.add_argument
    add("--precision", choices=TOLERANCES, help="only this one")
    add(
        "--target",
        dest="targets",
        type=chips_named,
        default="gfx942",
        metavar="CHIP,...",
        help='see `stridewise targets`; "amd" stands for all of AMD\'s',
    )
    add(
        "--device",
        default="sim",
        help='"sim" (the default), "sim:check", "hip", "cuda", or "none" to only compile',
    )
    add("--random-weights", action="store_true", help="even where real ones are published; needs no network")
    add("--jobs", type=int, default=1, help="how many models to export and check at a time")
    add("--seconds", type=float, help="fail whatever is unfinished after this long")
    add("--json", type=Path, metavar="FILE", help="write the rows here as they come")
    add("--show", type=Path, nargs="+", metavar="FILE", help="only print the table of these JSON files")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.deadline = options.seconds and time.monotonic() + options.seconds
    return options


def run(options: argparse.Namespace) -> list[Record]:
    cores = sorted(os.sched_getaffinity(0))
    share = max(len(cores) // options.jobs, _CORES_FOR_A_JOB)
    turns = itertools.cycle(cores)
    rows: list[Record] = []
    pool = ThreadPoolExecutor(options.jobs)
    try:
        futures = [
            pool.submit(rows_of, *job, list(itertools.islice(turns, share)), options) for job in jobs(options)
        ]
        for future in as_completed(futures):
            for row in future.result():
                print(suite_table.line(row), file=sys.stderr, flush=True)
                rows.append(row)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    finally:
        pool.shutdown(cancel_futures=True)
    return rows


def main() -> int:
    options = parse_options()
    shown = [row for file in options.show or () for row in json.loads(file.read_text())]
    rows = shown if options.show else run(options)
    print(suite_table.table(rows))
    return 0 if rows and not any(map(suite_table.faults, rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
