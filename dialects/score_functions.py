"""An attention's score function: from an element of the product and of each operand, to the score."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import element_functions, elementwise, ops
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import require
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.support import dtypes
from stridewise.support.graphs import postorder


def define(types: Iterable[np.dtype], compute: Callable[..., Sequence[ir.Value]]) -> str:
    """Names one whose body `compute` builds from its arguments."""

    def checked(*arguments: ir.Value) -> list[ir.Value]:
        results = list(compute(*arguments))
        _verify_body(ir.InsertionPoint.current.block.owner, results)
        return results

    return element_functions.define("score", types, checked)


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
    function = element_functions.named(op, name)
    _verify_body(function, modules.returned(function))
    return function


def _verify_body(function: func.FuncOp, results: Sequence[ir.Value]) -> None:
    element_functions.verify_body(function, "a score function")
    dependent = set(list(function.arguments)[:1])
    for op in modules.body(function):
        dependent.update([] if dependent.isdisjoint(op.operands) else [op.result])
    types = list(map(dtype_of, results))
    fits = types and elementwise.admits(elementwise.FLOATS, types[0]) and types[1:] in ([], [dtypes.BOOL])
    require(fits, "a score function gives a float, and perhaps a bool that says whether the key is seen")
    require(dependent.isdisjoint(results[1:]), "whether a key is seen cannot depend on its score")
