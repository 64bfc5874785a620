"""Which norms become the prologue of the products that read them.

Each workgroup then takes the statistics again, which with a few rows costs far less than a launch.
"""

import math

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Pointwise
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values, decoded_weights
from stridewise.support import dtypes
from stridewise.support.sizes import is_fixed

_MOST_ROWS = 4
# Such as a cast, a scale and a bias.
_MOST_OPS_BETWEEN = 6
# With fewer, taking the statistics is most of a workgroup's work.
_FEWEST_COLUMNS = 16
_VECTOR = 8


def norm_prologues(graph: func.FuncOp) -> set[ir.Value]:
    """The results of those norms, and of the ops and views between them and their products."""
    norms = [op for op in modules.body(graph) if isinstance(op, ops.Layernorm) and _has_few_rows(op)]
    if not norms:
        return set()
    constants = compile_time_values(graph)
    ready = constants | decoded_weights(graph) | set(graph.arguments)
    return {x for norm in norms if norm.result not in constants for x in _up_to_products(norm, ready)}


def _has_few_rows(norm: ops.Layernorm) -> bool:
    shape = shape_of(norm.result)
    if not is_fixed(shape) or norm.axes != (len(shape) - 1,) or dtype_of(norm.result) == dtypes.F64:
        return False
    *outer, depth = shape
    return 0 < math.prod(outer) <= _MOST_ROWS and depth > 0 and depth % _VECTOR == 0


def _up_to_products(norm: ops.Layernorm, ready: set[ir.Value]) -> list[ir.Value]:
    """Nothing, if anything else needs the norm's result. `ready` values wait for no kernel."""
    found, between = [norm.result], [norm.result]
    for value in found:
        for reader, position in views.readers(value):
            chain = views.trace(reader.operands[position])[1]
            between += (view.result for view in chain)
            if not all(
                views.only_reshapes(x) and shape_of(x.result)[-1:] == shape_of(value)[-1:] for x in chain
            ):
                return []
            if isinstance(reader, ops.Matmul) and position == 0 and _is_by_a_weight(reader, ready):
                continue
            others = [x for x in reader.operands if x != reader.operands[position]]
            is_plain = isinstance(reader, Pointwise) and dtypes.is_float(dtype_of(reader.result))
            if (
                not is_plain
                or len(found) > _MOST_OPS_BETWEEN
                or not ready.issuperset(map(views.storage, others))
            ):
                return []
            found.append(reader.result)
    return found + between


def _is_by_a_weight(op: ops.Matmul, ready: set[ir.Value]) -> bool:
    weight = op.operands[1]
    layout = layout_of(weight)
    is_one_matrix = all(
        size == 1 or axis in layout.repeated_axes for axis, size in enumerate(layout.shape[:-2])
    )
    is_wide = is_fixed(layout.shape) and layout.shape[-1] >= _FEWEST_COLUMNS
    lies_along_k = layout.aligned_run(layout.rank - 2) % _VECTOR == 0
    return (
        views.storage(weight) in ready
        and is_one_matrix
        and is_wide
        and lies_along_k
        and op.dtype != dtypes.F64
    )
