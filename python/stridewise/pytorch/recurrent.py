"""Keeps `nn.LSTM`, `nn.GRU` and `nn.RNN` whole through AOTAutograd, as an operator of our own.

It would otherwise trace every step, which fixes their number, or choose a vendor's operator.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@torch.library.custom_op("stridewise::recurrent", mutates_args=())
def _recurrent(
    cell: str, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], layers: int, directions: int
) -> list[Tensor]:
    """`x` is (step, batch, feature). Gives the last layer's output, and then the parts of the last state."""
    has_biases = len(weights) == 4 * layers * directions
    options = has_biases, layers, 0.0, False, directions == 2, False
    results = getattr(torch, cell)(x, state if cell == "lstm" else state[0], weights, *options)
    return [each.contiguous() for each in results]


@_recurrent.register_fake
def _(
    cell: str, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], layers: int, directions: int
) -> list[Tensor]:
    output = x.new_empty(*x.shape[:2], directions * state[0].shape[2])
    return [output, *(x.new_empty(part.shape) for part in state)]


@contextlib.contextmanager
def keeping_recurrent_layers(module: fx.GraphModule) -> Iterator[None]:
    """Inside, Dynamo's graph calls our operator in their place."""
    found = {
        node: cell
        for cell in _CELLS
        for node in module.graph.find_nodes(op="call_function", target=getattr(torch, cell))
        # The overload for packed sequences has a list here.
        if len(node.args) == 9 and isinstance(node.args[3], bool)
    }

    def retarget(target_of: Callable[[str], Callable[..., Any]]) -> None:
        for node, cell in found.items():
            node.target = target_of(cell)
        if found:
            module.recompile()

    retarget(_stand_in)
    try:
        yield
    finally:
        retarget(functools.partial(getattr, torch))


def _stand_in(cell: str) -> Callable[..., Any]:
    def whole_layer(x: Tensor, given: Any, weights: Sequence[Tensor], *options: Any) -> Any:
        has_biases, layers, dropout, training, bidirectional, batch_first = options
        state, directions = list(given) if cell == "lstm" else [given], 1 + bidirectional
        has_projections = len(weights) != (4 if has_biases else 2) * layers * directions
        if has_projections or (training and dropout) or not _is_plain_inference([x, *state, *weights]):
            return getattr(torch, cell)(x, given, weights, *options)
        y, *last = _recurrent(
            cell, x.transpose(0, 1) if batch_first else x, state, weights, layers, directions
        )
        return y.transpose(0, 1) if batch_first else y, *last

    return whole_layer


def _is_plain_inference(tensors: Sequence[Tensor]) -> bool:
    """Our operator has no rule for gradients, autocast, `vmap` or a subclass of tensors."""
    return (
        all(type(x) in (FunctionalTensor, FakeTensor) for x in tensors)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        and not torch.is_autocast_enabled(tensors[0].device.type)
        and not torch._C._are_functorch_transforms_active()
    )
