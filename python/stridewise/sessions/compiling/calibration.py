"""A session's samples. They serve each stage that reads nothing but the model's inputs."""

from collections.abc import Collection, Mapping

import numpy as np
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.errors import Error
from stridewise.passes.calibration import samples
from stridewise.sessions import values
from stridewise.sessions.packaging import Packaging
from stridewise.sessions.signature import Signature, checked_feeds

# By what the steps call each tensor.
Sample = Mapping[str, np.ndarray]


def checked_samples(calibration: object, signature: Signature) -> list[Sample]:
    declared, found = {**signature.overridable, **signature.inputs}, list[Sample]()
    for number, given in enumerate(samples.as_samples(calibration)):
        with samples.blaming(number):
            tensors = {
                (name, part): np.array(array)
                for name, value in checked_feeds(given, signature, Packaging(signature.coding)).items()
                for part, array in values.flattened(declared[name].value, value)
            }
            samples.require_ranges([(name, array) for (name, _), array in tensors.items()])
        found.append({part: array for (_, part), array in tensors.items()})
    return found


def for_stage(given: list[Sample], inputs: Collection[str]) -> list[Sample]:
    return [{name: each[name] for name in inputs} for each in given if each.keys() >= set(inputs)]


def for_graph(given: list[Sample], graph: func.FuncOp) -> list[Sample]:
    """Those of a stage's that have the sizes which this version of it takes."""
    # Its other inputs are the keys of random numbers.
    keys = dict(zip(modules.input_names(graph), graph.arguments))
    fitting, refusals = list[Sample](), list[Error]()
    for each in given:
        sample = {
            name: each[name] if name in each else np.zeros(shape_of(x), dtype_of(x))
            for name, x in keys.items()
        }
        try:
            samples.arguments_for(graph, sample)
            fitting.append(sample)
        except Error as error:
            refusals.append(error)
    if refusals and not fitting:
        raise Error(f"no calibration sample has the sizes that this run is compiled for: {refusals[0]}")
    return fitting
