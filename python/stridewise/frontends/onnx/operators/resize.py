"""Resize, one axis at a time, as gathers."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.compositions import assume_shape
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx import float_sizes
from stridewise.frontends.onnx.operators import resize_axes
from stridewise.frontends.onnx.operators.resize_axes import COORDINATES, ROUNDINGS, Axis, Filter, Numbers
from stridewise.frontends.onnx.operators.views import distinct_axes
from stridewise.frontends.onnx.registry import Ints, Node, Sizes, operator
from stridewise.support import dtypes
from stridewise.support.sizes import Int, is_fixed, minimum, quotient


@operator("Resize", ranged=True)
def resize(
    g: Graph,
    x: Tensor,
    roi: Tensor | None = None,
    scales: np.ndarray | None = None,
    sizes: Sizes = (),
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Node,
) -> Tensor:
    transformation = coordinate_transformation_mode
    if node.opset < 11 and roi is not None:
        # There the second input holds the scales, and the modes are fixed.
        scales, transformation = node.constants.required_value(roi, "scales"), "asymmetric"
    require(transformation in COORDINATES, f'coordinate mode "{transformation}" is not supported')
    require(nearest_mode in ROUNDINGS, f'nearest mode "{nearest_mode}" is not supported')
    require(mode == "nearest" or x.dtype != dtypes.BOOL, f'booleans cannot be resized in mode "{mode}"')
    chosen = distinct_axes(axes or range(x.ndim), x.ndim)
    crops = transformation == "tf_crop_and_resize"
    region = np.repeat([0, 1], len(chosen))
    if crops and roi is not None and 0 not in roi.shape:
        region = node.constants.required_value(roi, "roi")
    old = [x.shape[axis] for axis in chosen]
    new, factors = _new_sizes(g, old, scales, sizes, keep_aspect_ratio_policy)
    plans = map(Axis, old, new, factors, *region.astype(np.float32).reshape(2, len(chosen)))

    rounds = mode != "nearest" and dtypes.is_integer(x.dtype)
    y = x if mode == "nearest" else widened(x)
    if rounds:
        y = g.cast(x, "f32" if x.dtype.itemsize < 4 else "f64")
    kernel = Filter(cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
    outside = []
    for axis, plan in zip(chosen, plans):
        if plan.scale == 1 and plan.is_whole:
            continue
        if mode == "nearest":
            at = resize_axes.source_positions(g, plan, transformation, 1)
            rounding = nearest_mode if node.opset >= 11 else "floor" if plan.scale > 1 else "ceil"
            y = resize_axes.nearest(g, y, axis, plan, at, rounding)
        else:
            at = resize_axes.source_positions(g, plan, transformation, 2 * kernel.reach(g, plan))
            y = resize_axes.interpolated(g, y, axis, plan, at, kernel)
        if crops:
            at = at if plan.is_fixed else at[0]
            outside.append(resize_axes.on_axis((at < 0) | (at > plan.size - 1), axis, x.ndim))
    for mask in outside:
        if isinstance(mask, Tensor) or mask.any():
            y = g.where(mask, g.constant(extrapolation_value, y.dtype), y)
    if rounds:
        y = g.minimum(g.maximum(g.rint(y), float(np.iinfo(x.dtype).min)), float(np.iinfo(x.dtype).max))
    return g.cast(y, x.dtype)


@operator("Upsample", ranged=True)
def upsample(
    g: Graph, x: Tensor, scales: np.ndarray, *, mode: Literal["nearest", "linear"] = "nearest", node: Node
) -> Tensor:
    modes: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return resize(g, x, None, np.asarray(scales), mode=mode, node=node, **modes)


def _new_sizes(
    g: Graph, old: list[Int], scales: np.ndarray | None, sizes: Sizes, policy: str
) -> tuple[Sequence[Int], Sequence[Numbers]]:
    factors = [] if scales is None else list(scales.astype(np.float32).ravel())
    is_one_given = sorted([len(factors), len(sizes)]) == [0, len(old)]
    require(is_one_given, f'it needs either "scales" or "sizes", with {len(old)} entries')
    if not sizes:
        is_valid = all(0 < factor < np.inf for factor in factors)
        require(is_valid, f"scales {list(map(float, factors))} must be positive and finite")
        return [_scaled(g, size, factor) for size, factor in zip(old, factors)], factors
    assume_shape(g, arguments.shape(sizes))
    for length, size in zip(old, sizes):
        assume(g, length >= minimum(size, 1), "an empty axis cannot grow")
    if policy == "stretch":
        return sizes, [_ratio(g, size, length) for length, size in zip(old, sizes)]
    factor = (min if policy == "not_larger" else max)(_ratio(g, int(a), int(b)) for a, b in zip(sizes, old))
    return [int(factor * np.float32(length) + 0.5) for length in old], [factor] * len(old)


def _scaled(g: Graph, size: Int, factor: np.float32) -> Int:
    if is_fixed(size):
        return int(factor * np.float32(size))
    if factor == 1:
        return size
    needs = functools.partial(assume, g, reason=f"scaling by {factor} is not exact at these sizes")
    return float_sizes.floor_of_product(size, float(factor), dtypes.F32, needs)


def _ratio(g: Graph, new: Int, old: Int) -> Numbers:
    if is_fixed((new, old)):
        return np.float32(new) / np.float32(old) if old else np.float32(1)
    if isinstance(whole := quotient(new, old), int):
        return np.float32(whole)
    return g.constant(new, "f32") / g.constant(old, "f32")
