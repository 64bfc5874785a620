"""Holds one import of a model, for ranges of sizes, to ONNX Runtime at several of them."""

import itertools

import numpy as np
import onnxruntime

from helpers.onnx_models import assert_same
from stridewise.dialects import interpreter, ranges, verifier
from stridewise.dialects import module as modules
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.frontends.graph import module_of
from stridewise.frontends.onnx import import_model
from stridewise.support import dtypes, sizes


def oracle(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feeds: dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds)))


def points(**values):
    return [dict(zip(values, each)) for each in itertools.product(*values.values())]


class Ranged:
    def __init__(self, model, **keywords):
        self.module = module_of(import_model(model, **keywords))
        verifier.verify(self.module)
        self.graph = modules.main_graph(self.module)
        self.inputs = dict(zip(modules.input_names(self.graph), self.graph.arguments))
        self.shapes = [shape_of(value) for value in modules.returned(self.graph)]
        self.requirements = [str(each.condition) for each in ranges.requirements(self.graph)]

    def feeds(self, point):
        """Integers are 0 or 1, which are valid as indices and as masks."""
        random, feeds = np.random.default_rng(list(point.values())), {}
        for name, value in self.inputs.items():
            shape, dtype = sizes.Point(point)(shape_of(value)), dtype_of(value)
            drawn = random.standard_normal(shape) if dtypes.is_float(dtype) else random.integers(0, 2, shape)
            feeds[name] = np.asarray(drawn, dtype)
        return feeds

    def __call__(self, feeds):
        results = interpreter.interpret(self.graph, [feeds[name] for name in self.inputs])
        return dict(zip(modules.output_names(self.graph), results))


def assert_matches(model, **values):
    """Each dimension's range is from the least of its values to the greatest."""
    ranged, expected = Ranged(model, dims={k: (min(v), max(v)) for k, v in values.items()}), oracle(model)
    for point in points(**values):
        feeds = ranged.feeds(point)
        try:
            assert_same(ranged(feeds), expected(feeds))
        except Exception as error:
            error.add_note(f"at {point}")
            raise
    return ranged
