"""The passes by name, the order in which `compile` runs them, and running them on MLIR's pass manager."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlir import ir, passmanager

from stridewise.dialects import memory_plan, ops, verifier
from stridewise.dialects import module as modules
from stridewise.errors import Error
from stridewise.passes.attach_checks import attach_checks
from stridewise.passes.bundle_maps import bundle_maps
from stridewise.passes.calibration.histograms import CODES, FNUZ
from stridewise.passes.calibration.overflow import narrow_calibrated
from stridewise.passes.calibration.quantize import quantize_products
from stridewise.passes.calibration.samples import as_samples
from stridewise.passes.choose_layouts import choose_layouts
from stridewise.passes.concat_in_place import concat_in_place
from stridewise.passes.crop_last import crop_last
from stridewise.passes.decompose_attention import decompose_attention
from stridewise.passes.eliminate_contiguous import eliminate_contiguous
from stridewise.passes.fold_upsampling import fold_upsampling
from stridewise.passes.fuse_kernels import fuse_kernels
from stridewise.passes.fuse_layernorm import fuse_layernorm
from stridewise.passes.gather_last import gather_last
from stridewise.passes.hoist_slices import hoist_slices
from stridewise.passes.isolate_checks import isolate_checks
from stridewise.passes.mark_frequency import mark_frequency
from stridewise.passes.mark_rounding import mark_rounding
from stridewise.passes.merge_matmuls import merge_matmuls
from stridewise.passes.narrow_precision import narrow_precision
from stridewise.passes.outline import inline_kernels
from stridewise.passes.pack_factors import pack_factors
from stridewise.passes.place_loop_values import place_loop_values
from stridewise.passes.plan_memory import plan_memory
from stridewise.passes.preserve_output_layout import Policy, preserve_output_layout
from stridewise.passes.prove_checks import prove_checks
from stridewise.passes.raise_attention import raise_attention
from stridewise.passes.raise_integer_products import raise_integer_products
from stridewise.passes.raise_layernorm import raise_layernorm
from stridewise.passes.raise_recurrence import raise_recurrence
from stridewise.passes.record_requirements import record_requirements
from stridewise.passes.separate_pools import separate_pools
from stridewise.passes.separate_taps import separate_taps
from stridewise.passes.set_input_strides import set_input_strides
from stridewise.passes.simplify import simplify
from stridewise.passes.split_long_rows import split_long_rows
from stridewise.passes.store_narrow import store_narrow
from stridewise.passes.update_caches import update_caches
from stridewise.passes.widen_attention import widen_attention


@dataclass(frozen=True)
class Pass:
    """A function of a graph. Its docstring is the summary, and its keyword arguments are the options."""

    run: Callable[..., None]
    options: Mapping[str, Any] = field(default_factory=dict)
    # Any other pass may change what is live, so the memory plan is erased before it runs.
    keeps_plan: bool = False

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")

    @property
    def summary(self) -> str:
        return (self.run.__doc__ or "").partition("\n")[0]

    @property
    def option_names(self) -> list[str]:
        return list(inspect.signature(self.run).parameters)[1:]


# In the order in which `compile` runs them.
PASSES = {
    each.name: each
    for each in map(
        Pass,
        (
            inline_kernels,
            record_requirements,
            preserve_output_layout,
            decompose_attention,
            simplify,
            prove_checks,
            raise_layernorm,
            raise_attention,
            raise_recurrence,
            raise_integer_products,
            merge_matmuls,
            gather_last,
            separate_pools,
            fold_upsampling,
            crop_last,
            separate_taps,
            choose_layouts,
            eliminate_contiguous,
            widen_attention,
            split_long_rows,
            isolate_checks,
            place_loop_values,
            fuse_layernorm,
            pack_factors,
            fuse_kernels,
            store_narrow,
            narrow_precision,
            concat_in_place,
            bundle_maps,
            attach_checks,
            mark_rounding,
            hoist_slices,
            mark_frequency,
            plan_memory,
        ),
    )
}
# They change what a graph returns, so only a generator runs them.
STATE_PASSES = {each.name: each for each in [Pass(update_caches)]}


def default_pipeline(
    input_strides: Mapping[str, Sequence[int]] | None = None,
    output_layout: str | Mapping[str, Policy] = "preserve",
    precision: str | None = None,
    keep_f32: Collection[str] = (),
    calibration: object = None,
    user_passes: Sequence[Pass] = (),
    fnuz: bool = False,
) -> list[Pass]:
    """With `fnuz`, fp8 is quantised to that format, and not to OCP's."""
    require_precision(precision, is_calibrated=calibration is not None)
    samples = [] if calibration is None else as_samples(calibration)
    # What is not quantised is narrowed.
    code, precision = (
        (FNUZ if fnuz and precision == "fp8" else CODES[precision], "f16")
        if precision in CODES
        else (None, precision)
    )
    options: dict[str, dict[str, Any]] = {
        "preserve-output-layout": {"layout": output_layout},
        "separate-taps": {"precision": precision},
        "choose-layouts": {"precision": precision},
        "place-loop-values": {"precision": precision},
        "widen-attention": {"precision": precision},
        "split-long-rows": {"precision": precision},
        "pack-factors": {"precision": precision},
        "narrow-precision": {"precision": precision, "keep_f32": keep_f32},
    }
    wanted = (each for each in PASSES.values() if precision or each.run is not narrow_precision)
    inlining, recording, preserving, *others = (
        replace(each, options=options.get(each.name, {})) for each in wanted
    )
    if samples:
        calibrated = {"keep_f32": keep_f32, "calibration": samples}
        places = {each.run: number for number, each in enumerate(others)}
        others[places[narrow_precision]] = Pass(narrow_calibrated, {"precision": precision, **calibrated})
        if code:
            others.insert(places[choose_layouts], Pass(quantize_products, {"code": code, **calibrated}))
    striding = [Pass(set_input_strides, {"strides": input_strides})] if input_strides else []
    return [inlining, recording, *striding, preserving, *user_passes, *others]


