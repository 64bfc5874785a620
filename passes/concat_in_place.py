"""A kernel that only concatenates is dropped, and its operands' producers store into its result's slices."""

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.outline import unshare_kernels
from stridewise.passes.relayout import relayout
from stridewise.passes.rewrite import respell
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import dtypes

# A kernel's argument, with the layout and the offset in elements that it has within the kernel's result.
Part = tuple[ir.BlockArgument, Layout, int]


def concat_in_place(graph: func.FuncOp) -> None:
    """Has kernels store straight into the slices of a concatenation, where that saves a launch."""
    unshare_kernels(graph)
    callees = modules.kernels(graph)
    # Last first, so that a concatenation within another one knows its layout before its own parts need it.
    phases = loops.Phases(modules.body(graph))
    for call in reversed(modules.calls(graph)):
        kernel = callees[call.callee.value]
        kinds = set(map(type, modules.body(kernel)))
        if len(call.results) != 1 or ops.Concat not in kinds or ops.Check in kinds:
            continue
        (result,) = modules.returned(kernel)
        parts = _parts(result, layout_of(result), 0, dtype_of(result))
        if parts is None or not _can_all_move(call, parts) or _has_a_place(call, phases):
            continue
        for argument, layout, _ in parts:
            _move(call.operands[argument.arg_number], layout, call, callees)
        with ir.InsertionPoint(call):
            joined = _rebuild(result, layout_of(result), call)
            call.result.replace_all_uses_with(respell(joined, call.result.type))
        call.erase()
        kernel.erase()


def _parts(value: ir.Value, layout: Layout, offset: int, dtype: np.dtype) -> list[Part] | None:
    """What a value is made of, if it is nothing but arguments laid side by side."""
    op = value.owner
    if isinstance(op, ops.Concat):
        first, second = (Layout(shape_of(operand), layout.strides) for operand in op.operands)
        later = offset + first.shape[op.axis] * layout.strides[op.axis]
        left, right = _parts(op.input, first, offset, dtype), _parts(op.operands[1], second, later, dtype)
        return left and right and left + right
    if isinstance(op, View):
        source = views.underive([op], layout)
        return _parts(op.input, source, offset, dtype) if source else None
    # `precision` widens what a kernel loads and narrows what it stores, which here cancel out.
    if (
        isinstance(op, ops.Cast)
        and dtypes.is_float(dtype)
        and {op.dtype, dtype_of(op.input)} == {dtype, dtypes.F32}
    ):
        return _parts(op.input, layout, offset, dtype) if dtype != dtypes.F64 else None
    return (
        [(value, layout, offset)]
        if isinstance(value, ir.BlockArgument) and dtype_of(value) == dtype
        else None
    )


def _can_all_move(call: func.CallOp, parts: list[Part]) -> bool:
    """One part that had to be copied would need the launch anyway."""
    values = [call.operands[argument.arg_number] for argument, _, _ in parts]
    aligned = all(offset * dtype_of(call.result).itemsize % POINTER_ALIGNMENT == 0 for _, _, offset in parts)
    only_between_kernels = all(
        isinstance(op, func.CallOp)
        for value in values
        for op in (value.owner, *(use.owner for use in value.uses))
    )
    distinct = len(set(values)) == len(values)
    return aligned and only_between_kernels and distinct and not layout_of(call.result).has_negative_stride


def _has_a_place(call: func.CallOp, phases: loops.Phases) -> bool:
    """Whether a loop or an update decides where its result lies, or it joins a step's values with others."""
    placing = ops.State | ops.Carry | ops.Stack | ops.Update
    is_stored = any(isinstance(use.owner, placing) for use in call.result.uses)
    given = set(map(phases.of_value, call.operands))
    return is_stored or (len(given) > 1 and loops.repeats(max(given)))


def _move(
    value: ir.Value, layout: Layout, concatenation: func.CallOp, callees: dict[str, func.FuncOp]
) -> None:
    """Changes a buffer's layout in the kernel that writes it and in those that read it."""
    writer = callees[value.owner.callee.value]
    stored = modules.returned(writer)[value.result_number]
    relayout(writer, lambda op: layout if op.result == stored else layout_of(op.result), keep_results=False)
    value.set_type(stored.type)
    for use in value.uses:
        if use.owner != concatenation:
            reader = callees[use.owner.callee.value]
            reader.arguments[use.operand_number].set_type(value.type)
            relayout(reader, lambda op: layout_of(op.result), keep_results=False)


def _rebuild(value: ir.Value, layout: Layout, call: func.CallOp) -> ir.Value:
    op = value.owner
    if isinstance(value, ir.BlockArgument):
        return call.operands[value.arg_number]
    if isinstance(op, ops.Concat):
        operands = [_rebuild(x, Layout(shape_of(x), layout.strides), call) for x in op.operands]
        return op.rebuild(operands, layout, in_place=True)
    if isinstance(op, View):
        source = views.underive([op], layout)
        assert source
        return op.rebuild([_rebuild(op.input, source, call)])
    return _rebuild(op.input, layout, call)
