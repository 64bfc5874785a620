"""f16's least number hides a key only among scores that lie closer together than that. This bounds them."""

import math

from mlir import ir

from stridewise.dialects import folding, ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis import split_cost
from stridewise.passes.analysis.score_form import score_form
from stridewise.support import dtypes, sizes
from stridewise.support.graphs import reachable

LEAST_F16 = -dtypes.largest_finite(dtypes.F16)
# For rounding, and for a weight to vanish.
_MARGIN = 1000
_LAUNCHES, _MOST_SHARE_OF_THE_TIME = 3, 1 / 4


def may_hold_least_f16(value: ir.Value) -> bool:
    """Whether it is an f16, perhaps widened, that is not chosen among other constants."""

    def sources(x: ir.Value) -> list[ir.Value]:
        op = views.storage(x).owner
        if isinstance(op, ops.Cast) and dtype_of(op.input) == dtypes.F16:
            return [op.input]
        return list(op.operands)[1:] if isinstance(op, ops.Where) else []

    ends = (x for x in reachable([value], sources) if not sources(x) and dtype_of(x) == dtypes.F16)
    arrays = (folding.cheap_value(views.storage(x)) for x in ends)
    return any(x is None or (x == LEAST_F16).any() for x in arrays)


def is_worth_bounding(op: ops.Attention) -> bool:
    """The score must be a multiple of the product, with one finite mask."""
    form, q, k, v = score_form(op.score_function), *list(op.operands)[: op.FACTORS]
    if form.scale is None or sum(mask.fill != -math.inf for mask in form.masks) != 1:
        return False
    *batch, queries, keys = sizes.usual(op.scores_shape)
    width, itemsize = shape_of(q)[-1] + shape_of(v)[-1], dtype_of(q).itemsize
    reading = split_cost.streaming_time(sizes.usual(layout_of(q).size + layout_of(k).size) * itemsize)
    attending = split_cost.attention_time(math.prod(batch), queries, keys, width, itemsize, pieces=1)
    return reading + (_LAUNCHES - 1) * split_cost.LAUNCH <= attending * _MOST_SHARE_OF_THE_TIME


def has_close_scores(g: BuilderAt, op: ops.Attention) -> Tensor:
    """For each query, from its largest element and the keys' largest."""
    q, k = (Tensor(g, x) for x in list(op.operands)[:2])
    # Absolute values would join the kernels that compute q and k, and be stored.
    of_queries, of_keys = (g.cast(g.maximum(g.max(x, -1), -g.min(x, -1)), dtypes.F32) for x in (q, k))
    heads = (*k.shape[:-2], ops.group_size(q.shape, k.shape))
    of_heads = g.reshape(g.broadcast(g.max(of_keys, -1, keepdims=True), heads), (*q.shape[:-2], 1))
    scale = score_form(op.score_function).scale
    assert scale
    return of_queries * of_heads * (2 * scale * q.shape[-1]) < -LEAST_F16 - _MARGIN
