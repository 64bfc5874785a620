"""PyTorch's operators widen 16-bit tensors to compute, and fusion often cuts between the two casts."""

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import View
from stridewise.dialects.tensor_type import TensorType, dtype_of, layout_of
from stridewise.passes.cleanup import erase_dead_ops
from stridewise.passes.narrow_precision import narrow_on_exit, widen_on_entry
from stridewise.passes.outline import unshare_kernels
from stridewise.support import dtypes
from stridewise.support.sizes import usual

# A smaller buffer costs little in any type, and keeps the bits that its kernel did not round.
_FEWEST_ELEMENTS = 1 << 14


def store_narrow(graph: func.FuncOp) -> None:
    """Stores an f32 buffer in 16 bits, if it was only just widened or all its readers narrow it."""
    unshare_kernels(graph)
    callees = modules.kernels(graph)
    for call in modules.calls(graph):
        writer = callees[call.callee.value]
        for position, result in enumerate(call.results):
            uses = list(result.uses)
            is_large = dtype_of(result) == dtypes.F32 and usual(layout_of(result).size) >= _FEWEST_ELEMENTS
            if not is_large or not all(isinstance(use.owner, func.CallOp) for use in uses):
                continue
            kernels = [callees[use.owner.callee.value] for use in uses]
            reads = [(kernel, kernel.arguments[use.operand_number]) for kernel, use in zip(kernels, uses)]
            readers = [each for _, argument in reads for each in views.readers(argument)]
            multiplies = any(ops.is_factor(*each) for each in readers)
            if (dtype := _narrowed_to([op for op, _ in readers])) is not None:
                narrow_on_exit(writer, position, dtype, for_every_reader=False)
                for _, argument in reads:
                    _read_as(argument, dtype)
            elif (dtype := _widened_from(modules.returned(writer)[position])) is not None and not multiplies:
                narrow_on_exit(writer, position, dtype, for_every_reader=True)
                for kernel, argument in reads:
                    widen_on_entry(kernel, argument, dtype)
            else:
                continue
            result.set_type(modules.returned(writer)[position].type)
            for kernel in (writer, *kernels):
                erase_dead_ops(kernel)
                modules.update_signature(kernel)


def _narrowed_to(readers: list[ir.OpView]) -> np.dtype | None:
    found = {op.dtype if isinstance(op, ops.Cast) and not op.saturate else dtypes.F32 for op in readers}
    return found.pop() if len(found) == 1 and dtypes.is_half(*found) else None


def _widened_from(value: ir.Value) -> np.dtype | None:
    op = value.owner
    if isinstance(op, ops.Contiguous | View):
        return _widened_from(op.input)
    is_widening = isinstance(op, ops.Cast) and dtypes.is_half(dtype_of(op.input))
    return dtype_of(op.input) if is_widening else None


def _read_as(value: ir.Value, dtype: np.dtype) -> None:
    """Changes the type of a value and of its views. The casts that read them have nothing left to do."""
    value.set_type(TensorType(dtype, layout_of(value)).to_mlir())
    for op in [use.owner for use in value.uses]:
        if isinstance(op, View):
            _read_as(op.result, dtype)
            continue
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(ops.Contiguous.build(value, layout=layout_of(op.result)))
