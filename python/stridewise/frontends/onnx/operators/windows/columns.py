"""Col2Im."""

import math

import numpy as np

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph, budgets_of
from stridewise.frontends.onnx.operators.windows.axes import Axis, Sliding
from stridewise.frontends.onnx.registry import Ints, operator, rounded_once


@operator("Col2Im", ranged=True)
@rounded_once
def columns_to_image(
    g: Graph, x: Tensor, image_shape: Ints, block_shape: Ints, *, sliding: Sliding
) -> Tensor:
    """One axis at a time, each pixel adds up the taps that fall on it."""
    axes = sliding.over(g.broadcast(0, (1, 1, *image_shape)).shape, block_shape)
    rank, counts, taps = len(axes), [axis.positions() for axis in axes], math.prod(block_shape)
    fits = x.ndim == 3 and not x.shape[1] % taps and int(x.shape[2]) == math.prod(counts)
    require(fits, f"shape {x.shape} is not {counts} blocks of shape {list(block_shape)}")
    outer = (x.shape[0], x.shape[1] // taps)
    paired = [2 + n + half for n in range(rank) for half in (0, rank)]
    y = g.transpose(g.reshape(x, (*outer, *block_shape, *counts)), (0, 1, *paired))
    y = g.reshape(y, (*outer, *(axis.taps * count for axis, count in zip(axes, counts))))
    for n, axis in enumerate(axes):
        on_pixels = g.gather(y, _taps_on_pixels(g, axis), 2 + n, checked=False)
        y = g.reduce("max" if x.dtype == bool else "sum", on_pixels, 2 + n)
    return y


def _taps_on_pixels(g: Graph, axis: Axis) -> np.ndarray:
    """A column for each pixel, of indices into `axis.seen()`, flattened. Those out of range fill it up."""
    seen = axis.seen(g).ravel()
    budgets_of(g).tables.spend(axis.size)
    order = np.argsort(seen, kind="stable")
    bounds = np.searchsorted(seen[order], np.arange(axis.size + 1))
    most = int(np.diff(bounds).max(initial=0))
    budgets_of(g).tables.spend(axis.size * most)
    at = bounds[:-1] + np.arange(most)[:, None]
    return np.where(at < bounds[1:], order.take(at, mode="clip"), seen.size).astype(np.int32)
