"""Control flow. No data decides what is launched, so branches are selected. A fixed loop is unrolled."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.dialects.building import arguments, checks
from stridewise.dialects.building.assumptions import on_trial
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.compositions import stack
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators import changing_steps
from stridewise.frontends.onnx.operators.trip_counts import TripCount, changing_trip_count
from stridewise.frontends.onnx.registry import Ints, Node, Subgraph, operator
from stridewise.frontends.onnx.scopes import ResolvedGraph
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.frontends.onnx.values import TensorSequence, Value, kind_of
from stridewise.support import limits, sizes
from stridewise.support.graphs import reachable
from stridewise.support.sizes import Int

# How long a loop without a usable trip count is followed, in the hope that its condition holds a bound.
_MOST_STEPS_TO_A_BOUND = 256


def require_few_steps(count: int) -> None:
    limits.STEPS.check(count, "it takes {} steps or more")


def _condition(g: Graph, value: Value) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype != bool or any(size != 1 for size in value.shape):
        raise Error(f"a condition must be one bool, not {_described(value)}")
    return g.reshape(value, ())


def _described(value: Value) -> str:
    if isinstance(value, TensorSequence) and not value.head:
        return f"a sequence of {len(value.items)}"
    return f"{value.dtype} of shape {value.shape}" if isinstance(value, Tensor) else kind_of(value)


def _selected(g: Graph, condition: Tensor, a: Value, b: Value) -> Value:
    """A selection does no arithmetic, so a NaN in the value that is not taken does no harm."""
    if a == b:
        return a
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.dtype, a.shape) == (b.dtype, b.shape):
        return g.where(condition, a, b)
    if isinstance(a, TensorSequence) and isinstance(b, TensorSequence) and len(a.items) == len(b.items):
        pairs = (_selected(g, condition, *pair) for pair in zip(a.items, b.items))
        return TensorSequence(a.dtype, tuple(item for item in pairs if isinstance(item, Tensor)))
    raise Error(f"a result is {_described(a)} one way and {_described(b)} the other")


@contextlib.contextmanager
def _speculating(condition: Tensor, node: Node, *, go_on_if_known: bool = False) -> Iterator[None]:
    """Whatever stops both ways from being compiled, a known condition might get round it."""
    try:
        yield
    except Error as cause:
        try:
            node.constants.required_value(condition, "cond")
        except Error as error:
            error.args = (f"{cause}, and {error}",)
            raise error from None
        if not go_on_if_known:
            raise


@operator("If", ranged=True)
def if_(
    g: Graph, cond: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, node: Node
) -> list[Value | None]:
    cond = _condition(g, cond)
    results = None
    if not node.constants.is_constant(cond):
        # If the branches do not fit together, a session may still know the condition.
        # A branch that the sizes choose is valid only at those sizes, so it cannot be computed at all others.
        trial = on_trial(g, may_assume=node.constants.depends_on_data(cond))
        with _speculating(cond, node, go_on_if_known=True), trial:
            both = []
            for branch, is_taken in ((then_branch, cond), (else_branch, ~cond)):
                with checks.speculating(g, is_taken):
                    both.append(branch(outputs=node.used_outputs))
            results = [_selected(g, cond, a, b) for a, b in zip(*both)]
    if results is None:
        branch = then_branch if node.constants.required_value(cond, "cond") else else_branch
        results = branch(outputs=node.used_outputs)
    return list(map(dict(zip(node.used_outputs, results)).get, range(node.output_count)))


@operator("Loop", ranged=True)
def loop(
    g: Graph, M: Int | None = None, cond: Tensor | None = None, *initial: Value, body: Subgraph, node: Node
) -> Iterator[Value]:
    true, count = g.constant(True), len(initial)
    goes_on = true if cond is None else _condition(g, cond)

    def numbered(*given: Any) -> list[Value]:
        return _numbered_step(g, body, _passed_on(body.graph, initial), *given)

    trips = changing_trip_count(g, M, goes_on, initial, numbered, node.constants)
    if trips and not sizes.is_fixed(trips.steps):
        yield from _changing_loop(g, trips, goes_on, initial, body)
        return
    M = trips.steps if trips else M
    # The steps follow each other as if the loop never ended at run time, which keeps counters constant.
    # `running` is set once it may have, and from then on decides whether a step reaches `final`.
    carried, final = list(initial), list(initial)
    running: Tensor | None = None
    rows: list[list[Value]] = []

    def inputs_of_step(number: int) -> list[Value]:
        return [*map(g.constant, counter_and_condition(body.graph, number)), *carried]

    def step(number: int) -> tuple[Tensor, list[Value], list[Value]]:
        # A huge trip count is how exporters say that the condition decides.
        left = max(M - number, 1) if M is not None and limits.STEPS.most >= M else 1
        inputs = inputs_of_step(number)
        results = body(*inputs, steps_left=left)
        require(len(results) > count, f"its body must give a condition and {count} carried values")
        condition = true if results[0] == inputs[1] else _condition(g, results[0])
        return condition, results[1 : count + 1], results[count + 1 :]

    for number in itertools.count() if M is None else range(M):
        is_known, known_terms = node.constants.is_constant(goes_on), _known_terms(goes_on, node)
        if not all(known_terms):
            break
        if not is_known:
            running = goes_on if running is None else running & goes_on
        with contextlib.nullcontext() if running is None else _speculating(running, node):
            require_few_steps(number + 1)
            if number and goes_on == true:
                # The body hands its condition on, so only the trip count can end the loop.
                require_few_steps(limits.STEPS.most + 1 if M is None else M)
            if number and not is_known and not (known_terms and number < _MOST_STEPS_TO_A_BOUND):
                require(M is not None, "the loop has no trip count")
                require_few_steps(M or 0)
            with checks.speculating(g, running):
                goes_on, carried, row = step(number)
            rows.append(row)
            final = carried if running is None else [_selected(g, running, *v) for v in zip(carried, final)]
    yield from final

    if running is not None:
        with _speculating(running, node):
            raise Error("the number of steps decides the shape of an output")
    for position in range(count + 1, len(body.graph.outputs)):
        column = [row[position - count - 1] for row in rows]
        yield _stacked(g, column) if rows else _no_rows(g, body, inputs_of_step(0), position)


def _changing_loop(
    g: Graph, trips: TripCount, starts: Tensor, initial: Sequence[Value], body: Subgraph
) -> Iterator[Value]:
    """Every step is computed. Once the condition has failed, the carried values stay as they are."""
    count, passed_on = len(initial), _passed_on(body.graph, initial)
    counters = trips.counters if trips.is_exact else {}

    def step(carried: list[Value], rows: list[Tensor]) -> tuple[list[Value], list[Value]]:
        running, given = _condition(g, carried[0]), carried[1:]
        known = dict(zip(counters, rows[1:])) | passed_on
        with checks.speculating(g, None if trips.is_exact else running):
            results = _numbered_step(g, body, known, rows[0], given)
        require(len(results) > count, f"its body must give a condition and {count} carried values")
        updated = [given[n] if n in known else results[1 + n] for n in range(count)]
        if not trips.is_exact:
            updated = [_selected(g, running, *pair) for pair in zip(updated, given)]
            running &= _condition(g, results[0])
        return [running, *updated], results[count + 1 :]

    numbers = [g.iota((trips.steps,)), *(each.in_each_step(g, trips.steps) for each in counters.values())]
    (_, *final), stacks = changing_steps.repeat(g, trips.steps, step, [starts, *initial], numbers)
    yield from (counters[n].after(g, trips.steps) if n in counters else x for n, x in enumerate(final))
    if not trips.is_exact:
        what = "its condition decides the shape of an output, so the trip count"
        raise sizes.Undecided(what, sizes.dims_of(trips.steps))
    yield from stacks


def _passed_on(body: ResolvedGraph, initial: Sequence[Value]) -> dict[int, Value]:
    """By position, the carried values that the body gives back as they are. TensorFlow's weights are such."""
    sources = {name: name for name in body.inputs}
    for node in body.nodes:
        if node.operator == "Identity" and node.input and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
    triples = enumerate(zip(initial, list(body.inputs)[2:], body.outputs[1:]))
    return {n: value for n, (value, taken, given) in triples if sources.get(given) == taken}


