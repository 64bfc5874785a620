"""Timing, checking and profiling on the GPU, through PyTorch. ROCm's PyTorch also calls its GPU "cuda"."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from steps import Record

import stridewise as sw
from stridewise.runtime.plan import Plan
from stridewise.tools.performance import COPY_BYTES

DEVICE = "cuda"
WARM_UP_RUNS, SAMPLES, PROFILED_RUNS = 10, 50, 5
_MOST_COLD_SAMPLES, _COLD_MICROSECONDS, _HEAD_START = 21, 20_000, 4
_LONGEST_HEAD_START = 256
_CYCLES_LONGER_THAN_A_CALL = 4_000_000

# Enqueues on the current stream, and gives the outputs in order.
Run = Callable[[], Any]


def milliseconds(run: Run, runs_per_sample: int) -> float:
    """The median time of a run. Each sample starts on an idle GPU."""
    for _ in range(WARM_UP_RUNS):
        run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(SAMPLES):
        torch.cuda.synchronize()
        start.record()
        for _ in range(runs_per_sample):
            run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / runs_per_sample)
    return statistics.median(samples)


def gpu_milliseconds(run: Run) -> float:
    """The GPU is kept busy while the host enqueues, so none of the host's time counts."""
    samples = []
    for _ in range(SAMPLES // 2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_CYCLES_LONGER_THAN_A_CALL)
        start.record()
        run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return statistics.median(samples)


def cold_microseconds(run: Run) -> float:
    """The median time of a run on the GPU, from an empty cache, and without the host's time to launch it.

    The host enqueues each sample while the GPU is still emptying its cache. A slow run gets fewer samples.
    """

    def samples(count: int, head_start: int = _HEAD_START) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        overtaken = 0
        for _ in range(head_start):
            _evictor().sum()
        for start, end in events:
            # Reading leaves no lines that the run would have to write back.
            _evictor().sum()
            start.record()
            run()
            end.record()
            overtaken += start.query()
        torch.cuda.synchronize()
        if 2 * overtaken >= count and head_start < _LONGEST_HEAD_START:
            # The host fell behind, so the median would hold its time.
            return samples(count, 8 * head_start)
        return [start.elapsed_time(end) * 1e3 for start, end in events]

    first = min(samples(2))
    count = min(int(_COLD_MICROSECONDS / first), _MOST_COLD_SAMPLES)
    return statistics.median(samples(count)) if count else first


@functools.cache
def _evictor() -> torch.Tensor:
    return torch.ones(COPY_BYTES // 4, device=DEVICE)


def host_microseconds(run: Run) -> float:
    samples = []
    for _ in range(SAMPLES):
        torch.cuda.synchronize()
        started = time.perf_counter()
        run()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples) * 1e6


def tensors(outputs: Iterable[Any]) -> list[torch.Tensor]:
    return [each if isinstance(each, torch.Tensor) else torch.from_dlpack(each) for each in outputs]


def relative_error(outputs: Iterable[Any], reference: Sequence[torch.Tensor]) -> float:
    """The largest of any output, or NaN if one holds a NaN."""
    pairs = zip(tensors(outputs), reference, strict=True)
    return torch.stack([(got.to(want.dtype) - want).norm() / want.norm() for got, want in pairs]).max().item()


def is_repeatable(run: Run) -> bool:
    outputs = tensors(run())
    first = [output.clone() for output in outputs]
    # A run that wrote nothing would otherwise agree with the one before it.
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else -1)
    return all(map(torch.equal, first, tensors(run())))


def profile(run: Run, program: sw.Program | Plan) -> list[Record]:
    """Each kernel's time among the others, the costliest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_RUNS):
            run()
        torch.cuda.synchronize()
    launched = [launch.kernel for launch in program.launches]
    grids = {launch.kernel: launch.grid[0] for launch in program.launches}
    spans = [(e.time_range.end, e.time_range.start, e.name) for e in profiler.events() if e.name in grids]
    times: dict[str, list[float]] = {}
    previous_end = float("-inf")
    for end, start, name in sorted(spans):
        # A kernel that starts early spends the overlap waiting.
        times.setdefault(name, []).append(end - max(start, previous_end))
        previous_end = end
    if not times:
        raise RuntimeError("the profiler saw none of the kernels")
    rows: list[Record] = [
        {"kernel": name, "count": launched.count(name), "us": statistics.mean(each), "grid": grids[name]}
        for name, each in times.items()
    ]
    return sorted(rows, key=lambda row: -row["count"] * row["us"])


def as_graph(run: Run) -> Run:
    # Libraries must allocate and tune on the stream before it is captured.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    with torch.cuda.graph(graph, stream=stream):
        outputs = run()

    # A graph does not keep alive the tensors that `run` reads.
    def replay(_: Run = run) -> Any:
        graph.replay()
        return outputs

    return replay


def peak_bytes(run: Run) -> int:
    """What a few runs allocate at most, beyond what is allocated now."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        run()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def copy_moving(nbytes: int) -> Run:
    """A device copy that reads and writes this many bytes in all."""
    source = torch.randn(nbytes // 8, device=DEVICE)
    destination = torch.empty_like(source)
    return lambda: destination.copy_(source)


def frozen(module: torch.nn.Module, **options: Any) -> Callable[..., Any]:
    """Compiled by Inductor, with its weights as constants. The options are those of `torch.compile`."""
    from torch._inductor import config

    # Dynamo reads this too, so an option of the backend would come too late.
    config.freezing = True
    return torch.compile(module, dynamic=False, **options)
