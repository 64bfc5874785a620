"""Applies `precision`. It runs after fusion, when it is known which tensors pass between kernels."""

import math
import warnings
from collections.abc import Collection, Iterable

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import elementwise, folding, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.locations import is_speculated, nodes_of
from stridewise.dialects.op import Looping, Map, Op
from stridewise.dialects.tensor_type import TensorType, dtype_of, layout_of
from stridewise.errors import Error
from stridewise.passes.analysis.rescaling import is_rescaling, multiplies_codes
from stridewise.passes.analysis.weight_sizes import is_a_weight_beyond_f16
from stridewise.passes.cleanup import merge_duplicates
from stridewise.passes.outline import unshare_kernels
from stridewise.runtime.plan import POINTER_ALIGNMENT
from stridewise.support import dtypes
from stridewise.support.graphs import reachable
from stridewise.support.sizes import divisor, greatest, possible

_SMALLEST_NARROWED_TENSOR = 1024
_SMALLEST_NARROWED_TABLE = 1 << 20
# Masks use constants from 1e4 upwards.
_LARGEST_MODERATE_CONSTANT = 1e3
_MOST_ELEMENTS_INSPECTED = 1 << 20


def narrow_precision(graph: func.FuncOp, *, precision: str = "f16", keep_f32: Collection[str] = ()) -> None:
    """Narrows matmul and convolution operands, and the large activations between kernels."""
    narrow_except(graph, precision, keep_f32, set())


def narrow_except(
    graph: func.FuncOp, precision: str, keep_f32: Collection[str], unfit: set[ir.Value]
) -> None:
    """`unfit` values are neither stored narrow nor rounded as factors."""
    if precision not in ops.PRECISIONS:
        raise Error(f'precision "{precision}" is not known; use one of {", ".join(ops.PRECISIONS)}')
    kept = kept_names(keep_f32)
    present = {word for op in modules.body(graph) for node in nodes_of(op.location) for word in node}
    if absent := sorted(kept - present):
        warnings.warn(
            f"keep_f32 has no effect for {absent}: no such node or operator is computed", stacklevel=2
        )

    def stays_wide(op: ir.OpView) -> bool:
        # An overflow in what the model never computes must not fail the run.
        return is_kept(op, kept) or (precision == "f16" and is_speculated(op.location))

    unshare_kernels(graph)
    callees = modules.kernels(graph)
    calls = {op: callees[op.callee.value] for op in modules.calls(graph)}
    for call, kernel in calls.items():
        outside = dict(zip(kernel.arguments, call.operands))
        for op in modules.body(kernel):
            factors = list(op.operands)[: op.FACTORS] if isinstance(op, ops.Contraction) else []
            if dtypes.F32 not in map(dtype_of, factors) or stays_wide(op) or not unfit.isdisjoint(factors):
                continue
            if precision != "f16" or not any(is_a_weight_beyond_f16(x, outside) for x in factors):
                op.attributes["precision"] = ir.StringAttr.get(precision)
    if precision != "tf32":
        eligible = {call: kernel for call, kernel in calls.items() if not stays_wide(call)}
        _narrow_buffers(eligible, _activations(calls) - unfit, dtypes.BY_NAME[precision])
        _narrow_loop_buffers(graph, eligible.values(), dtypes.BY_NAME[precision])
        for kernel in eligible.values():
            modules.update_signature(kernel)
        # Each reader of a weight has cast it.
        merge_duplicates(graph)


def is_kept(op: ir.OpView, names: set[str]) -> bool:
    return any(not names.isdisjoint(node) for node in nodes_of(op.location))


def kept_names(keep_f32: object) -> set[str]:
    names = keep_f32.split(",") if isinstance(keep_f32, str) else keep_f32 or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise Error(f"keep_f32 must list node names or operator types, not {keep_f32!r}")
    return set(names)


