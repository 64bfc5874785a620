"""Copies that let a convolution's GEMM load its input in whole vectors of channels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlir import ir

from stridewise.dialects import ops
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.tensor_type import TensorType, dtype_of, layout_of, shape_of
from stridewise.passes.analysis.copy_cost import repays_a_copy
from stridewise.support import sizes

_CHANNELS_IN_A_VECTOR = 8
# Elements. A long window at a short stride would otherwise need a huge copy.
_MOST_COPIED_FOR_A_RESULT = 8


def give_vectors_of_channels(conv: ops.Conv, *, constant_weight: bool) -> None:
    may_pad = conv.groups == 1 and (constant_weight or repays_a_copy(conv, 1))
    if conv.groups == 1 and _takes_patches(conv):
        conv = _with_patches_as_channels(conv)
    elif may_pad and _has_short_rows(conv):
        conv = _with_rows_as_channels(conv)
    _widen_loads(conv, may_pad=may_pad)


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def _vector(x: ir.Value) -> int:
    return _CHANNELS_IN_A_VECTOR * (2 if dtype_of(x).itemsize == 1 else 1)


def _takes_patches(conv: ops.Conv) -> bool:
    """Whether its windows tile an image of few channels, as at the start of a vision transformer."""
    channels, window = shape_of(conv.input)[1], shape_of(conv.operands[1])[2:]
    plain = set(conv.low + conv.high) == {0} and sizes.is_fixed(channels) and set(conv.dilations) == {1}
    return conv.strides == window and plain and max(window) > 1 and channels % _CHANNELS_IN_A_VECTOR != 0


def _with_patches_as_channels(conv: ops.Conv) -> ops.Conv:
    """A window of one element, over a copy that has each patch in one run. Few zeros are then multiplied."""
    g, (x, weight) = BuilderAt(conv), conv.operands
    (batch, _, *places), (filters, channels, *window) = shape_of(conv.result), shape_of(weight)
    rank, depth, ones = len(window), channels * math.prod(window), (1,) * len(window)
    # No window reaches an edge that is narrower than a patch.
    covered = (batch, channels, *(count * side for count, side in zip(places, window)))
    if covered != shape_of(x):
        x = value_of(
            build(
                g,
                ops.Slice,
                Tensor(g, x),
                starts=(0,) * len(covered),
                steps=(1,) * len(covered),
                shape=covered,
            )
        )
    cells = g.reshape(x, (batch, channels, *(n for pair in zip(places, window) for n in pair)))
    patches = g.transpose(cells, (0, 1, *range(3, 2 * rank + 2, 2), *range(2, 2 * rank + 2, 2)))
    order = (0, *range(rank + 2, 2 * rank + 2), *range(1, rank + 2))
    copy = g.contiguous(patches, Layout.dense(patches.shape, order).strides)
    operands = g.reshape(copy, (batch, depth, *places)), g.reshape(weight, (filters, depth, *ones))
    return _replaced(conv, operands, strides=ones)


def _has_short_rows(conv: ops.Conv) -> bool:
    """Whether padding the channels would add far more zeros than padding a whole row of the window."""
    filters, channels, *_, taps = shape_of(conv.operands[1])
    if not sizes.is_fixed(channels) or not 0 < channels < (vector := _vector(conv.input)):
        return False
    row = taps * channels + -taps * channels % vector
    return 3 * row <= 2 * taps * vector and row <= _MOST_COPIED_FOR_A_RESULT * sizes.usual(filters)


def _with_rows_as_channels(conv: ops.Conv) -> ops.Conv:
    """A window of one column, over a copy that has each of the window's rows in one run."""
    g, (x, weight) = BuilderAt(conv), conv.operands
    (filters, channels, *window), (batch, _, *space) = shape_of(weight), shape_of(x)
    rank, depth, length = len(shape_of(x)), window[-1] * channels, space[-1] * channels
    missing, back = -depth % _vector(x), (0, -1, *range(1, rank - 1))

    kind = "i32" if sizes.known((space[-1] + conv.low[-1] + conv.high[-1]) * channels < 1 << 30) else "i64"
    tap, channel = np.divmod(np.arange(depth + missing), channels)
    starts = g.cast(g.iota((shape_of(conv.result)[-1], 1)), kind) * conv.strides[-1] - conv.low[-1]
    seen = starts * channels + g.constant(tap * conv.dilations[-1] * channels + channel, kind)
    # An unchecked index that is out of range gives zero.
    seen = g.where((seen >= 0) & g.constant(tap < window[-1]), seen, length)
    rows = g.reshape(g.transpose(x, channels_last(rank)), (batch, *space[:-1], length))
    copy = g.gather(rows, seen, -1, checked=False)

    taps = g.reshape(g.transpose(weight, channels_last(rank)), (filters, *window[:-1], 1, depth))
    taps = g.pad(taps, [(0, 0)] * (rank - 1) + [(0, missing)]) if missing else taps
    lasts = {"strides": 1, "dilations": 1, "low": 0, "high": 0}
    sliding = {name: (*getattr(conv, name)[:-1], last) for name, last in lasts.items()}
    return _replaced(conv, [g.transpose(each, back) for each in (copy, taps)], **sliding)


def _replaced(conv: ops.Conv, operands: Sequence[Tensor], **sliding: Any) -> ops.Conv:
    with ir.InsertionPoint(conv):
        result = conv.rebuild(list(map(value_of, operands)), **sliding)
    conv.result.replace_all_uses_with(result)
    return result.owner


def _widen_loads(conv: ops.Conv, *, may_pad: bool) -> None:
    """Gives a convolution whole vectors of channels: an image's three become eight, the rest being zero."""
    g, (x, weight) = BuilderAt(conv), conv.operands
    shape = shape_of(x)
    missing = -shape[1] % _vector(x) if may_pad else 0
    layout = Layout.dense((shape[0], shape[1] + missing, *shape[2:]), channels_last(len(shape)))
    if missing:
        widths = [(0, missing if axis == 1 else 0) for axis in range(len(shape))]
        conv.operands[0], conv.operands[1] = (value_of(g.pad(each, widths)) for each in (x, weight))
        conv.operands[0].set_type(TensorType(dtype_of(x), layout).to_mlir())
    elif layout_of(x).strides[1] != 1:
        conv.operands[0] = value_of(g.contiguous(x, layout.strides))
