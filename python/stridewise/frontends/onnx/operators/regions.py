"""Pooling over regions of interest, which are cut into bins whose sizes are known only at run time."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from stridewise.dialects import ops
from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import shaped
from stridewise.dialects.building.tensor import Tensor, build
from stridewise.dialects.op import require
from stridewise.frontends.compositions import clipped, positions
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.sampling import Taps, taps_at, weighted_taps
from stridewise.frontends.onnx.registry import Ints, Node, operator, rounded_once
from stridewise.support.sizes import Int

# Adaptive samples lie over half a pixel apart, so four reach a pixel. Two more allow for rounding.
_SAMPLES_NEAR_A_PIXEL = 6


class _Bins(NamedTuple):
    """Along one image axis, each (region, bin)'s pixels, `first` to `end`, and a weight for every pixel."""

    first: Tensor
    end: Tensor
    weights: Tensor | None = None


def _pool_bins(g: Graph, kind: str, x: Tensor, image: Tensor, rows: _Bins, columns: _Bins) -> Tensor:
    """Each bin is a segment of a list as long as the image. Fusion computes only the part that is read."""
    batch, channels, height, width = x.shape
    regions, down, across = *rows.first.shape, columns.first.shape[1]
    bins, pixels = regions * down * across, height * width
    # The axes are region, bin's row, bin's column, and place in the list.
    top, bottom = rows.first[:, :, None, None], rows.end[:, :, None, None]
    left, right = columns.first[:, None, :, None], columns.end[:, None, :, None]
    breadth = g.maximum(right - left, 0)
    ends = g.reshape(g.maximum(bottom - top, 0) * breadth, (bins, 1))
    corner = g.cast(image, "i64")[:, None, None, None] * pixels + top * width + left
    tables = [
        (axis.weights, first + g.reshape(g.iota((regions * count,), 0, "i32"), first.shape) * size)
        for axis, first, count, size in ((rows, top, down, height), (columns, left, across, width))
    ]
    table = g.reshape(g.transpose(x, (0, 2, 3, 1)), (batch * pixels, channels))

    place = g.iota((pixels,), 0, "i32")
    divisor = g.maximum(breadth, 1)
    row, column = g.truncate_divide(place, divisor), g.fmod(place, divisor)
    listed = g.gather(table, corner + (row * width + column), 0, checked=False)
    for (weights, start), step in zip(tables, (row, column)):
        if weights is not None:
            listed *= g.gather(weights, start + step, checked=False)[..., None]
    starts = g.broadcast(g.constant(0, "i32"), ends.shape)
    pooled = build(g, ops.SegmentReduce, g.reshape(listed, (bins, pixels, channels)), starts, ends, kind=kind)
    pooled = g.where(ends[..., None] > 0, pooled, 0)
    return g.transpose(g.reshape(pooled, (regions, down, across, channels)), (0, 3, 1, 2))


def _require_regions(x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]) -> None:
    require(x.ndim == 4, f"the input must have rank 4, not shape {x.shape}")
    require(
        rois.ndim == 2 and int(rois.shape[1]) == columns,
        f"each region must be {columns} numbers, but their shape is {rois.shape}",
    )
    require(len(bins) == 2 and min(bins) > 0, f"{list(bins)} is not a positive height and width")


def _check_regions(g: Graph, x: Tensor, rois: Tensor, image: Tensor) -> None:
    checks.ensure(g, ~(g.isnan(rois) | g.isinf(rois)), "a region has a number that is not finite")
    checks.indices(g, g.cast(image, "i64"), x.shape[0], from_end=False)


