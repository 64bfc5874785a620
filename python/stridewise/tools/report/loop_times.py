"""How long a main loop keeps the matrix cores, LDS and the vector units busy, by the chip's peak rates.

These are estimates from the assembly. They leave out every wait and bank conflict.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from stridewise.targets.target import SIMDS_PER_UNIT, Target
from stridewise.tools.report.assembly import access_bytes, by_kind

_QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|mul_(lo|hi)_[iu]32|mad_(co_)?[iu]64)")
_MATRIX = re.compile(r"(\d+)x(\d+)x(\d+)_?(b?f16|x?f32|iu?8|fp8|f8f6f4)")
_OPERANDS = {"xf32": "tf32", "iu8": "i8", "fp8": "f8e4m3fn", "f8f6f4": "f8e4m3fn"}


class LoopTimes(NamedTuple):
    """Clocks for one iteration by one wave on each SIMD of a compute unit."""

    matrix: float
    lds: float
    vector: float

    @property
    def lds_ratio(self) -> float:
        """Above 1, the matrix cores wait for LDS."""
        return self.lds / self.matrix

    @property
    def vector_ratio(self) -> float:
        return self.vector / self.matrix


def loop_times(loop: Mapping[str, int], target: Target) -> LoopTimes | None:
    """Of what `main_loop` counted, if it has matrix instructions."""
    kinds, rates = by_kind(loop), target.rates
    if "matrix" not in kinds:
        return None
    assert rates

    def nbytes(*wanted: str) -> int:
        return sum(access_bytes(name) * n for kind in wanted for name, n in kinds.get(kind, {}).items())

    def clocks(name: str) -> float:
        (*sides, operand), *_ = _MATRIX.findall(name)
        m, n, k = map(int, sides)
        return 2 * m * n * k / rates.flops[_OPERANDS.get(operand, operand)]

    matrix = sum(clocks(name) * count for name, count in kinds["matrix"].items())
    lds = nbytes("LDS read", "shuffle") / rates.shared_reads
    lds += nbytes("LDS write", "load to LDS") / rates.shared_writes
    issues = sum(n * (4 if _QUARTER_RATE.match(name) else 1) for name, n in kinds.get("vector", {}).items())
    lanes = SIMDS_PER_UNIT * target.wave_size
    return LoopTimes(SIMDS_PER_UNIT * matrix, lanes * lds, lanes * issues / rates.lanes)
