"""`stridewise perf`."""

import argparse
import dataclasses
import json
from collections.abc import Mapping

import numpy as np

import stridewise as sw
from stridewise.cli import arrays, console, input_files, running
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.program import device_for
from stridewise.tools import performance
from stridewise.tools.performance import KernelFigures, Performance, Products


def perf(arguments: argparse.Namespace) -> None:
    """Measure latency and throughput, and each kernel's time against its roofline."""
    given = input_files.read(arguments)
    program, products = _program(arguments, given)
    arrays.check_inputs(program.inputs, given)
    device, plan = device_for(program, arguments.device)
    program = program.for_target(plan.target)
    if isinstance(device, GpuDevice):
        console.report(f"timing on {device.name} ({device.chip})")
        _, found = arrays.run_on_inputs(
            lambda feeds: performance.measure(program, feeds, device, products), program.inputs, given
        )
    else:
        kernels = performance.count_work(program, products)
        found = Performance(device.name, "the simulator, on the CPU", program.target, True, kernels)
    console.show(json.dumps(dataclasses.asdict(found), indent=2) if arguments.json else _describe(found))


def _program(
    arguments: argparse.Namespace, given: Mapping[str, np.ndarray]
) -> tuple[sw.Program, Products | None]:
    if running.is_saved_program(arguments.model):
        return running.load_or_compile(arguments, given), None
    from stridewise.api import choose_target
    from stridewise.cli import stages
    from stridewise.codegen.compilation.assemble import assemble
    from stridewise.dialects import module as modules
    from stridewise.tools.roofline import products

    keywords = running.compile_keywords(arguments, given)
    console.report(f"compiling {arguments.model}")
    module = stages.module_at("fused", arguments.model, **keywords)
    graph = modules.main_graph(module)
    return sw.Program(assemble(graph, choose_target(keywords.get("target")))), products(graph)


def _describe(found: Performance) -> str:
    facts = [("device", f"{found.device}: {found.product}, running {found.target} kernels")]
    if found.latency_ms and found.runs_per_second and found.copy_bytes_per_second:
        percentiles = ", ".join(f"{name} {ms:.3f}" for name, ms in found.latency_ms.items())
        facts += [
            ("latency", f"{percentiles} ms, over {found.runs:,} runs"),
            ("throughput", f"{found.runs_per_second:,.1f} runs/s"),
            ("memory ceiling", f"{found.copy_bytes_per_second / 1e9:,.0f} GB/s, from a device copy"),
        ]
        facts += [
            (f"{operand} ceiling", f"{rate / 1e12:,.1f} TFLOP/s, from our own large matmul")
            for operand, rate in found.gemm_flops_per_second.items()
        ]
    else:
        facts.append(("latency", "not measured: the simulator's speed says nothing about a GPU's"))
    if any(kernel.flops is None for kernel in found.kernels):
        facts.append(("FLOPs", "unknown for a saved program, so rooflines count only bytes"))
    total = sum(kernel.launches * (kernel.time_us or 0) for kernel in found.kernels)
    rows = [_cells(kernel, total) for kernel in found.kernels]
    table: list[list[object]] = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    return f"{console.table(facts)}\n\n{console.table(table)}"


def _cells(kernel: KernelFigures, total_us: float) -> dict[str, object]:
    cells: dict[str, object] = {
        "kernel": kernel.name,
        "launches": kernel.launches,
        "bytes": f"{kernel.bytes:,}",
    }
    if kernel.flops is not None:
        cells["FLOPs"] = f"{kernel.flops:,}"
    if kernel.time_us is None or kernel.roofline_us is None:
        return cells
    return cells | {
        "µs": f"{kernel.time_us:.1f}",
        "share": f"{kernel.launches * kernel.time_us / total_us:.0%}",
        "roofline µs": f"{kernel.roofline_us:.1f}",
        "reached": f"{kernel.roofline_us / kernel.time_us:.0%}",
        "bound": kernel.bound,
    }
