"""Which 16-bit values must be rounded as their type says. A kernel may keep the others in f32."""

from collections.abc import Collection

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import elementwise, ops, views
from stridewise.dialects import module as modules
from stridewise.dialects.op import Op
from stridewise.dialects.tensor_type import dtype_of
from stridewise.support import dtypes


def mark_rounding(graph: func.FuncOp) -> None:
    """Tells each kernel which of its results lead to a jump in a later one."""
    callees = modules.kernels(graph)
    rounded: set[ir.Value] = set()
    for op in reversed(modules.body(graph)):
        positions = {n for n, result in enumerate(op.results) if result in rounded}
        if not isinstance(op, func.CallOp):
            # What is carried may meet a jump in the next step.
            rounded.update(op.operands if positions or isinstance(op, ops.Carry) else ())
            continue
        kernel = callees[op.callee.value]
        inside = rounded_values(kernel, positions)
        rounded.update(x for x, argument in zip(op.operands, kernel.arguments) if argument in inside)
        # A mark that changes nothing would still keep equal kernels from being compiled as one.
        if positions and any(map(_is_16_bit_arithmetic, inside)):
            marked = sorted({*positions, *modules.rounded_results(kernel)})
            kernel.attributes[modules.ROUNDED] = ir.DenseI64ArrayAttr.get(marked)


def rounded_values(kernel: func.FuncOp, results: Collection[int]) -> set[ir.Value]:
    """Those that lead to some of its results, or to a jump, which turns one bit into a whole step.

    The trail ends at a product or a norm, whose sums no two implementations round alike.
    """
    rounded = {value for n, value in enumerate(modules.returned(kernel)) if n in results}
    for op in reversed(modules.body(kernel)):
        if isinstance(op, ops.Reduce) and (source := _unwidened(op.input)) in modules.returned(kernel):
            # A later kernel applies this statistic to what is stored, so it must be a statistic of that.
            rounded.add(source)
        if _jumps(op) or (
            isinstance(op, ops.Recurrence) and any(map(_jumps, modules.body(op.cell_function)))
        ):
            rounded.update(op.operands)
        elif isinstance(op, ops.Attention):
            inside = rounded_values(op.score_function, ())
            product, *elements = op.score_function.arguments
            is_partial = all(isinstance(use.owner, ops.Binary) for use in product.uses)
            rounded |= inside - {product} if is_partial else inside
            rounded.update(x for x, element in zip(op.score_operands, elements) if element in inside)
        elif op.result in rounded and not isinstance(op, ops.Contraction | ops.Layernorm):
            rounded.update(x for x in op.operands if not _is_a_partial_result(x, op))
    return rounded


def _unwidened(value: ir.Value) -> ir.Value:
    cast = views.storage(value).owner
    return views.storage(cast.input if isinstance(cast, ops.Cast) and cast.dtype == dtypes.F32 else value)


def _jumps(op: Op) -> bool:
    if isinstance(op, ops.Elementwise):
        kind = elementwise.KINDS[op.kind]
        return kind.jumps or kind.predicate
    is_quantizing = isinstance(op, ops.Cast) and not dtypes.is_float(op.dtype)
    return is_quantizing or isinstance(op, ops.Bitcast | ops.Sort)


def _is_a_partial_result(value: ir.Value, reader: Op) -> bool:
    """A layer rounds its result only after scaling it or adding its bias."""
    producer = views.storage(value).owner
    return isinstance(reader, ops.Binary) and isinstance(producer, ops.Contraction | ops.Layernorm)


def _is_16_bit_arithmetic(value: ir.Value) -> bool:
    return isinstance(value.owner, ops.Elementwise) and dtypes.computed_in(dtype_of(value)) != dtype_of(value)
