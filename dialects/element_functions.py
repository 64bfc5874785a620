"""Private functions of rank-0 tensors, which an anchor applies to its elements. Equal ones are shared."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.op import Op, Pointwise, require
from stridewise.dialects.tensor_type import TensorType, dtype_of, shape_of
from stridewise.support import dtypes


def define(stem: str, types: Iterable[np.dtype], compute: Callable[..., Sequence[ir.Value]]) -> str:
    """Names a function whose body `compute` builds from its arguments. It goes before the current one."""
    user = ir.InsertionPoint.current.block.owner
    inputs = [TensorType.dense(dtype, ()).to_mlir() for dtype in types]
    symbols = ir.SymbolTable(user.operation.parent)
    with ir.Location.unknown():
        function = func.FuncOp(stem, (inputs, []), visibility="private", ip=ir.InsertionPoint(user))
        end = func.ReturnOp([], ip=ir.InsertionPoint(function.add_entry_block()))
        try:
            with ir.InsertionPoint(end):
                func.ReturnOp(list(compute(*function.arguments)))
        except BaseException:
            function.erase()
            raise
    end.erase()
    modules.update_signature(function)
    for number in itertools.count():
        name = f"{stem}_{number}"
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        if name not in symbols:
            break
        if symbols[name].get_asm(use_local_scope=True) == function.get_asm(use_local_scope=True):
            function.erase()
            break
    return name


def named(op: Op, name: str) -> func.FuncOp:
    """The function that an op refers to, in a module that is otherwise valid."""
    symbols = ir.SymbolTable(op.operation.parent.parent)
    require(name in symbols, f"there is no function @{name}")
    function = symbols[name]
    is_private = isinstance(function, func.FuncOp) and function not in modules.graphs(function.parent)
    require(is_private and not function.is_external, f"@{name} is not a private function with a body")
    return function


def verify_body(function: func.FuncOp, what: str) -> None:
    for op in modules.body(function):
        is_pointwise = isinstance(op, Pointwise | ops.Constant) and not isinstance(op, ops.Check)
        require(is_pointwise, f"{what} cannot hold {op.operation.name}")
    values = [*function.arguments, *(op.result for op in modules.body(function))]
    require(not any(map(shape_of, values)), f"{what} works on single elements, of rank 0")


def verify_cell(op: ops.Recurrence) -> None:
    function, states = named(op, op.cell), [dtypes.F32] * shape_of(op.input)[0]
    verify_body(function, "a cell")
    given = [dtypes.F32] * op.gates + states + [dtype_of(x) for x, _ in op.cell_operands]
    require(
        list(map(dtype_of, (*function.arguments, *modules.returned(function)))) == given + states
        and len(function.arguments) == len(given),
        f"@{op.cell} must take each gate's sum, each state and each operand's gates, and give each state",
    )
    is_narrow = (dtypes.is_half(dtype_of(each.result)) for each in modules.body(function))
    require(not any(is_narrow), "a cell cannot compute in 16 bits")
