"""One case of latency.py, ours and its peers', as its own process prepares and then times it."""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import measuring
import models
import torch
from cases import CASES, KernelCase, ModelCase
from compiling import compile_case
from measuring import DEVICE, Run
from results import COMPILED, COPY, EAGER, FROZEN, GRAPH, OURS, TUNED
from steps import Record, attempt, in_process, interrupted_at

import stridewise as sw
from stridewise.pytorch import backend

_DTYPES = {"f16": torch.float16, "f32": torch.float32}
# A single kernel is enqueued several times over, so that its time holds little of the host's.
_KERNEL_RUNS_PER_SAMPLE = 10


class Contest:
    def __init__(self, name: str, options: argparse.Namespace, scratch: Path, deadline: float) -> None:
        self._name, self._options, self._scratch = name, options, scratch
        self._case = case = CASES[name]
        self._runs_per_sample = 1 if isinstance(case, ModelCase) else _KERNEL_RUNS_PER_SAMPLE
        # What each runner's preparation found, and the way to run it.
        self._prepared: dict[str, Record] = {}
        self._runs: dict[str, Run] = {}
        self._programs: dict[str, sw.Program] = {}
        torch.set_grad_enabled(False)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._stream = torch.cuda.Stream()

        if isinstance(case, ModelCase):
            self._module = models.torch_module(case.model, random_weights=True)
            case.onnx_file(options.folder, self._module)
        with ThreadPoolExecutor(1) as thread:
            compiling = thread.submit(self._compile, OURS)
            if isinstance(case, ModelCase):
                self._place_model(case)
            else:
                self._place_kernel(case)
            if not options.no_peers:
                self._prepared[EAGER] = attempt(self._warm_up_eager)
                if isinstance(case, ModelCase) and not options.no_inductor:
                    self._prepared[COMPILED] = attempt(self._warm_up_compiled, deadline)
            for runner in options.backend if isinstance(case, ModelCase) else ():
                self._prepared[runner] = attempt(self._warm_up_backend, runner, deadline)
            self._bind(OURS, compiling.result())
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def default_rows(self) -> Iterator[Record]:
        yield self._row(OURS, self._time_ours)
        yield from (self._row(x, self._time_backend) for x in self._options.backend if x in self._prepared)
        if self._options.no_peers:
            return
        if self._case.group == "bandwidth":
            yield self._row(COPY, self._time_copy)
        yield from (self._row(peer, self._time_peer) for peer in (EAGER, COMPILED) if peer in self._prepared)
        # Last, since torch.compile's own capture frees cuBLAS workspaces that an earlier graph would use.
        yield self._row(GRAPH, self._time_graph)

    def tuned_rows(self) -> Iterator[Record]:
        self._bind(TUNED, self._compile(TUNED))
        yield self._row(TUNED, self._time_ours)

    def profile_rows(self) -> Iterator[Record]:
        def profile(runner: str) -> Record:
            with torch.cuda.stream(self._stream):
                return {"kernels": measuring.profile(self._runs[runner], self._programs[runner])}

        for runner in (runner for runner in (OURS, TUNED) if runner in self._runs):
            yield {"runner": f"{runner} profile"} | attempt(profile, runner)

    def _place_model(self, case: ModelCase) -> None:
        self._inputs = {key: torch.from_numpy(feed).to(DEVICE) for key, feed in case.inputs().items()}
        self._reference = self._module.to(DEVICE)(*self._inputs.values())
        # cuDNN is fastest with channels last in f16, and with channels first in exact f32.
        dtype = _DTYPES[self._options.precision]
        layout = torch.channels_last if dtype == torch.float16 else torch.contiguous_format
        self._module.to(dtype=dtype, memory_format=layout)
        arguments = [x.to(dtype) if x.is_floating_point() else x for x in self._inputs.values()]
        self._arguments = [x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in arguments]
        self._runs[EAGER] = partial(self._module, *self._arguments)

    def _place_kernel(self, case: KernelCase) -> None:
        precision = self._options.precision
        torch.manual_seed(0)
        inputs = [torch.randn(shape, dtype=_DTYPES[precision], device=DEVICE) for shape in case.input_shapes]
        operands = inputs + [torch.from_numpy(weight).to(DEVICE) for weight in case.weights(precision)]
        self._inputs = {f"x{n}": x for n, x in enumerate(inputs)}
        self._reference = [case.pytorch(torch.nn.functional, *(x.float() for x in operands))]
        self._runs[EAGER] = lambda: [case.pytorch(torch.nn.functional, *operands)]

    def _saved(self, runner: str) -> Path:
        return self._scratch / f"{self._name}-{runner}.swx"

    def _compile(self, runner: str) -> Record:
        options, saved = self._options, self._saved(runner)
        return in_process(
            compile_case,
            self._name,
            options.precision,
            options.folder,
            saved,
            runner == TUNED,
            options.target,
        )

    def _bind(self, runner: str, compiled: Record) -> None:
        def bind() -> Record:
            torch.cuda.synchronize()
            program = self._programs[runner] = sw.load(self._saved(runner))
            bound = program.bind(self._inputs, stream=self._stream)
            self._runs[runner] = lambda: bound.run().values()
            return compiled

        self._prepared[runner] = compiled if "failure" in compiled else attempt(bind)

    def _warm_up_eager(self) -> Record:
        torch.backends.cudnn.benchmark = True
        self._runs[EAGER]()
        return {}

    def _warm_up_compiled(self, deadline: float) -> Record:
        started = time.perf_counter()
        # Otherwise Dynamo gives up on a recurrent model's code for good, and for our backend too.
        with interrupted_at(deadline), torch._dynamo.config.patch(allow_rnn=True):
            compiled = measuring.frozen(self._module, mode="reduce-overhead")
            run = self._runs[COMPILED] = partial(compiled, *self._arguments)
            run()
        seconds = time.perf_counter() - started
        # The next runs record its graph, which shows its memory without that of autotuning.
        weights = sum(x.nbytes for x in (*self._module.parameters(), *self._module.buffers()))
        return {"compile_s": seconds, "device_bytes": weights + measuring.peak_bytes(run)}

    def _warm_up_backend(self, runner: str, deadline: float) -> Record:
        from torch._inductor import config

        # Dynamo reads Inductor's setting whatever the backend.
        with (
            interrupted_at(deadline),
            config.patch(freezing=False),
            torch._dynamo.config.patch(allow_rnn=True),
        ):
            options = {"freeze": runner == FROZEN, "target": self._options.target}
            compiled = torch.compile(self._module, backend=backend, options=options, dynamic=False)
            self._runs[runner] = partial(compiled, *self._arguments)
            self._runs[runner]()
        return {}

    def _row(self, runner: str, measure: Callable[[str], Record]) -> Record:
        row = {"runner": runner, "gpu": torch.cuda.get_device_name(), "pytorch": str(torch.__version__)}
        row |= self._prepared.get(runner, {})
        return row if "failure" in row else row | attempt(measure, runner)

    def _time_peer(self, runner: str) -> Record:
        error = measuring.relative_error(self._runs[runner](), self._reference)
        return {"error": error, "ms": measuring.milliseconds(self._runs[runner], self._runs_per_sample)}

    def _time_backend(self, runner: str) -> Record:
        row = self._time_peer(runner) | {"gpu_ms": measuring.gpu_milliseconds(self._runs[runner])}
        return self._judged(row | {"repeatable": measuring.is_repeatable(self._runs[runner])})

    def _time_graph(self, runner: str) -> Record:
        self._runs[runner] = measuring.as_graph(self._runs[EAGER])
        return self._time_peer(runner)

    def _time_copy(self, runner: str) -> Record:
        nbytes = sum(x.nbytes for x in (*self._inputs.values(), *self._runs[EAGER]()))
        ms = measuring.milliseconds(measuring.copy_moving(nbytes), self._runs_per_sample)
        return {"ms": ms, "bytes_per_s": nbytes / ms * 1e3}

    def _time_ours(self, runner: str) -> Record:
        run = self._runs[runner]
        plain = partial(self._programs[runner].run, self._inputs, stream=self._stream)
        with torch.cuda.stream(self._stream):
            row: Record = {
                "error": measuring.relative_error(run(), self._reference),
                "repeatable": measuring.is_repeatable(run),
                "ms": measuring.milliseconds(run, self._runs_per_sample),
                "host_us": measuring.host_microseconds(run),
                "plain_ms": measuring.milliseconds(plain, self._runs_per_sample),
            }
            if self._options.backend:
                row["gpu_ms"] = measuring.gpu_milliseconds(run)
        torch.cuda.synchronize()
        return self._judged(row)

    def _judged(self, row: Record) -> Record:
        if not row["error"] < (tolerance := models.TOLERANCES[self._options.precision]):
            row["failure"] = f"the error is not under {tolerance}"
        elif not row["repeatable"]:
            row["failure"] = "two runs differ"
        return row
