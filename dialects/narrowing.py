"""The values that a kernel rounds to f16 because of `precision`. One that overflows fails the run."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.locations import describe
from stridewise.dialects.op import Op
from stridewise.dialects.tensor_type import dtype_of
from stridewise.errors import OVERFLOWS
from stridewise.support import dtypes
from stridewise.support.graphs import reachable

_ADVICE = "Compile with `calibration`, in bf16, or with the `keep_f32` that `stridewise verify` finds"


def watched_values(kernel: func.FuncOp) -> dict[ir.Value, str]:
    """Each with its message. Their words of the status follow those of the kernel's checks."""
    constants = {kernel.arguments[position] for position in modules.constant_arguments(kernel)}
    found = {}
    for op in modules.body(kernel):
        if isinstance(op, ops.Cast) and op.checked:
            found[op.input] = _message(op, "its result")
        elif isinstance(op, ops.Contraction) and op.precision == "f16":
            for factor in list(op.operands)[: op.FACTORS]:
                if _may_overflow(factor) and not _is_made_of(factor, constants):
                    found.setdefault(factor, _message(op, "an input"))
    return found


def status_entries(kernel: func.FuncOp) -> int:
    return len(modules.checks(kernel)) + len(watched_values(kernel))


def _message(op: Op, what: str) -> str:
    return f"{describe(op.location)}{what} reaches {{value}}, {OVERFLOWS}. {_ADVICE}"


def _may_overflow(value: ir.Value) -> bool:
    op = views.storage(value).owner
    if isinstance(op, ops.Contiguous | ops.Cast | ops.Pad):
        return any(map(_may_overflow, op.operands))
    if (number := views.uniform_constant(value)) is not None:
        return abs(number) > dtypes.largest_finite(dtypes.F16)
    return dtype_of(value) == dtypes.E8M0 or (dtype_of(value) != dtypes.F16 and dtype_of(value).itemsize > 1)


def _is_made_of(value: ir.Value, constants: set[ir.Value]) -> bool:
    """Weights are inspected when compiling."""
    behind = reachable([value], lambda x: x.owner.operands if isinstance(x.owner, Op) else ())
    return all(isinstance(x.owner, Op) or x in constants for x in behind)
