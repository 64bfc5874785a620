"""Times models and single kernels on a GPU beside PyTorch. Weights are random, so it needs no network.

Each case has a process of its own. They all prepare at once, and then take turns on the GPU.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import cases
import models
import results
from cases import CASES, GROUPS, ModelCase
from results import BACKENDS, OURS, TUNED
from steps import Record, attempt

# How long after the deadline a process is ended. By then it should have given up on torch.compile.
_GRACE_SECONDS = 20


def serve(name: str, options: argparse.Namespace, scratch: Path, deadline: float, pipe: Connection) -> None:
    """Prepares, and then sends the rows of each method that it is asked for. None ends each answer."""
    # In a group of their own, this process and its compilers can be ended together.
    os.setpgid(0, 0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def work() -> Record:
        from contest import Contest

        contest = Contest(name, options, scratch, deadline)
        while True:
            pipe.send(None)
            for row in getattr(contest, pipe.recv())():
                pipe.send(row)

    pipe.send(attempt(work))


class CaseProcess:
    def __init__(self, name: str, options: argparse.Namespace, scratch: Path, deadline: float) -> None:
        self.name, self.is_stopped = name, False
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=serve, args=(name, options, scratch, deadline, far_end))
        self._process.start()
        far_end.close()

    def rows(self, request: str | None, deadline: float) -> Iterator[Record]:
        """The answer to a request; with none, to the start. A dead or late process gives a failure."""
        failure = "the deadline passed"
        try:
            if request:
                self._pipe.send(request)
            while self._pipe.poll(max(deadline - time.monotonic(), 0)):
                if (row := self._pipe.recv()) is None:
                    return
                if "runner" not in row:
                    failure = row["failure"]
                    break
                yield row
        except (EOFError, OSError):
            self._process.join(_GRACE_SECONDS)
            failure = f"its process ended with status {self._process.exitcode}"
        self.stop()
        yield {"runner": "process" if request else OURS, "failure": failure}

    def stop(self) -> None:
        if not self.is_stopped and self._process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
        self.is_stopped = True


def measure(names: list[str], options: argparse.Namespace) -> Generator[Record, None, None]:
    # Left alone, each process would take every core for its threads and for Inductor's compilers.
    share = max(len(os.sched_getaffinity(0)) // len(names), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(share))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(share, 4)))
    # The profiler goes last, since launches stay slower once it has been attached.
    requests = ["default_rows", *["tuned_rows"] * options.tune, *["profile_rows"] * options.profile]
    started = time.monotonic()
    prepared_by = started + options.deadline
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        processes = []
        for name in names:
            processes.append(CaseProcess(name, options, Path(scratch), prepared_by))
            stack.callback(processes[-1].stop)
        for request in [None, *requests]:
            for process in (process for process in processes if not process.is_stopped):
                case = CASES[process.name]
                about = {"case": process.name, "title": case.title, "group": case.group}
                deadline = time.monotonic() + options.deadline if request else prepared_by + _GRACE_SECONDS
                for row in process.rows(request, deadline):
                    yield (
                        about
                        | {"is_model": isinstance(case, ModelCase), "precision": options.precision}
                        | row
                    )
                done = (request or "prepared").replace("_", " ")
                print(f"{time.monotonic() - started:4.0f} s  {process.name}: {done}", file=sys.stderr)


def argument_parser() -> argparse.ArgumentParser:
    def known(word: str) -> str:
        if word not in (*CASES, *GROUPS):
            raise argparse.ArgumentTypeError(f"choose from {', '.join([*CASES, *GROUPS])}")
        return word

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("names", nargs="*", type=known, help=f"cases ({', '.join(CASES)}) or groups ({', '.join(GROUPS)})")
    add("--precision", choices=models.TOLERANCES, default="f16")
    add("--target", metavar="CHIP", help="by default, the GPU's own")
    add("--json", type=Path, metavar="FILE", help="write the results here; with --chart, read them")
    add("--no-peers", action="store_true", help="do not time PyTorch")
    add("--no-inductor", action="store_true", help="do not time Inductor, which takes minutes to compile")
    add("--backend", action="append", choices=BACKENDS, default=[], help="also time us through torch.compile")
    add("--tune", action="store_true", help="also time the program that tune=True gives")
    add("--profile", action="store_true", help="also time each of our kernels among the others")
    add("--deadline", type=float, default=210, metavar="SECONDS", help="for preparing, and for each turn")
    add("--folder", type=Path, default=models.DEFAULT_FOLDER, help="where the ONNX files are kept")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--compare", nargs=2, type=Path, metavar=("OLD.json", "NEW.json"), help="only compare two files")
    instead("--chart", type=Path, metavar="FILE.svg", help="only draw the results in the --json file")
    return parser


def main() -> int:
    parser = argument_parser()
    options = parser.parse_args()
    if options.chart and not options.json:
        parser.error("--chart needs --json, the results to draw")
    try:
        if options.compare:
            text, regressed = results.compare(*(json.loads(path.read_text()) for path in options.compare))
            print(text)
            return int(regressed)
        if options.chart:
            results.draw_chart(json.loads(options.json.read_text()), options.chart)
            return 0
        if options.json:
            options.json.write_text("[]\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    # Unwinding ends the processes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    rows: list[Record] = []
    try:
        with contextlib.closing(measure(cases.select(options.names), options)) as measured:
            for row in measured:
                rows.append(row)
                if options.json:
                    options.json.write_text(json.dumps(rows, indent=1) + "\n")
    finally:
        print(*results.profiles(rows), results.summary(rows), sep="\n")
    return int(any("failure" in row for row in rows if row["runner"] in (OURS, TUNED, *BACKENDS, "process")))


if __name__ == "__main__":
    sys.exit(main())
