"""Times models through `torch.compile(backend="stridewise")`, beside the same models from ONNX and Inductor.

All run in f16. Each model has a process of its own, and they take turns. Weights are random.
"""

import functools
import statistics
from pathlib import Path
from typing import Any

import measuring
import models
import torch
import torch._inductor.config
from cases import CASES, ModelCase
from measuring import DEVICE, Run
from steps import Record, attempt, in_process

import stridewise as sw
from stridewise.pytorch import backend

ONNX, FROZEN, UNFROZEN, INDUCTOR = "from ONNX", "`freeze`", "default", "Inductor"
RUNNERS = ONNX, FROZEN, UNFROZEN, INDUCTOR
_HEADINGS = {
    "gpu_ms": "GPU, ms",
    "call_ms": "call, ms",
    "kept_ms": "call with results kept, ms",
    "host_us": "host, µs",
    "error": "error",
}
_MOST_KEPT_BYTES = 1 << 32
# Longer than any call takes the host.
_HEAD_START_CYCLES = 4_000_000


class Subject:
    def __init__(self, case: ModelCase, folder: Path) -> None:
        torch.set_grad_enabled(False)
        torch._dynamo.config.allow_rnn = True
        self._case, self._folder = case, folder
        module = models.torch_module(case.model, random_weights=True).to(DEVICE)
        self._inputs = {name: torch.from_numpy(feed).to(DEVICE) for name, feed in case.inputs().items()}
        self._reference = _listed(module(*self._inputs.values()))
        self.module = module.to(dtype=torch.float16, memory_format=torch.channels_last)
        narrowed = (x.half() if x.is_floating_point() else x for x in self._inputs.values())
        self.arguments = [
            x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in narrowed
        ]

    def prepare(self, runner: str) -> Run:
        if runner == ONNX:
            program = sw.compile(self._case.onnx_file(self._folder), precision="f16")
            bound = program.bind(self._inputs)
            return lambda: bound.run().values()
        # Dynamo reads Inductor's setting whatever the backend, so it must not outlast Inductor's turn.
        with torch._inductor.config.patch(freezing=False):
            if runner == INDUCTOR:
                compiled = measuring.frozen(self.module, mode="reduce-overhead")
            else:
                options = {"freeze": runner == FROZEN}
                compiled = torch.compile(self.module, backend=backend, options=options, dynamic=False)
            run = functools.partial(compiled, *self.arguments)
            for _ in range(3):
                run()
        return run

    def measure(self, runner: str, run: Run) -> Record:
        row: Record = {
            "error": measuring.relative_error(_listed(run()), self._reference),
            # First, since it also brings an idle GPU's clocks up.
            "gpu_ms": _gpu_milliseconds(run),
            "call_ms": measuring.milliseconds(run, 1),
            "host_us": measuring.host_microseconds(run),
        }
        # The others overwrite their results in the next call.
        calls = measuring.WARM_UP_RUNS + measuring.SAMPLES
        if runner in (FROZEN, UNFROZEN) and calls * sum(x.nbytes for x in self._reference) < _MOST_KEPT_BYTES:
            kept: list[Any] = []
            row["kept_ms"] = measuring.milliseconds(lambda: kept.append(run()), 1)
        if not row["error"] < models.TOLERANCES["f16"]:
            row["failure"] = f"the error is {row['error']:.2g}"
        return row


def _listed(outputs: Any) -> list[Any]:
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def _gpu_milliseconds(run: Run) -> float:
    """The GPU is kept busy while the host enqueues, so none of the host's time counts."""
    samples = []
    for _ in range(measuring.SAMPLES // 2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return statistics.median(samples)


def time_case(name: str, runners: list[str], folder: Path) -> Record:
    case = CASES[name]
    assert isinstance(case, ModelCase)
    subject = Subject(case, folder)
    return {runner: attempt(lambda r: subject.measure(r, subject.prepare(r)), runner) for runner in runners}


def line(title: str, runner: str, row: Record) -> str:
    cells = [f"{row[key]:.3g}" if key in row else "" for key in _HEADINGS]
    return f"| {' | '.join([title, runner, *cells, row.get('failure', '')])} |"


def main() -> None:
    parser = models.argument_parser(
        __doc__, [name for name, case in CASES.items() if isinstance(case, ModelCase)], models.EXPORTERS[:1]
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out Inductor, which compiles slowly")
    options = parser.parse_args()
    runners = [runner for runner in RUNNERS if runner != INDUCTOR or not options.no_peers]
    print(f"| model | runner | {' | '.join(_HEADINGS.values())} | |\n{'|---' * (len(_HEADINGS) + 3)}|")
    failed = False
    for name in options.names:
        rows = in_process(time_case, name, runners, options.folder)
        for runner in runners:
            row = rows.get(runner, rows)
            print(line(CASES[name].title, runner, row), flush=True)
            failed |= "failure" in row
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
