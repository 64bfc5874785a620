"""`verify --each-pass` and `--each-kernel`: a line for each step, up to the first that is wrong."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from mlir import ir

from stridewise import api
from stridewise.cli import arrays, console, flags, precision, run_sizes, stages
from stridewise.cli.checking import NARROW_TOLERANCE
from stridewise.codegen.compilation.tuning import tune_kernels
from stridewise.dialects import interpreter, ranges
from stridewise.dialects import module as modules
from stridewise.dialects.tensor_type import type_of
from stridewise.passes.pipeline import run_passes
from stridewise.runtime import host_arrays
from stridewise.runtime.plan import TensorSpec, origin_bytes
from stridewise.tools import debugging, sample_sizes


def all_steps_agree(
    arguments: argparse.Namespace, keywords: Mapping[str, Any], given: Mapping[str, np.ndarray]
) -> bool:
    target = api.choose_target(keywords.get("target"))
    passes = api.pipeline(targets=[target], **flags.pass_keywords(keywords))
    module = stages.module_at(stages.IMPORTED, arguments.model, **keywords)
    feeds = _feeds(module, arguments, given)
    # No pass or kernel is at fault then, and a kernel that is given infinities agrees with the interpreter.
    tolerance = NARROW_TOLERANCE if arguments.tolerance is None else arguments.tolerance
    if precision.explain_loss(arguments.model, keywords, feeds, tolerance):
        return False
    if arguments.each_pass:
        steps = debugging.check_each_pass(module, passes, feeds, arguments.tolerance)
        if not _report(steps, "change a result"):
            return False
    else:
        run_passes(module, passes)
    if not arguments.each_kernel:
        return True
    if keywords.get("tune"):
        tune_kernels(modules.main_graph(module), target)
    steps = debugging.check_each_kernel(module, target, feeds, arguments.device, arguments.tolerance)
    return _report(steps, "depart from the interpreter")


def _report(steps: Iterable[debugging.Step], fault: str) -> bool:
    for step in steps:
        console.show(f"{step.subject}: relative error {step.error:.2e}{'' if step.agrees else ', too large'}")
        if not step.agrees:
            verdict = f"{step.subject} is the first to {fault} at tolerance {step.tolerance:g}"
            console.show(f"{verdict}: {step.detail}" if step.detail else verdict)
            return False
    return True


def _feeds(
    module: ir.Module, arguments: argparse.Namespace, given: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The inputs as the program will see them. The interpreter itself checks and converts nothing."""
    graph = modules.main_graph(module)
    types = zip(modules.input_names(graph), map(type_of, graph.arguments))
    specs = {name: TensorSpec(each.dtype, each.shape, each.layout.strides) for name, each in types}
    values = run_sizes.only_point(run_sizes.samplers(arguments, specs, ranges.requirements(graph), given))
    if values:
        console.show(f"at {sample_sizes.spell(values)}:")
    specs = sample_sizes.sized(specs, values)
    arrays.check_inputs(specs, given)

    def accepted(feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        laid_out = {}
        for name, spec in specs.items():
            image = host_arrays.pack(feeds[name], spec, f'input "{name}"')
            laid_out[name] = host_arrays.view(image, spec, origin_bytes(spec))
        if any(map(modules.checks, modules.functions(module))):
            interpreter.interpret(graph, list(laid_out.values()))
        return laid_out

    return arrays.run_on_inputs(accepted, specs, given)[1]
