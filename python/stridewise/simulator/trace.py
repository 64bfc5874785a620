"""Counts bank conflicts and uncoalesced accesses in the pointers that one workgroup's lanes used."""

import ctypes
import operator
from dataclasses import astuple, dataclass

import numpy as np

from stridewise.simulator.banks import WIDEST_ACCESS_BYTES, banks_of, distinct
from stridewise.simulator.host_module import Space

# TRACED_EXECUTIONS in native/simulator.h.
_TRACED_EXECUTIONS = 64
_SEGMENT_BYTES = 64


@dataclass(frozen=True)
class AccessCounts:
    """An access is one load or store by one wave."""

    lds_accesses: int = 0
    # The cycles that those took beyond one for each phase.
    bank_conflicts: int = 0
    global_accesses: int = 0
    # Those that touch more segments than their bytes could if they were consecutive.
    uncoalesced: int = 0

    def __add__(self, other: "AccessCounts") -> "AccessCounts":
        return AccessCounts(*map(operator.add, astuple(self), astuple(other)))


class Trace:
    """The arrays of Trace in native/simulator.h."""

    def __init__(self, accesses: int, lanes: int) -> None:
        self._accesses = np.zeros((accesses, 3), np.uint32)
        self._executions = np.zeros((accesses, lanes), np.uint32)
        self._pointers = np.zeros((accesses, _TRACED_EXECUTIONS, lanes), np.int64)
        arrays = (self._accesses, self._executions, self._pointers)
        self.addresses = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))

    def count(self, chip: str, wave_size: int) -> AccessCounts:
        banks, counts = banks_of(chip), AccessCounts()
        for number, (size, writes, space) in enumerate(self._accesses.tolist()):
            waves = _by_wave(self._pointers[number, : self._executions[number].max()], wave_size)
            # The back end splits what is wider than any instruction.
            for start in range(0, size if len(waves) else 0, WIDEST_ACCESS_BYTES):
                part, part_size = np.where(waves, waves + start, 0), min(size - start, WIDEST_ACCESS_BYTES)
                if space == Space.LDS:
                    counts += AccessCounts(len(waves), banks.conflicts(part, part_size, bool(writes)))
                else:
                    counts += AccessCounts(0, 0, len(waves), _uncoalesced(part, part_size))
        return counts


def _by_wave(pointers: np.ndarray, wave_size: int) -> np.ndarray:
    """A row for each execution by a wave."""
    waves = np.pad(pointers, ((0, 0), (0, -pointers.shape[1] % wave_size))).reshape(-1, wave_size)
    return waves[waves.any(1)]


def _uncoalesced(addresses: np.ndarray, size: int) -> int:
    nbytes = np.count_nonzero(distinct(addresses, 1, 1), 1) * size
    segments = np.count_nonzero(distinct(addresses, size, _SEGMENT_BYTES), 1)
    # Consecutive bytes that start within a segment touch one more.
    return int(np.count_nonzero(segments > -(-nbytes // _SEGMENT_BYTES) + 1))
