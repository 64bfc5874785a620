"""Gathers the figures of each kernel in a fused graph."""

import collections
from dataclasses import dataclass

import numpy as np
from mlir.dialects import func

from stridewise.codegen.compilation.assemble import compile_calls
from stridewise.codegen.compilation.library import link
from stridewise.codegen.kernel import CompiledKernel
from stridewise.dialects import module as modules
from stridewise.dialects.tensor_type import type_of
from stridewise.errors import Error
from stridewise.runtime.plan import CHECK_BYTES
from stridewise.simulator import AccessCounts, Simulator
from stridewise.targets.target import Target
from stridewise.tools.report.assembly import Resources, main_loop, read_resources
from stridewise.tools.roofline import flops_of


@dataclass(frozen=True)
class KernelReport:
    name: str
    launches: int
    workgroups: int
    resources: Resources
    occupancy: int
    # The sizes of one launch's buffers.
    bytes_read: int
    bytes_written: int
    flops: int
    main_loop: collections.Counter[str]
    accesses: AccessCounts | None


def report_kernels(graph: func.FuncOp, target: Target, *, count_accesses: bool = False) -> list[KernelReport]:
    """One report for each distinct kernel, in the order of their first launches."""
    if target.capacity is None:
        raise Error(
            f"only AMD kernels can be reported on: for {target.name}, the driver makes the machine code"
        )
    sources, assembled = compile_calls(graph, target, "asm")
    launches = collections.Counter(source.name for source in sources.values())
    calls = {source.name: call for call, source in sources.items()}
    simulator = Simulator(link(compile_calls(graph, target)[1], target)) if count_accesses else None
    functions = modules.kernels(graph)

    def report(name: str, call: func.CallOp) -> KernelReport:
        kernel = assembled[name]
        assembly = kernel.code.decode()
        resources = read_resources(assembly)
        read, written = ([type_of(x).nbytes for x in values] for values in (call.operands, call.results))
        checks = modules.checks(functions[call.callee.value])
        sizes = read + written + ([len(checks) * CHECK_BYTES] if checks else [])
        return KernelReport(
            name=name,
            launches=launches[name],
            workgroups=int(kernel.blocks),
            resources=resources,
            occupancy=resources.occupancy(target),
            bytes_read=sum(read),
            bytes_written=sum(written),
            flops=sum(map(flops_of, modules.body(functions[call.callee.value]))),
            main_loop=main_loop(assembly),
            accesses=_count_accesses(simulator, name, kernel, sizes) if simulator else None,
        )

    return [report(name, call) for name, call in calls.items()]


def _count_accesses(
    simulator: Simulator, name: str, kernel: CompiledKernel, sizes: list[int]
) -> AccessCounts:
    # Pages of zeros take no memory until they are written.
    arrays = [np.zeros(size, np.uint8) for size in sizes]
    buffers = [(array.ctypes.data, array.nbytes) for array in arrays]
    return simulator.count_accesses(name, (int(kernel.blocks), 1, 1), (kernel.threads, 1, 1), buffers)
