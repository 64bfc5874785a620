"""`stridewise report`, and `stridewise compile --report`."""

import argparse
from pathlib import Path
from typing import Any

from stridewise.cli import console, flags, running
from stridewise.tools import sample_sizes

DEFAULT_PAGE = "report.html"


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reporting on AMD kernels")
    group.add_argument(
        "--report", action="store_true", help="print each kernel's resources, work, main loop and hazards"
    )
    group.add_argument(
        "--count-accesses",
        action="store_true",
        help="--report, with bank conflicts and uncoalesced accesses from simulating a few workgroups",
    )


def show_report(arguments: argparse.Namespace, *, target: str | None = None, **keywords: Any) -> None:
    """Takes the keywords of `compile`."""
    from stridewise.api import choose_target
    from stridewise.cli import stages
    from stridewise.dialects import module as modules
    from stridewise.dialects import ranges
    from stridewise.tools.report.kernels import report_kernels
    from stridewise.tools.report.text import describe

    if arguments.emit or arguments.output == console.STANDARD_STREAM:
        raise console.UsageError("the report goes to stdout, so it cannot be combined with --emit or -o -")
    chip = choose_target(target)
    module = stages.module_at("fused", arguments.model, target=chip.name, **keywords)
    reports = report_kernels(modules.main_graph(module), chip, count_accesses=arguments.count_accesses)
    title = f"kernels for {chip.name}: {len(reports)}"
    if usual := {dim.name: dim.usual for dim in ranges.dims_in(modules.main_graph(module))}:
        title += f", with bytes, FLOPs and accesses at {sample_sizes.spell(usual)}"
    console.show("\n\n".join([title, *map(describe, reports)]))


def report(arguments: argparse.Namespace) -> None:
    """Write an HTML page of what compiling does to a model: graphs, layouts, copies, memory and kernels."""
    from stridewise.api import choose_target, pipeline
    from stridewise.frontends.reader import read_model
    from stridewise.tools.report import compilation, page

    keywords = running.compile_keywords(arguments, {})
    resolved = {name: keywords[name] for name in flags.compile_keywords(arguments)}
    settings = {name: str(value) for name, value in resolved.items() if name != "calibration"}
    if arguments.calibration:
        settings["calibration"] = ", ".join(Path(path).name for path in arguments.calibration)
    if arguments.load:
        settings["patterns"] = ", ".join(each.name for each in keywords["patterns"])
    chip, tune = choose_target(keywords.pop("target", None)), keywords.pop("tune", False)
    sizes = {name: keywords.pop(name, None) for name in ("shapes", "dims")}
    console.report(f"compiling {arguments.model}")
    module = read_model(arguments.model, input_strides=keywords.get("input_strides"), **sizes)
    data = compilation.gather(module, pipeline(targets=[chip], **keywords), chip, tune=tune)
    path = arguments.output
    console.show(page.render({"model": Path(arguments.model).name, "settings": settings, **data}), path)
    if path != console.STANDARD_STREAM:
        console.report(f"wrote {path}")
