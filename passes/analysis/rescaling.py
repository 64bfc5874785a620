"""The steps that take a product of codes to its true scale, and on to codes again, and from those."""

from collections.abc import Iterator

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Compute, Pointwise
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.passes.analysis.microscaling import microscaling_ops
from stridewise.support import dtypes


def multiplies_codes(op: object) -> bool:
    return isinstance(op, ops.Contraction) and dtype_of(op.input).itemsize == 1


def rescaling_ops(graph: func.FuncOp) -> set[Compute]:
    """They belong in the product's epilogue, or its sums would be stored in 32 bits."""
    products = filter(multiplies_codes, modules.body(graph))
    return {op for product in products for op in up_to_an_end(list(epilogue_of(product)))}


def up_to_an_end(chain: list[Pointwise]) -> list[Pointwise]:
    """As far as its last result that is worth storing."""
    ends = [n for n, op in enumerate(chain) if dtypes.is_code(dtype_of(op.result)) or _is_rescaled(op)]
    return chain[: max(ends, default=-1) + 1]


def decoding_ops(graph: func.FuncOp, weights: set[ir.Value]) -> set[Compute]:
    """Those from stored codes to a factor that are left to its loads.

    They cost little beside an attention's scores, and some chips multiply microscaled codes as they are.
    """
    found = set(microscaling_ops(graph))
    attentions = (op for op in modules.body(graph) if isinstance(op, ops.Attention))
    for value in (factor for op in attentions for factor in list(op.operands)[: op.FACTORS]):
        chain: list[Compute] = []
        while isinstance(op := views.storage(value).owner, Pointwise):
            if len(sources := [x for x in op.operands if x not in weights]) != 1:
                break
            chain.append(op)
            if dtypes.is_code(dtype_of(value := sources[0])):
                found.update(chain)
    return found


def is_rescaling(op: ir.OpView) -> bool:
    is_product = isinstance(op, ops.Binary) and op.kind == "multiply"
    return is_product and dtypes.is_float(dtype_of(op.result)) and _is_a_sum_of_codes(op.input)


def _is_rescaled(op: Compute) -> bool:
    """With or without an offset."""
    return is_rescaling(op.input.owner if isinstance(op, ops.Binary) and op.kind == "add" else op)


def _is_a_sum_of_codes(value: ir.Value) -> bool:
    op = views.storage(value).owner
    is_corrected = isinstance(op, ops.Binary) and op.kind == "subtract"
    if is_corrected or isinstance(op, ops.Cast | ops.Contiguous):
        return _is_a_sum_of_codes(op.input)
    return multiplies_codes(op)


def epilogue_of(op: Compute) -> Iterator[Pointwise]:
    """Each is the only reader of the one before, and reads no other whole tensor."""
    while len(reads := list(views.readers(op.result))) == 1:
        ((op, position),) = reads
        others = (x for at, x in enumerate(op.operands) if at != position)
        if not isinstance(op, Pointwise) or not all(layout_of(x).repeated_axes for x in others):
            return
        yield op
