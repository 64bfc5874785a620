"""Attention that the fused kernel cannot do is left to the kernels of its parts."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.building.attention import Decomposition
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.dialects.op import require
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.relayout import conform
from stridewise.support import dtypes
from stridewise.support.sizes import is_fixed

# A larger head's tile of keys does not fit in shared memory.
_LARGEST_HEAD = 256


def decompose_attention(graph: func.FuncOp) -> None:
    """Spells out each attention that has too large a head or one that changes, an empty operand or f64."""
    for op in modules.body(graph):
        if not isinstance(op, ops.Attention):
            continue
        if not fits_a_kernel(
            op.input, op.operands[2], op.operands[1], modules.returned(op.score_function)[0]
        ):
            require(not op.pieces, "only an attention that fits one kernel can be in pieces")
            require(not op.weigh, "only an attention that fits one kernel can weigh")
            result = value_of(Decomposition(Tensor(BuilderAt(op), op.result)).result())
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(conform(result, op.result.type))
            op.erase()


def fits_a_kernel(queries: ir.Value, values: ir.Value, *others: ir.Value) -> bool:
    """`others` are the keys and the scores."""
    is_plain = all(
        dtypes.computed_in(dtype_of(x)) == dtypes.F32 and not layout_of(x).is_empty
        for x in (queries, values, *others)
    )
    widths = shape_of(queries)[-1], shape_of(values)[-1]
    return is_plain and is_fixed(widths) and widths[0] <= _LARGEST_HEAD