def _numbered_step(
    g: Graph,
    body: Subgraph,
    known: Mapping[int, Value],
    number: Tensor,
    carried: Sequence[Value],
    outputs: Sequence[int] | None = None,
) -> list[Value]:
    """`known` stands in for some of the carried values."""
    counter, true = counter_and_condition(body.graph, 0)
    given = (known.get(n, value) for n, value in enumerate(carried))
    return body(g.reshape(number, counter.shape), g.constant(true), *given, outputs=outputs, steps_left=1)


def counter_and_condition(body: ResolvedGraph, number: int) -> tuple[np.ndarray, np.ndarray]:
    """The first two inputs of a step. As in ONNX Runtime, each is a scalar unless the body declares axes."""
    require(len(body.inputs) >= 2, "its body must take a counter and a condition")
    counter, condition, *_ = (bool(value.type.tensor_type.shape.dim) for value in body.inputs.values())
    return np.array(number, np.int64, ndmin=counter), np.array(True, ndmin=condition)


def _known_terms(condition: Tensor, node: Node) -> list[bool]:
    """The constants in a conjunction. PyTorch puts the bound of a loop with a `break` there."""

    def conjuncts(term: Tensor) -> Sequence[Tensor]:
        op = None if node.constants.is_constant(term) else term.producer
        return op.operands if op and op.name in ("bitwise_and", "reshape", "broadcast", "contiguous") else ()

    known = filter(node.constants.is_constant, reachable([condition], conjuncts))
    return [bool(node.constants.required_value(term, "cond")) for term in known]


def _stacked(g: Graph, column: Sequence[Value], axis: int = 0) -> Tensor:
    tensors = [value for value in column if isinstance(value, Tensor)]
    require(len(tensors) == len(column), "only tensors can be collected from each step")
    return stack(g, tensors, axis)


