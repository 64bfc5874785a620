"""`compile`, and the stages that it goes through."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.codegen.compilation.assemble import assemble, assemble_without_constants
from stridewise.codegen.compilation.program_cache import CachedProgram
from stridewise.codegen.compilation.tuning import tune_kernels
from stridewise.dialects import module as modules
from stridewise.errors import Error, needing_memory
from stridewise.frontends import sources
from stridewise.frontends.copies import copy_graph
from stridewise.frontends.dimensions import GivenDims, GivenShapes
from stridewise.frontends.graph import is_told_sizes
from stridewise.frontends.reader import is_mlir_file, is_onnx_file, read_model
from stridewise.passes.calibration.quantize import layer_errors
from stridewise.passes.pipeline import Pass, default_pipeline, run_passes
from stridewise.patterns.definition import Pattern, as_patterns
from stridewise.patterns.driver import as_pass
from stridewise.runtime.copy_layouts import Copy
from stridewise.runtime.plan import Plan
from stridewise.runtime.program import Program
from stridewise.support.binding import shown_by
from stridewise.targets import chips
from stridewise.targets.target import Target

_KEYWORD_TYPES: dict[str, tuple[Any, str]] = {
    "target": (str | list | tuple, 'the name of a chip, such as "gfx942", or a list of them'),
    "shapes": (Mapping, "a dict from input name to shape"),
    "dims": (Mapping, "a dict from symbolic dimension to size or range"),
    "input_strides": (Mapping, "a dict from input name to strides"),
    "output_layout": (Iterable, "a word, or a dict from output name to a word or strides"),
    "precision": (str, 'a word, such as "f16"'),
    "keep_f32": (Iterable, "a list of node names or operator types"),
    "tune": (object, "True or False"),
}


@needing_memory()
def compile(
    model: Any,
    *,
    target: str | Sequence[str] | None = None,
    shapes: GivenShapes | None = None,
    dims: GivenDims | None = None,
    input_strides: Mapping[str, Sequence[int]] | None = None,
    output_layout: str | Mapping[str, str | Sequence[int]] = "preserve",
    precision: str | None = None,
    keep_f32: Collection[str] = (),
    patterns: Iterable[Pattern] = (),
    tune: bool = False,
    calibration: Iterable[Mapping[str, Any]] | None = None,
) -> Program:
    """Compiles a path (ONNX or .mlir), bytes, an `onnx.ModelProto` or a `Graph`. It never needs a GPU."""
    patterns = as_patterns(patterns)
    binding: dict[str, Any] = {"shapes": shapes, "dims": dims, "input_strides": input_strides}
    options: dict[str, Any] = {"output_layout": output_layout, "precision": precision, "keep_f32": keep_f32}
    require_types(target=target, tune=tune, **binding, **options)
    targets = choose_targets(target)
    passes = pipeline(patterns, targets, input_strides=input_strides, calibration=calibration, **options)
    cached, errors = None, []
    model_files = sources.model_files(Path(model).absolute()) if is_mlir_file(model) else []
    if is_onnx_file(model):
        # Imported here, since onnx is slow to import and the other kinds of model do not need it.
        from stridewise.frontends.onnx import model_file, snapshot

        model = snapshot.load(model)
        model_files = model_file.files_of(*model)
        # Patterns and tuning depend on more than their arguments, and the others have something to report.
        if not (patterns or tune or keep_f32) and calibration is None:
            machines = [(chip.name, chip.compute_units, chip.chiplets) for chip in targets]
            settings = {"chips": machines, **binding, **options}
            cached = CachedProgram.of(model.proto.SerializeToString(), settings)
    plans = cached.read() if cached else None
    if plans is None:
        module = read_model(model, **binding)
        run_passes(module, passes)
        errors = layer_errors(modules.main_graph(module))
        plans = assemble_for_each(module, targets, tune=tune)
        if not is_told_sizes(model):
            _require_shown_dims(plans[0])
        if cached:
            cached.write(plans)
    return Program(plans, model_files, errors)


def assemble_for_each(fused: ir.Module, targets: Sequence[Target], *, tune: bool = False) -> list[Plan]:
    """No pass knows the chip, so the plans differ only in their kernels, and share their constants."""
    plans: list[Plan] = []
    for graph, chip in graph_for_each(fused, targets, tune=tune):
        if plans:
            bare, _ = assemble_without_constants(graph, chip)
            plans.append(dataclasses.replace(bare, constants=plans[0].constants))
        else:
            plans.append(assemble(graph, chip))
    return plans


def graph_for_each(
    fused: ir.Module, targets: Sequence[Target], *, tune: bool
) -> Iterator[tuple[func.FuncOp, Target]]:
    """Tuning marks a graph with one chip's schedules, so each then gets a copy, which lives for its turn."""
    for chip in targets:
        module = modules.clone(fused) if tune and targets[1:] else fused
        graph = modules.main_graph(module)
        if tune:
            tune_kernels(graph, chip)
        yield graph, chip


def _require_shown_dims(plan: Plan) -> None:
    shown = shown_by(spec.shape for spec in plan.inputs.values())
    for dim in plan.dims:
        if dim not in shown:
            raise Error(
                f'no input has an axis that gives the size of dimension "{dim.name}", so a run cannot tell '
                "it; make it the size of an input's axis, or give it a fixed size"
            )


@functools.lru_cache(maxsize=256)
def compile_copy(copy: Copy, target: str) -> Plan:
    """For the runtime, which converts GPU arrays with it, and knows the dimensions that no axis shows."""
    module = read_model(copy_graph(*copy))
    run_passes(module, pipeline(output_layout={"copy": copy.destination.strides}))
    return assemble(modules.main_graph(module), choose_target(target))


def require_types(**keywords: Any) -> None:
    """Of `compile`'s keywords. What is inside them is checked where it is used."""
    for name, value in keywords.items():
        kind, wanted = _KEYWORD_TYPES[name]
        is_absent = value is None or (isinstance(value, list | tuple) and not value)
        if isinstance(value, np.ndarray) or not (is_absent or isinstance(value, kind)):
            raise Error(f"`{name}` must be {wanted}, not {value!r:.80}")


def pipeline(patterns: Iterable[Pattern] = (), targets: Sequence[Target] = (), **options: Any) -> list[Pass]:
    """The passes that `compile` runs for these keywords."""
    checked = as_patterns(patterns)
    fnuz = bool(targets) and all("f8e4m3fnuz" in chip.matrix_instructions for chip in targets)
    return default_pipeline(user_passes=[as_pass(checked)] if checked else [], fnuz=fnuz, **options)


def choose_targets(names: str | Sequence[str] | None, device: str | None = None) -> list[Target]:
    """Each once, in order. A string may have several names, with commas between."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",")] if names else None
    if names is not None and not names:
        raise Error("the list of targets is empty; name a chip, or leave it out for this machine's")
    found = map(chips.installed_target, names or [chips.default_name(device)])
    return list({chip.name: chip for chip in found}.values())


def choose_target(name: str | Sequence[str] | None, device: str | None = None) -> Target:
    """For work that is about one chip's kernels."""
    first, *others = choose_targets(name, device)
    if others:
        raise Error(f'this takes one target at a time; name only one, such as "{first.name}"')
    return first
