"""Fourier transforms, as products with constant matrices. A last axis of size 2 holds complex numbers."""

import math

import numpy as np

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import pad_or_crop
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.movement import reserve_table
from stridewise.frontends.onnx.registry import Node, operator, rounded_once
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.support.sizes import Int

# A longer transform is split into shorter ones.
_LONGEST_PRODUCT = 512


def _roots(exponents: np.ndarray, length: int) -> np.ndarray:
    """exp(-2πi exponents / length), exact at the quarter turns."""
    roots = np.exp(-2j * np.pi * (exponents % length) / length)
    return np.where(4 * exponents % length == 0, np.round(roots), roots)


def _pairs(numbers: np.ndarray) -> np.ndarray:
    return np.stack([numbers.real, numbers.imag], -1)


def _times(g: Graph, x: Tensor, factors: np.ndarray) -> Tensor:
    product = x[..., :1] * g.constant(_pairs(factors), x.dtype)
    return product if x.shape[-1] == 1 else product + x[..., 1:] * g.constant(_pairs(1j * factors), x.dtype)


def _conjugate(g: Graph, x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 else x * g.constant([1, -1], x.dtype)


def _resized(g: Graph, x: Tensor, length: int) -> Tensor:
    return pad_or_crop(g, x, [(0, length - x.shape[-2]), (0, 0)])


def _swapped(g: Graph, x: Tensor, axis: int) -> Tensor:
    """Exchanges an axis with the one that is transformed."""
    order = list(range(x.ndim))
    order[axis], order[-2] = order[-2], order[axis]
    return g.transpose(x, order)


def _transform(g: Graph, x: Tensor, bins: int | None = None, window: Tensor | None = None) -> Tensor:
    """The first `bins` frequencies along the last axis but one, which `window` weights."""
    *outer, length, parts = x.shape
    bins = length if bins is None else bins
    reserve_table(g, length, 2 * parts * bins if length <= _LONGEST_PRODUCT else 4)
    if length <= _LONGEST_PRODUCT:
        roots = _roots(np.outer(np.arange(length), np.arange(bins)), length)
        matrix = g.constant(np.stack([_pairs(roots), _pairs(1j * roots)][:parts], 1), x.dtype)
        if window is not None:
            # Samples that are weighted and rounded first can cancel to exactly 0 + 0i in a flat frame, and
            # exporters spell the phase atan(imaginary / real). A fused multiply-add keeps the remainder.
            matrix = matrix * window[:, None, None, None]
        rows = g.reshape(x, (math.prod(outer), length * parts))
        return g.reshape(rows @ g.reshape(matrix, (length * parts, 2 * bins)), (*outer, bins, 2))
    if window is not None:
        x = x * window[:, None]
    short = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    return (_by_factors(g, x, short) if short > 1 else _by_convolution(g, x))[..., :bins, :]


def _by_factors(g: Graph, x: Tensor, short: int) -> Tensor:
    """Cooley and Tukey: fold the signal into a matrix, and transform its columns and then its rows."""
    *outer, length, parts = x.shape
    long = length // short
    columns = _transform(g, _swapped(g, g.reshape(x, (*outer, short, long, parts)), -3))
    turned = _times(g, columns, _roots(np.outer(np.arange(long), np.arange(short)), length))
    return g.reshape(_swapped(g, _transform(g, _swapped(g, turned, -3)), -3), (*outer, length, 2))


def _by_convolution(g: Graph, x: Tensor) -> Tensor:
    """Bluestein: a transform of prime length is a convolution with a chirp, done at a power of two."""
    length = x.shape[-2]
    padded = 1 << (2 * length - 2).bit_length()
    reserve_table(g, padded, 4)
    chirp = _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _times(g, _transform(g, _resized(g, _times(g, x, chirp), padded)), np.fft.fft(kernel) / padded)
    return _times(g, _conjugate(g, _transform(g, _conjugate(g, spectrum), length)), chirp)


def _require_signal(x: Tensor) -> None:
    require(x.ndim >= 2 and x.shape[-1] in (1, 2), f"shape {x.shape} does not end in 1 (real) or 2 (complex)")


@operator("DFT", ranged=True)
@rounded_once
def dft(
    g: Graph,
    x: Tensor,
    dft_length: Int | None = None,
    axis: int | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
    node: Node,
) -> Tensor:
    _require_signal(x)
    axis = arguments.axis((1 if node.opset < 20 else -2) if axis is None else axis, x.ndim)
    require(axis < x.ndim - 1, "the last axis holds the parts of complex numbers, and cannot be transformed")
    wanted = 2 if inverse else 1
    require(
        not onesided or x.shape[-1] == wanted, f"this one-sided transform needs a last axis of size {wanted}"
    )
    x = _swapped(g, x, axis)
    length = dft_length
    if length is None:
        length = 2 * x.shape[-2] - 2 if onesided and inverse else x.shape[-2]
    # Its tables and its factors depend on it.
    length = int(length)
    require(length > 0, f"a transform cannot have length {length}")
    half = length // 2 + 1
    if not inverse:
        return _swapped(g, _transform(g, _resized(g, x, length), half if onesided else length), axis)
    if onesided:
        # In the real part of the result, a frequency's mirror image adds as much as the frequency does.
        reserve_table(g, half)
        repeats = np.where(2 * np.arange(half) % length, 2, 1)
        x = _resized(g, x, half) * g.constant(repeats[:, None], x.dtype)
    y = _conjugate(g, _transform(g, _conjugate(g, _resized(g, x, length)))) / length
    return _swapped(g, y[..., :1] if onesided else y, axis)


@operator("STFT", ranged=True)
@rounded_once
def stft(
    g: Graph,
    signal: Tensor,
    frame_step: int,
    window: Tensor | None = None,
    frame_length: int | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    # PyTorch's first exporter leaves out the axis for a real signal.
    signal = signal[..., None] if signal.ndim == 2 else signal
    require(signal.ndim == 3, f"the signal must have rank 3, not shape {signal.shape}")
    _require_signal(signal)
    require(not onesided or signal.shape[2] == 1, "a complex signal has no one-sided transform")
    size = signal.shape[1]
    length = frame_length if frame_length is not None else size if window is None else math.prod(window.shape)
    length = int(length)
    misfit = f"frames of {length} every {frame_step} do not fit in {size}"
    assume(g, min(length, frame_step) > 0 and length <= size, misfit)
    require(window is None or window.shape == (length,), f"the window must have shape ({length},)")
    starts = g.iota(((size - length) // frame_step + 1, 1)) * frame_step
    frames = g.gather(signal, starts + g.iota((length,)), 1, checked=False)
    return _transform(g, frames, length // 2 + 1 if onesided else length, window)


@operator("MelWeightMatrix", ranged=True)
def mel_weight_matrix(
    g: Graph,
    num_mel_bins: int,
    dft_length: int,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are evenly spaced in log(700 + f), and rounded down to whole frequency bins."""
    rate, lower, upper = (
        g.cast(g.reshape(x, ()), "f64") for x in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    steps = g.iota((num_mel_bins + 2,), 0, "f64") / (num_mel_bins + 2)
    hertz = (700 + lower) * ((700 + upper) / (700 + lower)) ** steps - 700
    corners = g.floor((dft_length + 1) * hertz / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    frequency = g.iota((dft_length // 2 + 1, 1), 0, "f64")
    slope = g.where(
        frequency < peak, (frequency - left) / (peak - left), (right - frequency) / (right - peak)
    )
    weights = g.where(
        g.equal(frequency, peak), 1, g.where((frequency > left) & (frequency < right), slope, 0)
    )
    return g.cast(weights, dtype_for(output_datatype))
