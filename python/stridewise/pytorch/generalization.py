"""Says what a rehearsal found in terms of Dynamo's symbols, so that it holds for other sizes too.

Sizes come from the fake tensors. So do strides, where they are the ones that eager's kernels gave.
"""

import functools
import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from stridewise.dialects.layout import Layout
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.aten.descriptions import Described, describe
from stridewise.frontends.aten.formulas import applied, evaluated, whole_point
from stridewise.frontends.aten.symbols import Translation
from stridewise.pytorch.partition import Partition, Role, operator_name
from stridewise.pytorch.signature import Signature
from stridewise.support.binding import admits
from stridewise.support.sizes import UNBOUNDED, Dim, Int, Point, Truth

_log = logging.getLogger("stridewise")
Reader = Callable[[Sequence[Any]], int]


class Generalization:
    """Where it cannot be done, the facts stay the rehearsal's, and hold only for its sizes."""

    def __init__(self, parts: Partition, signature: Signature, arguments: Sequence[Any]) -> None:
        self._signature, self._inputs = signature, parts.rehearsal.graph.find_nodes(op="placeholder")
        self.facts = parts.rehearsal.facts
        self.rehearsed = whole_point({})
        self._readers: dict[Dim, Reader] = {}
        self._conditions: list[Truth] = []
        # The graph's own checks of its numbers, which raise PyTorch's errors.
        self._assertions: list[Any] = []
        try:
            self._generalize(parts, arguments)
        except Error as error:
            _log.info("a graph is compiled for each set of sizes, because %s", error)

    def point(self, arguments: Sequence[Any]) -> Point | None:
        """None if the facts do not hold for these arguments."""
        values = {dim.name: abs(read(arguments)) for dim, read in self._readers.items()}
        if not all(admits(dim, values[dim.name]) for dim in self._readers):
            return None
        point = whole_point(values)
        for n in self._signature.open:
            expected, given = evaluated(self.facts[self._inputs[n]], point), describe(arguments[n])
            if isinstance(given, Described) and not self._signature.reads_storage:
                given = replace(given, offset=expected.offset)
            if given is not expected and given != expected:
                return None
        if not all(map(point, self._conditions)):
            return None
        evaluated(self._assertions, point)
        return point

    def _generalize(self, parts: Partition, arguments: Sequence[Any]) -> None:
        symbols: dict[sympy.Expr, Int] = {}
        readers: dict[Dim, Reader] = {}
        for number, read in self._sources():
            if (symbol := number.node.expr).is_Symbol and symbol not in symbols:
                value = symbols[symbol] = read(arguments)
                if (dim := _dimension(number, value)) is not None:
                    symbols[symbol], readers[dim] = -dim if value < 0 else dim, read
        if not readers:
            return
        point = whole_point({dim.name: abs(read(arguments)) for dim, read in readers.items()})
        translation = Translation(symbols, offsets=self._signature.reads_storage)
        nodes, facts, assertions = _nodes_that_matter(parts), dict(self.facts), []
        # An axis of one element broadcasts and makes a layout ambiguous, so it says nothing of longer ones.
        for node in nodes:
            for size, length in _axes(node.meta.get("val"), facts[node]):
                if length < 2 and isinstance(size, torch.SymInt):
                    translation.pin(size, length)
        for node in nodes:
            if parts.roles[node] is Role.NUMBER and facts[node] is None:
                assertions.append(_assertion(node, facts))
            elif not (node.op == "placeholder" and isinstance(facts[node], float)):
                facts[node] = self._reconciled(node, translation.of_node(node, facts), point)
        holds = all(map(point, translation.conditions))
        require(holds, "PyTorch's expressions for its sizes do not hold for these")
        self.facts, self.rehearsed, self._readers = facts, point, readers
        self._conditions, self._assertions = list(dict.fromkeys(translation.conditions)), assertions

    def _sources(self) -> Iterator[tuple[torch.SymInt, Reader]]:
        """Each symbolic number among the inputs, and how to find its value."""
        for n, node in enumerate(self._inputs):
            x = node.meta.get("val")
            found: list[tuple[Any, Callable[..., int]]] = [(x, int)]
            if isinstance(x, torch.Tensor) and self.facts[node].is_plain:
                found = [(x.storage_offset(), torch.Tensor.storage_offset)] * self._signature.reads_storage
                for query in ("size", "stride"):
                    numbers = enumerate(getattr(x, query)())
                    found += [(number, operator.methodcaller(query, axis)) for axis, number in numbers]
            for number, get in found:
                if isinstance(number, torch.SymInt):
                    yield number, functools.partial(_read, n, get)

    def _reconciled(self, node: fx.Node, symbolic: Any, point: Point) -> Any:
        seen = self.facts[node]
        if isinstance(seen, list | tuple):
            # A result that is in use has a node of its own as well.
            pairs = zip(symbolic or [None] * len(seen), seen)
            return [x if (y := self._agreed(node, each, x, point)) is None else y for each, x in pairs]
        agreed = self._agreed(node, symbolic, seen, point)
        name = operator_name(node)
        require(agreed is not None or not node.users, f"tracing mispredicts the result of {name}")
        return seen if agreed is None else agreed

    def _agreed(self, node: fx.Node, symbolic: Any, seen: Any, point: Point) -> Any:
        predicted, reads_storage = evaluated(symbolic, point), self._signature.reads_storage
        if not (isinstance(seen, Described) and isinstance(predicted, Described)):
            return symbolic if predicted == seen else None
        if predicted.shape != seen.shape or (reads_storage and predicted.offset != seen.offset):
            return None
        layout, strides = Layout(seen.shape, seen.strides), symbolic.strides
        if predicted.strides != seen.strides:
            is_alike = layout.matches(Layout(predicted.shape, predicted.strides))
            if node.op == "placeholder" or (reads_storage and not is_alike):
                return None
            # This may be wrong for a view, but then nothing depends on its strides.
            order = Layout.dense(symbolic.shape, layout.order).strides
            steps = {point(step): step for step in (*order, Layout.dense(symbolic.shape).size)}
            strides = tuple(
                steps.get(was, was) if length == 1 else step
                for length, was, step in zip(seen.shape, seen.strides, strides if is_alike else order)
            )
        offset = symbolic.offset if reads_storage else seen.offset
        return replace(seen, shape=symbolic.shape, strides=strides, offset=offset)


