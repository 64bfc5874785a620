"""The programs for one group of nodes: a ranged one if it can be had, and others that fix some dimensions."""

import logging
from collections.abc import Callable, Iterable, Mapping
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stridewise.dialects.building.assumptions import fitted
from stridewise.errors import Error
from stridewise.frontends.aten.descriptions import Described, to_numpy
from stridewise.frontends.aten.formulas import Formula, evaluated
from stridewise.frontends.aten.importer import import_node
from stridewise.frontends.graph import Graph, at_node, promise_sizes
from stridewise.pytorch.partition import Partition, Role, operator_name
from stridewise.pytorch.segment import Segment, open_device
from stridewise.pytorch.settings import Settings
from stridewise.pytorch.signature import MOST_SPECIALIZATIONS
from stridewise.support import sizes
from stridewise.support.sizes import Dim, Point, Refused

_log = logging.getLogger("stridewise")


class Segments:
    def __init__(
        self,
        parts: Partition,
        members: list[fx.Node],
        outputs: list[fx.Node],
        facts: Mapping[fx.Node, Any],
        constants: Mapping[fx.Node, torch.Tensor],
        settings: Settings,
    ) -> None:
        self._parts, self._constants, self._settings = parts, constants, settings
        self._members, self.outputs = members, outputs
        self._facts: dict[fx.Node, Any] = {node: facts[node] for node in members}
        self.inputs: list[fx.Node] = []
        for node in members:
            self._gather_operands(node, facts)
        self._dims = _dims_in(list(self._facts.values()))
        # Those that an operator needs to know.
        self._undecided: set[Dim] = set()
        # By the sizes that are compiled in. None stands for PyTorch.
        self._compiled: dict[tuple[tuple[str, int], ...], Segment | None] = {}

    def at(self, point: Point) -> Callable[..., Any] | None:
        """From the inputs to the outputs, at these sizes. None if PyTorch must compute them."""
        try:
            segment = self._with_fixed(self._undecided, point)
        except Error as error:
            if self._undecided >= set(self._dims):
                raise
            named = set(sizes.undecided_in(error)).intersection(self._dims) - self._undecided
            self._undecided |= named or set(self._dims)
            names = " and ".join(dim.name for dim in self._dims if dim in self._undecided)
            _log.info("a program is compiled for each size of %s, because %s", names, error)
            return self.at(point)
        try:
            return segment.at(point) if segment else None
        except Refused as error:
            _log.info("a program is compiled for just these sizes, because %s", error)
            segment = self._with_fixed(self._dims, point)
            return segment.at(point) if segment else None

    def _with_fixed(self, dims: Iterable[Dim], point: Point) -> Segment | None:
        key = tuple(sorted((dim.name, point(dim)) for dim in dims))
        if key not in self._compiled:
            if len(self._compiled) >= MOST_SPECIALIZATIONS:
                self._settings.warn_of_too_many(MOST_SPECIALIZATIONS)
                return None
            self._compiled[key] = self._compile(Point(dict(key)))
        return self._compiled[key]

    def _compile(self, fixed: Point) -> Segment | None:
        facts = {node: evaluated(fact, fixed) for node, fact in self._facts.items()}
        place = open_device(self._parts.rehearsal.device, self._settings.target)
        unguarded = [n for n, node in enumerate(self.inputs) if node.op != "placeholder"]
        described = [facts[node] for node in self.inputs], [facts[node] for node in self.outputs]
        try:
            return Segment(self._import(facts), *described, unguarded, place, self._settings)
        except Error as error:
            if len(fixed.values) < len(self._dims):
                raise
            self._settings.warn_once("a part of the graph", f"runs in PyTorch, because {error}")
            return None

    def _gather_operands(self, node: fx.Node, facts: Mapping[fx.Node, Any]) -> None:
        for each in node.all_input_nodes:
            if each not in self._facts:
                self._facts[each] = facts[each]
                if self._parts.roles[each] is Role.FREE:
                    self._gather_operands(each, facts)
                elif self._parts.roles[each] is not Role.NUMBER and each not in self._constants:
                    self.inputs.append(each)

    def _import(self, facts: Mapping[fx.Node, Any]) -> Graph:
        g = Graph()
        promise_sizes(g)
        values = {n: g.input(n.name, facts[n].shape, facts[n].dtype, facts[n].strides) for n in self.inputs}

        def value_of(node: fx.Node) -> Any:
            if self._parts.roles[node] is Role.NUMBER:
                return facts[node]
            if node not in values and node in self._constants:
                values[node] = fitted(g, g.constant(to_numpy(self._constants[node])), facts[node].shape)
            elif node not in values:
                with at_node(g, node.name, operator_name(node.args[0] if node.target is getitem else node)):
                    values[node] = import_node(g, node, value_of, facts)
            return values[node]

        for node in self._members:
            value_of(node)
        for node in self.outputs:
            g.output(node.name, g.contiguous(values[node], facts[node].strides))
        return g


def _dims_in(facts: Any) -> tuple[Dim, ...]:
    def numbers(x: Any) -> Any:
        if isinstance(x, Described):
            return x.shape, x.strides, x.offset
        return x.dims if isinstance(x, Formula) else x

    return sizes.dims_of(list(map(numbers, pytree.tree_leaves(facts))))
