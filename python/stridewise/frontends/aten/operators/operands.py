"""Types and axes, as PyTorch treats them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.dialects.building import arguments
from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.aten.formulas import Formula
from stridewise.frontends.graph import Graph, Operand
from stridewise.support import dtypes
from stridewise.support.sizes import Size


def as_type(g: Graph, x: Operand, dtype: np.dtype) -> Tensor:
    x = x.as_tensor(g) if isinstance(x, Formula) else x
    with np.errstate(over="ignore"):
        return g.cast(x, dtype) if isinstance(x, Tensor) else g.constant(x, dtype)


def promoted(g: Graph, dtype: np.dtype, *operands: Operand) -> list[Tensor]:
    """Operands for arithmetic that gives `dtype`. A number is not rounded to 16 bits first."""
    if dtypes.computed_in(dtype) != dtype and not all(_is_held_by(dtype, x) for x in operands):
        dtype = dtypes.computed_in(dtype)
    return [as_type(g, x, dtype) for x in operands]


def axis_of(x: Tensor, dim: int) -> int:
    return arguments.axis(dim, x.ndim)


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """No dimension means all. A tensor of rank 0 accepts dimension 0 or -1."""
    return arguments.axes(None if dims is None or dims == [] or x.ndim == 0 else dims, x.ndim)


def along(x: Tensor, dim: int, key: Any) -> Tensor:
    return x[(*[slice(None)] * axis_of(x, dim), key)]


def _is_held_by(dtype: np.dtype, x: Operand) -> bool:
    if isinstance(x, Tensor):
        return x.dtype == dtype or x.ndim > 0
    if isinstance(x, Size | Formula):
        return False
    with np.errstate(over="ignore"):
        return float(np.asarray(float(x), dtype)) == x
