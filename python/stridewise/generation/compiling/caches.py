"""The buffers behind an input that holds past keys or values."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.dialects.building.assumptions import stretch
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.layout import Layout
from stridewise.errors import Error
from stridewise.frontends.dimensions import Dimension
from stridewise.frontends.graph import Graph
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import dtypes, limits, sizes
from stridewise.support.sizes import Int

# Batch, heads, tokens and features. Any axes before those stack several caches, such as keys on values.
_RANK = 4


def unstacked(name: str, shape: Sequence[Int]) -> dict[str, tuple[int, ...]]:
    """The name and the index of each cache in a tensor."""
    if len(shape) <= _RANK or not sizes.is_fixed(outer := tuple(shape[:-_RANK])):
        return {name: ()}
    limits.OPS.check(int(np.prod(outer, dtype=object)), f'"{name}" stacks {{}} caches')
    return {f"{name}{list(index)}": index for index in np.ndindex(*outer)}


class Cache(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    # The one that grows, counted from the last. A model may instead take its whole buffer.
    axis: int | None

    @staticmethod
    def of(
        name: str,
        dtype: np.dtype,
        declared: Sequence[Dimension],
        batch: Sequence[Dimension],
        head_size: int | None,
    ) -> "Cache":
        """`batch` has what the tokens' input calls its batch."""
        shape = list(declared)
        changing = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if changing and (changing[0] == 0 or shape[changing[0]] in batch or len(changing) > 1):
            del changing[0]
        if len(changing) == 2 and changing[1] == len(shape) - 1 and head_size:
            shape[changing.pop()] = head_size
        if len(changing) > 1 or (changing and changing[0] < len(shape) - _RANK):
            raise Error(
                f'cannot tell which axis of input "{name}" is its length, since its shape is {tuple(shape)}; '
                "give the others their sizes with `dims`"
            )
        fixed = tuple(size if isinstance(size, int) else 1 for size in shape)
        return Cache(name, dtype, fixed, changing[0] - len(shape) if changing else None)

    @property
    def parts(self) -> list[str]:
        return list(unstacked(self.name, self.shape))

    def buffers(self, g: Graph, max_length: int, narrow: np.dtype | None) -> dict[str, Tensor]:
        """Each token's rows start where a kernel's pointer may."""
        shape, dtype, strides = list(self.shape[-_RANK:]), self.dtype, None
        if self.axis is not None:
            shape[self.axis], axis = max_length, self.axis % len(shape)
            *outer, inner = (other for other in range(len(shape)) if other != axis)
            dtype = narrow if narrow is not None and dtype == dtypes.F32 else dtype
            padded = list(shape)
            padded[inner] += -shape[inner] % (POINTER_ALIGNMENT // dtype.itemsize)
            strides = Layout.dense(tuple(padded), (*outer, axis, inner)).strides
        return {name: g.input(name, shape, dtype, strides) for name in self.parts}

    def seen(self, g: Graph, buffers: Mapping[str, Tensor], past: Int) -> Tensor:
        """What the model is given."""
        parts = [buffers[name] for name in self.parts]
        if self.axis is not None:
            parts = [g.cast(stretch(g, x, self.axis % x.ndim, 0, past), self.dtype) for x in parts]
        for size in reversed(self.shape[:-_RANK]):
            parts = [g.concat([x[None] for x in parts[n : n + size]]) for n in range(0, len(parts), size)]
        return parts[0]
