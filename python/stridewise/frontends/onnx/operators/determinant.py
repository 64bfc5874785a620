"""Det, by Gaussian elimination with partial pivoting, unrolled."""

from stridewise.dialects.building.sorting import take_along_axis
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import positions
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.reductions import index_of_extreme
from stridewise.frontends.onnx.registry import operator, rounded_once
from stridewise.support import limits

# Each row costs a few kernels of its own.


@operator("Det", ranged=True)
@rounded_once
def determinant(g: Graph, x: Tensor) -> Tensor:
    is_square = x.ndim >= 2 and int(x.shape[-1]) == int(x.shape[-2])
    require(is_square, f"shape {x.shape} does not end in a square matrix")
    limits.DETERMINANT_ROWS.check(x.shape[-1], "the matrix has {} rows")
    product = g.broadcast(g.constant(1, x.dtype), (*x.shape[:-2], 1, 1))
    while x.shape[-1] > 1:
        chosen = index_of_extreme("max", g, abs(x[..., :1]), axis=-2)
        row = take_along_axis(g, x, chosen, x.ndim - 2)
        pivot = row[..., :1]
        product *= g.where(chosen > 0, -pivot, pivot)
        # The first row takes the place of the chosen one.
        others = g.where(g.equal(positions(g, x.shape, -2)[..., 1:, :], chosen), x[..., :1, :], x[..., 1:, :])
        x = others[..., 1:] - others[..., :1] / g.where(g.equal(pivot, 0), 1, pivot) * row[..., 1:]
    return (product * x if x.shape[-1] else product)[..., 0, 0]
