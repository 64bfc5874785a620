"""Compiles in the floats that `dynamic=True` makes inputs of, such as a norm's epsilon, until they change.

As an input, each would cost a launch in every call, and would hide the norm or the attention that it is in.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from stridewise.pytorch.settings import Settings
from stridewise.pytorch.specialization import SpecializingGraph
from stridewise.support import forking


class _Guess(NamedTuple):
    positions: list[int]
    spellings: list[str]
    graph: SpecializingGraph


class GuessingGraph:
    # AOTAutograd passes the arguments as one list.
    _boxed_call = True

    def __init__(
        self, module: fx.GraphModule, settings: Settings, weights: Mapping[int, torch.Tensor]
    ) -> None:
        self._module, self._settings, self._weights = module, settings, weights
        self._guess: _Guess | None = None
        self._was_wrong = False
        self._lock = forking.lock()

    def __call__(self, arguments: list[Any]) -> Any:
        guess = self._guess
        if not guess or _spelled(arguments, guess.positions) != guess.spellings:
            guess = self._revised(arguments)
        return guess.graph(arguments)

    def _revised(self, arguments: list[Any]) -> _Guess:
        """After one wrong guess it keeps the floats that have not changed, and after two, none."""
        with self._lock:
            if not (old := self._guess):
                positions = [n for n in floats_of(self._module) if n not in self._weights]
            elif all(same := list(map(str.__eq__, _spelled(arguments, old.positions), old.spellings))):
                return old
            else:
                positions = [] if self._was_wrong else list(itertools.compress(old.positions, same))
                self._was_wrong = True
            constants = {**self._weights, **{n: arguments[n].detach().clone() for n in positions}}
            graph = SpecializingGraph(self._module, self._settings, constants)
            self._guess = _Guess(positions, _spelled(arguments, positions), graph)
            return self._guess


def floats_of(module: fx.GraphModule) -> list[int]:
    """The positions of the inputs that are as Dynamo passes a Python float."""
    inputs = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return [
        n
        for n, x in enumerate(inputs)
        if isinstance(x, torch.Tensor) and (x.ndim, x.dtype, x.device.type) == (0, torch.float64, "cpu")
    ]


def _spelled(arguments: Sequence[Any], positions: Sequence[int]) -> list[str]:
    """So that the two zeros differ, and NaN equals itself."""
    return [arguments[n].item().hex() for n in positions]
