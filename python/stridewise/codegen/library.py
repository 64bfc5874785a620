"""Compiles each distinct kernel of a graph once, and keeps it in the disk cache."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Mapping

import msgpack
from mlir import ir
from mlir.dialects import func

from stridewise import cache
from stridewise.codegen.kernel import CompiledKernel
from stridewise.codegen.workers import Job, compile_in_worker
from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.locations import blame
from stridewise.dialects.op import Anchor, Compute
from stridewise.progress import with_progress
from stridewise.targets.target import Target

_MOST_WORKERS = 16
_MOST_OPS_IN_A_NAME = 4


@dataclasses.dataclass(frozen=True)
class KernelSource:
    """A fused function without its name or locations, so that equal kernels have equal sources."""

    name: str
    text: str

    @staticmethod
    def of(function: func.FuncOp) -> "KernelSource":
        text = function.operation.get_asm(use_local_scope=True, assume_verified=True)
        rest = text[text.index("(") :]
        computed = [op for op in modules.body(function) if isinstance(op, Compute)]
        words = [_word(op) for op in computed if not isinstance(op, ops.Cast)] or ["cast"]
        # The anchor says most about a kernel, so it is named even after a long prologue.
        anchors = [_word(op) for op in computed if isinstance(op, Anchor)]
        shown = list(dict.fromkeys([*list(dict.fromkeys(words))[:_MOST_OPS_IN_A_NAME], *anchors]))
        shown = ["attention"] if ops.is_attention(computed) else shown
        name = "_".join([*shown, cache.digest(rest)[:12]])
        return KernelSource(name, f"func.func private @{name}{rest}")


def compile_kernels(
    sources: Mapping[KernelSource, ir.Location], target: Target, stage: str | None = None
) -> dict[str, CompiledKernel]:
    """The kernels by name. A failure is blamed on the location that comes with its source."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        jobs = {source: Job(source.text, target.name, target.compute_units, stage) for source in sources}
        futures = {source: pool.submit(_cached, job) for source, job in jobs.items()}
        compiled = {}
        for source, future in with_progress(futures.items(), "compiling"):
            with blame(sources[source]):
                compiled[source.name] = future.result()
        return compiled
    finally:
        pool.shutdown(cancel_futures=True)


def _cached(job: Job) -> CompiledKernel:
    key = cache.digest(cache.compiler_fingerprint(), *map(str, dataclasses.astuple(job)))
    if stored := cache.read("kernels", key):
        return CompiledKernel(*msgpack.unpackb(stored, use_list=False))
    kernel = compile_in_worker(job)
    cache.write("kernels", key, msgpack.packb(dataclasses.astuple(kernel)))
    return kernel


def _word(op: Compute) -> str:
    return op.kind if isinstance(op, ops.Elementwise) else op.OPERATION_NAME.removeprefix("sw.")
