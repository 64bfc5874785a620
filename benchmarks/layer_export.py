"""Takes a layer to Stridewise as a user would: through PyTorch's ONNX exporter."""

import io
import warnings
from typing import Any

import torch
from layer import DTYPES, Layer


def exported(layer: Layer) -> tuple[bytes, dict[str, Any]]:
    """The ONNX model, and the keywords of `sw.compile` that go with it."""
    module, file = layer.module("cpu"), io.BytesIO()
    inputs = {f"x{n}": each.empty(DTYPES[layer.dtype], "cpu") for n, each in enumerate(layer.inputs)}
    names = {"input_names": list(inputs), "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        # The newer exporter unrolls recurrent layers in some versions.
        if layer.family == "recurrent":
            zeros = tuple(x.zero_() for x in inputs.values())
            torch.onnx.export(module, zeros, file, **names, dynamo=False, opset_version=17)
            model = file.getvalue()
        else:
            model = torch.onnx.export(
                module,
                tuple(inputs.values()),
                **names,
                dynamo=True,
                opset_version=layer.opset,
                custom_translation_table={torch.ops.aten._int_mm.default: _integer_product},
                verbose=False,
            ).model_proto.SerializeToString()
    return model, {
        "input_strides": {name: x.stride() for name, x in inputs.items() if not x.is_contiguous()},
        "output_layout": {"y": layer.result_strides() or "dense"},
    }


def _integer_product(left: Any, right: Any) -> Any:
    from onnxscript import opset18

    return opset18.MatMulInteger(left, right)
