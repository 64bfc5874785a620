"""Checks a program's outputs against a reference."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from stridewise.errors import Error
from stridewise.support import dtypes


def reference_outputs(model: Any, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs an ONNX model (a path, bytes or a ModelProto) on ONNX Runtime's CPU provider."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its graph optimiser miscomputes some graphs that only resemble a layernorm.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else os.fspath(model)
    try:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        results = session.run(None, {name: np.asarray(array, order="C") for name, array in feeds.items()})
    except Exception as error:
        raise Error(
            f"ONNX Runtime cannot run this model, so there is nothing to check against: {error}"
        ) from None
    if session.get_providers() != ["CPUExecutionProvider"]:
        raise Error("ONNX Runtime's CPU provider has been replaced; take CPU out of STRIDEWISE_REPLACE")
    return {output.name: result for output, result in zip(session.get_outputs(), results)}


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """‖got − want‖ / ‖want‖. It is infinite unless shapes, types, NaNs and infinities all agree.

    Integers and booleans must be equal.
    """
    if got.shape != want.shape or got.dtype != want.dtype:
        return np.inf
    if not dtypes.is_float(dtypes.wider(want.dtype)):
        return 0.0 if np.array_equal(got, want) else np.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    difference, size = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return float(difference / size if size else difference)
