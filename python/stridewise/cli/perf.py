"""`stridewise perf`."""

import argparse
import dataclasses
import json
from collections.abc import Mapping, Sequence

import numpy as np

import stridewise as sw
from stridewise.cli import arrays, console, input_files, run_sizes, running
from stridewise.errors import Error
from stridewise.runtime.device import Device
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.program import device_for, plan_of
from stridewise.tools import performance, sample_sizes
from stridewise.tools.performance import KernelFigures, Performance, Products
from stridewise.tools.sample_sizes import Values

_NOT_TIMED = "latency", "not measured: the simulator's speed says nothing about a GPU's"


def perf(arguments: argparse.Namespace) -> None:
    """Measure latency and throughput, and each kernel's time against its roofline."""
    given = input_files.read(arguments)
    program, device, products = _program(arguments, given)
    plan = plan_of(program)
    samplers = run_sizes.samplers(arguments, plan.inputs, plan.requirements, given)
    if arguments.sweep and not plan.dims:
        raise console.UsageError("--sweep needs a range of sizes, such as --dim batch_size=1..64")
    points = [x for each in samplers for x in (each.sweep() if arguments.sweep else [each.usual()])]
    if isinstance(device, GpuDevice):
        console.report(f"timing on {device.name} ({device.chip})")
    found: list[Performance] = []
    for values in points:
        try:
            found.append(_measure(program, device, products, given, values, found[0] if found else None))
        except Error as error:
            # The greatest sizes of all the dimensions at once may not fit in memory.
            if not (arguments.sweep and found):
                raise
            console.report(f"not measured at {sample_sizes.spell(values)}: {error}")
    is_series = arguments.sweep or len(points) > 1
    if arguments.json:
        records = list(map(dataclasses.asdict, found))
        console.show(json.dumps(records if is_series else records[0], indent=2))
    else:
        console.show(_describe_series(found) if is_series else _describe(found[0]))


def _measure(
    program: sw.Program,
    device: Device,
    products: Products | None,
    given: Mapping[str, np.ndarray],
    values: Values,
    earlier: Performance | None,
) -> Performance:
    plan = performance.at_sizes(plan_of(program), values)
    arrays.check_inputs(plan.inputs, given)
    if isinstance(device, GpuDevice):
        return arrays.run_on_inputs(
            lambda feeds: performance.measure(program, feeds, device, products, values, earlier),
            plan.inputs,
            given,
        )[1]
    kernels = performance.count_work(plan_of(program), products, values)
    return Performance(device.name, "the simulator, on the CPU", plan.target, True, kernels, sizes=values)


def _program(
    arguments: argparse.Namespace, given: Mapping[str, np.ndarray]
) -> tuple[sw.Program, Device, Products | None]:
    """With only the kernels that the device runs."""
    if run_sizes.is_saved(arguments.model):
        program = running.load_or_compile(arguments, given)
        device, plan = device_for(program, arguments.device)
        return sw.Program(plan), device, None
    from stridewise import api
    from stridewise.cli import stages
    from stridewise.dialects import module as modules
    from stridewise.tools.roofline import products

    keywords = running.compile_keywords(arguments, given)
    chips, tune = api.choose_targets(keywords.pop("target", None)), keywords.pop("tune", False)
    console.report(f"compiling {arguments.model}")
    module = stages.module_at("fused", arguments.model, target=chips[0].name, **keywords)
    device, plan = device_for(sw.Program(api.assemble_for_each(module, chips, tune=tune)), arguments.device)
    return sw.Program(plan), device, products(modules.main_graph(module), plan)


def _describe_series(found: Sequence[Performance]) -> str:
    rows = []
    for each in found:
        cells: dict[str, object] = {
            "sizes": sample_sizes.spell(each.sizes),
            "launches": sum(kernel.launches for kernel in each.kernels),
            "bytes": f"{sum(kernel.launches * kernel.bytes for kernel in each.kernels):,}",
        }
        if all(kernel.flops is not None for other in found for kernel in other.kernels):
            cells["FLOPs"] = f"{sum(kernel.launches * (kernel.flops or 0) for kernel in each.kernels):,}"
        if each.latency_ms and each.runs_per_second:
            cells |= {f"{name} ms": f"{each.latency_ms[name]:.3f}" for name in ("p50", "p99")}
            cells["runs/s"] = f"{each.runs_per_second:,.1f}"
            cells["costliest kernel"] = each.kernels[0].name if each.kernels else "-"
        rows.append(cells)
    facts = [_device(found[0]), *[_NOT_TIMED] * found[0].simulated]
    return f"{console.table(facts)}\n\n{_table(rows)}"


def _device(found: Performance) -> tuple[str, str]:
    return "device", f"{found.device}: {found.product}, running {found.target} kernels"


def _table(rows: Sequence[Mapping[str, object]]) -> str:
    return console.table([list(rows[0]), *(list(row.values()) for row in rows)] if rows else [])


def _describe(found: Performance) -> str:
    facts = [_device(found), *[("sizes", sample_sizes.spell(found.sizes))] * bool(found.sizes)]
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
        facts.append(_NOT_TIMED)
    if any(kernel.flops is None for kernel in found.kernels):
        facts.append(("FLOPs", "unknown for a saved program, so rooflines count only bytes"))
    total = sum(kernel.launches * (kernel.time_us or 0) for kernel in found.kernels)
    rows = [_cells(kernel, total) for kernel in found.kernels]
    return f"{console.table(facts)}\n\n{_table(rows)}"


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
