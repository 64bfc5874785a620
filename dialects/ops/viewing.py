"""Views, which give the same memory another layout."""

import math
from collections.abc import Sequence

from stridewise.dialects import op
from stridewise.dialects.layout import Axes, Shape
from stridewise.dialects.op import View, require, require_at_each_size
from stridewise.dialects.ops.rules import require_one_for_each_axis
from stridewise.dialects.tensor_type import TensorType


class Transpose(View, name="transpose"):
    permutation = op.integers()

    @staticmethod
    def infer(x: TensorType, *, permutation: Axes) -> TensorType:
        is_permutation = sorted(permutation) == list(range(x.layout.rank))
        require(is_permutation, f"{list(permutation)} is not a permutation of {x.layout.rank} axes")
        return TensorType(x.dtype, x.layout.transpose(permutation))


class Broadcast(View, name="broadcast"):
    shape = op.result_shape()

    @staticmethod
    def infer(x: TensorType, *, shape: Shape) -> TensorType:
        fits = all(have in (1, want) for have, want in zip(reversed(x.shape), reversed(shape)))
        require(fits and len(shape) >= len(x.shape), f"cannot broadcast shape {x.shape} to {shape}")
        return TensorType(x.dtype, x.layout.broadcast(shape))


class Slice(View, name="slice"):
    """Element i of an axis is element `start + i * step` of the operand."""

    starts = op.sizes()
    steps = op.integers()
    shape = op.result_shape()

    @staticmethod
    def infer(x: TensorType, *, starts: Shape, steps: Sequence[int], shape: Shape) -> TensorType:
        require_one_for_each_axis(len(x.shape), starts=starts, steps=steps, sizes=shape)
        for axis, (start, step, count, size) in enumerate(zip(starts, steps, shape, x.shape)):
            misfit = f"{count} steps of {step} from {start} do not fit in axis {axis}"
            require(step, misfit)
            # One element stands for a broadcast axis, even at sizes that leave the axis empty.
            if count != 0 and not ((start, count, x.layout.strides[axis]) == (0, 1, 0) and size != 0):
                first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
                for condition in (count >= 0, first >= 0, last < size):
                    require_at_each_size(condition, misfit)
        return TensorType(x.dtype, x.layout.slice(shape, steps))


class Reshape(View, name="reshape"):
    shape = op.result_shape()

    @staticmethod
    def infer(x: TensorType, *, shape: Shape) -> TensorType:
        require(math.prod(shape) == x.layout.size, f"cannot reshape {x.shape} to {shape}")
        layout = x.layout.reshape(shape)
        require(layout, f"reshaping {x.shape} with strides {x.layout.strides} to {shape} needs a copy first")
        assert layout
        return TensorType(x.dtype, layout)
