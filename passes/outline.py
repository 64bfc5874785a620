"""Moves groups of ops into private functions, and back.

A kernel's arguments and results are whole buffers: the views that it reads through are copied into it.
"""

import itertools
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import SCHEDULE, Compute, Op
from stridewise.dialects.tensor_type import layout_of
from stridewise.errors import Error
from stridewise.passes.analysis.placement import leading_first
from stridewise.passes.cleanup import erase_dead_ops, erase_unused_functions, sort_topologically
from stridewise.support import limits


def outline(graph: func.FuncOp, groups: Sequence[Sequence[Compute]]) -> None:
    position = {op: n for n, op in enumerate(modules.body(graph))}
    taken = set(modules.kernels(graph))
    numbers = itertools.count()
    in_order = [sorted(group, key=position.__getitem__) for group in groups]
    for members in sorted(in_order, key=lambda members: position[members[-1]]):
        stem = _kind(members)
        _outline_group(graph, members, next(name for n in numbers if (name := f"{stem}_{n}") not in taken))
    sort_topologically(graph)
    erase_dead_ops(graph)


def _kind(members: Sequence[Op]) -> str:
    anchors = leading_first(members)
    return anchors[0].OPERATION_NAME.removeprefix("sw.") if anchors else "map"


def inline_kernels(graph: func.FuncOp) -> None:
    """Undoes fusion, so that IR from any stage can be compiled."""
    callees = modules.kernels(graph)
    sizes = {name: len(callee.entry_block.operations) - 1 for name, callee in callees.items()}
    inlined = sum(sizes[call.callee.value] for call in modules.calls(graph))
    limits.OPS.check(inlined, "the module's calls inline to {} ops")
    for call in modules.calls(graph):
        callee = callees[call.callee.value]
        copies = dict(zip(callee.arguments, call.operands))
        with ir.InsertionPoint(call):
            for op in modules.body(callee):
                copy_op(op, copies)
        for result, value in zip(call.results, modules.returned(callee)):
            result.replace_all_uses_with(copies[value])
        call.erase()
    for op in modules.body(graph):
        if isinstance(op, ops.Concat) and op.in_place:
            del op.attributes["in_place"]
        elif isinstance(op, ops.Attention) and op.ranged_masks:
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(op.rebuild(list(op.operands)[:-3], ranged_masks=None))
            op.erase()
    erase_unused_functions(graph)


def unshare_kernels(graph: func.FuncOp) -> None:
    """Gives each call a function of its own, which a pass can then change to suit that call."""
    others = (other for other in modules.graphs(graph.operation.parent) if other != graph)
    called = {call.callee.value for other in others for call in modules.calls(other)}
    callees = modules.kernels(graph)
    for call in modules.calls(graph):
        name = call.callee.value
        if name in called:
            fresh = next(each for n in itertools.count(1) if (each := f"{name}_{n}") not in callees)
            callees[fresh] = callees[name].operation.clone(ir.InsertionPoint(graph))
            callees[fresh].attributes["sym_name"] = ir.StringAttr.get(fresh)
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(fresh)
        called.add(name)


def merge_kernels(calls: list[func.CallOp], callees: dict[str, func.FuncOp], *, share: bool) -> func.CallOp:
    """The first takes in the others. With `share`, a buffer that two of them read is passed once."""
    first, *others = (callees[call.callee.value] for call in calls)
    operands, results = list(calls[0].operands), modules.returned(first)
    for call, kernel in zip(calls[1:], others):
        copies = {}
        for operand, argument in zip(call.operands, kernel.arguments):
            if share and operand in operands:
                copies[argument] = first.arguments[operands.index(operand)]
            else:
                operands.append(operand)
                copies[argument] = first.entry_block.add_argument(argument.type, argument.location)
        with ir.InsertionPoint(modules.terminator(first)):
            for op in modules.body(kernel):
                copy_op(op, copies)
        results += [copies[value] for value in modules.returned(kernel)]
        kernel.erase()
    modules.set_returned(first, results)
    return replace_calls(calls, first, operands)


def replace_calls(calls: list[func.CallOp], kernel: func.FuncOp, operands: list[ir.Value]) -> func.CallOp:
    """By one call, in the first one's place, of a kernel that gives all their results."""
    location = ir.Location.fused([call.location for call in calls])
    new = func.CallOp(kernel, operands, loc=location, ip=ir.InsertionPoint(calls[0]))
    for old, result in zip([result for call in calls for result in call.results], new.results):
        old.replace_all_uses_with(result)
    for call in calls:
        call.erase()
    return new


def _outline_group(graph: func.FuncOp, members: list[Compute], name: str) -> None:
    inside = set(members)
    stored = [op.result for op in members if any(r not in inside for r, _ in views.readers(op.result))]
    location = ir.Location.fused([op.location for op in members])
    kernel = func.FuncOp(name, ([], []), visibility="private", ip=ir.InsertionPoint(graph))
    block = kernel.add_entry_block()
    copies: dict[ir.Value, ir.Value] = {}
    loaded = []
    with ir.InsertionPoint(block):
        for op in members:
            for operand in op.operands:
                base, chain = views.trace(operand)
                is_number = views.uniform_constant(base) is not None or isinstance(base.owner, ops.Size)
                # Positions are cheaper to count than to load again for each row.
                is_counted = isinstance(base.owner, ops.Iota) and bool(layout_of(operand).repeated_axes)
                if base not in copies and (is_number or is_counted):
                    copy_op(base.owner, copies)
                elif base not in copies:
                    copies[base] = block.add_argument(base.type, ir.Location.unknown())
                    loaded.append(base)
                for view in chain:
                    if view.result not in copies:
                        copy_op(view, copies)
            copy_op(op, copies)
        func.ReturnOp([copies[value] for value in stored])
    modules.update_signature(kernel)
    call = func.CallOp(kernel, loaded, loc=location, ip=ir.InsertionPoint(members[-1]))
    for value, result in zip(stored, call.results):
        value.replace_all_uses_with(result)
    # The other members are left to die, which a check never does.
    for op in members:
        if isinstance(op, ops.Check):
            op.erase()


def copy_op(op: Op, copies: dict[ir.Value, ir.Value]) -> None:
    if not isinstance(op, Op):
        raise Error("a kernel cannot call another function")
    attributes = {name: op.attributes[name] for name in (*op.PARAMETERS, SCHEDULE) if name in op.attributes}
    operands = [copies[operand] for operand in op.operands]
    with op.location:
        copies[op.result] = op.create(op.result.type, operands, attributes)
