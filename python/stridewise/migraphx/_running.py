"""Runs a compiled program on MIGraphX's parameters."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.migraphx._arguments import AtPointer, OnGpu, argument
from stridewise.migraphx._gpu import located
from stridewise.runtime import arguments, sizing
from stridewise.runtime.device import Device, Stream
from stridewise.runtime.gpu_array import GpuArray, residence_of
from stridewise.runtime.plan import Output, Plan, TensorSpec
from stridewise.runtime.program import executable_of, plan_of
from stridewise.support.strided import dense_strides

# Outputs' names are the only record of these two, so that a plain .swx file keeps them.
# With `offload_copy=False`, each result is also a parameter.
OUTPUT_PARAMETER = "main:#output_"
# An output that is no result, but the size that the data gives the dimension of that name.
COUNT = "main:#count_"


def results_of(plan: Plan) -> dict[str, Output]:
    return {name: output for name, output in plan.outputs.items() if not name.startswith(COUNT)}


def has_output_parameters(plan: Plan) -> bool:
    return all(name.startswith(OUTPUT_PARAMETER) for name in results_of(plan))


def run(compiled: sw.Program, params: Mapping[str, Any], device: Device, stream: Stream) -> list[argument]:
    plan, resident = plan_of(compiled), has_output_parameters(plan_of(compiled))
    pointers_into = device if resident else None
    feeds = {
        name: _array(params[name], spec, pointers_into, stream)
        for name, spec in plan.inputs.items()
        if name in params
    }
    arguments.check_names(plan, feeds, {})
    given = {name: params[name] for name in results_of(plan) if resident and name in params}

    def run_with(counts: dict[str, int], out: Mapping[str, Any]) -> dict[str, Any]:
        return executable_of(compiled).run(feeds, out, device, stream, resident=resident, sizes=counts)

    # Each trial settles at least the first count that was wrong, which depends on none of the later ones.
    counts = {dim.name: dim.greatest for dim in plan.dims if dim.name.startswith(COUNT)}
    results = None
    while counts:
        results = run_with(counts, {})
        tried, counts = counts, {name: np.asarray(results[name]).item() for name in counts}
        if tried == counts:
            break
    if results is None or given:
        sized = sizing.for_shapes(plan, [x.shape for x in feeds.values()], counts) if given else plan
        out = {
            name: _array(
                value, sized.outputs[name].spec, device, stream, not plan.outputs[name].spec.is_fixed
            )
            for name, value in given.items()
        }
        results = run_with(counts, out)
    return [_as_argument(results[name]) for name in results_of(plan)]


def _as_argument(result: np.ndarray | GpuArray) -> argument:
    if isinstance(result, np.ndarray):
        return argument(result)
    return OnGpu(residence_of(result).device, residence_of(result).tensor)


def _array(
    value: Any, spec: TensorSpec, pointers_into: Device | None, stream: Stream, may_be_larger: bool = False
) -> Any:
    """What `Program.run` takes for a parameter. Ordering GPU work is up to the caller, as in MIGraphX."""
    given = argument(value)
    if isinstance(given, AtPointer) and pointers_into is not None:
        given = located(given, pointers_into)
    found = given.get_shape()
    has_room = may_be_larger and found.standard() and found.elements() >= spec.size
    is_reshaped = has_room or (not spec.shape and found.lens() == [1])
    if not isinstance(given, OnGpu):
        array = np.asarray(given)
        return array.reshape(-1)[: math.prod(spec.shape)].reshape(spec.shape) if is_reshaped else array
    tensor = given.tensor
    if is_reshaped:
        layout = TensorSpec(tensor.spec.dtype, spec.shape, dense_strides(spec.shape))
        tensor = dataclasses.replace(tensor, spec=layout)
    return GpuArray(given.device, tensor, stream)
