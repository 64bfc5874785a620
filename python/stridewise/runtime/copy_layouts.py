"""The layouts that a conversion kernel is compiled for, so that one serves a ranged program at all sizes."""

from typing import NamedTuple

from stridewise.runtime.plan import POINTER_ALIGNMENT, TensorSpec
from stridewise.support import sizes
from stridewise.support.sizes import Dim, Int

_LONGEST_STEP = 1 << 40


class Copy(NamedTuple):
    source: TensorSpec
    # Elements from an aligned address to the source's lowest.
    lead: Int
    destination: TensorSpec


def generalized(copy: Copy, shape: tuple[Int, ...]) -> tuple[Copy, dict[str, int]]:
    """A copy of ranged tensors, and the sizes at which it is this one. `shape` is the ranged program's.

    It keeps the order of the axes, their directions, and which of them are broadcast or have gaps.
    """
    values: dict[str, int] = {}

    def dim(name: str, value: int, least: int, greatest: int, usual: int) -> Dim:
        values[name] = value
        return Dim(name, least, greatest, usual=min(max(usual, least), greatest))

    axes = [
        length if sizes.is_fixed(size) else dim(f"size{axis}", length, 1, _greatest(size), sizes.usual(size))
        for axis, (size, length) in enumerate(zip(shape, copy.source.shape))
    ]

    def like(spec: TensorSpec, *, is_written: bool) -> TensorSpec:
        strides: list[Int] = [0] * len(axes)
        # Of the axes so far, here and at all sizes.
        span, ranged_span = 1, 1
        order = sorted(range(len(axes)), key=lambda a: (abs(spec.strides[a]), spec.shape[a] > 1, -a))
        for axis in order:
            length, stride = spec.shape[axis], spec.strides[axis]
            if axes[axis] == 1 or (stride == 0 and not is_written):
                continue
            if abs(stride) == span or (length == 1 and abs(stride) < span):
                step = ranged_span
            elif is_written:
                # The gap shows the compiler that no two elements share an address.
                step = ranged_span + dim(f"gap{axis}", abs(stride) - span, 0, _LONGEST_STEP, 1)
            else:
                step = dim(f"stride{axis}", abs(stride), 1, _LONGEST_STEP, sizes.usual(ranged_span) + 1)
            strides[axis] = -step if stride < 0 else step
            span += (length - 1) * abs(stride)
            ranged_span += (axes[axis] - 1) * step
        return TensorSpec(spec.dtype, tuple(axes), tuple(strides))

    lead = copy.lead and dim("lead", copy.lead, 1, POINTER_ALIGNMENT, 1)
    return Copy(like(copy.source, is_written=False), lead, like(copy.destination, is_written=True)), values


def _greatest(size: Int) -> int:
    return min(max(sizes.greatest(size), 2), _LONGEST_STEP)
