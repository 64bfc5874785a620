"""ONNX Runtime's operators on weights of a few bits, which are scaled in blocks."""

import functools
import math
from typing import Literal

import numpy as np

from stridewise.dialects import ops
from stridewise.dialects.building import arguments
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.quantization import dequantized, with_granularity
from stridewise.frontends.onnx.registry import operator
from stridewise.support import dtypes, packing

# What the 16 codes of bitsandbytes stand for: its own FP4, and the quantiles of NF4.
_FP4_SIZES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_CODEBOOKS = ([*_FP4_SIZES, *-_FP4_SIZES], _NF4)


@operator("com.microsoft.MatMulNBits", ranged=True)
def matmul_n_bits(
    g: Graph,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: np.ndarray | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` permits a lower accuracy, which `precision` is for."""
    blocks = -(-K // block_size)
    codes = g.reshape(_unpacked(g, b, bits), (N, blocks * block_size))
    if g_idx is not None:
        # With K sorted by block, the blocks are contiguous again.
        order = np.argsort(g_idx[:K], kind="stable")
        is_even = np.array_equal(g_idx[order], np.arange(K) // block_size)
        require(is_even, f'"g_idx" must give each block {block_size} rows')
        a, codes = g.gather(a, order, -1), g.gather(codes, np.pad(order, (0, -K % block_size)), 1)
    if zeros is None:
        zeros = g.broadcast(float(1 << bits - 1), (N, blocks))
    elif zeros.dtype == dtypes.U8:
        zeros = g.reshape(_unpacked(g, zeros, bits), (N, -1))[:, :blocks]
    weight = _in_blocks(
        g, codes, g.reshape(scales, (N, blocks)), g.reshape(zeros, (N, blocks)), 1, block_size
    )
    y = a @ g.transpose(g.cast(weight, a.dtype)[:, :K])
    return y if bias is None else y + bias


@operator("com.microsoft.MatMulBnb4", ranged=True)
def matmul_bnb4(
    g: Graph,
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: bool = False,
    transB: bool = True,
) -> Tensor:
    # Here a byte's first element is in its high bits.
    codes = g.reshape(g.reshape(_unpacked(g, b, 4), (-1, 2))[:, ::-1], (-1,))[: N * K]
    codebook = g.constant(_CODEBOOKS[quant_type], dtypes.F32)

    def looked_up(codes: Tensor, scale: Tensor, _: Tensor | None) -> Tensor:
        return g.cast(g.gather(codebook, g.cast(codes, dtypes.I32), 0, checked=False) * scale, a.dtype)

    weight = g.reshape(with_granularity(g, looked_up, codes, absmax, None, 0, block_size), (N, K))
    return a @ (g.transpose(weight) if transB else weight)


@operator("com.microsoft.GatherBlockQuantized", ranged=True)
def gather_block_quantized(
    g: Graph,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the rows that are gathered are ever decoded. An index out of range is defined as zero."""
    axis = arguments.axis(quantize_axis, data.ndim)
    if data.dtype == dtypes.U8:
        data = _unpacked(g, data, bits)
        if zeros is None:
            zeros = g.broadcast(float(1 << bits - 1), scales.shape)
        else:
            zeros = _unpacked(g, zeros, bits)[..., : scales.shape[-1]]
    blocks = (*data.shape[:axis], scales.shape[axis], *data.shape[axis + 1 :])
    table = _in_blocks(g, data, g.broadcast(scales, blocks), zeros, axis, block_size or data.shape[axis])
    return g.cast(g.gather(table, indices, gather_axis, checked=False), scales.dtype)


def _in_blocks(g: Graph, codes: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, size: int) -> Tensor:
    return with_granularity(g, functools.partial(dequantized, g), codes, scales, zeros, axis, size)


def _unpacked(g: Graph, packed: Tensor, bits: int) -> Tensor:
    """Bytes as the unsigned integers within them, lowest bits first, along the last axis."""
    require(packed.dtype == dtypes.U8, f"packed data must be u8, not {dtypes.NAMES[packed.dtype]}")
    dtype, shape = dtypes.BY_NAME[f"u{bits}"], (*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    if isinstance(weight := value_of(packed).owner, ops.Weight):
        return build(g, ops.Weight, **weight.parameters | {"shape": shape, "dtype": dtype})
    if (known := packed.constant) is not None:
        return g.constant(packing.unpack(known.reshape(-1), math.prod(shape), dtype).reshape(shape))
    shifted = g.right_shift(packed[..., None], np.arange(0, 8, bits, dtype=np.uint8))
    return g.reshape(g.cast(shifted, dtype), shape)
