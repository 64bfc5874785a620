"""What ONNX Runtime's quantiser makes of its own fused transformer layers."""

from collections.abc import Iterator

from stridewise.dialects.building.tensor import Tensor
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.fused_attention import Heads, self_attention
from stridewise.frontends.onnx.operators.fused_norms import embed_layer_normalization
from stridewise.frontends.onnx.operators.quantization import dequantized, single
from stridewise.frontends.onnx.operators.quantized_products import matmul_integer_to_float
from stridewise.frontends.onnx.registry import operator


@operator("com.microsoft.QAttention", ranged=True)
def attention(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    heads: Heads,
) -> Iterator[Tensor]:
    """Only the projection is quantised."""
    projected = matmul_integer_to_float(g, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(g, projected, mask_index, past, None, heads)


@operator("com.microsoft.QEmbedLayerNormalization", ranged=True)
def embedding(
    g: Graph,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *scales_then_zeros: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    def real(codes: Tensor, position: int) -> Tensor:
        scale, zero = scales_then_zeros[position::5]
        if scale is None or zero is None:
            raise Error("each quantised input needs a scale and a zero point")
        return dequantized(g, codes, single(g, scale), single(g, zero))

    tables = real(words, 0), real(positions, 1), None if segments is None else real(segments, 2)
    norm = real(gamma, 3), real(beta, 4)
    return embed_layer_normalization(g, input_ids, segment_ids, *tables, *norm, mask, epsilon=epsilon)
