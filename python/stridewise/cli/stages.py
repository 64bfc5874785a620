"""Compiling part of the way: a model's text at each stage."""

import functools
import itertools
from typing import Any

import llvmlite.binding as llvm
from mlir import ir

from stridewise.api import choose_target, pipeline
from stridewise.codegen.compilation.assemble import compile_calls
from stridewise.codegen.compilation.lowering_passes import generate_kernels, lower_kernels
from stridewise.codegen.compilation.tuning import tune_kernels
from stridewise.dialects import module as modules
from stridewise.dialects.printing import to_text
from stridewise.frontends.reader import read_model
from stridewise.passes.fuse_layernorm import fuse_layernorm
from stridewise.passes.pipeline import Pass, run_passes
from stridewise.passes.set_input_strides import set_input_strides
from stridewise.support import llvm_modules
from stridewise.targets.target import Target

# Before any pass has run.
IMPORTED = "imported"


def text_at(stage: str, model: str, *, target: str | None = None, **keywords: Any) -> str:
    """Takes the keywords of `compile`."""
    if stage not in ("llvm", "asm"):
        return to_text(module_at(stage, model, target=target, **keywords), locations=True)
    chip = choose_target(target)
    linked = _llvm_module(module_at("fused", model, target=target, **keywords), chip)
    return str(linked) if stage == "llvm" else chip.backend.assembly(linked, chip.name)


def module_at(
    stage: str,
    model: Any,
    *,
    target: str | None = None,
    shapes: Any = None,
    dims: Any = None,
    input_strides: Any = None,
    tune: bool = False,
    **options: Any,
) -> ir.Module:
    chip = None if stage == IMPORTED else choose_target(target)
    passes = pipeline(targets=[chip] if chip else [], input_strides=input_strides, **options)
    early_stages = {
        IMPORTED: [each for each in passes if each.run is set_input_strides],
        "graph": list(itertools.takewhile(lambda each: each.run is not fuse_layernorm, passes)),
    }
    module = read_model(model, shapes=shapes, dims=dims, input_strides=input_strides)
    run_passes(module, early_stages.get(stage, passes))
    if chip is None or stage in early_stages:
        return module
    if tune:
        tune_kernels(modules.main_graph(module), chip)
    if stage != "fused":
        module.context.load_all_available_dialects()
        lowering = generate_kernels if stage == "gpu" else lower_kernels
        run_passes(module, [Pass(lowering, {"target": chip.name}, keeps_plan=True)])
    return module


def _llvm_module(module: ir.Module, target: Target) -> llvm.ModuleRef:
    """All the kernels in one module, which LLVM's own tools can then read."""
    _, kernels = compile_calls(modules.main_graph(module), target, "llvm")
    texts = [kernel.code.decode() for kernel in kernels.values()]
    first, *others = map(
        functools.partial(llvm_modules.parse, context=llvm.create_context()),
        texts or [str(target.backend.optimize("", target.name))],
    )
    for other in others:
        first.link_in(other)
    return first