@operator("MaxRoiPool", ranged=True)
@rounded_once
def max_roi_pool(
    g: Graph, x: Tensor, rois: Tensor, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Tensor:
    _require_regions(x, rois, 5, pooled_shape)
    _check_regions(g, x, rois, rois[:, 0])
    scaled = rois[:, 1:, None] * spatial_scale
    corners = g.sign(scaled) * g.floor(abs(scaled) + 0.5)

    def bins(start: Tensor, last: Tensor, count: int, size: Int) -> _Bins:
        edges = g.iota((count + 1,), 0, x.dtype) * (g.maximum(last - start + 1, 1) / count)
        bounds = g.floor(edges[:, :-1]), g.ceil(edges[:, 1:])
        return _Bins(*(g.cast(clipped(g, start + bound, 0, size), "i32") for bound in bounds))

    axes = (bins(corners[:, 1 - n], corners[:, 3 - n], pooled_shape[n], x.shape[2 + n]) for n in range(2))
    return _pool_bins(g, "max", x, rois[:, 0], *axes)


@operator("RoiAlign", ranged=True)
@rounded_once
def roi_align(
    g: Graph,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    counts = (output_height, output_width)
    _require_regions(x, rois, 4, counts)
    misfit = f"{rois.shape[0]} regions need as many batch indices"
    batch_indices = shaped(g, batch_indices, rois.shape[:1], misfit)
    _check_regions(g, x, rois, batch_indices)
    shifts = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois[:, :, None] * spatial_scale - 0.5 * shifts
    axes = []
    for n, count in enumerate(counts):
        start, length = corners[:, 1 - n], corners[:, 3 - n] - corners[:, 1 - n]
        bin_size = (length if shifts else g.maximum(length, 1)) / count
        axes.append((start + g.iota((count,), 0, x.dtype) * bin_size, bin_size, x.shape[2 + n]))
    if sampling_ratio <= 0:
        require(mode == "avg", 'mode "max" needs a positive "sampling_ratio"')
        return _pool_bins(g, "sum", x, batch_indices, *(_adaptive_bins(g, *axis) for axis in axes))

    # The points' axes are sample's row, sample's column, region, bin's row and bin's column.
    rows, columns = (_fixed_taps(g, *axis, sampling_ratio) for axis in axes)
    rows = Taps(*(t[:, :, None, :, :, None] for t in rows))
    columns = Taps(*(t[:, None, :, :, None] for t in columns))
    taps = weighted_taps(g, x, batch_indices[:, None, None], [rows, columns])
    # As in ONNX Runtime, the maximum is that of the weighted taps, and not of the samples.
    pooled = g.max(taps, range(1, 5)) if mode == "max" else g.sum(taps, range(1, 5)) / sampling_ratio**2
    return g.transpose(pooled, (1, 0, 2, 3))


def _counts(at: Tensor, size: Int) -> Tensor:
    """A sample up to one pixel outside the image takes the value of the border, and one beyond is zero."""
    return (at >= -1) & (at <= size)


def _fixed_taps(g: Graph, start: Tensor, bin_size: Tensor, size: Int, samples: int) -> Taps:
    at = start + (g.iota((samples, 1, 1), 0, start.dtype) + 0.5) * bin_size / samples
    index, weight = taps_at(g, clipped(g, at, 0, size - 1))
    return Taps(index, g.where(_counts(at, size), weight, 0))


def _adaptive_bins(g: Graph, start: Tensor, bin_size: Tensor, size: Int) -> _Bins:
    """A pixel's weight in a bin is what it contributes to all of that bin's samples."""
    first, end = g.floor(clipped(g, start, 0, size - 1)), clipped(g, g.floor(start + bin_size) + 2, 0, size)
    # The axes are region, bin, pixel and sample.
    start, bin_size = start[..., None, None], bin_size[..., None, None]
    samples, pixel = g.ceil(bin_size), g.cast(positions(g, (size, 1), 0), start.dtype)
    nearest = g.maximum(g.floor((pixel - 1 - start) * samples / bin_size - 0.5), 0)
    number = nearest + g.iota((_SAMPLES_NEAR_A_PIXEL,), 0, start.dtype)
    at = start + (number + 0.5) * bin_size / samples
    share = g.maximum(1 - abs(clipped(g, at, 0, size - 1) - pixel), 0) / samples
    weights = g.sum(g.where((number < samples) & _counts(at, size), share, 0), -1)
    return _Bins(g.cast(first, "i32"), g.cast(g.maximum(end, 1), "i32"), weights)
