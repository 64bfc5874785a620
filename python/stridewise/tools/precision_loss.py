"""Finds where `precision` spoils a model's results, and the nodes whose staying in f32 cures it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import interpreter, ops
from stridewise.dialects import module as modules
from stridewise.dialects.locations import Node, nodes_of
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.passes.calibration.overflow import fits, narrow_calibrated, peaks_of
from stridewise.passes.calibration.samples import Samples
from stridewise.passes.narrow_precision import kept_names
from stridewise.support import dtypes
from stridewise.tools.debugging import Arrays
from stridewise.tools.verification import relative_error

_MOST_ROUNDS = 12


@dataclass(frozen=True)
class Loss:
    node: Node
    # What happens there, as a predicate.
    what: str
    keep_f32: list[str]
    # Of the worst output by the interpreter, before and after those nodes are kept.
    error: float
    remaining_error: float


def find_loss(
    wide: ir.Module,
    feeds: Arrays,
    precision: str,
    keep_f32: Collection[str],
    samples: Samples,
    tolerance: float,
) -> Loss | None:
    """`wide` is fused, and has yet to be narrowed. None if narrowing it keeps within the tolerance."""
    graph, dtype = modules.main_graph(wide), dtypes.BY_NAME[precision]
    with modules.working_on(wide):
        peaks = peaks_of(graph, [feeds])
    exact, kept = _Run(wide, feeds), dict.fromkeys(sorted(kept_names(keep_f32)))
    first: tuple[Node, str] | None = None
    errors: list[float] = []
    for _ in range(_MOST_ROUNDS):
        narrow, tried = _narrowed(wide, precision, kept, samples), list(kept)
        rounded = [
            (x, peaks.get(x, 0), nodes) for x, nodes in _rounded(graph, modules.main_graph(narrow)) if nodes
        ]
        run = _Run(_with_rounded_factors(narrow), feeds)
        errors.append(max(map(relative_error, run.outputs, exact.outputs), default=0.0))
        if errors[-1] <= tolerance:
            break
        if unfit := [(peak, nodes[-1]) for _, peak, nodes in rounded if not fits(peak, dtype)]:
            blamed = [node for _, node in unfit]
            first = first or _out_of_range(unfit, precision)
        elif found := _first_inaccurate(graph, exact, run, tolerance):
            call, own_error = found
            blamed = _with_sources(call, kept)
            first = first or (nodes_of(call.location)[-1], f"is the first to be off by {own_error:.1e}")
        if not (unfit or found) or not (names := dict.fromkeys(map(_spelled, blamed)).keys() - kept.keys()):
            break
        kept |= dict.fromkeys(name for name in map(_spelled, blamed) if name in names)
    return first and Loss(*first, tried, errors[0], errors[-1])


class _Run:
    """The interpreter's values of a fused graph's outputs, and of each call's results in turn."""

    def __init__(self, module: ir.Module, feeds: Arrays) -> None:
        graph, values = modules.main_graph(module), dict[ir.Value, np.ndarray]()
        results = {result for call in modules.calls(graph) for result in call.results}

        def record(value: ir.Value, array: np.ndarray) -> None:
            if value in results:
                values[value] = array

        self.outputs = interpreter.interpret(
            graph, [feeds[name] for name in modules.input_names(graph)], record
        )
        self.results = [[values.get(result) for result in call.results] for call in modules.calls(graph)]


def _narrowed(wide: ir.Module, precision: str, keep_f32: Collection[str], samples: Samples) -> ir.Module:
    module = modules.clone(wide)
    with modules.working_on(module):
        narrow_calibrated(
            modules.main_graph(module), precision=precision, keep_f32=keep_f32, calibration=samples
        )
    return module


def _products(graph: func.FuncOp) -> list[list[ops.Contraction]]:
    """Of each call."""
    callees = modules.kernels(graph)
    bodies = (modules.body(callees[call.callee.value]) for call in modules.calls(graph))
    return [[op for op in body if isinstance(op, ops.Contraction)] for body in bodies]


def _with_rounded_factors(module: ir.Module) -> ir.Module:
    """The interpreter leaves them as they are, since `precision` only allows their rounding."""
    with modules.working_on(module):
        for op in (op for each in _products(modules.main_graph(module)) for op in each if op.precision):
            for position, factor in enumerate(list(op.operands)[: op.FACTORS]):
                with ir.InsertionPoint(op), op.location:
                    narrow = ops.Cast.build(factor, dtype=dtypes.BY_NAME[op.precision])
                    op.operands[position] = ops.Cast.build(
                        narrow, dtype=dtype_of(factor), layout=layout_of(narrow)
                    )
    return module


def _rounded(wide: func.FuncOp, narrow: func.FuncOp) -> Iterator[tuple[ir.Value, list[Node]]]:
    """The wide graph's values that the narrow one rounds, in order, and the nodes that have them rounded."""
    callees, products = modules.kernels(wide), zip(_products(wide), _products(narrow))
    for before, after, (old, new) in zip(modules.calls(wide), modules.calls(narrow), products):
        for op in (op for op, narrowed in zip(old, new) if narrowed.precision != op.precision):
            yield from ((factor, nodes_of(op.location)) for factor in list(op.operands)[: op.FACTORS])
        for result, stored, value in zip(
            before.results, after.results, modules.returned(callees[before.callee.value])
        ):
            if dtype_of(result) != dtype_of(stored):
                yield result, nodes_of(value.owner.location) or nodes_of(before.location)


def _out_of_range(unfit: Sequence[tuple[float, Node]], precision: str) -> tuple[Node, str] | None:
    """Those that only come near the limit are kept too, but not blamed."""
    info = dtypes.float_info(dtypes.BY_NAME[precision])
    for peak, node in unfit:
        if peak > float(info.max):
            return node, f"is the first to overflow {precision}, with {peak:.3g}"
    for peak, node in unfit:
        if peak < float(info.smallest_normal):
            return node, f"is the first to underflow {precision}, with nothing over {peak:.3g}"
    return None


def _first_inaccurate(
    graph: func.FuncOp, exact: _Run, run: _Run, tolerance: float
) -> tuple[func.CallOp, float] | None:
    for call, wanted, got in zip(modules.calls(graph), exact.results, run.results):
        pairs = [(x.astype(y.dtype), y) for x, y in zip(got, wanted) if x is not None and y is not None]
        error = max((relative_error(*pair) for pair in pairs), default=0.0)
        if error > tolerance and nodes_of(call.location):
            return call, error
    return None


def _with_sources(call: func.CallOp, kept: Collection[str]) -> list[Node]:
    """A node for a kernel, and for the nearest before it that still round: it may magnify their errors."""
    found, pending, seen = nodes_of(call.location)[:1], list(call.operands), set[ir.Value]()
    for value in pending:
        if value in seen or not isinstance(op := value.owner, ir.OpView):
            continue
        seen.add(value)
        nodes = nodes_of(op.location) if isinstance(op, func.CallOp) else []
        if nodes and not any(_spelled(node) in kept for node in nodes):
            found.append(nodes[0])
        else:
            pending += op.operands
    return found


def _spelled(node: Node) -> str:
    """On a command line, a comma would end a name."""
    return node.op_type if "," in node.name and node.op_type else node.name
