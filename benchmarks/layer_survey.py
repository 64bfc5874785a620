"""The form of layers.py that needs no GPU: the warnings of `stridewise compile --report`, for each layer."""

import collections
from collections.abc import Sequence

from layer import Layer
from layer_export import exported
from results import table
from steps import Record

from stridewise.cli import stages
from stridewise.dialects import module as modules
from stridewise.targets.chips import find_target
from stridewise.tools.report.kernels import report_kernels


def survey(layer: Layer, chips: Sequence[str]) -> Record:
    model, keywords = exported(layer)
    module = stages.module_at("fused", model, target=chips[0], **keywords)
    return {
        "hazards": [
            {"chip": chip, "kernel": kernel.name, **hazard._asdict()}
            for chip in chips
            for kernel in report_kernels(modules.main_graph(module), find_target(chip))
            for hazard in kernel.hazards
        ]
    }


def report(rows: Sequence[Record], chips: Sequence[str]) -> str:
    lines, counts = [], collections.Counter[tuple[str, str]]()
    for row in (row for row in rows if row.get("hazards")):
        lines += [
            row["title"],
            *("    {chip} {kernel}: {kind}: {detail}".format(**x) for x in row["hazards"]),
        ]
        counts.update({(x["chip"], kind) for x in row["hazards"] for kind in (x["kind"], "any")})
    kinds = [*sorted({kind for _, kind in counts} - {"any"}), "any"]
    lines += ["", f"How many of {len(rows)} layers have each hazard:"]
    lines += table([{"chip": chip} | {kind: str(counts[chip, kind]) for kind in kinds} for chip in chips])
    return "\n".join(lines + [f"FAILED {row['title']}: {row['failure']}" for row in rows if "failure" in row])
