"""Builds the function that runs a partitioned graph: its programs, and PyTorch's nodes between them.

Programs return only tensors that own their storage, in PyTorch's layout. PyTorch itself then takes the views
of those, so strides, offsets and aliasing come out as they do in eager mode.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from stridewise.frontends.aten.formulas import evaluated
from stridewise.pytorch.partition import Partition, Role
from stridewise.pytorch.segments import Segments
from stridewise.pytorch.settings import Settings
from stridewise.support.sizes import Point


class Stitching:
    def __init__(
        self,
        parts: Partition,
        facts: Mapping[fx.Node, Any],
        constants: Mapping[fx.Node, torch.Tensor],
        settings: Settings,
    ) -> None:
        self._parts, self._facts = parts, facts
        exported = _exported(parts)
        # By the position of their step.
        self._segments = {
            n: Segments(parts, step, outputs, facts, constants, settings)
            for n, step in enumerate(parts.steps)
            if isinstance(step, list) and (outputs := [node for node in step if node in exported])
        }
        self._functions: dict[frozenset[int], tuple[Callable[..., Any], list[Any]]] = {}

    def at(self, point: Point) -> Callable[..., Any]:
        """The graph as a function of its inputs, at these sizes. It compiles whatever they need."""
        runs = {n: run for n, each in self._segments.items() if (run := each.at(point))}
        if (compiled := frozenset(runs)) not in self._functions:
            self._functions[compiled] = self._function(compiled)
        function, numbers = self._functions[compiled]
        return functools.partial(function, runs, evaluated(numbers, point))

    def _function(self, compiled: frozenset[int]) -> tuple[Callable[..., Any], list[Any]]:
        """It takes the `compiled` steps' runs, and the values of the numbers that come with it, first."""
        graph, parts = fx.Graph(), self._parts
        runs, values = graph.placeholder("stridewise_runs"), graph.placeholder("stridewise_numbers")
        placeholders = parts.rehearsal.graph.find_nodes(op="placeholder")
        copies: dict[fx.Node, Any] = {node: graph.placeholder(node.name) for node in placeholders}
        numbers: list[Any] = []

        def item(sequence: fx.Node, position: int) -> fx.Node:
            return graph.call_function(operator.getitem, (sequence, position))

        def copy_of(node: fx.Node) -> Any:
            if node not in copies and parts.roles[node] is Role.NUMBER:
                copies[node] = item(values, len(numbers))
                numbers.append(self._facts[node])
            elif node not in copies:
                copies[node] = graph.node_copy(node, copy_of)
            return copies[node]

        for n, step in enumerate(parts.steps):
            if n in compiled:
                inputs = list(map(copy_of, self._segments[n].inputs))
                call = graph.call_method("__call__", (item(runs, n), inputs))
                copies |= {node: item(call, k) for k, node in enumerate(self._segments[n].outputs)}
            elif isinstance(step, fx.Node):
                copy_of(step)
            elif n in self._segments:
                for node in step:
                    copy_of(node)
        return fx.GraphModule(parts.rehearsal.module, graph).forward, numbers


def _exported(parts: Partition) -> set[fx.Node]:
    """The nodes that are read, directly or through views, in a later step than their own."""
    exported: set[fx.Node] = set()
    for step in parts.steps:
        members = {step} if isinstance(step, fx.Node) else set(step)
        exported |= {source for node in members for source in _sources(parts, node)} - members
    return exported


def _sources(parts: Partition, node: fx.Node) -> Iterable[fx.Node]:
    for each in node.all_input_nodes:
        yield from _sources(parts, each) if parts.roles[each] is Role.FREE else [each]
