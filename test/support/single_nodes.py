"""Models of one node with any inputs and outputs, run in kernels and in ONNX Runtime."""

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

import stridewise as sw
from stridewise.frontends.onnx.tensors import ELEMENT_TYPES
from stridewise.verification import reference_outputs
from support import checks
from support.onnx_models import assert_same


class Fixed:
    """An input that is an initializer."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def model_of(op_type, *inputs, outputs=1, opset=21, ml_opset=3, **attributes):
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs) if isinstance(x, np.ndarray)}
    domain, _, name = op_type.rpartition(".")
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, "node", domain=domain, **attributes)],
        "test",
        [helper.make_tensor_value_info(name, ELEMENT_TYPES[x.dtype], x.shape) for name, x in feeds.items()],
        [ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(x.array, name) for name, x in zip(names, inputs) if isinstance(x, Fixed)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", ml_opset)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def kernels(model, feeds):
    return sw.compile(model, target=checks.TARGET).run(feeds, device=checks.DEVICE)


def check(*node, run=kernels, atol=1e-5, **attributes):
    model, feeds = model_of(*node, **attributes)
    assert_same(run(model, feeds), reference_outputs(model, feeds), atol=atol)


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)
