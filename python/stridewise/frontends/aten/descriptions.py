"""What is known of a PyTorch tensor without its values, and conversions of types and values."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from stridewise.errors import Error
from stridewise.support import dtypes

_NAMES = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()} | {torch.bfloat16: dtypes.BF16}


@dataclass(frozen=True)
class Described:
    torch_dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: torch.device
    # Whether the memory holds just the values: the tensor is not sparse, nested or lazily negated.
    is_plain: bool

    @property
    def dtype(self) -> np.dtype:
        """Refuses a tensor that no kernel can read."""
        if not self.is_plain:
            raise Error("it has a tensor that is not a plain strided one")
        return numpy_dtype(self.torch_dtype)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def moved_by(self, elements: int) -> "Described":
        return replace(self, offset=self.offset + elements)

    def allocate(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.torch_dtype, device=self.device)


def describe(value: Any) -> Any:
    """The value, with a description in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    return pytree.tree_map_only(torch.Tensor, _describe_tensor, value)


def tensors_in(described: Any) -> list[Described]:
    return [leaf for leaf in pytree.tree_leaves(described) if isinstance(leaf, Described)]


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in _DTYPES:
        raise Error(f"{dtype} is not supported")
    return _DTYPES[dtype]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    on_host = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return on_host.view(torch.int16).numpy().view(dtypes.BF16)
    return np.asarray(on_host.numpy(), numpy_dtype(tensor.dtype))


def _describe_tensor(x: torch.Tensor) -> Described:
    if x.layout != torch.strided or x.is_nested:
        return Described(x.dtype, (), (), 0, x.device, is_plain=False)
    is_plain = not (x.is_neg() or x._is_zerotensor())
    return Described(x.dtype, tuple(x.shape), x.stride(), x.storage_offset(), x.device, is_plain)
