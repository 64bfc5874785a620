"""An attention's score function: a private function of rank-0 tensors, which equal attentions share."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import elementwise, ops
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import Pointwise, require
from stridewise.dialects.tensor_type import TensorType, dtype_of, shape_of
from stridewise.support import dtypes
from stridewise.support.graphs import postorder


def define(types: Iterable[np.dtype], compute: Callable[..., Sequence[ir.Value]]) -> str:
    """Names a function whose body `compute` builds from its arguments. It goes before the current one."""
    user = ir.InsertionPoint.current.block.owner
    inputs = [TensorType.dense(dtype, ()).to_mlir() for dtype in types]
    symbols = ir.SymbolTable(user.operation.parent)
    with ir.Location.unknown():
        function = func.FuncOp("score", (inputs, []), visibility="private", ip=ir.InsertionPoint(user))
        end = func.ReturnOp([], ip=ir.InsertionPoint(function.add_entry_block()))
        try:
            with ir.InsertionPoint(end):
                results = list(compute(*function.arguments))
                _verify_body(function, results)
                func.ReturnOp(results)
        except BaseException:
            function.erase()
            raise
    end.erase()
    modules.update_signature(function)
    for number in itertools.count():
        name = f"score_{number}"
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        if name not in symbols:
            break
        if symbols[name].get_asm(use_local_scope=True) == function.get_asm(use_local_scope=True):
            function.erase()
            break
    return name


def apply(function: func.FuncOp, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Builds a score function's ops on tensors of any one shape."""
    values, shape = dict(zip(function.arguments, arguments, strict=True)), shape_of(arguments[0])
    for op in modules.body(function):
        apply_to(op.result, values, shape)
    return [values[result] for result in modules.returned(function)]


def apply_to(value: ir.Value, tensors: dict[ir.Value, ir.Value], shape: Shape) -> ir.Value:
    """Builds one of its values, from the tensors that stand for those before it, and adds it to them."""
    for each in postorder([value], lambda x: () if x in tensors else x.owner.operands):
        if each not in tensors:
            built = each.owner.build(*(tensors[x] for x in each.owner.operands), **each.owner.parameters)
            tensors[each] = built if shape_of(built) == shape else ops.Broadcast.build(built, shape=shape)
    return tensors[value]


def verify(op: ops.Attention) -> None:
    """The rest of the module must be valid."""
    function = _verified(op, op.score)
    if op.weigh:
        weigh = _verified(op, op.weigh)
        types = list(map(dtype_of, (*weigh.arguments, *modules.returned(weigh))))
        require(types == [dtypes.F32] * 2, f"@{op.weigh} must take one f32 and give one")
    given, factor = list(map(dtype_of, function.arguments)), dtype_of(op.input)
    fits = given[:1] in ([factor], [dtypes.computed_in(factor)])
    require(
        fits and given[1:] == list(map(dtype_of, op.score_operands)),
        f"@{op.score} must take an element of the product, and one of each of its operands",
    )


def _verified(op: ops.Attention, name: str) -> func.FuncOp:
    symbols = ir.SymbolTable(op.operation.parent.parent)
    require(name in symbols, f"there is no function @{name}")
    function = symbols[name]
    is_private = isinstance(function, func.FuncOp) and function not in modules.graphs(function.parent)
    require(is_private and not function.is_external, f"@{name} is not a private function with a body")
    _verify_body(function, modules.returned(function))
    return function


def _verify_body(function: func.FuncOp, results: Sequence[ir.Value]) -> None:
    dependent = set(list(function.arguments)[:1])
    for op in modules.body(function):
        is_pointwise = isinstance(op, Pointwise | ops.Constant) and not isinstance(op, ops.Check)
        require(is_pointwise, f"a score function cannot hold {op.operation.name}")
        dependent.update([] if dependent.isdisjoint(op.operands) else [op.result])
    values = [*function.arguments, *(op.result for op in modules.body(function))]
    require(not any(map(shape_of, values)), "a score function works on single elements, of rank 0")
    types = list(map(dtype_of, results))
    fits = types and elementwise.admits(elementwise.FLOATS, types[0]) and types[1:] in ([], [dtypes.BOOL])
    require(fits, "a score function gives a float, and perhaps a bool that says whether the key is seen")
    require(dependent.isdisjoint(results[1:]), "whether a key is seen cannot depend on its score")
