"""Convolution, and its transpose."""

from dataclasses import dataclass, replace

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import per_channel
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.windows.axes import AutoPad, Axis, Sliding, auto_padded
from stridewise.frontends.onnx.registry import Ints, operator
from stridewise.frontends.transposed_convolution import transposed_convolution
from stridewise.support.sizes import maximum, minimum


@dataclass(frozen=True, kw_only=True)
class ConvWindow(Sliding):
    auto_pad: AutoPad = "NOTSET"
    group: int = 1
    kernel_shape: Ints = ()

    def axes(self, x: Tensor, weight: Tensor) -> list[Axis]:
        """Before any automatic padding."""
        taps = tuple(map(int, weight.shape[2:]))
        require(
            self.kernel_shape in ((), taps), f'"kernel_shape" does not fit a weight of shape {weight.shape}'
        )
        return (replace(self, pads=()) if self.auto_pad == "VALID" else self).over(x.shape, taps)


@operator("Conv", ranged=True)
def conv(g: Graph, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, window: ConvWindow) -> Tensor:
    axes = auto_padded(window.axes(x, weight), window.auto_pad)
    strides, padding, dilations = zip(*((a.stride, (a.low, a.high), a.dilation) for a in axes))
    y = g.conv(x, weight, strides, padding, dilations, window.group)
    return y if bias is None else y + per_channel(g, bias, y)


@operator("ConvTranspose", ranged=True)
def conv_transpose(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    window: ConvWindow,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    axes, auto_pad = window.axes(x, weight), window.auto_pad
    # From here on, an axis's padding is what is cut from the full result.
    for n, (axis, extra) in enumerate(zip(axes, output_padding or [0] * len(axes), strict=True)):
        full = (axis.size - 1) * axis.stride + axis.extent + extra
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[n - len(axes)] if output_shape else minimum(axis.size * axis.stride, full)
            axis = axis.padded_by(maximum(full - wanted, 0), auto_pad)
            extra += maximum(wanted - full, 0)
        axes[n] = replace(axis, high=axis.high - extra)
    return transposed_convolution(g, x, weight, bias, axes, window.group)


def channels_first(g: Graph, x: Tensor) -> Tensor:
    return g.transpose(x, (0, -1, *range(1, x.ndim - 1)))


def channels_back(g: Graph, x: Tensor) -> Tensor:
    return g.transpose(x, (0, *range(2, x.ndim), 1))
