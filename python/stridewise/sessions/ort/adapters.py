"""The LoRA adapters in `onnxruntime.RunOptions`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from stridewise.errors import Error
from stridewise.frontends.onnx.tensors import ELEMENT_TYPES
from stridewise.sessions.ort import ort_values, probes


class Adapters:
    """Reads the LoRA adapters that are active in a run. Their parameters are feeds like any other."""

    def __init__(self, tensors: Mapping[str, np.dtype]) -> None:
        types = {name: ELEMENT_TYPES[dtype] for name, dtype in tensors.items()}
        open_inputs = [helper.make_tensor_value_info(name, code, None) for name, code in types.items()]
        self._model = probes.model(open_inputs, [probes.placeholder(*each) for each in types.items()])
        self._blank = _open(probes.model([], []))
        self._probe: probes.Session | None = None

    def feeds(self, options: Any) -> dict[str, np.ndarray]:
        if not isinstance(options, onnxruntime.RunOptions):
            raise Error(f"`run_options` must be an onnxruntime.RunOptions, not {type(options).__name__}")
        if not self._are_active(options):
            return {}
        try:
            self._probe = self._probe or _open(self._model)
            found = probes.results(self._probe, {}, options)
        except Exception as error:  # Its exceptions have no common base.
            raise Error(f"`run_options` cannot be applied to this model: {error}") from None
        return {name: ort_values.as_array(tensor) for name, tensor in found.items()}

    def _are_active(self, options: Any) -> bool:
        """A model with no inputs rejects any adapter, and takes microseconds to say so."""
        try:
            self._blank.run(None, {}, options)
        except Exception as error:
            # The probe has no GPU arena to shrink. That is found only after the feeds have passed.
            return "memory arena shrink list" not in str(error)
        return False


def _open(model: bytes) -> probes.Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, probes.QUIET
    return probes.Session(model, options, ["CPUExecutionProvider"])
