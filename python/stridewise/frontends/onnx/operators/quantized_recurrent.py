"""ONNX Runtime's LSTM with 8-bit weights, which quantises its input and each step's state as it runs."""

from dataclasses import replace

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.quantization import (
    Quantization,
    dequantized,
    dynamic_quantize,
    fitted,
)
from stridewise.frontends.onnx.operators.recurrent import Recurrence, lstm
from stridewise.frontends.onnx.registry import Node, operator


@operator("com.microsoft.DynamicQuantizeLSTM", ranged=True)
def dynamic_quantize_lstm(
    g: Graph,
    given: Recurrence,
    initial_c: Tensor | None,
    p: Tensor | None,
    w: Quantization,
    r: Quantization,
    *,
    input_forget: bool = False,
    node: Node,
) -> list[Tensor]:
    def rounded(h: Tensor) -> Tensor:
        """Each direction has a range of its own."""
        lowest, highest = (g.reduce(kind, h, (1, 2), keepdims=True) for kind in ("min", "max"))
        return dequantized(g, *fitted(g, h, lowest, highest, node))

    x = dequantized(g, *dynamic_quantize(g, given.x, node=node))
    real = replace(given, x=x, w=_weight(g, given.w, w), r=_weight(g, given.r, r))
    return lstm(g, real, initial_c, p, input_forget=input_forget, node=node, rounded=rounded)


def _weight(g: Graph, codes: Tensor, grid: Quantization) -> Tensor:
    """It is stored transposed, with a scale for each direction or for each of a direction's columns."""
    require(codes.ndim == 3, f"a weight must have rank 3, not shape {codes.shape}")
    shape = codes.shape[0], 1, -1
    zero = None if grid.zero is None else g.reshape(grid.zero, shape)
    return g.transpose(dequantized(g, codes, g.reshape(grid.scale, shape), zero), (0, 2, 1))
