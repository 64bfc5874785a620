"""Loops that the host steps through. The steps share the body's programs, so their number costs nothing."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from stridewise.errors import Error
from stridewise.sessions import values
from stridewise.sessions.engine import is_rehearsing
from stridewise.sessions.functions import Functions
from stridewise.sessions.steps import NO_STEPS, Node
from stridewise.sessions.values import Array, Items, Value, require
from stridewise.sessions.versions import NeedsData

Known = Mapping[str, Value]
# How many pieces one program joins.
_JOINED = 4
# Enough to show which sizes change from step to step, and that the next step needs nothing new.
_REHEARSED_STEPS = 3


def loop(node: Node, run: Functions, inputs: list[Value], known: Known) -> list[Value]:
    body, (limit, condition) = node.bodies["body"], [*inputs, None, None][:2]
    require(len(body.inputs) >= 2, "its body must take a counter and a condition")
    carried, count = inputs[2:], len(inputs[2:])
    goes_on = condition is None or values.condition(condition, '"cond"')
    numbers = itertools.count() if limit is None else range(int(values.single(limit, '"M"')))
    if rehearses := is_rehearsing():
        numbers = range(_REHEARSED_STEPS)
        if any(node.output[count:]):
            with contextlib.suppress(Error, NeedsData):
                _without_steps(node, known)
    rows = []
    for number in numbers:
        if not (goes_on or rehearses):
            break
        # As in ONNX Runtime, each is a scalar unless the body declares axes.
        counter, true = (
            np.array(number, np.int64, ndmin=body.has_axes[0]),
            np.array(True, ndmin=body.has_axes[1]),
        )
        results = body.run([counter, true, *carried], known)
        require(len(results) > count, f"its body must give a condition and {count} carried values")
        goes_on = values.condition(results[0], "the condition of its body")
        carried = results[1 : count + 1]
        rows.append(results[count + 1 :])
    if rows or not any(node.output[count:]):
        return [*carried, *(_collected(run, column) for column in zip(*rows))]
    return _without_steps(node, known)


def scan(node: Node, run: Functions, inputs: list[Value], known: Known) -> list[Value]:
    length = node.attributes["num_scan_inputs"]
    assert isinstance(length, int)
    require(0 < length <= len(inputs), f"it cannot scan {length} of {len(inputs)} inputs")
    count = len(inputs) - length
    state, scanned = inputs[:count], [values.as_tensor(x, "each input") for x in inputs[count:]]
    axes = [values.axis(a, len(x.shape)) for x, a in zip(scanned, _listed(node, "scan_input_axes", length))]
    backwards = _listed(node, "scan_input_directions", length)
    steps, *others = {x.shape[axis] for x, axis in zip(scanned, axes)}
    require(not others, "the scanned axes differ in length")
    if not steps:
        return _without_steps(node, known)
    rows = []
    for number in range(min(steps, _REHEARSED_STEPS) if is_rehearsing() else steps):
        places = (np.array(steps - 1 - number if back else number) for back in backwards)
        items = [
            run("copies.row", {"x": x, "at": at}, axis=a)["y"] for x, at, a in zip(scanned, places, axes)
        ]
        results = node.bodies["body"].run([*state, *items], known)
        require(len(results) >= count, f"its body must give {count} tensors of state")
        state = results[:count]
        rows.append(results[count:])
    columns = list(zip(*rows, *rows[-1:] * (steps - len(rows))))
    placements = (
        _listed(node, name, len(columns)) for name in ("scan_output_axes", "scan_output_directions")
    )
    return state + [
        _collected(run, column[::-1] if reverse else column, axis)
        for column, axis, reverse in zip(columns, *placements)
    ]


def sequence_map(node: Node, run: Functions, inputs: list[Value], known: Known) -> list[Value]:
    require(inputs and isinstance(inputs[0], Items), "its first input must be a sequence")
    length, *others = {len(x.items) for x in inputs if isinstance(x, Items)}
    require(not others, "its sequences differ in length")
    if not length:
        return _without_steps(node, known)
    columns = [x.items if isinstance(x, Items) else [x] * length for x in inputs]
    rows = [node.bodies["body"].run(row, known) for row in zip(*columns)]
    results = [tuple(values.as_tensor(x, "what its body gives") for x in column) for column in zip(*rows)]
    return [Items(items[0].dtype, items) for items in results]


def _without_steps(node: Node, known: Known) -> list[Value]:
    results = node.idle.run({**known, NO_STEPS: np.array(0)}) if node.idle else None
    assert results is not None
    return [results.get(name) for name in node.output]


def _listed(node: Node, attribute: str, count: int) -> Sequence[int]:
    given = node.attributes.get(attribute) or [0] * count
    assert isinstance(given, Sequence)
    require(len(given) == count, f"{list(given)} is not one axis or direction for each of {count} tensors")
    return given


def _collected(run: Functions, column: Sequence[Value], axis: int = 0) -> Array:
    """The rows are joined as flat vectors, so one program serves any number and shape of them."""
    rows = [values.as_tensor(value, "what each step gives") for value in column]
    (_, shape), *others = {(row.dtype, row.shape) for row in rows}
    require(not others, "its steps give results of different shapes or types")
    axis = values.axis(axis, len(shape) + 1)
    pieces = _joined(run, [values.reshaped(run.dense(row), (math.prod(shape),)) for row in rows])
    while len(pieces) > 1:
        pieces = _joined(run, pieces)
    (stacked,), before, after = pieces, shape[:axis], shape[axis:]
    if axis:
        steps_first = values.reshaped(stacked, (len(rows), math.prod(before), math.prod(after)))
        stacked = run("copies.swapped", {"x": steps_first})["y"]
    return values.reshaped(stacked, (*before, len(rows), *after))


def _joined(run: Functions, pieces: list[Array]) -> list[Array]:
    filled = pieces + [values.leading(pieces[0], 0)] * (-len(pieces) % _JOINED)
    return [
        run("copies.joined", {f"part{n}": filled[start + n] for n in range(_JOINED)})["y"]
        for start in range(0, len(filled), _JOINED)
    ]
