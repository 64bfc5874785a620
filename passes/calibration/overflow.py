"""Keeps in f32 what a 16-bit float could not hold on the samples."""

from collections.abc import Collection

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.op import View
from stridewise.passes.analysis.weight_sizes import largest_finite_size
from stridewise.passes.calibration.samples import Samples, arguments_of, observe
from stridewise.passes.narrow_precision import narrow_except
from stridewise.passes.outline import unshare_kernels
from stridewise.support import dtypes, parts
from stridewise.support.graphs import reachable

# Other inputs than the samples may give values that are so many times as large.
_HEADROOM = 4


def narrow_calibrated(
    graph: func.FuncOp, *, precision: str, keep_f32: Collection[str], calibration: Samples
) -> None:
    """As narrow-precision, but for the values that would overflow or underflow on the samples."""
    dtype, peaks = dtypes.BY_NAME.get(precision, dtypes.F32), peaks_of(graph, calibration)
    unfit = {value for value, peak in peaks.items() if not fits(peak, dtype)}
    narrow_except(
        graph, precision, keep_f32, unfit | _stored_terms(graph, [x for x in unfit if peaks[x] > 1])
    )


def _stored_terms(graph: func.FuncOp, sums: list[ir.Value]) -> set[ir.Value]:
    """The results of kernels that are added up to these.

    Once a residual stream is large, which layer makes it so depends on the input.
    """
    callees, across = modules.kernels(graph), dict[ir.Value, ir.Value]()
    for call in modules.calls(graph):
        kernel = callees[call.callee.value]
        across.update((*zip(call.results, modules.returned(kernel)), *zip(kernel.arguments, call.operands)))

    def terms(value: ir.Value) -> list[ir.Value]:
        op = value.owner
        passes_on = isinstance(op, View | ops.Contiguous) or (isinstance(op, ops.Binary) and op.kind == "add")
        return [across[value]] if value in across else list(op.operands) if passes_on else []

    return {value for value in reachable(sums, terms) if isinstance(value.owner, func.CallOp)}


def peaks_of(graph: func.FuncOp, samples: Samples) -> dict[ir.Value, float]:
    """The largest finite size that each f32 value reaches, in the graph and in its kernels."""
    unshare_kernels(graph)
    peaks: dict[ir.Value, float] = {}

    def record(value: ir.Value, array: np.ndarray) -> None:
        if array.dtype == dtypes.F32 and array.size:
            peaks[value] = max(
                peaks.get(value, 0), largest_finite_size(parts.without_repeats(array, array.ndim))
            )

    for number, arguments in enumerate(arguments_of(graph, samples)):
        observe(graph, arguments, number, record)
    return peaks


def fits(peak: float, dtype: np.dtype) -> bool:
    """A tensor that is all subnormal has lost its last bits."""
    info = dtypes.float_info(dtype)
    return peak == 0 or float(info.smallest_normal) <= peak <= float(info.max) / _HEADROOM
