"""ONNX's node tests, with ranges for the axes of their inputs, against the import for each fixed size.

It takes one test of each operator. With `--hypothesis-profile=long` it takes them all.
"""

import copy
import itertools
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
    """Axes of one size share a dimension. As in a session, one that a refusal names is then fixed."""
    dims = {n: sw.Dim(f"d{n}", 0, 2 * n + 3) for x in feeds.values() for n in x.shape if n != 1}
    while True:
        shapes = {name: [dims.get(n, n) for n in x.shape] for name, x in feeds.items()}
        try:
            return Ranged(model, shapes=shapes), dims
        except sw.Error as error:
            del dims[int(re.findall(r"\bd(\d+)\b", str(error))[-1])]


def outcome(run, *arguments):
    try:
        return run(*arguments)
    except sw.Error as error:
        return error


def check(model, feeds):
    ranged, dims = import_in_ranges(model, feeds)
    assert_same(ranged(feeds), interpret(model, feeds))
    for old in dims:
        for new in (0, 1, old + 1, 2 * old + 1) if IS_LONG else (1, old + 1):
            resized = {k: np.resize(x, [new if n == old else n for n in x.shape]) for k, x in feeds.items()}
            got, want = outcome(ranged, resized), outcome(interpret, model, resized)
            if isinstance(got, dict) and isinstance(want, dict):
                assert_same(got, want)
            elif isinstance(want, dict):
                # Only a fixed 1 broadcasts, and only a fixed axis may be shorter than its window.
                assert isinstance(got, Refused) and new <= 1, got
            else:
                assert isinstance(got, sw.Error) or not new, want


@pytest.mark.parametrize("op_type", sorted(SCHEMAS & {name for name, x in OPERATORS.items() if x.ranged}))
def test_a_range_gives_what_each_size_does(op_type):
    cases = (case for case in all_cases() if [node.op_type for node in case.model.graph.node] == [op_type])
    usable = filter(None, map(prepared, cases))
    if not (sample := list(itertools.islice(usable, None if IS_LONG else 1))):
        pytest.skip(f"the installed onnx package has no test of {op_type} as one program of tensors")
    for model, feeds in sample:
        check(model, feeds)
