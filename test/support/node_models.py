"""One-node models with many inputs and outputs, in any domain."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import stridewise as sw
from stridewise.frontends.onnx.tensors import ELEMENT_TYPES
from support import checks


class Fixed:
    """Marks an input as an initializer."""

    def __init__(self, value):
        self.value = np.asarray(value)


def node_model(name: str, *inputs, outputs=1, opset=21, **attributes):
    """Gives the model and its feeds. `outputs` is a count, or the names with "" for one that is left out."""
    domain, _, op_type = name.rpartition(".")
    names = ["" if value is None else f"x{n}" for n, value in enumerate(inputs)]
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    feeds = {name: value for name, value in zip(names, inputs) if isinstance(value, np.ndarray)}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", domain=domain, **attributes)],
        "test",
        [helper.make_tensor_value_info(name, ELEMENT_TYPES[x.dtype], x.shape) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(x.value, name) for name, x in zip(names, inputs) if isinstance(x, Fixed)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def run_kernels(model, feeds):
    """On the chip and device that pytest's options name."""
    return sw.compile(model, target=checks.TARGET).run(feeds, device=checks.DEVICE)


class Draws:
    """Seeded tensors that differ even where their shapes are the same."""

    def __init__(self, dtype=np.float32):
        self._random, self._dtype = np.random.default_rng(0), dtype

    def __call__(self, *shape, scale=1.0):
        return (self._random.standard_normal(shape) * scale).astype(self._dtype)
