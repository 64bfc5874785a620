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
from stridewise.support import forking

Boxed = Callable[[list[Any]], Any]
# Given the weights to compile in, by their positions.
Compiler = Callable[[Mapping[int, torch.Tensor]], Boxed]

_version_of = operator.attrgetter("_version")


class _Frozen(NamedTuple):
    # It holds the weights' storages, so no other tensor can have their addresses.
    graph: Boxed
    weights: list[weakref.ref[torch.Tensor]]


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
        self._by_stamp: dict[tuple[int, ...], _Frozen] = {}
        self._sets_left = MOST_SPECIALIZATIONS
        self._thawed: Boxed | None = None
        self._lock = forking.lock()

    def __call__(self, arguments: list[Any]) -> Any:
        if self._thawed:
            return self._thawed(arguments)
        try:
            frozen = self._by_stamp.get(self._stamp(arguments))
        except RuntimeError:
            # A weight that has no count of its writes, or no address, stays an input.
            self._is_weight = [each and _has_a_stamp(x) for each, x in zip(self._is_weight, arguments)]
            frozen = None
        return (frozen.graph if frozen else self._graph_for(arguments))(arguments)

    def _stamp(self, arguments: list[Any]) -> tuple[int, ...]:
        # A model has hundreds of weights, and every call waits for this. So no Python runs for each.
        weights = list(itertools.compress(arguments, self._is_weight))
        return *map(torch.Tensor.data_ptr, weights), *map(_version_of, weights)

    def _graph_for(self, arguments: list[Any]) -> Boxed:
        with self._lock:
            if self._thawed:
                return self._thawed
            if (stamp := self._stamp(arguments)) in self._by_stamp:
                return self._by_stamp[stamp].graph
            weights = dict(itertools.compress(enumerate(arguments), self._is_weight))
            living = {key: {id(ref()) for ref in each.weights} for key, each in self._by_stamp.items()}
            given = set(map(id, weights.values()))
            # Layers of one model may share a few buffers.
            if not self._sets_left or any(2 * len(given & ids) >= len(given) for ids in living.values()):
                return self._thaw()
            self._sets_left -= 1
            self._by_stamp = {
                key: each for key, each in self._by_stamp.items() if living[key] - given - {id(None)}
            }
            graph = self._compile({n: x.detach() for n, x in weights.items()})
            self._by_stamp[stamp] = _Frozen(graph, list(map(weakref.ref, weights.values())))
            return graph

    def _thaw(self) -> Boxed:
        self._thawed, self._by_stamp = self._compile({}), {}
        self._settings.warn_once(
            "a frozen weight", "has changed, so its graph now reads weights on every call"
        )
        return self._thawed


def _has_a_stamp(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not x.is_inference()
