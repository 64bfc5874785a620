"""Runs the self-test, the numerical tests and the benchmarks on an AMD GPU, and writes one report.

Each step has a process of its own, and the report grows as they end, so a fault on the GPU loses one step.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import peers
import workloads
from models import Feeds
from steps import Record, attempt, in_process

import stridewise as sw
from stridewise.runtime import devices, stopwatch
from stridewise.runtime.gpu import GpuDevice
from stridewise.targets import chips
from stridewise.tools import verification

ROOT = Path(__file__).resolve().parent.parent
NUMERICAL_TESTS = ("codegen", "passes", "test_random_graphs.py", "test_known_faults.py", "test_minilm.py")
# MIOpen and MIGraphX compile and try kernels first.
PEER_SECONDS = 600

Write = Callable[[str], None]


def benchmark(name: str, index: int, pythons: list[str]) -> Record:
    gpu = devices.open_gpu("hip", index)
    workload = workloads.WORKLOADS[name](target=gpu.chip)
    program = workload.program
    with gpu.current():
        inputs = stopwatch.upload(gpu, workload.feeds, program.inputs)
        with program.bind(inputs, device=gpu.name) as bound:
            outputs = {key: np.asarray(output) for key, output in bound.run().items()}
            seconds = stopwatch.seconds_per_run(gpu, bound.run, peers.BATCH_SECONDS)
    record = {"launches": len(program.launches), "seconds": seconds, **judged(outputs, workload)}
    if workload.peer_layer:
        record["peers"] = {
            peer: attempt(benchmark_peer, peer, workload, index, pythons) for peer in peers.PEERS
        }
    return record


def benchmark_peer(peer: str, workload: workloads.Workload, index: int, pythons: list[str]) -> Record:
    """In the first Python that has it. The record is empty if none does."""
    # MIGraphX takes the first GPU that it sees.
    visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = os.environ | {"HIP_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / peers.INPUTS, *workload.feeds.values())
        for python in pythons:
            command = [python, peers.__file__, peer, str(workload.peer_layer), name]
            finished = subprocess.run(
                command,
                env=environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=PEER_SECONDS,
            )
            if finished.returncode:
                *_, last_words = f"status {finished.returncode}", *finished.stderr.strip().splitlines()
                return {"failure": last_words}
            if (folder / peers.RECORD).exists():
                record = json.loads((folder / peers.RECORD).read_text())
                return record | judged({"y": np.load(folder / peers.RESULT)}, workload)
    return {}


def judged(outputs: Feeds, workload: workloads.Workload) -> Record:
    error = max(verification.relative_error(outputs[key], want) for key, want in workload.reference.items())
    failure = (
        {} if error < workload.tolerance else {"failure": f"the error is not under {workload.tolerance}"}
    )
    return {"error": error, **failure}


def run_module(*words: str) -> tuple[bool, str]:
    """Whether it succeeded, and all that it printed."""
    finished = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return finished.returncode == 0, finished.stdout.strip()


def report_self_test(gpu: GpuDevice, names: list[str], write: Write) -> bool:
    passed, printed = run_module("stridewise", "check", "--device", gpu.name, *names)
    write(printed)
    return passed


def report_tests(gpu: GpuDevice, selection: str, write: Write) -> bool:
    paths = [str(Path("test", name)) for name in NUMERICAL_TESTS]
    # With a worker, pytest outlives a test that kills its process.
    flags = ["--target", gpu.chip, "--device", gpu.name, "-k", selection, "-n", "1", "-q", "--tb=short"]
    passed, printed = run_module("pytest", *paths, *flags)
    write(f"```\n{printed}\n```")
    return passed


def report_benchmarks(gpu: GpuDevice, names: list[str], pythons: list[str], write: Write) -> bool:
    """A peer that fails is reported, and fails nothing of ours."""
    write("| benchmark | launches | ms | relative error | result |\n|---|---|---|---|---|")
    records = {}
    for name in names:
        record = records[name] = in_process(benchmark, name, gpu.index, pythons)
        write(row(name, record.get("launches", "-"), *figures(record), record.get("failure", "ok")))
    if compared := {name: record for name, record in records.items() if "peers" in record}:
        write("\n## Beside ROCm's libraries\n\nA speed above 1 means that Stridewise is faster.\n")
        write("| benchmark | peer | its ms | its relative error | our speed |\n|---|---|---|---|---|")
    for name, record in compared.items():
        for peer, its in record["peers"].items():
            failure = "ours is wrong" if "failure" in record else its.get("failure")
            speed = (failure or f"{its['seconds'] / record['seconds']:.2f}") if its else "not installed"
            write(row(name, f"{peer} {its.get('version', '')}".strip(), *figures(its), speed))
    return not any("failure" in record for record in records.values())


def figures(record: Record) -> tuple[str, str]:
    return (f"{record['seconds'] * 1e3:.4f}", f"{record['error']:.1e}") if "seconds" in record else ("-", "-")


def row(*cells: object) -> str:
    return f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |"


def main() -> int:
    def known(name: str) -> str:
        if name not in workloads.WORKLOADS:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(workloads.WORKLOADS)}")
        return name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", type=known, help=", ".join(workloads.WORKLOADS))
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.md"), metavar="FILE")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="which tests to run, as in pytest")
    parser.add_argument("--checks", nargs="+", default=[], metavar="NAME", help="of `stridewise check`")
    parser.add_argument(
        "--peer-python",
        action="append",
        default=[],
        metavar="PATH",
        help="one with ROCm's PyTorch or MIGraphX",
    )
    options = parser.parse_args()
    if missing := [python for python in options.peer_python if not shutil.which(python)]:
        parser.error(f"--peer-python: {missing[0]} is not a program")
    pythons = list(dict.fromkeys([*reversed(options.peer_python), sys.executable]))
    # Tests that name no device must not follow a setting that points elsewhere.
    os.environ.pop("STRIDEWISE_DEVICE", None)
    try:
        gpu = devices.choose_for_chip(chips.find_target(chips.default_name("hip")).name, "hip")
        assert isinstance(gpu, GpuDevice)
        file = options.output.open("w", buffering=1)
    except (sw.Error, OSError) as error:
        print(f"check-gpu: error: {error}", file=sys.stderr)
        return 1

    def write(text: str) -> None:
        print(text, file=file)
        print(text, flush=True)

    with file:
        passed = report_self_test(gpu, options.checks, write)
        write("\n## Numerical tests\n")
        passed &= report_tests(gpu, options.k, write)
        write("\n## Benchmarks\n")
        passed &= report_benchmarks(gpu, options.names or workloads.at_hand(), pythons, write)
        write("\nEverything passed." if passed else "\nSomething FAILED.")
    print(f"The report is in {options.output}", file=sys.stderr)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
