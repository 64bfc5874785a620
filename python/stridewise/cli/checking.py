"""Compares a program's outputs with those of a reference, and reports the result."""

import argparse
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stridewise.cli import console, in_session, precision, running
from stridewise.dialects import module as modules
from stridewise.errors import CheckFailed, Error
from stridewise.frontends.onnx import model_file, ordering, snapshot, tensors
from stridewise.frontends.reader import is_mlir_file, read_model
from stridewise.runtime import sizing
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.plan import Space
from stridewise.support.sizes import Point
from stridewise.tools import debugging, sample_sizes, verification
from stridewise.tools.sample_sizes import Sampler, Values

_NARROW_FLOATS = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
_F32_TOLERANCE = 1e-4
NARROW_TOLERANCE = 2e-2
_QUANTIZED_TOLERANCE = 1e-1
# The largest sizes that are checked may cost this much more than the usual ones, or these bytes.
_TIMES_THE_USUAL_COST = 4
_CHEAP_ON_A_GPU, _CHEAP_WHEN_SIMULATED = 1 << 30, 32 << 20


def check(
    runner: running.Runner,
    arguments: argparse.Namespace,
    keywords: Mapping[str, Any],
    given: Mapping[str, np.ndarray],
) -> int:
    """Runs the model and its reference on the same inputs, and gives the exit status."""
    if runner.plan is None:
        is_narrow = _has_narrow_floats(arguments.model)
    else:
        module = read_model(arguments.model, shapes=keywords.get("shapes"), dims=keywords.get("dims"))
        is_narrow = debugging.floats_in(modules.functions(module)) != {"f32"}
    reference: Callable[[running.Arrays], Mapping[str, Any]]
    if is_mlir_file(arguments.model):
        oracle, reference = "the reference interpreter", partial(debugging.interpret, module)
    else:
        oracle = "ONNX Runtime"
        reference = partial(verification.reference_outputs, _for_onnx_runtime(arguments.model))
    default = NARROW_TOLERANCE if is_narrow or "precision" in keywords else _F32_TOLERANCE
    default = _QUANTIZED_TOLERANCE if keywords.get("precision") in ("int8", "fp8") else default
    tolerance = default if arguments.tolerance is None else arguments.tolerance

    def run(feeds: running.Arrays) -> running.Arrays:
        try:
            return runner.run(feeds)
        except CheckFailed as error:
            if error.is_overflow and runner.plan is not None:
                precision.explain_loss(arguments.model, keywords, feeds, tolerance)
            raise

    points = [each for sampler in runner.samplers(arguments, given) for each in _points(runner, sampler)]
    agreements = []
    for values in points:
        if values:
            console.show(f"at {sample_sizes.spell(values)}:")
        feeds, outputs = runner._replace(run=run).execute(given, values)
        try:
            expected = reference(feeds)
        except Error as error:
            # ONNX Runtime refuses many empty tensors, which says nothing of the other sizes.
            if 0 not in values.values() or len(points) == 1:
                raise
            console.show(f"  not checked: {error}")
        else:
            agreements.append(_compare(outputs, expected, tolerance, "  " if values else ""))
            if agreements.count(False) == 1 and not agreements[-1] and runner.plan is not None:
                precision.explain_loss(arguments.model, keywords, feeds, tolerance)
    if not agreements:
        raise Error(f"{oracle} cannot run the model at any of these sizes")
    verdict = "matches" if all(agreements) else "DIFFERS from"
    count = f" at {len(agreements)} sets of sizes," if len(points) > 1 else ""
    console.show(f"{verdict} {oracle}{count} at tolerance {tolerance:g}, on {runner.place}")
    return console.SUCCESS if all(agreements) else console.FAILURE


def _compare(outputs: running.Arrays, expected: Mapping[str, Any], tolerance: float, indent: str) -> bool:
    matches = True
    for name, got in outputs.items():
        error = verification.relative_error(got, in_session.as_array(name, expected[name]))
        matches &= error <= tolerance
        remark = "" if error <= tolerance else ", too large"
        console.show(f'{indent}output "{name}": relative error {error:.2e}{remark}')
    return matches


def _points(runner: running.Runner, sampler: Sampler) -> list[Values]:
    def cost(values: Values) -> int:
        """The bytes that kernels are given, weights apart. Of a session, only the inputs are known."""
        if runner.plan is None:
            specs = list(sample_sizes.sized(runner.inputs, values).values())
        else:
            plan = sizing.at(runner.plan, Point(values))
            given = (argument for launch in plan.launches for argument in launch.arguments)
            specs = [each.spec for each in given if each.buffer.space is not Space.CONSTANT]
            specs += [*plan.inputs.values(), *(output.spec for output in plan.outputs.values())]
        return sum(spec.size * spec.dtype.itemsize for spec in specs)

    if not (usual := sampler.usual()):
        return [usual]
    is_gpu = isinstance(runner.device, GpuDevice)
    cheap = 0 if runner.plan is None else _CHEAP_ON_A_GPU if is_gpu else _CHEAP_WHEN_SIMULATED
    return sampler.awkward(cost, max(_TIMES_THE_USUAL_COST * cost(usual), cheap))


def _has_narrow_floats(path: str) -> bool:
    model, _ = model_file.load(path)
    nodes = ordering.all_nodes(node for owner in (model.graph, *model.functions) for node in owner.node)
    types = [
        *(value.type.tensor_type.elem_type for value in model.graph.input),
        *(tensor.data_type for tensor in model_file.stored_tensors(model)),
        *(attribute.i for node in nodes for attribute in node.attribute if attribute.name == "to"),
    ]
    return not _NARROW_FLOATS.isdisjoint(types)


def _for_onnx_runtime(path: str) -> Any:
    """It reads no text format and no path that is not UTF-8, so it gets those models whole."""
    if not model_file.text_format(Path(path)) and path.encode(errors="ignore") == os.fsencode(path):
        return path
    model, absolute = snapshot.load(path)
    for tensor in model_file.stored_tensors(model):
        tensors.embed(tensor, absolute)
    return model
