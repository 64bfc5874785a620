"""Relative positions spread a small table over every pair of tokens, and multiply each query by its own rows.

It takes less memory to multiply by the table, and then to gather among those products.
"""

import math

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, builder_of, matrix_transpose, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import SCHEDULE
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.rewrite import Pattern, apply_patterns
from stridewise.support import dtypes, sizes

_VECTOR = 8
# So many products take about as long as storing a gathered element and loading it again.
_PRODUCTS_FOR_AN_ELEMENT = 32


def gather_last(graph: func.FuncOp) -> None:
    """Has a matmul by gathered rows of a small table multiply the table, and gather its results."""
    constants = compile_time_values(graph)

    def reorder(matmul: ops.Matmul) -> ir.Value | None:
        if SCHEDULE in matmul.attributes or not dtypes.is_float(dtype_of(matmul.input)):
            return None
        side = next((n for n in (1, 0) if matmul.operands[n] not in constants and _pays(matmul, n)), None)
        if side is None:
            return None
        g, (gathered, chain) = BuilderAt(matmul), views.trace(matmul.operands[side])
        table, indices = (Tensor(g, x) for x in gathered.owner.operands)
        rows = views.replay(chain, value_of(g.broadcast(indices[..., None], shape_of(gathered))))
        other, chosen = Tensor(g, matmul.operands[1 - side]), Tensor(g, rows)
        if side == 0:
            other, chosen = matrix_transpose(other), matrix_transpose(chosen)
        result = _chosen_products(other, table, chosen[..., 0, :], matmul)
        return value_of(g.layout_like(result if side else matrix_transpose(result), Tensor(g, matmul.result)))

    apply_patterns(graph, [Pattern(ops.Matmul, reorder)])


def _pays(matmul: ops.Matmul, side: int) -> bool:
    """Whether a factor is whole rows of a table, along K, and far larger than what would replace it."""
    gathered, chain = views.trace(matmul.operands[side])
    if not isinstance(gather := gathered.owner, ops.Gather) or len(list(views.readers(gathered))) > 1:
        return False
    table, indices = gather.operands
    if gather.axis != 0 or len(shape_of(table)) != 2 or not sizes.is_fixed(shape_of(table)):
        return False
    (entries, depth), factor = shape_of(table), layout_of(matmul.operands[side])
    if factor.shape[-1 - side] != depth or depth < _VECTOR or dtype_of(indices).kind != "i":
        return False
    # Views of a tensor that counts along the rows alone show where those went.
    counting = Layout(shape_of(gathered), (*[0] * len(shape_of(indices)), 1))
    repeated = Layout(shape_of(gathered), (*layout_of(indices).strides, 0))
    along = views.derive(chain, counting)
    steps = tuple(int(axis == factor.rank - 1 - side) for axis in range(factor.rank))
    if not along or not along.matches(Layout(factor.shape, steps)) or not views.derive(chain, repeated):
        return False
    vectors, size = sizes.usual((layout_of(matmul.operands[1 - side]).size // depth, counting.size))
    saved = size * min(_PRODUCTS_FOR_AN_ELEMENT / depth, 1 / 2)
    return 0 < entries * max(vectors, depth) <= saved


def _chosen_products(x: Tensor, table: Tensor, indices: Tensor, matmul: ops.Matmul) -> Tensor:
    """`indices` names a row of the table for each column of each matrix."""
    g, (*batch, rows, depth), entries = builder_of(x), x.shape, table.shape[0]
    # An index out of range stands for a row of zeros.
    width, matrices = (entries // _VECTOR + 1) * _VECTOR, math.prod(batch)
    padded = g.pad(table, [(0, width - entries), (0, 0)])
    left = g.reshape(x, (matrices, rows, depth))
    right = g.broadcast(matrix_transpose(padded), (matrices, depth, width))
    products = build(g, ops.Matmul, left, right, **matmul.parameters)
    by_row = g.reshape(g.transpose(products, (1, 0, 2)), (rows, matrices * width))

    at = g.cast(g.reshape(indices, (matrices, indices.shape[-1])), dtypes.I64)
    at = g.where(at < 0, at + entries, at)
    at = g.where((at >= 0) & (at < entries), at, entries) + g.iota((matrices, 1), 0, dtypes.I64) * width
    at = g.cast(at, dtypes.I32) if sizes.known(matrices * width < 1 << 31) else at
    chosen = g.transpose(g.gather(by_row, at, 1, checked=False), (1, 0, 2))
    return g.reshape(chosen, (*batch, rows, indices.shape[-1]))
