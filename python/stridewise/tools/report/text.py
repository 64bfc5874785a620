"""A kernel's report as text."""

from collections.abc import Mapping

from stridewise.support.sizes import is_fixed
from stridewise.tools.report.assembly import by_kind
from stridewise.tools.report.kernels import KernelReport

# Their names say how wide they are, or which shape.
_KINDS_SHOWN_BY_NAME = ("matrix", "load to LDS", "global load", "global store", "LDS read", "LDS write")


def describe(report: KernelReport) -> str:
    used, counts = report.resources, report.accesses
    workgroups = f"{report.workgroups:,}" if is_fixed(report.workgroups) else f"({report.workgroups})"
    rows = {"serves": report.serves} if report.serves else {}
    rows |= {
        "launches": f"{report.launches}, of {workgroups} × {used.threads} threads",
        "registers": f"{used.vector_registers} vector, {used.scalar_registers} scalar, {used.spills} spilled",
        "LDS": f"{used.lds_bytes:,} bytes",
        "scratch": f"{used.scratch_bytes:,} bytes",
        "occupancy": f"{report.occupancy} waves per SIMD",
        "bytes": f"{report.bytes_read:,} read, {report.bytes_written:,} written",
        "FLOPs": f"{report.flops:,}",
    }
    if counts:
        rows["bank conflicts"] = f"{counts.bank_conflicts:,} cycles in {counts.lds_accesses:,} LDS accesses"
        rows["uncoalesced"] = f"{counts.uncoalesced:,} of {counts.global_accesses:,} global accesses"
    rows["main loop"] = f"{report.main_loop.total():,} instructions" if report.main_loop else "none"
    rows |= {f"  {kind}": text for kind, text in instruction_mix(report.main_loop).items()}
    if times := report.times:
        ratios = f"LDS {times.lds_ratio:.2f} and vector {times.vector_ratio:.2f} of the matrix time"
        rows["  estimate"] = f"{ratios}, which is {times.matrix:,.0f} clocks"
    lines = [*rows.items(), *(("warning", ": ".join(hazard)) for hazard in report.hazards)]
    return "\n".join([report.name, *(f"  {label:<16}{text}" for label, text in lines)])


def instruction_mix(instructions: Mapping[str, int]) -> dict[str, str]:
    return {
        kind: ", ".join(f"{count} {name}" for name, count in names.items())
        if kind in _KINDS_SHOWN_BY_NAME
        else str(sum(names.values()))
        for kind, names in by_kind(instructions).items()
    }
