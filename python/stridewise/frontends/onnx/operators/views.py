"""The operators whose results are views of their input."""

import itertools
import math
from collections.abc import Sequence

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume, assume_equal, fitted
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import assume_shape, expanded
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.registry import Ints, Node, Sizes, operator
from stridewise.frontends.onnx.values import Value
from stridewise.support.sizes import Int, Size, equal, maximum, minimum, quotient


def along(axis: int, part: slice | Int) -> tuple[slice | Int, ...]:
    """The index that takes a part of one axis."""
    return (*[slice(None)] * axis, part)


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    positions = [arguments.axis(axis, rank) for axis in axes]
    require(len(set(positions)) == len(positions), f"axes {list(axes)} name an axis twice")
    return positions


@operator("Identity", gives_views=True, ranged=True)
def identity(g: Graph, x: Value) -> Value:
    return x


@operator("Transpose", gives_views=True, ranged=True)
def transpose(g: Graph, x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return g.transpose(x, perm)


@operator("Expand", gives_views=True, ranged=True)
def expand(g: Graph, x: Tensor, shape: Sizes) -> Tensor:
    assume_shape(g, shape)
    return expanded(g, x, [shape])


@operator("Reshape", gives_views=True, ranged=True)
def reshape(g: Graph, x: Tensor, shape: Sizes, *, allowzero: bool = False) -> Tensor:
    misfit = f"cannot reshape {x.shape} to {shape}"
    for size, old in zip(shape, itertools.chain(x.shape, itertools.repeat(1))):
        if isinstance(size, Size):
            # It must never turn out to be -1, nor a 0 that stands for an axis which is not empty.
            is_literal = allowzero or quotient(old, size) is not None
            assume(g, size >= (0 if is_literal else minimum(old, 1)), misfit)
    if not allowzero:
        require(0 not in shape[x.ndim :], f"shape {shape} copies an axis that shape {x.shape} does not have")
        shape = tuple(x.shape[axis] if size == 0 else size for axis, size in enumerate(shape))
    if 0 in shape and 0 in x.shape and -1 in shape:
        # Any size would fit. As in ONNX Runtime, it is the one that would if no axis were empty.
        before, after = (tuple(1 if size == 0 else size for size in sizes) for sizes in (x.shape, shape))
        shape = tuple(
            0 if size == 0 else fill for size, fill in zip(shape, arguments.reshaped(before, after))
        )
    elif (
        -1 in shape
        and quotient(math.prod(x.shape), rest := -math.prod(shape)) is None
        and shape.count(-1) == 1
    ):
        assume(g, rest > 0, misfit)
    return g.reshape(x, shape)


@operator("Flatten", gives_views=True, ranged=True)
def flatten(g: Graph, x: Tensor, *, axis: int = 1) -> Tensor:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for a tensor of rank {x.ndim}")
    return g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", gives_views=True, ranged=True)
def squeeze(g: Graph, x: Tensor, axes: Ints = ()) -> Tensor:
    dropped = arguments.axes(axes, x.ndim) or [axis for axis, size in enumerate(x.shape) if equal(size, 1)]
    for axis in dropped:
        assume(g, equal(x.shape[axis], 1), f"axes {list(axes)} of shape {x.shape} are not all of size 1")
    x = fitted(g, x, [1 if axis in dropped else None for axis in range(x.ndim)])
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", gives_views=True, ranged=True)
def unsqueeze(g: Graph, x: Tensor, axes: Ints) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(distinct_axes(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


@operator("Slice", gives_views=True, ranged=True)
def slice_(
    g: Graph, x: Tensor, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    positions = distinct_axes(range(len(starts)) if axes is None else axes, x.ndim)
    steps = (1,) * len(starts) if steps is None else steps
    same_length = len(starts) == len(ends) == len(positions) == len(steps)
    require(same_length, '"starts", "ends", "axes" and "steps" must have the same length')
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(positions, starts, ends, steps):
        require(step, "a step is zero")
        # Going backwards from before the start, ONNX takes the first element where Python takes none.
        key[axis] = slice(start if step > 0 else maximum(start, -maximum(x.shape[axis], 1)), end, step)
    return x[tuple(key)]


@operator("Split", gives_views=True, ranged=True)
def split_(
    g: Graph, x: Tensor, split: Sizes = (), *, axis: int = 0, num_outputs: int | None = None, node: Node
) -> list[Tensor]:
    axis, count = arguments.axis(axis, x.ndim), node.output_count
    size = x.shape[axis]
    require(num_outputs in (None, count), f'"num_outputs" is {num_outputs}, but it has {count} outputs')
    if not split:
        part = -(-size // count)
        ends = [0, *(minimum(n * part, size) for n in range(1, count)), size]
        split = tuple(end - start for start, end in itertools.pairwise(ends))
    else:
        misfit = f"cannot split an axis of {size} into {count} parts of sizes {list(split)}"
        assume_equal(g, (len(split), sum(split)), (count, size), misfit)
        for part in split:
            assume(g, part >= 0, misfit)
    bounds = itertools.pairwise(itertools.accumulate(split, initial=0))
    return [x[along(axis, slice(start, end))] for start, end in bounds]
