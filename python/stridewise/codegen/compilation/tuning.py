"""`tune=True`: times each product's best few schedules on the GPU, and remembers the fastest."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from mlir.dialects import func

from stridewise.codegen import schedules
from stridewise.codegen.compilation.assemble import assemble, with_variants
from stridewise.codegen.compilation.fingerprint import compiler_fingerprint
from stridewise.codegen.compilation.library import (
    KernelSource,
    compile_kernels,
    compile_variants,
    link,
    variants_of,
)
from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.runtime import devices, sizing
from stridewise.runtime.device import Module
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.plan import Launch
from stridewise.runtime.stopwatch import Operands
from stridewise.support import cache
from stridewise.support.progress import with_progress
from stridewise.targets.target import Target

_CANDIDATES = 12
# A gain under this share may be noise, and the default stays.
_LEAST_GAIN = 0.02
_CACHE_KIND = "schedules"
# The cost model's choice is not pinned, so that the kernel keeps its name and its place in the cache.
_DEFAULT = "default"


def tune_kernels(graph: func.FuncOp, target: Target) -> None:
    """Marks the kernels of a fused graph with their fastest schedules, at the usual sizes."""
    callees = modules.kernels(graph)
    alike: dict[KernelSource, list[func.FuncOp]] = {}
    for name in dict.fromkeys(call.callee.value for call in modules.calls(graph)):
        if _has_schedules(callees[name]) and schedules.pinned(callees[name]) is None:
            alike.setdefault(KernelSource.of(callees[name]), []).append(callees[name])

    stored = {source: cache.read(_CACHE_KIND, _key(source, target)) for source in alike}
    winners = {source: winner.decode() for source, winner in stored.items() if winner}
    untimed = {source: functions[0] for source, functions in alike.items() if source not in winners}
    if untimed and (gpu := devices.find_gpu(target.name)):
        for source, winner in _fastest(graph, untimed, target, gpu):
            cache.write(_CACHE_KIND, _key(source, target), winner.encode())
            winners[source] = winner
    elif untimed:
        warnings.warn(
            f"there is no {target.name} GPU to tune on, so {len(untimed)} of {len(alike)} kernels keep their "
            "default schedules; tune once on such a GPU, and use the same cache folder here",
            RuntimeWarning,
            stacklevel=1,
        )
    for source, winner in winners.items():
        for function in alike[source]:
            schedules.pin(function, None if winner == _DEFAULT else winner)


def _has_schedules(function: func.FuncOp) -> bool:
    return any(isinstance(op, ops.Contraction) for op in modules.body(function))


def _key(source: KernelSource, target: Target) -> str:
    """A winner holds only for the same compiler and the same size of GPU."""
    size = f"{target.compute_units} {target.chiplets}"
    return cache.digest(compiler_fingerprint(), source.text, target.name, size)


def _candidates(function: func.FuncOp, ranked: Sequence[str]) -> dict[str, KernelSource]:
    sources = {_DEFAULT: KernelSource.of(function)}
    for spelled in ranked[1:_CANDIDATES]:
        schedules.pin(function, spelled)
        sources[spelled] = KernelSource.of(function)
    schedules.pin(function, None)
    return sources


def _fastest(
    graph: func.FuncOp, functions: Mapping[KernelSource, func.FuncOp], target: Target, gpu: GpuDevice
) -> Iterator[tuple[KernelSource, str]]:
    emitted = compile_kernels({source: each.location for source, each in functions.items()}, target, "gpu")
    candidates = {
        source: _candidates(each, emitted[source.name].schedules) for source, each in functions.items()
    }
    locations = {
        each: functions[source].location for source in functions for each in candidates[source].values()
    }
    kernels = compile_variants(locations, target)
    whole = assemble(graph, target)
    dims, plan = {dim.name: dim for dim in whole.dims}, sizing.at_usual_sizes(whole)
    defaults = {each.kernel: launch for launch in whole.launches for each in launch.every_variant}

    def at_usual_sizes(source: KernelSource, rivals: Iterable[KernelSource]) -> Sequence[Launch]:
        ranged = (with_variants(defaults[source.name], variants_of(x, kernels, dims)) for x in rivals)
        return sizing.at_usual_sizes(replace(whole, launches=tuple(ranged))).launches

    launches = {source: at_usual_sizes(source, each.values()) for source, each in candidates.items()}
    # The usual sizes may leave a kernel nothing to do.
    launches = {source: rivals for source, rivals in launches.items() if rivals}

    def load(rivals: Sequence[Launch]) -> Module:
        code_object = link({launch.kernel: kernels[launch.kernel] for launch in rivals}, target)
        with gpu.current():
            return gpu.load(replace(plan, code_object=code_object, launches=tuple(rivals)))

    # NVIDIA's driver compiles as it loads, which takes longer than the timing.
    with ThreadPoolExecutor() as threads:
        loaded = dict(zip(launches, threads.map(load, launches.values())))
    for source, rivals in with_progress(launches.items(), "tuning"):
        with gpu.current():
            operands = Operands(gpu, rivals[0])
            seconds = [operands.seconds(loaded[source], launch) for launch in rivals]
        best = seconds.index(min(seconds)) if min(seconds) < seconds[0] * (1 - _LEAST_GAIN) else 0
        yield source, list(candidates[source])[best]
