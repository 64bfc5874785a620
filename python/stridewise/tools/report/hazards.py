"""What makes a launch slow on any AMD chip, and can be seen without running it."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.support.sizes import usual
from stridewise.targets.target import Target
from stridewise.tools.report.assembly import access_bytes, by_kind, instructions, main_loop, read_resources
from stridewise.tools.roofline import flops_of, usual_bytes

# Roughly the most that a compute unit does in a cycle.
_BYTES_PER_CYCLE, _FLOPS_PER_CYCLE, _MATRIX_FLOPS_PER_CYCLE = 64, 256, 1024
# About what a launch costs, so that nothing shorter is worth a remark.
_LAUNCH_CYCLES = 4096
# A unit's share of the memory's bandwidth, when all of them are busy.
_SHARED_BYTES_PER_CYCLE = 8
_NARROW_BYTES = 4


class Hazard(NamedTuple):
    # "idle chip", "narrow loads", "narrow stores" or "spills".
    kind: str
    detail: str


def hazards(kernel: func.FuncOp, workgroups: int, assembly: str, target: Target) -> Iterator[Hazard]:
    """Of one launch of a fused function, at the usual sizes."""
    reads, written = usual_bytes(kernel)
    read = sum(reads)
    flops = usual(sum(map(flops_of, modules.body(kernel))))
    whole, loop = by_kind(instructions(assembly)), by_kind(main_loop(assembly))
    rate = _MATRIX_FLOPS_PER_CYCLE if "matrix" in whole else _FLOPS_PER_CYCLE
    cycles = max((read + written) / _BYTES_PER_CYCLE, flops / rate) / workgroups
    if 2 * workgroups <= target.compute_units and cycles > _LAUNCH_CYCLES:
        each = f"{(read + written) // workgroups:,} bytes and {flops // workgroups:,} FLOPs each"
        yield Hazard("idle chip", f"{workgroups} of {target.compute_units} compute units work, on {each}")
    for access, nbytes in (("load", read), ("store", written)):
        if nbytes > target.compute_units * _SHARED_BYTES_PER_CYCLE * _LAUNCH_CYCLES:
            width = _usual_width(_accesses(loop, access) or _accesses(whole, access))
            if width <= _NARROW_BYTES:
                yield Hazard(f"narrow {access}s", f"{nbytes:,} bytes, mostly {width} at a time")
    if spills := read_resources(assembly).scratch_bytes:
        yield Hazard("spills", f"{spills:,} bytes of scratch memory for each lane")


def _accesses(kinds: dict[str, dict[str, int]], access: str) -> dict[str, int]:
    return kinds.get(f"global {access}", {}) | kinds.get(f"{access} to LDS", {})


def _usual_width(counts: dict[str, int]) -> float:
    """The bytes for each lane of the loads or stores that move most bytes."""
    moved = collections.Counter[int]()
    for name, count in counts.items():
        moved[access_bytes(name)] += count * access_bytes(name)
    return max(moved, key=lambda width: (moved[width], width), default=math.inf)
