"""Where a window lies, from the attributes that these operators share."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.movement import reserve_table
from stridewise.frontends.onnx.registry import Ints, Sizes
from stridewise.frontends.pooling import WindowAxis
from stridewise.support.sizes import Int, maximum

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Axis(WindowAxis):
    @property
    def slack(self) -> Int:
        """How far the window can slide."""
        return self.low + self.size + self.high - self.extent

    def positions(self) -> Int:
        return self.slack // self.stride + 1

    def seen(self, g: Graph) -> np.ndarray:
        """Where each tap falls in the input, at each position of the window."""
        count = self.positions()
        require(count > 0, f"a window of {self.extent} does not fit an axis of {self.size}")
        reserve_table(g, count * self.taps)
        return np.arange(self.taps)[:, None] * self.dilation + np.arange(count) * self.stride - self.low

    def padded_by(self, total: Int, auto_pad: AutoPad) -> "Axis":
        low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, low=low, high=total - low)


@dataclass(frozen=True, kw_only=True)
class Sliding:
    dilations: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def over(self, shape: Sizes, window: Ints) -> list[Axis]:
        rank = len(shape) - 2
        strides, dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        pads = self.pads or (0, 0) * rank
        fits = rank > 0 and len(window) == len(strides) == len(dilations) == len(pads) / 2 == rank
        require(
            fits, f"the window {window}, strides, dilations and pads do not all fit an input of shape {shape}"
        )
        require(
            min(*window, *strides, *dilations) > 0, "window sizes, strides and dilations must be positive"
        )
        return list(map(Axis, shape[2:], window, strides, dilations, pads, pads[rank:]))


def auto_padded(axes: list[Axis], auto_pad: AutoPad) -> list[Axis]:
    if auto_pad == "VALID":
        return [axis.padded_by(0, auto_pad) for axis in axes]
    if auto_pad.startswith("SAME"):
        return [
            a.padded_by(maximum((a.size - 1) // a.stride * a.stride + a.extent - a.size, 0), auto_pad)
            for a in axes
        ]
    return axes
