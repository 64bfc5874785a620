"""Operators that copy elements into a fixed new arrangement."""

from typing import Literal

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import clipped, pad_or_crop, tiled
from stridewise.frontends.graph import Graph, Operand, budgets_of
from stridewise.frontends.onnx.operators.views import distinct_axes
from stridewise.frontends.onnx.registry import Ints, Sizes, operator
from stridewise.support import limits
from stridewise.support.sizes import Int, known, maximum, minimum, possible


def reserve_table(g: Graph, length: int, entries_each: int = 1) -> None:
    """Comes before building a NumPy table that has entries for each position along an axis."""
    limits.TABLE_LENGTH.check(length, "it needs a table for {} positions")
    budgets_of(g).tables.spend(length * entries_each)


@operator("Concat", ranged=True)
def concat(g: Graph, *parts: Tensor, axis: int) -> Tensor:
    axis = arguments.axis(axis, max(part.ndim for part in parts))
    return g.concat([part for part in parts if part.shape[axis : axis + 1] != (0,)] or parts, axis)


@operator("Tile", ranged=True)
def tile(g: Graph, x: Tensor, repeats: Sizes) -> Tensor:
    require(len(repeats) == x.ndim, f'"repeats" has {len(repeats)} entries for {x.ndim} axes')
    return tiled(g, x, repeats)


@operator("Pad", ranged=True)
def pad(
    g: Graph,
    x: Tensor,
    pads: Sizes,
    value: Operand = 0,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    positions = distinct_axes(range(x.ndim) if axes is None else axes, x.ndim)
    require(len(pads) == 2 * len(positions), f'"pads" has {len(pads)} entries for {len(positions)} axes')
    given = dict(zip(positions, zip(pads, pads[len(positions) :])))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        return pad_or_crop(g, x, widths, 0 if isinstance(value, Tensor) and 0 in value.shape else value)
    x = pad_or_crop(g, x, [(minimum(low, 0), minimum(high, 0)) for low, high in widths])
    for axis, (low, high) in enumerate(widths):
        if possible(low > 0) or possible(high > 0):
            assume(g, x.shape[axis] > 0, f'axis {axis} is empty, so it cannot be padded in mode "{mode}"')
            sources = _padding_sources(g, x.shape[axis], maximum(low, 0), maximum(high, 0), mode)
            x = g.gather(x, sources, axis, checked=False)
    return x


def _padding_sources(g: Graph, size: Int, low: Int, high: Int, mode: str) -> Tensor:
    length, last = low + size + high, size - 1
    at = g.iota([length], dtype="i32" if known(length < 1 << 30) else "i64") - low
    if mode == "edge":
        return clipped(g, at, 0, last)
    if mode == "wrap":
        return at % maximum(size, 1)
    # One reflection needs no division.
    at = abs(at) if known(maximum(low, high) <= last) else at % maximum(2 * last, 1)
    return g.minimum(at, 2 * last - at)


@operator("DepthToSpace", ranged=True)
def depth_to_space(g: Graph, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    parts = (*block, channels) if mode == "DCR" else (channels, *block)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = g.transpose(g.reshape(x, (batch, *parts, height, width)), order)
    return g.reshape(moved, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth", ranged=True)
def space_to_depth(g: Graph, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = g.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = g.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return g.reshape(moved, (batch, channels * blocksize**2, rows, columns))
