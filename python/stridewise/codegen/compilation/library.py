"""Compiles each distinct kernel of a graph once, and keeps it in the disk cache."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping

import msgpack
from mlir import ir
from mlir.dialects import func

from stridewise.codegen.compilation.fingerprint import compiler_fingerprint
from stridewise.codegen.compilation.jobs import Job
from stridewise.codegen.compilation.workers import compile_in_workers
from stridewise.codegen.kernel import CompiledKernel
from stridewise.codegen.variants import DEFAULT, Choice
from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.locations import blame
from stridewise.dialects.op import Anchor, Compute
from stridewise.errors import Error
from stridewise.runtime.plan import Variant
from stridewise.support import cache
from stridewise.support.progress import with_progress
from stridewise.support.sizes import Dim
from stridewise.targets.target import Target

_CACHE_KIND = "kernels"
_MOST_OPS_IN_A_NAME = 4
# MLIR prints a quotation mark inside a string by its number.
_MESSAGE = re.compile(r'\bmessage = "[^"]*"')
_SYMBOL = r'@(?:"[^"]*"|[\w$.-]+)'


@dataclasses.dataclass(frozen=True)
class KernelSource:
    """A fused function without its name, locations or messages, so that equal kernels have equal sources."""

    name: str
    text: str
    # `name` ends in this one's suffix.
    choice: Choice = DEFAULT

    def variant(self, choice: Choice) -> "KernelSource":
        return KernelSource(self.name.removesuffix(self.choice.suffix) + choice.suffix, self.text, choice)

    @staticmethod
    def of(function: func.FuncOp) -> "KernelSource":
        rest = _MESSAGE.sub('message = ""', _unnamed(function))
        computed = [op for op in modules.body(function) if isinstance(op, Compute)]
        words = [op.word for op in computed if not isinstance(op, ops.Cast)] or ["cast"]
        # The anchor says most about a kernel, so it is named even after a long prologue.
        anchors = [op.word for op in computed if isinstance(op, Anchor)]
        shown = list(dict.fromkeys([*list(dict.fromkeys(words))[:_MOST_OPS_IN_A_NAME], *anchors]))
        for op in computed:
            for parameter, called in op.functions.items():
                shown, rest = (
                    [op.word],
                    re.sub(f"{parameter} = {_SYMBOL}", f"{parameter} = @{parameter}", rest),
                )
                rest += f"\nfunc.func private @{parameter}{_unnamed(called)}"
        name = "_".join([*shown, cache.digest(rest)[:12]])
        return KernelSource(name, f"func.func private @{name}{rest}")


def compile_kernels(
    sources: Mapping[KernelSource, ir.Location], target: Target, stage: str | None = None
) -> dict[str, CompiledKernel]:
    """The kernels by name. A failure is blamed on the location that comes with its source."""
    chip = target.name, target.compute_units, target.chiplets
    jobs = {Job(s.name, s.text, *chip, stage, tuple(s.choice)): at for s, at in sources.items()}
    stored = {job: cache.read(_CACHE_KIND, _key(job)) for job in jobs}
    compiled = {
        job: CompiledKernel(*msgpack.unpackb(entry, use_list=False)) for job, entry in stored.items() if entry
    }
    missing = [job for job in jobs if job not in compiled]
    with contextlib.closing(compile_in_workers(missing)) as replies:
        for _, (job, reply) in zip(with_progress(missing, "compiling"), replies):
            with blame(jobs[job]):
                if isinstance(reply, Error):
                    raise reply
            cache.write(_CACHE_KIND, _key(job), msgpack.packb(dataclasses.astuple(reply)))
            compiled[job] = reply
    # In the graph's order, so that the code object does not depend on which worker was quicker.
    return {job.name: compiled[job] for job in jobs}


def compile_variants(
    sources: Mapping[KernelSource, ir.Location], target: Target, stage: str | None = None
) -> dict[str, CompiledKernel]:
    """As `compile_kernels`, with all the variants that those call for."""
    kernels: dict[str, CompiledKernel] = {}
    while sources:
        kernels |= compile_kernels(sources, target, stage)
        called = {each: at for source, at in sources.items() for each in _called_for(source, kernels)}
        sources = {source: at for source, at in called.items() if source.name not in kernels}
    return kernels


def variants_of(
    source: KernelSource, kernels: Mapping[str, CompiledKernel], dims: Mapping[str, Dim]
) -> tuple[Variant, ...]:
    """In the order in which a launch tries them."""
    found: list[Variant] = []
    for each in _called_for(source, kernels):
        found += (
            [kernels[each.name].as_variant(each.name, dims)]
            if each == source
            else variants_of(each, kernels, dims)
        )
    return tuple(found)


def _called_for(source: KernelSource, kernels: Mapping[str, CompiledKernel]) -> list[KernelSource]:
    return [source.variant(Choice(*fields)) for fields in kernels[source.name].choices]


def link(kernels: Mapping[str, CompiledKernel], target: Target) -> bytes:
    bitcode = {name: kernel.bitcode for name, kernel in kernels.items()}
    return target.backend.link([kernel.code for kernel in kernels.values()], bitcode, target.name)


def _key(job: Job) -> str:
    return cache.digest(compiler_fingerprint(), *map(str, dataclasses.astuple(job)))


def _unnamed(function: func.FuncOp) -> str:
    text = function.operation.get_asm(use_local_scope=True, assume_verified=True)
    return re.split(_SYMBOL, text, maxsplit=1)[1]
