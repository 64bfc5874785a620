"""A pool or a convolution as one problem: along each axis, results and taps map to the input linearly."""

from dataclasses import dataclass

from mlir import ir

from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Mask, within
from stridewise.dialects import ops
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.support import sizes
from stridewise.support.sizes import Int
from stridewise.support.strided import moves
from stridewise.targets.target import VECTOR_BYTES

_MOST_ELEMENTS_IN_A_VECTOR = 8


@dataclass(frozen=True)
class Axis:
    """A result's tap reads the input at result // sharing * stride + tap * dilation - low."""

    size: Int
    results: Int
    taps: Int = 1
    stride: Int = 1
    dilation: int = 1
    low: Int = 0
    is_padded: bool = False
    # The filters of a group read the same channels.
    sharing: Int = 1
    # A pool whose window is longer than the axis steps through the axis instead.
    is_walked: bool = False

    @property
    def steps(self) -> Int:
        return sizes.greatest(self.size) if self.is_walked else self.taps

    def offset(self, result: int, tap: int) -> int:
        """How far from a tile's first result and tap another one reads."""
        return (result and result // self.sharing * self.stride) + tap * self.dilation

    def seen(self, result: Index, step: Index) -> tuple[Index, Mask]:
        """The element that a result reads at a step, and whether that is one of its taps."""
        start = result // self.sharing * self.stride - self.low
        if not self.is_walked:
            return start + step * self.dilation, ()
        distance = step - start
        return step, within(distance, self.taps * self.dilation) + within(distance % self.dilation, 1)


@dataclass(frozen=True)
class Stored:
    """How an operand or the result lies in memory. This guides speed only."""

    # At the usual sizes, in bytes.
    strides: tuple[int, ...]
    itemsize: int
    # The innermost axis, and how many of its elements one aligned access takes.
    inner: int
    run: int

    @staticmethod
    def of(layout: Layout, itemsize: int) -> "Stored":
        inner = layout.order[-1]
        others = (step for a, step in enumerate(layout.strides) if a != inner and moves(layout.shape[a]))
        widest = min(VECTOR_BYTES // itemsize, _MOST_ELEMENTS_IN_A_VECTOR)
        run = sizes.gcd(widest, layout.shape[inner], *others) if layout.strides[inner] == 1 else 1
        return Stored(
            tuple(abs(step) * itemsize for step in sizes.usual(layout.strides)), itemsize, inner, run
        )


@dataclass(frozen=True)
class Problem:
    axes: tuple[Axis, ...]
    input: Stored
    # Its axes are the result's second, and then the taps of all but the first. A pool has none.
    weight: Stored | None
    result: Stored
    # The result's axes in memory, outermost first.
    order: tuple[int, ...]

    @property
    def is_dense(self) -> bool:
        """Whether it is a convolution of one group. Its channels can then be masked, as padding is."""
        return self.weight is not None and self.axes[1].stride == 0

    @property
    def across(self) -> int:
        """The axis along which neighbouring threads lie first: the channels, if either end has them last."""
        return min(self.input.inner, self.result.inner)


def describe(fused: FusedFunction) -> Problem:
    (op,) = fused.anchors
    shape, given = shape_of(op.result), shape_of(op.input)
    is_pool = isinstance(op, ops.Pool)
    window = op.window if is_pool else shape_of(op.operands[1])[2:]
    kept = len(shape) - len(window)
    axes = [Axis(size, size) for size in given[:kept]]
    for size, results, taps, stride, dilation, low, high in zip(
        given[kept:], shape[kept:], window, op.strides, op.dilations, op.low, op.high
    ):
        is_walked = is_pool and taps > sizes.greatest(size)
        axes.append(Axis(size, results, taps, stride, dilation, low, low + high != 0, is_walked=is_walked))
    if not is_pool:
        channels = shape_of(op.operands[1])[1]
        stride, sharing = (channels, shape[1] // op.groups) if op.groups > 1 else (0, 1)
        axes[1] = Axis(given[1], shape[1], channels, stride, sharing=sharing)
    order = fused.storage_order(shape)
    result = Stored.of(Layout.dense(shape, order), dtype_of(fused.outputs[0]).itemsize)
    weight = None if is_pool else Stored.of(*_source(op.operands[1]))
    return Problem(tuple(axes), Stored.of(*_source(op.input)), weight, result, order)


def _source(value: ir.Value) -> tuple[Layout, int]:
    """A layout and an element's size. For a value that is never stored, those of what it is made from."""
    op, own = value.owner, layout_of(value)
    operands = op.operands if isinstance(op, View | Pointwise | ops.Pad | ops.Concat) else ()
    whole = [x for x in operands if shape_of(x) and not layout_of(x).repeated_axes]
    if not whole:
        return own, dtype_of(value).itemsize
    layout, itemsize = _source(whole[0])
    if isinstance(op, View):
        return op.derive(layout) or own, itemsize
    return layout if isinstance(op, Pointwise) else Layout.dense(own.shape, layout.order), itemsize