def _narrow_buffers(
    calls: dict[func.CallOp, func.FuncOp], activations: set[ir.Value], dtype: np.dtype
) -> None:
    for call, kernel in calls.items():
        for position, (operand, argument) in enumerate(zip(call.operands, kernel.arguments)):
            if (
                isinstance(operand.owner, Op)
                and not isinstance(views.storage(operand).owner, Looping | ops.Update)
                and dtype_of(operand) == dtypes.F32
                and (_is_only_a_factor(argument) or _is_an_embedding_table(operand, argument))
            ):
                with ir.InsertionPoint(call), operand.owner.location:
                    # Masks hold f32's lowest value, which is just beyond bf16's.
                    call.operands[position] = ops.Cast.build(
                        operand, dtype=dtype, saturate=dtype != dtypes.F16 or None, layout=layout_of(operand)
                    )
                widen_on_entry(kernel, argument, dtype)
        # One that merges a split product gives what the product would have.
        sliced = [views.storage(x) for x in call.operands if views.storage(x) != x]
        merges = len(set(sliced)) < len(sliced) or any(map(_is_summed, kernel.arguments))
        multiplies = merges or any(isinstance(op, ops.Contraction) for op in modules.body(kernel))
        if any(isinstance(op, ops.Attention) and op.pieces for op in modules.body(kernel)):
            continue
        for position, result in enumerate(call.results):
            rows = [use.owner.result for use in result.uses if _takes_aligned_rows(use.owner, dtype)]
            reads = (use for each in (result, *rows) for use in each.uses)
            uses = [
                (use.owner, use.operand_number) for use in reads if not _takes_aligned_rows(use.owner, dtype)
            ]
            if dtype_of(result) != dtypes.F32 or any(user not in calls for user, _ in uses):
                continue
            arguments = [(calls[user], calls[user].arguments[at]) for user, at in uses]
            if multiplies and any(_is_scores(x) or _is_scaled_down(x) or _is_summed(x) for _, x in arguments):
                continue
            large = result in activations and possible(layout_of(result).size >= _SMALLEST_NARROWED_TENSOR)
            if large or all(_is_only_a_factor(argument) for _, argument in arguments):
                narrow_on_exit(kernel, position, dtype, for_every_reader=large, checked=True)
                for each in (result, *rows):
                    each.set_type(TensorType(dtype, layout_of(each)).to_mlir())
                for reader, argument in arguments:
                    widen_on_entry(reader, argument, dtype)


def _takes_aligned_rows(op: ir.OpView, dtype: np.dtype) -> bool:
    """Whether it is a loop's row, each of which would still start where a kernel's pointer may."""
    if not isinstance(op, ops.Row):
        return False
    return divisor(layout_of(op.input).strides[0]) * dtype.itemsize % POINTER_ALIGNMENT == 0


def _narrow_loop_buffers(graph: func.FuncOp, kernels: Iterable[func.FuncOp], dtype: np.dtype) -> None:
    """The states and stacks that only products read."""
    by_name = {kernel.sym_name.value: kernel for kernel in kernels}
    for op in modules.body(graph):
        if not isinstance(op, ops.Carry | ops.Stack) or dtype_of(op.result) != dtypes.F32:
            continue
        sharing = [op.input.owner, op] if isinstance(op, ops.Carry) else [op]
        stored = [each.operands[-1] for each in sharing]
        uses = [use for each in sharing for use in each.result.uses if use.owner != op]
        calls = (each.owner for each in (*stored, *uses))
        if not all(isinstance(call, func.CallOp) and call.callee.value in by_name for call in calls):
            continue
        reads = [(by_name[use.owner.callee.value], use.operand_number) for use in uses]
        rows = ops.stacked(TensorType(dtype, layout_of(op.input)), op.steps).layout
        stays_aligned = isinstance(op, ops.Carry) or rows.matches(layout_of(op.result))
        if stays_aligned and all(_is_only_a_factor(kernel.arguments[at]) for kernel, at in reads):
            for value in stored:
                writer = by_name[value.owner.callee.value]
                narrow_on_exit(writer, value.result_number, dtype, for_every_reader=False, checked=True)
            for value in (*stored, *(each.result for each in sharing)):
                value.set_type(TensorType(dtype, layout_of(value)).to_mlir())
            for kernel, at in reads:
                widen_on_entry(kernel, kernel.arguments[at], dtype)


def _is_only_a_factor(value: ir.Value) -> bool:
    """Whether every reader rounds the value anyway."""
    return all(
        _is_only_a_factor(reader.result)
        if isinstance(reader, ops.Contiguous | ops.Pad)
        else ops.is_factor(reader, position) and reader.precision is not None
        for reader, position in views.readers(value)
    )


def _is_scores(value: ir.Value) -> bool:
    """Whether a softmax takes it in. Scores may be large before they are scaled, and exp magnifies errors."""
    reached = reachable([value], lambda x: (op.result for op, _ in views.readers(x) if isinstance(op, Map)))
    reads = (read for x in reached for read in views.readers(x))
    return any(isinstance(op, ops.Softmax | ops.Attention) and not ops.is_factor(op, at) for op, at in reads)


def _is_scaled_down(value: ir.Value) -> bool:
    """Whether a reader's first step is to bring it to its true size."""
    products = (op for op, _ in views.readers(value) if isinstance(op, ops.Binary) and op.kind == "multiply")
    factors = (views.uniform_constant(operand) for op in products for operand in op.operands)
    return any(factor and abs(factor) < 1 / _LARGEST_MODERATE_CONSTANT for factor in factors)


def _is_summed(value: ir.Value) -> bool:
    """Whether it is only added to itself, whole or slice by slice, as the pieces of a split product are."""
    readers = [op for op, _ in views.readers(value)]
    if all(isinstance(op, ops.Reduce) and op.kind == "sum" for op in readers):
        return True
    adds = [op for op in readers if isinstance(op, ops.Binary) and op.kind == "add"]
    return adds == readers and any(all(views.storage(x) == value for x in op.operands) for op in adds)


