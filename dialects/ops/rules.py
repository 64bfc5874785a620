"""The parts of type rules that several kinds of op share."""

from collections.abc import Sequence

from stridewise.dialects import elementwise
from stridewise.dialects.layout import Axes, Shape
from stridewise.dialects.op import require, require_at_each_size
from stridewise.dialects.tensor_type import TensorType
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int


def window_positions(
    space: Shape, window: Shape, *, strides: Shape, dilations: Shape, low: Shape, high: Shape
) -> Shape:
    require_one_for_each_axis(len(space), strides=strides, dilations=dilations, low=low, high=high)
    require(
        all(int(n) > 0 for n in (*window, *strides, *dilations)), "window sizes and steps must be positive"
    )
    require_padding(low, high)
    slack = [
        before + size + after - (extent - 1) * dilation - 1
        for size, extent, dilation, before, after in zip(space, window, dilations, low, high)
    ]
    for room in slack:
        require_at_each_size(room >= 0, f"a window of shape {window} does not fit in {space}")
    return tuple(sizes.maximum(room // stride, 0) + 1 for room, stride in zip(slack, strides))


def require_one_for_each_axis(rank: int, **lists: Sequence[Int]) -> None:
    for name, values in lists.items():
        require(len(values) == rank, f'"{name}" has {len(values)} entries for {rank} axes')


def require_padding(low: Shape, high: Shape) -> None:
    for amount in (*low, *high):
        require_at_each_size(amount >= 0, "padding cannot be negative")


def require_axes(axes: Axes, rank: int) -> None:
    ascending = list(axes) == sorted(set(axes) & set(range(rank)))
    require(ascending, f"{list(axes)} are not ascending axes of a tensor of rank {rank}")


def require_same_shape(*operands: TensorType) -> None:
    shapes = [x.shape for x in operands]
    require(len(set(shapes)) == 1, f"operand shapes {shapes} differ; broadcasts must be explicit")


def require_dtype(name: str, accepts: str, *operands: TensorType) -> None:
    names = [dtypes.NAMES[x.dtype] for x in operands]
    require(len(set(names)) == 1, f"operand types {' and '.join(names)} differ; casts must be explicit")
    require(elementwise.admits(accepts, operands[0].dtype), f"{name} takes {accepts}, not {names[0]}")


def require_arithmetic(name: str, accepts: str, *operands: TensorType) -> None:
    dtype = operands[0].dtype
    require(not dtypes.is_narrow(dtype), f"{name} cannot compute in {dtypes.NAMES[dtype]}; cast it first")
    require_dtype(name, accepts, *operands)


def require_combiner(kind: str, x: TensorType) -> None:
    require(kind in elementwise.COMBINERS, f'"{kind}" is not one of {", ".join(elementwise.COMBINERS)}')
    require_arithmetic(kind, elementwise.KINDS[elementwise.COMBINERS[kind]].accepts, x)
