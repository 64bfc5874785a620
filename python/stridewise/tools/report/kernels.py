"""Gathers the figures of each kernel in a fused graph."""

import collections
from dataclasses import dataclass

import numpy as np
from mlir.dialects import func

from stridewise.codegen.compilation.assemble import compile_calls
from stridewise.codegen.compilation.library import link
from stridewise.dialects import module as modules
from stridewise.dialects import narrowing
from stridewise.dialects.tensor_type import type_of
from stridewise.errors import Error
from stridewise.runtime.plan import CHECK_BYTES, Variant
from stridewise.simulator import AccessCounts, Simulator
from stridewise.support.sizes import Int, usual
from stridewise.targets.target import Target
from stridewise.tools.report.assembly import Resources, main_loop, read_resources
from stridewise.tools.report.hazards import Hazard, hazards
from stridewise.tools.report.loop_times import LoopTimes, loop_times
from stridewise.tools.report.variants import variants_by_call
from stridewise.tools.roofline import flops_of, usual_bytes


@dataclass(frozen=True)
class KernelReport:
    name: str
    launches: int
    workgroups: Int
    # Which sizes it serves, in words, if it is one of several variants.
    serves: str
    resources: Resources
    occupancy: int
    # Of one launch, at the usual sizes.
    bytes_read: int
    bytes_written: int
    flops: int
    main_loop: collections.Counter[str]
    times: LoopTimes | None
    accesses: AccessCounts | None
    # Only the variant for the usual sizes has any.
    hazards: list[Hazard]


def report_kernels(graph: func.FuncOp, target: Target, *, count_accesses: bool = False) -> list[KernelReport]:
    """One report for each distinct kernel, in the order of their first launches."""
    if target.capacity is None:
        raise Error(
            f"only AMD kernels can be reported on: for {target.name}, the driver makes the machine code"
        )
    sources, assembled = compile_calls(graph, target, "asm")
    variants = variants_by_call(graph, sources, assembled)
    launches = collections.Counter(sources.values())
    calls = {source: call for call, source in sources.items()}
    simulator = Simulator(link(compile_calls(graph, target)[1], target)) if count_accesses else None
    functions = modules.kernels(graph)

    def report(variant: Variant, call: func.CallOp) -> KernelReport:
        assembly = assembled[variant.kernel].code.decode()
        resources, loop = read_resources(assembly), main_loop(assembly)
        kernel = functions[call.callee.value]
        reads, written = usual_bytes(kernel)
        checks = narrowing.status_entries(kernel)
        sizes = [max(usual(type_of(x).nbytes), 0) for x in (*call.operands, *call.results)]
        sizes += [checks * CHECK_BYTES] if checks else []
        is_run = (
            variant == variants[call].usual
            and usual(variant.grid[0]) > 0
            and (all(sizes) or not variant.parameters)
        )
        return KernelReport(
            name=variant.kernel,
            launches=launches[sources[call]],
            workgroups=variant.grid[0],
            serves=variants[call].serves(variant),
            resources=resources,
            occupancy=resources.occupancy(target),
            bytes_read=sum(reads),
            bytes_written=written,
            flops=usual(sum(map(flops_of, modules.body(kernel)))),
            main_loop=loop,
            times=loop_times(loop, target),
            accesses=_count_accesses(simulator, variant, sizes) if simulator and is_run else None,
            hazards=list(hazards(kernel, usual(variant.grid[0]), assembly, target)) if is_run else [],
        )

    return [report(variant, call) for call in calls.values() for variant in variants[call].every]


def _count_accesses(simulator: Simulator, variant: Variant, sizes: list[int]) -> AccessCounts:
    # Pages of zeros take no memory until they are written.
    arrays = [np.zeros(size, np.uint8) for size in sizes]
    buffers = [(array.ctypes.data, array.nbytes) for array in arrays]
    scalars = [each.value(usual(each.size)) for each in variant.parameters]
    return simulator.count_accesses(variant.kernel, usual(variant.grid), variant.block, buffers, scalars)
