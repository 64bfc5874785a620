"""Reports on the kernels of a graph, as `stridewise compile --report` does."""

import contextlib

from stridewise.cli import stages
from stridewise.codegen.compilation.assemble import compile_calls
from stridewise.dialects import module as modules
from stridewise.targets.chips import find_target
from stridewise.tools.report.kernels import report_kernels


@contextlib.contextmanager
def fused_graph(model, **options):
    """It is valid only while its module lives."""
    module = stages.module_at("fused", model, **options)
    yield modules.main_graph(module)


def report(model, chip="gfx942", *, count_accesses=False, **options):
    with fused_graph(model, **options) as graph:
        return report_kernels(graph, find_target(chip), count_accesses=count_accesses)


def assemblies(model, chip="gfx942", **options):
    with fused_graph(model, **options) as graph:
        return [kernel.code.decode() for kernel in compile_calls(graph, find_target(chip), "asm")[1].values()]
