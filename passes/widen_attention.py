"""Gives an attention that takes several kernels the range that the fused kernel has in its registers."""

from collections.abc import Iterator

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Op, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.attention_pieces import ops_behind
from stridewise.passes.cleanup import erase_dead_ops
from stridewise.support import dtypes

# What a softmax weight of 1 becomes in f16, to keep small ones clear of the subnormals, which gfx90a flushes.
F16_PEAK_WEIGHT = 1 << 15


def widen_attention(graph: func.FuncOp, *, precision: str | None = None) -> None:
    """Keeps an unfused attention's scores in f32, and its f16 weights clear of the subnormals."""
    # From each result that has become a cast out of f32, to what it is cast from.
    wide: dict[ir.Value, ir.Value] = {}
    for softmax in [op for op in modules.body(graph) if isinstance(op, ops.Softmax)]:
        if not any(_paths_to_matmuls(softmax.result)):
            continue
        weights = _widen_scores(softmax, wide)
        for path, mix, position in list(_paths_to_matmuls(weights)):
            dtype = dtype_of(mix.input)
            if dtype == dtypes.F16 or (dtype == dtypes.F32 and precision == "f16"):
                _scale_weights(weights, path, mix, position)
    erase_dead_ops(graph)


def _paths_to_matmuls(weights: ir.Value) -> Iterator[tuple[list[Op], ops.Matmul, int]]:
    """Each matmul that reads the weights, with the views, copies and casts on the way, and its operand."""
    pending: list[tuple[ir.Value, list[Op]]] = [(weights, [])]
    for value, path in pending:
        for use in value.uses:
            op = use.owner
            if isinstance(op, ops.Matmul):
                yield path, op, use.operand_number
            elif isinstance(op, View | ops.Contiguous | ops.Cast) and dtypes.is_float(dtype_of(op.result)):
                pending.append((op.result, [*path, op]))


def _widen_scores(softmax: ops.Softmax, wide: dict[ir.Value, ir.Value]) -> ir.Value:
    """Redoes in f32 the f16 ops from a matmul to the softmax. Gives the softmax's new result."""
    scoring: dict[ir.Value, Op] = {}
    for op in modules.in_program_order(ops_behind(softmax)):
        sources = map(views.storage, op.operands)
        follows = isinstance(op, ops.Matmul) or any(x in scoring or x in wide for x in sources)
        if follows and _computes_in_f16(op):
            scoring[op.result] = op
    result = softmax.result
    for op in scoring.values():
        with ir.InsertionPoint(op), op.location:
            redone = _in_f32(op, wide)
            rounded = _cast(redone, like=op.result)
        op.result.replace_all_uses_with(rounded)
        wide[rounded] = redone
        result = redone if op == softmax else result
    return result


def _computes_in_f16(op: Op) -> bool:
    """A cast out of f16 counts, and a cast into it is a rounding that the model asks for."""
    if isinstance(op, ops.Cast):
        return dtype_of(op.input) == dtypes.F16 and op.dtype == dtypes.F32
    kinds = ops.Matmul | ops.Elementwise | ops.Where | ops.Contiguous | ops.Concat | ops.Softmax
    return isinstance(op, kinds) and dtype_of(op.result) == dtypes.F16


def _in_f32(op: Op, wide: dict[ir.Value, ir.Value]) -> ir.Value:
    if isinstance(op, ops.Matmul):
        return op.rebuild(op.operands, dtype=dtypes.F32)
    return op.rebuild([_widened(operand, wide) for operand in op.operands])


def _widened(value: ir.Value, wide: dict[ir.Value, ir.Value]) -> ir.Value:
    if dtype_of(value) != dtypes.F16:
        return value
    base, chain = views.trace(value)
    if base in wide:
        return views.replay(chain, wide[base])
    once = views.without_repeats(value, layout_of(value).repeated_axes)
    return ops.Broadcast.build(ops.Cast.build(once, dtype=dtypes.F32), shape=shape_of(value))


def _scale_weights(weights: ir.Value, path: list[Op], mix: ops.Matmul, position: int) -> None:
    """Scales them up before they are rounded, and the product back down before it is."""
    with ir.InsertionPoint(mix), mix.location:
        scaled = _times(weights, F16_PEAK_WEIGHT)
        for op in path:
            scaled = op.rebuild([scaled])
        factors = [scaled if n == position else operand for n, operand in enumerate(mix.operands)]
        product = _times(mix.rebuild(factors, dtype=dtypes.F32), 1 / F16_PEAK_WEIGHT)
        mix.result.replace_all_uses_with(_cast(product, like=mix.result))


def _times(value: ir.Value, number: float) -> ir.Value:
    spread = ops.Broadcast.build(ops.Constant.of(number, dtype_of(value)), shape=shape_of(value))
    return ops.Binary.build(value, spread, kind="multiply", layout=layout_of(value))


def _cast(value: ir.Value, like: ir.Value) -> ir.Value:
    if dtype_of(value) == dtype_of(like):
        return value
    return ops.Cast.build(value, dtype=dtype_of(like), layout=layout_of(like))
