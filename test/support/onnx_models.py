"""Small ONNX models for tests, ONNX's own node tests, and the ways to run them."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import stridewise as sw
from stridewise import dtypes
from stridewise.dialects import interpreter, verifier
from stridewise.dialects import module as modules
from stridewise.errors import Error
from stridewise.frontends.onnx import import_model
from stridewise.frontends.onnx.tensors import ELEMENT_TYPES
from support.node_tests import all_cases

Arrays = dict[str, np.ndarray]
Runner = Callable[[onnx.ModelProto, Arrays], Arrays]
# An op does not keep its module alive.
_IMPORTED = []


def parse_model(graph: str, opset: int = 21, initializers: Mapping[str, np.ndarray] | None = None):
    """From ONNX's text syntax, starting at the graph's inputs. Functions may follow, in domain "local"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} test {graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(a, name) for name, a in (initializers or {}).items()
    )
    return model


def one_node(op_type: str, x: np.ndarray, *constants, opset: int = 21, **attributes) -> onnx.ModelProto:
    """`y = op_type(x, *constants)`. A constant of None is an input that is left out."""
    names = ["" if value is None else f"c{n}" for n, value in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], ["y"], "node", **attributes)],
        "test",
        [helper.make_tensor_value_info("x", ELEMENT_TYPES[x.dtype], x.shape)],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in zip(names, constants) if name],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def normal(*shape: int, dtype=np.float32) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def imported_ops(model, **keywords) -> list:
    _IMPORTED.append(import_model(model, **keywords)._finished())
    return modules.body(modules.main_graph(_IMPORTED[-1]))


def interpret(model, feeds: Arrays) -> Arrays:
    """Imports the model and runs the dialect's interpreter on it."""
    module = import_model(model, shapes={name: feed.shape for name, feed in feeds.items()})._finished()
    verifier.verify(module)
    function = modules.main_graph(module)
    results = interpreter.interpret(function, [feeds[name] for name in modules.input_names(function)])
    return dict(zip(modules.output_names(function), results))


def simulate(model, feeds: Arrays) -> Arrays:
    """Compiles the model and runs its kernels on the simulator, in checking mode."""
    program = sw.compile(model, target="gfx942", shapes={name: feed.shape for name, feed in feeds.items()})
    return program.run(feeds, device="sim:check")


def assert_same(got: Arrays, want: Arrays, rtol: float = 1e-4, atol: float = 1e-5) -> None:
    """Integers and booleans must be exact."""
    assert list(got) == list(want)
    for name, expected in want.items():
        actual = got[name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        if dtypes.is_float(expected.dtype):
            # Two roundings of a 16-bit float may differ in the last places.
            slack = max(rtol, {dtypes.F16: 2**-9, dtypes.BF16: 2**-6}.get(expected.dtype, 0))
            np.testing.assert_allclose(
                actual.astype(float), expected.astype(float), slack, atol, err_msg=name
            )
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)


@dataclass(frozen=True)
class NodeTest:
    name: str
    model: onnx.ModelProto
    feeds: Arrays
    outputs: Arrays
    rtol: float
    atol: float

    def check(self, run: Runner) -> None:
        """Inputs that decide shapes are made constant, as they are in real models."""
        model, feeds = onnx.ModelProto(), dict(self.feeds)
        model.CopyFrom(self.model)
        while True:
            try:
                return assert_same(run(model, feeds), self.outputs, self.rtol, max(self.atol, 1e-5))
            except Error as error:
                needed = re.search(r'run-time values of input "(.*?)"', str(error))
                if not needed:
                    raise
                model.graph.initializer.append(numpy_helper.from_array(feeds.pop(needed[1]), needed[1]))


@functools.cache
def node_tests() -> list[NodeTest]:
    """Those of ONNX's node tests that take and give only tensors."""
    tests = []
    for case in all_cases():
        graph = case.model.graph
        if all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            feeds, outputs = map(_by_name, (graph.input, graph.output), case.data_sets[0])
            tests.append(NodeTest(case.name, case.model, feeds, outputs, case.rtol, case.atol))
    return tests


def _by_name(values, data) -> Arrays:
    arrays = (numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in data)
    return {value.name: array for value, array in zip(values, arrays)}
