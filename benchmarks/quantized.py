"""Makes and checks models whose activations are quantised.

Two correct runs can round a value near a tie differently, and every later layer then moves by a good part
of a step. So no tolerance on the outputs alone is both safe and tight. docs/benchmarks.md has the method.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from models import TOLERANCES, Feeds
from onnx import helper

from stridewise.tools.verification import reference_outputs, relative_error

# About what separates two f32 runs of a model that has no quantisers.
_F32_NOISE = 1e-6
_NOISY_RUNS = 4
_OPSET_WITH_AXES = 13


def quantize(source: Path, path: Path, *samples: Feeds, per_channel: bool = True) -> None:
    """Static int8, as QuantizeLinear and DequantizeLinear pairs, by default with a scale for each filter."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter(samples)

        def get_next(self) -> Feeds | None:
            return next(self.batches, None)

    model = onnx.load(source)
    # DequantizeLinear has had an axis since then.
    if any(not each.domain and each.version < _OPSET_WITH_AXES for each in model.opset_import):
        model = onnx.version_converter.convert_version(model, _OPSET_WITH_AXES)
    quantization.quantize_static(model, path, Calibration(), per_channel=per_channel)


def spread(path: Path, feeds: Feeds, reference: Feeds) -> float:
    """How far ONNX Runtime's own outputs move when noise of f32's size precedes each rounding."""
    model = onnx.load(path)
    unrounded = list(dict.fromkeys(node.input[0] for node in _quantizers(model)))
    values = reference_outputs(_exposing(model, unrounded), feeds)
    for node in _quantizers(model):
        node.input[0] += "/noisy"
    for name in unrounded:
        model.graph.input.append(_input_like(f"{name}/noise", values[name]))
        model.graph.node.append(helper.make_node("Mul", [name, f"{name}/noise"], [f"{name}/noisy"]))
    random, errors = np.random.default_rng(0), []
    for _ in range(_NOISY_RUNS):
        noise = {f"{x}/noise": random.normal(1, _F32_NOISE, values[x].shape).astype("f") for x in unrounded}
        outputs = reference_outputs(model, feeds | noise)
        errors += [relative_error(outputs[name], want) for name, want in reference.items()]
    return max(errors)


def stage_errors(path: Path, feeds: Feeds, run: Callable[[onnx.ModelProto], Feeds]) -> dict[str, float]:
    """The error of each quantiser and output, where ONNX Runtime carries on from the integers of `run`.

    No difference then outlives its stage, and each must be under the tolerance of f32.
    """
    model = onnx.load(path)
    outputs, quantizers = [output.name for output in model.graph.output], _quantizers(model)
    rounded = [name for node in quantizers for name in node.output if name]
    ours = run(_exposing(model, rounded))

    for node in quantizers:
        node.output[:] = [name and f"{name}/reference" for name in node.output]
    model.graph.input.extend(_input_like(name, ours[name]) for name in rounded)
    watched = [name for node in quantizers for name in (*node.input, *node.output) if name]
    theirs = reference_outputs(_exposing(model, watched), feeds | {name: ours[name] for name in rounded})

    errors = {name: relative_error(ours[name], theirs[name]) for name in outputs}
    for node in quantizers:
        name, *chosen = (name.removesuffix("/reference") for name in node.output)
        x = theirs[node.input[0]].astype(np.float64)
        if node.op_type == "DynamicQuantizeLinear":
            scale, zero = (ours[each] for each in chosen)
            errors[chosen[0]] = relative_error(scale, theirs[node.output[1]])
            errors[chosen[1]] = _rounding_error(zero, -min(x.min(), 0) / scale)
        else:
            scale, zero = [*(theirs[each] for each in node.input[1:] if each), 0][:2]
        errors[name] = _rounding_error(ours[name], x / scale + zero)
    return errors


def faults(error: float, spread: float, stages: dict[str, float]) -> list[str]:
    found = [f"stage {name} is off by {e:.1e}" for name, e in stages.items() if not e < TOLERANCES["f32"]][:3]
    # Two runs that each lie within the spread of the truth lie within twice that of each other.
    if not error < max(2 * spread, TOLERANCES["f32"]):
        found.append(f"the outputs are off by {error:.1e}, and rounding explains {spread:.1e}")
    return found


def _rounding_error(integers: np.ndarray, exact: np.ndarray) -> float:
    """The most by which any integer is further than half a step from its value, as a part of the range."""
    limits = np.iinfo(integers.dtype)
    distance = np.abs(integers - np.clip(exact, limits.min, limits.max)).max()
    return float(max(distance - 0.5, 0) / (limits.max - limits.min))


def _quantizers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    kinds = ("QuantizeLinear", "DynamicQuantizeLinear")
    return [node for node in model.graph.node if node.op_type in kinds and node.input[0] not in weights]


def _exposing(model: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    present = {output.name for output in model.graph.output}
    exposed.graph.output.extend(onnx.ValueInfoProto(name=x) for x in dict.fromkeys(names) if x not in present)
    return exposed


def _input_like(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
