"""What a decoder's inputs are for. All but the tokens and the caches follow from the two lengths."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from stridewise.dialects.building.tensor import Tensor
from stridewise.errors import Error, quoted
from stridewise.frontends.dimensions import Dimension
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.inputs import dimensions, require_known, run_time_inputs
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.generation.compiling.caches import Cache
from stridewise.generation.folder import Settings
from stridewise.support import dtypes
from stridewise.support.sizes import Int

IDS, _MASK, _BRANCH = "input_ids", "attention_mask", "use_cache_branch"


class Lengths(NamedTuple):
    past: Int
    new: Int

    @property
    def total(self) -> Int:
        return self.past + self.new


def _positions(g: Graph, at: Lengths) -> Tensor:
    return g.iota((at.new,)) + at.past


# By their usual names. Each is broadcast to the shape that the model declares.
_FILLED: dict[str, Callable[[Graph, Lengths], Tensor]] = {
    _MASK: lambda g, at: g.broadcast(1, (at.total,)),
    "position_ids": _positions,
    "cache_position": _positions,
    _BRANCH: lambda g, at: g.constant(at.past != 0),
    **dict.fromkeys(("write_indices", "past_sequence_length"), lambda g, at: g.constant(at.past)),
    **dict.fromkeys(("nonpad_kv_seqlen", "total_sequence_length"), lambda g, at: g.constant(at.total)),
    "seqlens_k": lambda g, at: g.constant(at.total - 1),
    "num_logits_to_keep": lambda g, at: g.constant(1),
}


class _Input(NamedTuple):
    role: str
    dtype: np.dtype
    shape: list[Dimension]


class Inputs:
    def __init__(self, graph: onnx.GraphProto, settings: Settings, dims: Mapping[str, int]) -> None:
        declared = {value.name: (value, dimensions(value) or []) for value in run_time_inputs(graph)}
        symbols = {size for _, shape in declared.values() for size in shape if isinstance(size, str)}
        require_known("dims", dims, "symbolic dimension", sorted(symbols))
        self._inputs = {
            name: _Input(
                settings.roles.get(name, name),
                dtype_for(value.type.tensor_type.elem_type),
                [dims.get(size, size) if isinstance(size, str) else size for size in shape],
            )
            for name, (value, shape) in declared.items()
        }
        roles = {each.role: each for each in self._inputs.values()}
        if IDS not in roles or not dtypes.is_integer(roles[IDS].dtype) or not roles[IDS].shape:
            raise no_decoder(f'it has no integer input "{IDS}" for the tokens, only {quoted(declared)}')
        *batch, length = roles[IDS].shape
        if any(isinstance(size, int) and size != 1 for size in (*batch, length)):
            raise no_decoder(
                f'"{IDS}" has the fixed shape {tuple(roles[IDS].shape)}, so it cannot take one token'
            )
        self.takes_one_token = length == 1
        # Its first branch takes no past, and its second may be right for only one token.
        self.is_merged = _BRANCH in roles
        others = {name: x for name, x in self._inputs.items() if x.role != IDS and x.role not in _FILLED}
        if flat := [name for name, each in others.items() if len(each.shape) < 3]:
            raise no_cache(flat[0])
        self.caches = {
            name: Cache.of(name, each.dtype, each.shape, batch, settings.head_size)
            for name, each in others.items()
        }
        if not self.caches:
            raise no_decoder("it takes no past keys and values; export it with its cache")

    def values(
        self, g: Graph, tokens: Tensor, buffers: Mapping[str, Tensor], at: Lengths
    ) -> dict[str, Tensor]:
        """For each input, in order."""
        return {
            name: self.caches[name].seen(g, buffers, at.past)
            if name in self.caches
            else _fitted(g, name, each, tokens if each.role == IDS else _FILLED[each.role](g, at))
            for name, each in self._inputs.items()
        }


def no_decoder(reason: str) -> Error:
    return Error(f"the model is no decoder that can generate: {reason}")


def no_cache(name: str) -> Error:
    return no_decoder(
        f'input "{name}" is not a cache that it returns with the new tokens appended, nor one of '
        f"{quoted([IDS, *_FILLED])}; sw.InferenceSession can still run it"
    )


def _fitted(g: Graph, name: str, declared: _Input, value: Tensor) -> Tensor:
    shape: list[Int] = [size if isinstance(size, int) else 1 for size in declared.shape]
    if value.ndim and (not shape or (declared.role == _MASK and len(shape) != 2)):
        raise no_decoder(f'input "{name}" cannot have rank {len(shape)}')
    if declared.role == _MASK and isinstance(width := declared.shape[-1], int):
        value = g.iota((width,)) < value.shape[0]
    return g.broadcast(g.cast(value, declared.dtype), (*shape[: len(shape) - value.ndim], *value.shape))