def require_precision(precision: str | None, *, is_calibrated: bool) -> None:
    if precision and precision not in (known := (*ops.PRECISIONS, *CODES)):
        raise Error(f'precision "{precision}" is not known; use one of {", ".join(known)}')
    if precision in CODES and not is_calibrated:
        raise Error(f'precision "{precision}" needs `calibration`: a few typical inputs of the model')
    if is_calibrated and not precision:
        raise Error("`calibration` has no use without a `precision`; give one, or leave it out")


def run_passes(
    module: ir.Module,
    passes: Sequence[Pass | str],
    *,
    verify_each: bool = False,
    observe: Callable[[str, str, ir.Operation], None] | None = None,
    timing: bool = False,
) -> None:
    """Runs our passes, and upstream's given as pipeline text. Verifies at least at both ends.

    `observe` gets "Before" or "After", the name of each pass, and the module.
    """
    failures: list[BaseException] = []

    def run(each: Pass, root: ir.Operation) -> None:
        graphs = modules.graphs(root)
        if not each.keeps_plan and any(memory_plan.ARENA_BYTES in graph.attributes for graph in graphs):
            memory_plan.erase(root)
        for graph in graphs:
            each.run(graph, **each.options)
        if verify_each:
            verifier.verify(root)

    def add(name: str, work: Callable[..., None], *arguments: Any) -> None:
        def callback(root: ir.Operation, handle: passmanager.ExternalPass) -> None:
            try:
                work(*arguments, root)
            except BaseException as failure:
                # MLIR's frames cannot be unwound, so the exception waits until the manager returns.
                failures.append(failure)
                handle.signal_pass_failure()

        manager.add(callback, name, name)

    with modules.working_on(module):
        verifier.verify(module)
        manager = passmanager.PassManager("builtin.module")
        for each in passes:
            name = each.name if isinstance(each, Pass) else each
            if observe:
                add("print-ir", observe, "Before", name)
            if isinstance(each, Pass):
                add(name, run, each)
            else:
                try:
                    manager.add(each)
                except ValueError:
                    raise Error(f'"{each}" is not a pass; ours are {", ".join(PASSES)}') from None
            if observe:
                add("print-ir", observe, "After", name)
        if timing:
            manager.enable_timing()
        try:
            manager.run(module.operation)
        except ir.MLIRError as error:
            failure = failures[0] if failures else modules.from_diagnostics(error)
            raise failure from failure.__cause__
        verifier.verify(module)
