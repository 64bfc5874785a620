"""Describes the nodes that the host directs, and tells the stages after them which axes they change."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx import schemas, support
from stridewise.frontends.onnx.scopes import ResolvedGraph, ResolvedNode
from stridewise.sessions.compiling import origins
from stridewise.sessions.compiling.origins import Origins
from stridewise.sessions.engine import Engine

Attributes = Mapping[str, int | Sequence[int]]


def attributes_of(node: ResolvedNode) -> Attributes:
    found = node.attributes.items()
    return {name: x.i if x.type == x.INT else list(x.ints) for name, x in found if x.type in (x.INT, x.INTS)}


def type_check(node: ResolvedNode, engine: Engine) -> Callable[..., None]:
    """Checks the attributes at once."""
    try:
        _, schema = support.definition(node)
        assert schema is not None
        schemas.check_attributes(schema, node.attributes)
    except Error as error:
        raise node.refusal(error) from None

    @functools.cache
    def check(*types: np.dtype | None) -> None:
        with engine.compiling:
            g = Graph()
            schemas.check(schema, [None if t is None else g.constant(0, t) for t in types], node.attributes)

    return check


def note_counts(node: ResolvedNode, known: Origins) -> None:
    """For an operator whose results have as many elements as the data decides."""
    count, given = origins.count(f"count of {node.label}"), node.attributes.get("axis")
    for position, name in enumerate(node.output):
        if position == 0 and given is not None:
            known.with_axis(name, node.input[0], given.i, count, replaces=True)
        else:
            # Unique's third result has an element for each of its input's.
            axis = origins.count(name) if position == 2 else count
            known.with_axis(name, "", -1 if node.op_type == "NonZero" else 0, axis, replaces=True)


def note_body(
    node: ResolvedNode, body: ResolvedGraph, entered: Sequence[ResolvedGraph], known: Origins
) -> None:
    """For a graph of the node that is entered for the first time. `entered` has it and those before it."""
    inputs, steps, listed = list(body.inputs), origins.count(f"steps of {node.label}"), attributes_of(node)
    if node.op_type == "If":
        for name, *sources in zip(node.output, *(each.outputs for each in entered)):
            known.follows(name, *sources)
        return
    if node.op_type == "SequenceMap":
        return
    is_loop = node.op_type == "Loop"
    first, results = (2, body.outputs[1:]) if is_loop else (0, body.outputs)
    carried = len(node.input) - (2 if is_loop else node.attributes["num_scan_inputs"].i)
    for n, (inner, outer) in enumerate(zip(inputs[first:], node.input[first:])):
        if n < carried:
            known.follows(inner, outer)
        else:
            known.without_axis(inner, outer, _nth(listed, "scan_input_axes", n - carried))
    for n, (outer, inner) in enumerate(zip(node.output, results)):
        if n < carried:
            known.follows(outer, inner, node.input[first + n])
        else:
            known.with_axis(
                outer, inner, _nth(listed, "scan_output_axes", n - carried), steps, replaces=False
            )


def _nth(attributes: Attributes, name: str, position: int) -> int:
    given = attributes.get(name)
    return given[position] if isinstance(given, Sequence) and position < len(given) else 0
