"""Compiles a graph's weights in, and notices when one is replaced or written through PyTorch's operators."""

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from stridewise.pytorch.settings import Settings
from stridewise.pytorch.signature import MOST_SPECIALIZATIONS
from stridewise.pytorch.uncounted_writes import UncountedWrites
from stridewise.support import forking
from stridewise.support.graphs import reachable

Boxed = Callable[[list[Any]], Any]
# Given the weights to compile in, by their positions.
Compiler = Callable[[Mapping[int, torch.Tensor]], Boxed]
# The addresses of some weights, and how often each has been written.
_Stamp = tuple[int, ...]

_version_of = operator.attrgetter("_version")


class _Frozen(NamedTuple):
    # It holds the weights' storages, so no other tensor can have their addresses.
    graph: Boxed
    weights: list[weakref.ref[torch.Tensor]]


class _Expected(NamedTuple):
    """The only set of weights so far. Stale ones are harmless to run with, if they lead to no check."""

    graph: Boxed
    # Which arguments to compare before it runs, and which while the GPU is at work.
    is_early: list[bool]
    early: _Stamp
    is_late: list[bool]
    late: _Stamp


class FreezingGraph:
    """Dynamo gives one graph to all modules of a class and shape, so it may meet several sets of weights."""

    # AOTAutograd passes the arguments as one list.
    _boxed_call = True

    def __init__(
        self, module: fx.GraphModule, settings: Settings, weights: Sequence[int], compiler: Compiler
    ) -> None:
        """`weights` holds the positions of the inputs to compile in."""
        self._compile, self._settings = compiler, settings
        inputs = module.graph.find_nodes(op="placeholder")
        is_tensor = (isinstance(node.meta.get("val"), torch.Tensor) for node in inputs)
        self._is_weight = [each and n in weights for n, each in enumerate(is_tensor)]
        checked = set(
            reachable(filter(_may_be_checked, module.graph.nodes), lambda node: node.all_input_nodes)
        )
        self._is_checked = [node in checked for node in inputs]
        self._by_stamp: dict[_Stamp, _Frozen] = {}
        self._expected: _Expected | None = None
        self._uncounted_writes = UncountedWrites(module)
        self._sets_left = MOST_SPECIALIZATIONS
        self._thawed: Boxed | None = None
        self._lock = forking.lock()

    def __call__(self, arguments: list[Any]) -> Any:
        if not self._thawed and self._uncounted_writes.have_happened():
            with self._lock:
                self._thaw()
        if self._thawed:
            return self._thawed(arguments)
        expected = self._expected
        # An operator that runs in PyTorch may draw random numbers, or raise an error.
        if (
            expected
            and not self._settings.has_warned
            and _stamp(arguments, expected.is_early) == expected.early
        ):
            results = expected.graph(arguments)
            if _stamp(arguments, expected.is_late) == expected.late:
                return results
        frozen = self._by_stamp.get(_stamp(arguments, self._is_weight))
        return (frozen.graph if frozen else self._graph_for(arguments))(arguments)

    def _graph_for(self, arguments: list[Any]) -> Boxed:
        with self._lock:
            if self._thawed:
                return self._thawed
            self._is_weight = [each and _has_a_stamp(x) for each, x in zip(self._is_weight, arguments)]
            if (stamp := _stamp(arguments, self._is_weight)) in self._by_stamp:
                return self._by_stamp[stamp].graph
            weights = dict(itertools.compress(enumerate(arguments), self._is_weight))
            living = {key: {id(ref()) for ref in each.weights} for key, each in self._by_stamp.items()}
            given = set(map(id, weights.values()))
            # Layers of one model may share a few buffers.
            if not self._sets_left or any(2 * len(given & ids) >= len(given) for ids in living.values()):
                return self._thaw()
            self._sets_left -= 1
            self._uncounted_writes.watch(weights.values())
            graph = self._compile({n: x.detach() for n, x in weights.items()})
            in_use = {key: each for key, each in self._by_stamp.items() if living[key] - given - {id(None)}}
            self._by_stamp = in_use | {stamp: _Frozen(graph, list(map(weakref.ref, weights.values())))}
            self._expected = None if in_use else self._expecting(graph, arguments)
            return graph

    def _expecting(self, graph: Boxed, arguments: list[Any]) -> _Expected:
        is_early = list(map(operator.and_, self._is_weight, self._is_checked))
        is_late = list(map(operator.xor, self._is_weight, is_early))
        return _Expected(graph, is_early, _stamp(arguments, is_early), is_late, _stamp(arguments, is_late))

    def _thaw(self) -> Boxed:
        self._thawed, self._by_stamp, self._expected = self._compile({}), {}, None
        self._settings.warn_once(
            "a frozen weight", "has changed, so its graph now reads weights on every call"
        )
        return self._thawed


def _stamp(arguments: list[Any], is_chosen: list[bool]) -> _Stamp:
    """Where a weight has none, it is one that no set of weights has."""
    # A model has hundreds of weights, so no Python runs for each.
    weights = list(itertools.compress(arguments, is_chosen))
    try:
        return *map(torch.Tensor.data_ptr, weights), *map(_version_of, weights)
    except RuntimeError:
        return (-1,)


def _has_a_stamp(x: torch.Tensor) -> bool:
    """Writes to a tensor made in inference mode are not counted."""
    return x.layout == torch.strided and not x.is_inference()


def _may_be_checked(node: fx.Node) -> bool:
    """Kernels check only integers. One of several results has a node of its own, if it is used."""
    x = node.meta.get("val")
    if isinstance(x, torch.Tensor):
        return bool(node.users) and not x.is_floating_point() and x.dtype != torch.bool
    return node.op == "call_function" and "assert" in str(node.target) and "metadata" not in str(node.target)
