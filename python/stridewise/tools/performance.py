"""What `stridewise perf` measures. The fields of these records are the keys of its JSON."""

import collections
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from stridewise.runtime import sizing, stopwatch
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import GpuArray
from stridewise.runtime.plan import Launch, Plan
from stridewise.runtime.program import Program, executable_of, plan_of
from stridewise.runtime.stopwatch import STREAM, Operands
from stridewise.support.progress import with_progress
from stridewise.support.sizes import Point

# Larger than any GPU's cache.
COPY_BYTES = 512 << 20
_WARM_UP_RUNS, _FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 10, 1000, 1.0
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}

# By kernel: the operand type and the FLOPs of its matmuls and convolutions.
Products = Mapping[str, tuple[str, int]]


@dataclass
class KernelFigures:
    name: str
    launches: int
    # The rest are for one launch. FLOPs are unknown for a saved program.
    bytes: int
    flops: int | None
    time_us: float | None = None
    # The least time that the ceilings allow, and whether "memory" or "compute" sets it.
    roofline_us: float | None = None
    bound: str | None = None


@dataclass
class Performance:
    device: str
    product: str
    target: str
    # If so, nothing is timed.
    simulated: bool
    kernels: list[KernelFigures]
    runs: int = 0
    latency_ms: dict[str, float] | None = None
    runs_per_second: float | None = None
    copy_bytes_per_second: float | None = None
    gemm_flops_per_second: dict[str, float] = field(default_factory=dict)
    # Of each dimension that has a range.
    sizes: dict[str, int] = field(default_factory=dict)


def at_sizes(plan: Plan, sizes: Mapping[str, int]) -> Plan:
    """With the launches of one run."""
    return sizing.at(plan, Point(sizes)) if plan.dims else plan


def count_work(plan: Plan, products: Products | None, sizes: Mapping[str, int]) -> list[KernelFigures]:
    point, launches = Point(sizes), at_sizes(plan, sizes).launches
    touched = {each.kernel: launch.touched_bytes for launch in plan.launches for each in launch.every_variant}
    counts = collections.Counter(launch.kernel for launch in launches)
    return [
        KernelFigures(
            name,
            counts[name],
            max(point(touched[name]), 0) or _argument_bytes(launch),
            None if products is None else point(products[name][1]) if name in products else 0,
        )
        for name, launch in {launch.kernel: launch for launch in launches}.items()
    ]


def _argument_bytes(launch: Launch) -> int:
    """For a file that does not say what its launches touch."""
    specs = (argument.spec for argument in dict.fromkeys(launch.arguments))
    return sum(min(spec.span, spec.size) * spec.dtype.itemsize for spec in specs)


def measure(
    program: Program,
    feeds: Mapping[str, np.ndarray],
    gpu: GpuDevice,
    products: Products | None,
    sizes: dict[str, int],
    earlier: Performance | None = None,
) -> Performance:
    """The program has one target. The ceilings are taken from an `earlier` measurement, if there is one."""
    plan = at_sizes(plan_of(program), sizes)
    kernels = count_work(plan_of(program), products, sizes)
    found = Performance(gpu.name, gpu.driver.product(gpu.index), plan.target, False, kernels, sizes=sizes)
    with gpu.current():
        _time_whole(found, program, stopwatch.upload(gpu, feeds, plan.inputs), gpu)
        bandwidth = (earlier and earlier.copy_bytes_per_second) or _copy_bandwidth(gpu)
        found.copy_bytes_per_second = bandwidth
        if earlier:
            found.gemm_flops_per_second = earlier.gemm_flops_per_second
        elif products:
            # Imported here, since timing a saved program must not load MLIR.
            from stridewise.tools.roofline import gemm_flops_per_second

            types = sorted({operand for operand, _ in products.values()})
            found.gemm_flops_per_second = {operand: gemm_flops_per_second(gpu, operand) for operand in types}
        module = executable_of(program).load(gpu).module
        launches = {launch.kernel: launch for launch in plan.launches}
        for kernel in with_progress(kernels, "timing"):
            assert module is not None
            launch = launches[kernel.name]
            kernel.time_us = Operands(gpu, launch).seconds(module, launch) * 1e6
            floors = {"memory": kernel.bytes / bandwidth}
            if products and kernel.flops:
                operand, _ = products[kernel.name]
                floors["compute"] = kernel.flops / found.gemm_flops_per_second[operand]
            kernel.bound = max(floors, key=floors.__getitem__)
            kernel.roofline_us = floors[kernel.bound] * 1e6
    kernels.sort(key=lambda kernel: -kernel.launches * (kernel.time_us or 0))
    return found


def _time_whole(found: Performance, program: Program, inputs: Mapping[str, GpuArray], gpu: GpuDevice) -> None:
    with program.bind(inputs, device=gpu.name, stream=STREAM.handle) as bound:
        latencies = _latencies(gpu, bound.run)
        found.runs = len(latencies)
        found.runs_per_second = found.runs / stopwatch.batch_seconds(gpu, bound.run, found.runs)
    found.latency_ms = {key: float(np.percentile(latencies, q)) * 1e3 for key, q in _PERCENTILES.items()}


def _latencies(gpu: GpuDevice, run: Callable[[], object]) -> list[float]:
    stopwatch.batch_seconds(gpu, run, _WARM_UP_RUNS)
    seconds: list[float] = []
    end = time.perf_counter() + _SECONDS
    while len(seconds) < (_MOST_RUNS if time.perf_counter() < end else _FEWEST_RUNS):
        seconds.append(stopwatch.batch_seconds(gpu, run, 1))
    return seconds


def _copy_bandwidth(gpu: GpuDevice) -> float:
    """Bytes read plus bytes written, in a second of the driver's own copy."""
    values = np.random.default_rng(0).integers(256, size=1 << 16, dtype=np.uint8)
    source, destination = gpu.place_constants(np.resize(values, COPY_BYTES), STREAM), gpu.allocate(COPY_BYTES)

    def copy() -> None:
        gpu.copy(destination.address, source.address, COPY_BYTES, STREAM)

    return 2 * COPY_BYTES / stopwatch.seconds_per_run(gpu, copy)
