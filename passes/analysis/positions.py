"""What is computed from the positions along a changing axis. At fixed sizes it would be a constant."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import View
from stridewise.dialects.tensor_type import layout_of

_CHEAP_KINDS = ("add", "subtract", "multiply")
# In additions. Any other kind costs more than the first.
_CHEAPER_THAN_STORING, _DEARER_THAN_LOADING = 4, 12


def counted_values(graph: func.FuncOp) -> set[ir.Value]:
    """Each reader should have its own. Shared by several kernels, they would take a launch."""
    return {value for value, cost in _costs(graph).items() if cost <= _CHEAPER_THAN_STORING}


def table_values(graph: func.FuncOp) -> set[ir.Value]:
    """Those that take many ops, as the weights of an interpolation do."""
    return {value for value, cost in _costs(graph).items() if cost > _DEARER_THAN_LOADING}


def _costs(graph: func.FuncOp) -> dict[ir.Value, int]:
    """Numbers, and what is computed from them alone, cost nothing and are left out."""
    costs: dict[ir.Value, int] = {}
    for op in modules.body(graph):
        if isinstance(op, ops.Iota) and views.depends_on_sizes(op):
            costs[op.result] = 1
        elif isinstance(op, ops.Size) or (isinstance(op, ops.Constant) and layout_of(op.result).size == 1):
            costs[op.result] = 0
        elif isinstance(op, View | ops.Cast | ops.Elementwise | ops.Where) and all(
            x in costs for x in op.operands
        ):
            behind = sum(costs[x] for x in op.operands)
            is_cheap = isinstance(op, ops.Cast) or op.word in _CHEAP_KINDS
            own = 0 if isinstance(op, View) else 1 if is_cheap else _CHEAPER_THAN_STORING
            costs[op.result] = behind and min(behind + own, _DEARER_THAN_LOADING + 1)
    return {value: cost for value, cost in costs.items() if cost}