def _read(position: int, get: Callable[[Any], int], arguments: Sequence[Any]) -> int:
    return get(arguments[position])


def _dimension(number: torch.SymInt, value: int) -> Dim | None:
    """For the symbol's magnitude, among the values that have this one's sign. None if it has no others."""
    symbol, environment = number.node.expr, number.node.shape_env
    known = environment.var_to_range[symbol]
    low, high = (-known.upper, -known.lower) if value < 0 else (known.lower, known.upper)
    least, greatest = int(max(low, int(value < 0))), int(min(high, UNBOUNDED))
    if not least <= abs(value) <= greatest or least == greatest:
        return None
    moduli = [each.args[1] for each in environment.divisible if each.args[:1] == (symbol,)]
    step = int(sympy.ilcm(1, 1, *(each for each in moduli if each.is_Integer)))
    return Dim(symbol.name, least, greatest, usual=abs(value), multiple_of=step)


def _nodes_that_matter(parts: Partition) -> list[fx.Node]:
    """The inputs, the numbers, and what programs read and compute."""
    roles = parts.roles
    return [
        node
        for node, role in roles.items()
        if node.op == "placeholder"
        or (role is not Role.PYTORCH and node.op != "get_attr")
        or (
            node.op == "call_function"
            and any(roles[user] in (Role.FREE, Role.COMPILED) for user in node.users)
        )
    ]


def _axes(fake: Any, seen: Any) -> Iterator[tuple[Any, int]]:
    if isinstance(seen, Described) and seen.is_plain and isinstance(fake, torch.Tensor):
        yield from zip(fake.shape, seen.shape)


def _assertion(node: fx.Node, facts: dict[fx.Node, Any]) -> Any:
    if any(isinstance(facts[each], Described | list | tuple) for each in node.all_input_nodes):
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), facts.__getitem__)
    return applied(operator_name(node), functools.partial(node.target, **kwargs), tuple(args))
