"""A pool over a box equals one along each axis in turn, which takes a sum of taps and not their product."""

import math

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, value_of, widened
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.rewrite import Pattern, apply_patterns
from stridewise.support.sizes import usual

# For each result. They take as long as storing it, loading it again and launching a kernel do.
_TAPS_THAT_REPAY_A_STEP = 32


def separate_pools(graph: func.FuncOp) -> None:
    """Has a pool with large overlapping windows combine along its last axis first, and then the others."""
    constants = compile_time_values(graph)

    def separate_pool(pool: ops.Pool) -> ir.Value | None:
        last = max((n for n, taps in enumerate(pool.window) if taps > 1), default=0)
        if pool.result in constants or not _pays(pool, last):
            return None
        g, dtype = BuilderAt(pool), dtype_of(pool.result)
        y = Tensor(g, pool.input)
        # Partial sums are not rounded.
        y = y if pool.kind in ("max", "min") else widened(y)
        sliding = list(zip(pool.window, pool.strides, zip(pool.low, pool.high), pool.dilations))
        for axes in (sliding[last:], sliding[:last] + [(1, 1, (0, 0), 1)] * (len(sliding) - last)):
            y = g.pool(pool.kind, y, *zip(*axes))
        return value_of(g.layout_like(g.cast(y, dtype), Tensor(g, pool.result)))

    apply_patterns(graph, [Pattern(ops.Pool, separate_pool)])


def _pays(pool: ops.Pool, last: int) -> bool:
    given, kept = (usual(shape_of(value)[-len(pool.window) :]) for value in (pool.input, pool.result))
    if not pool.window or 0 in kept:
        return False
    taps = list(map(min, pool.window, given))
    # Of the first step's results, for each of the second's.
    partial = math.prod(given[:last]) / math.prod(kept[:last])
    return math.prod(taps) > partial * (taps[last] + _TAPS_THAT_REPAY_A_STEP) + math.prod(taps[:last])
