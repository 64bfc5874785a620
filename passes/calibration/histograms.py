"""How large a tensor's elements are, channel by channel, and the range in which to quantise them."""

from dataclasses import dataclass

import numpy as np

from stridewise.support import dtypes

# A bin is an f32's exponent and the top of its mantissa, within these exponents.
_MANTISSA_BITS, _EXPONENTS = 3, range(127 - 26, 127 + 22)
_FIRST_BIN, _BINS = _EXPONENTS.start << _MANTISSA_BITS, len(_EXPONENTS) << _MANTISSA_BITS
_SHIFT = 23 - _MANTISSA_BITS
_MIDDLES = ((np.arange(_BINS, dtype=np.uint32) + _FIRST_BIN << _SHIFT) + (1 << _SHIFT - 1)).view(np.float32)
# A channel that is quiet in the samples may not be in use. Among so few rows, it is quiet by chance.
_QUIETEST_CHANNEL, _FEW_ROWS = 1 / 16, 4
_MANY_ROWS = 1024
# Ranges are tried so close together, down to so many octaves under the largest element.
_RANGES_IN_AN_OCTAVE, _OCTAVES = 8, 16
_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Code:
    """What a tensor is quantised to."""

    type_name: str
    least: float
    largest: float
    # Whether its steps are even, as an integer's are, or in proportion to the value.
    is_linear: bool

    @property
    def dtype(self) -> np.dtype:
        return dtypes.BY_NAME[self.type_name]

    def rounded(self, steps: np.ndarray) -> np.ndarray:
        steps = np.clip(steps, self.least, self.largest)
        return (np.rint(steps) if self.is_linear else steps).astype(self.dtype)


CODES = {"int8": Code("i8", -128, 127, is_linear=True), "fp8": Code("f8e4m3fn", -448, 448, is_linear=False)}
FNUZ = Code("f8e4m3fnuz", -240, 240, is_linear=False)
# Room for larger values than the samples have. It costs an integer half a bit, and a float nothing.
_HEADROOM_OF_AN_INTEGER, _HEADROOM_OF_A_FLOAT = 1.4, 2


class Histogram:
    """Each sample has the same weight, whatever its scale, so a wild one cannot decide the range."""

    def __init__(self, channels: int) -> None:
        self._weights = np.zeros((channels, _BINS))
        # A checksum of each distinct row, since a batch that is filled with copies says no more than one.
        self._rows = np.zeros(0, np.uint64)
        # Of each sample.
        self._means: list[np.ndarray] = []
        self._own_peaks: list[np.ndarray] = []
        self._is_finite, self.is_signed = True, False

    def add(self, array: np.ndarray) -> None:
        """Its channels are its last axis."""
        values = np.ascontiguousarray(array, np.float32).reshape(-1, len(self._weights))
        sizes = np.abs(values)
        energy = np.einsum("ij,ij", sizes, sizes, dtype=np.float64)
        self._is_finite &= bool(np.isfinite(energy))
        if not 0 < energy < np.inf:
            return
        self.is_signed |= bool(values.min() < 0)
        self._rows = np.union1d(self._rows, values.view(np.uint32).sum(1, np.uint64))[:_MANY_ROWS]
        self._own_peaks.append(sizes.max(0))
        self._means.append(values.mean(0, np.float64))
        starts = np.arange(len(self._weights)) * _BINS
        for part in np.array_split(sizes, -(-sizes.size // _ELEMENTS_AT_ONCE)):
            bins = np.clip((part.view(np.int32) >> _SHIFT) - _FIRST_BIN, 0, _BINS - 1) + starts
            self._weights += (
                np.bincount(bins.ravel(), minlength=self._weights.size).reshape(-1, _BINS) / energy
            )

    @property
    def has_a_range(self) -> bool:
        return (
            self._is_finite
            and bool(self._own_peaks)
            and _MIDDLES[_BINS // 4] < self._peaks.max() < _MIDDLES[-1]
        )

    @property
    def _peaks(self) -> np.ndarray:
        return np.max(self._own_peaks, 0)

    @property
    def means(self) -> np.ndarray:
        """A single row says nothing of them."""
        return np.median(self._means, 0) * (1 - 1 / len(self._rows))

    def steps(self, code: Code, count: float) -> np.ndarray:
        """What one step stands for in each channel, if so many lie above zero.

        A few channels may be far larger than the rest. Steps that follow the root of each
        channel's peak share that trouble evenly with the weights, which are scaled the other way.
        """
        usual = np.median(self._own_peaks, 0)
        quietest = min(max(_FEW_ROWS / len(self._rows), _QUIETEST_CHANNEL), 1)
        shares = np.sqrt(np.maximum(usual / (usual.max() or 1), quietest))
        limit = (
            self._least_error(shares, count) * (_HEADROOM_OF_AN_INTEGER + 1 / len(self._rows))
            if code.is_linear
            else (self._peaks / shares).max() * _HEADROOM_OF_A_FLOAT
        )
        return (shares * limit / count).astype(np.float32)

    def _least_error(self, shares: np.ndarray, count: float) -> float:
        """The range with the least squared error, from rounding inside it and clipping outside."""
        channels, bins = np.nonzero(self._weights[:, 1:])
        sizes, weights = _MIDDLES[bins + 1].astype(np.float64), self._weights[channels, bins + 1]
        sizes = np.minimum(sizes, self._peaks[channels])

        def error(limit: float) -> float:
            ends = limit * shares[channels]
            rounding = np.minimum(sizes**2, (ends / count) ** 2 / 12)
            return float(weights @ (rounding + np.maximum(sizes - ends, 0) ** 2))

        octaves = np.arange(_OCTAVES * _RANGES_IN_AN_OCTAVE) / _RANGES_IN_AN_OCTAVE
        return float(min((self._peaks / shares).max() / 2**octaves, key=error))
