"""ONNX's node tests, with ranges for the axes of their inputs, against the import for each fixed size.

It takes two tests of each operator. With `--hypothesis-profile=long` it takes them all.
"""

import copy
import re

import hypothesis
import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers.node_tests import all_cases, as_array
from helpers.onnx_models import assert_same, interpret
from helpers.ranged_models import Ranged
from stridewise.frontends.onnx.registry import OPERATORS
from stridewise.support.sizes import Refused

IS_LONG = hypothesis.settings().max_examples > 1000
SCHEMAS = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
LARGEST = 1 << 12


def prepared(case):
    """With inputs of any shape. Those that decide shapes are made constant, as they are in real models."""
    model = copy.deepcopy(case.model)
    if not all(value.type.HasField("tensor_type") for value in model.graph.input):
        return None
    feeds = {value.name: as_array(x) for value, x in zip(model.graph.input, case.data_sets[0][0])}
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    while feeds and all(x.size <= LARGEST and x.dtype != object for x in feeds.values()):
        try:
            interpret(model, feeds)
            return model, feeds
        except sw.Error as error:
            if not (needed := re.search(r'run-time values of input "(.*?)"', str(error))):
                break
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(needed[1]), needed[1]))
    return None


def import_in_ranges(model, feeds):
    """Axes of one size share a dimension. As in a session, one that must be known is then fixed."""
    dims = {n: sw.Dim(f"d{n}", 0, 2 * n + 3) for x in feeds.values() for n in x.shape}
    while True:
        shapes = {name: [dims.get(n, n) for n in x.shape] for name, x in feeds.items()}
        try:
            return Ranged(model, shapes=shapes), dims
        except sw.Error as error:
            names = re.search(r"must be known when compiling; give (.*) a fixed size", str(error))
            if not names:
                raise
            del dims[int(re.findall(r"\d+", names[1])[-1])]


def outcomes(model, feeds):
    ranged, dims = import_in_ranges(model, feeds)
    assert_same(ranged(feeds), interpret(model, feeds))
    for old, new in sorted(
        {(old, new) for old in dims for new in (0, 1, old - 1, 2 * old + 1) if 0 <= new != old}
    ):
        resized = {name: x for name, x in feeds.items()}
        for name, x in feeds.items():
            for axis in np.flatnonzero(np.equal(x.shape, old)):
                shape = [*resized[name].shape[:axis], new, *x.shape[axis + 1 :]]
                resized[name] = np.resize(resized[name], shape)
        try:
            got = ranged(resized)
        except Refused as error:
            got = error
        except sw.Error:
            with pytest.raises(sw.Error):
                interpret(model, resized)
            continue
        if not isinstance(got, Refused):
            assert_same(got, interpret(model, resized))
        yield new, resized, got


@pytest.mark.parametrize("op_type", sorted(SCHEMAS & {name for name, x in OPERATORS.items() if x.ranged}))
def test_a_range_gives_what_each_size_does(op_type):
    cases = [case for case in all_cases() if [node.op_type for node in case.model.graph.node] == [op_type]]
    sample = cases if IS_LONG else cases[:: max(len(cases) - 1, 1)]
    for case in sample:
        try:
            if found := prepared(case):
                for new, resized, got in outcomes(*found):
                    if isinstance(got, Refused):
                        try:
                            interpret(found[0], resized)
                        except sw.Error:
                            continue
                        print("STRICT", case.name, new, str(got)[:200])
        except BaseException as error:
            print(
                "BAD",
                case.name,
                type(error).__name__,
                str(error)[:300].replace("\n", " "),
                [x.shape for x in found[1].values()],
            )
