"""The user's sample inputs, checked against a graph's."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from mlir.dialects import func

from stridewise.dialects import interpreter, ranges
from stridewise.dialects import module as modules
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.errors import Error, quoted
from stridewise.runtime import host_arrays
from stridewise.support import dtypes, sizes
from stridewise.support.binding import bind

Samples = list[Mapping[str, Any]]


def as_samples(calibration: object) -> Samples:
    """An iterator is used up here, since several passes read the samples."""
    wanted = "`calibration` must be a list of samples, each a dict from input name to array"
    if isinstance(calibration, Mapping | str | bytes | np.ndarray) or not isinstance(calibration, Iterable):
        raise Error(f"{wanted}, not a {type(calibration).__name__}")
    # A generator may fill the same arrays again for each sample.
    samples = [
        {name: _kept(x) for name, x in each.items()} if isinstance(each, Mapping) else each
        for each in calibration
    ]
    if not samples:
        raise Error(
            "`calibration` has no samples; give at least one, like the inputs that the model will get"
        )
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise Error(f"{wanted}, but sample {number} is a {type(sample).__name__}")
    return samples


def arguments_of(graph: func.FuncOp, samples: Samples) -> list[list[np.ndarray]]:
    found = []
    for number, sample in enumerate(samples):
        with blaming(number):
            found.append(arguments_for(graph, sample))
    return found


def sizes_of(graph: func.FuncOp, arguments: list[np.ndarray]) -> sizes.Point:
    inputs = zip(modules.input_names(graph), graph.arguments, arguments)
    return bind(
        ranges.dims_in(graph), [(f'input "{name}"', shape_of(x), array.shape) for name, x, array in inputs]
    )


def observe(
    graph: func.FuncOp, arguments: list[np.ndarray], number: int, observer: interpreter.Observer
) -> None:
    with blaming(number):
        interpreter.interpret(graph, arguments, observer)


@contextlib.contextmanager
def blaming(number: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"calibration sample {number}: {error}") from None


def _kept(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def arguments_for(graph: func.FuncOp, sample: Mapping[str, Any]) -> list[np.ndarray]:
    names, arrays = modules.input_names(graph), []
    if set(sample) != set(names):
        raise Error(f"it has the inputs {quoted(map(str, sample))}, but the model's are {quoted(names)}")
    for name, value in zip(names, graph.arguments):
        label, dtype = f'input "{name}"', dtype_of(value)
        array = host_arrays.converted(host_arrays.from_python(sample[name], dtype, label), dtype, label)
        # Where the batch is fixed, a single entry stands for a batch of its copies.
        batch = shape_of(value)[:1]
        is_single = array.shape[:1] == (1,) and batch and sizes.is_fixed(batch)
        arrays.append(np.broadcast_to(array, batch + array.shape[1:]) if is_single else array)
    sizes.check(ranges.requirements(graph), sizes_of(graph, arrays))
    require_ranges(list(zip(names, arrays)))
    return arrays


def require_ranges(inputs: list[tuple[str, np.ndarray]]) -> None:
    for name, array in inputs:
        if not np.isfinite(array.astype(dtypes.wider(array.dtype), copy=False)).all():
            raise Error(f'input "{name}" holds a NaN or an infinity, from which no range can be learnt')
    if inputs and not any(array.size for _, array in inputs):
        raise Error("its inputs are empty")
