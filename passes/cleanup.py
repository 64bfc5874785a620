"""Dead code, duplicates and op order. Upstream's passes leave IRDL ops alone, for want of traits."""

import functools
from collections.abc import Container

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops, ops
from stridewise.dialects import module as modules
from stridewise.dialects.op import Anchor, Compute, Op
from stridewise.dialects.tensor_type import layout_of
from stridewise.passes import history
from stridewise.support.graphs import postorder


def erase_dead_ops(graph: func.FuncOp) -> None:
    callees = functools.cache(lambda: modules.kernels(graph))
    carries = functools.cache(lambda: loops.needed_carries(graph))
    for op in reversed(modules.body(graph)):
        if isinstance(op, ops.Check) or any(next(result.uses, None) is not None for result in op.results):
            continue
        if isinstance(op, ops.Carry) and op.result in carries():
            continue
        if not (isinstance(op, func.CallOp) and modules.checks(callees()[op.callee.value])):
            op.erase()


def erase_unused_functions(graph: func.FuncOp) -> None:
    root = graph.operation.parent
    defined = [function for function in modules.functions(root) if not function.is_external]
    body = [op for function in defined for op in modules.body(function)]
    used = {op.callee.value for op in body if isinstance(op, func.CallOp)}
    used |= {each.sym_name.value for op in body if isinstance(op, Anchor) for each in op.functions.values()}
    used |= {each.sym_name.value for each in modules.graphs(root)}
    for function in defined:
        if function.sym_name.value not in used:
            function.erase()


def merge_duplicates(graph: func.FuncOp) -> None:
    first: dict[tuple[object, ...], ir.Value] = {}
    for op in modules.body(graph):
        if isinstance(op, Op):
            attributes = tuple((name, op.attributes[name]) for name in op.PARAMETERS if name in op.attributes)
            twin = first.setdefault((type(op), op.result.type, attributes, *op.operands), op.result)
            if twin != op.result:
                history.explain(op, "an earlier copy makes the same value")
                history.hand_over(op, twin)
                op.result.replace_all_uses_with(twin)
                op.erase()


def sort_topologically(graph: func.FuncOp) -> None:
    """Moves each op's producers ahead of it, and otherwise keeps the order."""

    def producers(op: ir.OpView) -> list[ir.OpView]:
        return [operand.owner for operand in op.operands if isinstance(operand.owner, ir.OpView)]

    end = modules.terminator(graph)
    for op in postorder(modules.body(graph), producers):
        op.move_before(end)


def copy_for_each_reader(graph: func.FuncOp, values: Container[ir.Value]) -> None:
    """Each other op that reads one of these values gets its own copy of those that lead to it."""

    def copied(value: ir.Value, copies: dict[ir.Value, ir.Value]) -> ir.Value:
        if value in values and value not in copies:
            op = value.owner
            copies[value] = op.rebuild([copied(x, copies) for x in op.operands], layout_of(value))
        return copies.get(value, value)

    for op in modules.body(graph):
        if isinstance(op, Compute) and op.result not in values:
            for position, operand in enumerate(op.operands):
                if operand in values:
                    with ir.InsertionPoint(op):
                        op.operands[position] = copied(operand, {})