def _no_rows(g: Graph, body: Subgraph, inputs: Sequence[Value], position: int, axis: int = 0) -> Tensor:
    """What is collected from no steps. A trial step gives whatever the body does not declare of its type."""
    declared = body.graph.proto.output[position].type.tensor_type
    given = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in declared.shape.dim
    ]
    try:
        with checks.only_if(g, False):
            (row,) = body(*inputs, outputs=[position])
    except Error:
        # The step may well be impossible, as when it would take the first of no elements.
        if not declared.elem_type:
            raise
        row = g.broadcast(g.constant(0, dtype_for(declared.elem_type)), [size or 0 for size in given])
    if not isinstance(row, Tensor):
        raise Error("only tensors can be collected from each step")
    shape = list(row.shape)
    if len(given) == len(shape):
        shape = [found if size is None else size for size, found in zip(given, shape)]
    shape.insert(arguments.axis(axis, len(shape) + 1), 0)
    return g.broadcast(g.constant(0, row.dtype), shape)


@operator("Scan", ranged=True)
def scan(
    g: Graph,
    *inputs: Tensor | None,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    node: Node,
) -> list[Tensor]:
    has_batch = node.opset < 9
    require(
        not has_batch or inputs[0] is None, '"sequence_lens" is not supported; export with opset 9 or later'
    )
    tensors = [x for x in inputs if x is not None]
    count = scan_state_count(len(tensors), num_scan_inputs)

    def run(tensors: list[Tensor]) -> list[Tensor]:
        axes = one_each(scan_input_axes, num_scan_inputs)
        backwards = one_each(directions or scan_input_directions, num_scan_inputs)
        scanned = [steps_first(g, *each) for each in zip(tensors[count:], axes, backwards)]
        steps = scanned[0].shape[0]
        positions = range(count, len(body.graph.outputs))
        placements = [one_each(given, len(positions)) for given in (scan_output_axes, scan_output_directions)]
        if not sizes.is_fixed([x.shape[0] for x in scanned]):
            last, stacks = _changing_scan(g, tensors[:count], scanned, body)
            return last + [steps_at(g, *each) for each in zip(stacks, *placements)]
        require(all(x.shape[0] == steps for x in scanned), "the scanned axes differ in length")
        require_few_steps(steps)
        state: list[Value] = list(tensors[:count])
        rows: list[list[Value]] = []
        for number in range(steps):
            results = body(*state, *(x[number] for x in scanned), steps_left=steps - number)
            state = results[:count]
            rows.append(results[count:])

        outputs = []
        for position, axis, reverse in zip(positions, *placements):
            if column := [row[position - count] for row in rows]:
                outputs.append(_stacked(g, column[::-1] if reverse else column, axis))
            else:
                blanks = [g.broadcast(g.constant(0, x.dtype), x.shape[1:]) for x in scanned]
                outputs.append(_no_rows(g, body, [*state, *blanks], position, axis))
        final = [value for value in state if isinstance(value, Tensor)]
        require(len(final) == count, f"its body must give {count} tensors of state")
        return final + outputs

    if not has_batch:
        return run(tensors)
    require_few_steps(tensors[0].shape[0])
    return [stack(g, column) for column in zip(*(run(list(row)) for row in zip(*tensors, strict=True)))]


def _changing_scan(
    g: Graph, initial: Sequence[Tensor], scanned: Sequence[Tensor], body: Subgraph
) -> tuple[list[Tensor], list[Tensor]]:
    def step(states: list[Value], rows: list[Tensor]) -> tuple[list[Value], list[Value]]:
        results = body(*states, *rows, steps_left=1)
        return results[: len(states)], results[len(states) :]

    steps = arguments.simplest(x.shape[0] for x in scanned if not sizes.is_fixed(x.shape[0]))
    last, stacks = changing_steps.repeat(g, steps, step, initial, scanned)
    return [x for x in last if isinstance(x, Tensor)], stacks


def scan_state_count(inputs: int, scanned: int) -> int:
    require(0 < scanned <= inputs, f"it cannot scan {scanned} of {inputs} inputs")
    return inputs - scanned


def one_each(given: Ints, count: int) -> Ints:
    require(
        len(given) in (0, count), f"{list(given)} is not one axis or direction for each of {count} tensors"
    )
    return given or (0,) * count


def steps_first(g: Graph, x: Tensor, axis: int, backwards: int = 0) -> Tensor:
    axis = arguments.axis(axis, x.ndim)
    x = g.transpose(x, (axis, *(other for other in range(x.ndim) if other != axis)))
    return x[::-1] if backwards else x


def steps_at(g: Graph, rows: Tensor, axis: int, backwards: int = 0) -> Tensor:
    """Undoes `steps_first`."""
    axis = arguments.axis(axis, rows.ndim)
    return g.transpose(
        rows[::-1] if backwards else rows, (*range(1, axis + 1), 0, *range(axis + 1, rows.ndim))
    )
