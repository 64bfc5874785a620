"""Layernorm gets first pick of its neighbours, so that the residual add lands in its kernel."""

from mlir.dialects import func

from stridewise.dialects import ops
from stridewise.passes.analysis.grouping import Grouping
from stridewise.passes.outline import outline
from stridewise.passes.raise_layernorm import raise_layernorm


def fuse_layernorm(graph: func.FuncOp) -> None:
    """Puts each layernorm, whole or in pieces, in one kernel with the pointwise ops before and after it."""
    raise_layernorm(graph)
    grouping = Grouping(graph)
    for op in grouping.free_ops():
        if (
            isinstance(op, ops.Layernorm)
            and grouping.is_free(op)
            and op.result not in grouping.norm_prologues
        ):
            grouping.grow(grouping.start(op))
    outline(graph, [group.members for group in grouping.groups])