def _is_an_embedding_table(constant: ir.Value, argument: ir.Value) -> bool:
    """Its rows are a first layer's activations, and it is often a model's largest weight."""
    looked_up = all(isinstance(reader, ops.Gather) for reader, _ in views.readers(argument))
    if not looked_up or layout_of(constant).size < _SMALLEST_NARROWED_TABLE or layout_of(constant).rank != 2:
        return False
    table = folding.cheap_value(constant)
    return table is not None and bool(max(table.max(), -table.min()) <= _LARGEST_MODERATE_CONSTANT)


def narrow_on_exit(
    kernel: func.FuncOp, position: int, dtype: np.dtype, *, for_every_reader: bool, checked: bool = False
) -> None:
    terminator = modules.terminator(kernel)
    value = terminator.operands[position]
    with ir.InsertionPoint(terminator), value.owner.location:
        narrowed = terminator.operands[position] = ops.Cast.build(
            value, dtype=dtype, checked=(checked and dtype == dtypes.F16) or None, layout=layout_of(value)
        )
    # Readers inside and outside the kernel must agree: an argmax compares a value with its own maximum.
    if for_every_reader and len(list(value.uses)) > 1:
        narrowed.owner.move_after(value.owner)
        with ir.InsertionPoint(terminator), value.owner.location:
            rounded = ops.Cast.build(narrowed, dtype=dtypes.F32, layout=layout_of(value))
        rounded.owner.move_after(narrowed.owner)
        value.replace_all_uses_except(rounded, narrowed.owner.operation)


def widen_on_entry(kernel: func.FuncOp, argument: ir.Value, dtype: np.dtype) -> None:
    layout = layout_of(argument)
    argument.set_type(TensorType(dtype, layout).to_mlir())
    # Last argument first, whatever the order of the calls, or kernels that are alike would be compiled apart.
    later = list(kernel.arguments)[list(kernel.arguments).index(argument) + 1 :]
    others = (op for op in kernel.entry_block if not (isinstance(op, ops.Cast) and op.input in later))
    with ir.InsertionPoint(next(others)):
        widened = ops.Cast.build(argument, dtype=dtypes.F32, layout=layout)
    argument.replace_all_uses_except(widened, widened.owner.operation)


def _activations(calls: dict[func.CallOp, func.FuncOp]) -> set[ir.Value]:
    """The values on the scale of a layer's output. Masks, statistics and powers are not."""
    activations: set[ir.Value] = set()
    for call, kernel in calls.items():
        outside = dict(zip(kernel.arguments, call.operands))
        activations |= {argument for argument, operand in outside.items() if operand in activations}
        for op in modules.body(kernel):
            if _gives_an_activation(op, activations, outside):
                activations.add(op.result)
        activations |= {r for r, value in zip(call.results, modules.returned(kernel)) if value in activations}
    return activations


def _gives_an_activation(op: Op, activations: set[ir.Value], outside: dict[ir.Value, ir.Value]) -> bool:
    if isinstance(op, ops.Contraction | ops.Layernorm | ops.Softmax) or is_rescaling(op):
        return not multiplies_codes(op)
    is_summed = isinstance(op, ops.Pool) and op.kind in ("sum", "prod")
    if is_summed or isinstance(op, ops.Reduce | ops.Scan | ops.Recurrence):
        return False
    if _is_an_average(op):
        return op.input.owner.input in activations
    if isinstance(op, ops.Elementwise):
        is_square = op.kind == "multiply" and op.operands[0] == op.operands[1]
        is_ratio = op.kind == "divide" and abs(views.uniform_constant(op.operands[1]) or 0) < 1
        if is_square or is_ratio or elementwise.KINDS[op.kind].amplifies:
            return False
    floats = [operand for operand in op.operands if dtypes.is_float(dtype_of(operand))]
    others = [views.storage(operand) for operand in floats if operand not in activations]
    return len(others) < len(floats) and all(_is_moderate(outside.get(base, base)) for base in others)


def _is_an_average(op: Op) -> bool:
    """Of a window. It is on the scale of what it averages."""
    if not isinstance(op, ops.Binary) or op.kind != "divide" or not isinstance(op.input.owner, ops.Pool):
        return False
    pool, count = op.input.owner, views.uniform_constant(op.operands[1])
    return pool.kind == "sum" and count == math.prod(pool.window)


def _is_moderate(value: ir.Value) -> bool:
    if not 0 < greatest(layout_of(value).size) <= _MOST_ELEMENTS_INSPECTED:
        return False
    constant = folding.cheap_value(value)
    return constant is not None and bool(np.abs(constant).max() <= _LARGEST_MODERATE_CONSTANT)
