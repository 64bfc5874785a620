"""Checks the rules for shapes and layouts, which IRDL cannot state."""

import collections

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import element_functions, loops, memory_plan, ops, ranges, score_functions, state
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.locations import blame
from stridewise.dialects.op import SCHEDULE, Anchor, Compute, Op, is_text, require
from stridewise.dialects.tensor_type import layout_of, type_of
from stridewise.errors import Error
from stridewise.support import sizes

_SCHEDULE_RULE = f"{SCHEDULE} must be a dictionary on an anchor, such as a matmul"


def verify(module: ir.Module | ir.Operation) -> None:
    callers: list[ops.Attention | ops.Recurrence] = []
    functions = modules.functions(module)
    generated = {each for each in functions if each.is_external and modules.KERNEL in each.attributes}
    for function in (each for each in functions if each not in generated):
        with blame(function.location):
            require(function.sym_name.value, "a function must have a name")
            require(len(function.body.blocks) == 1, "a function must have a body of one block")
            for argument in function.arguments:
                type_of(argument)
            require(
                isinstance(list(function.entry_block)[-1], func.ReturnOp), "a function must end in a return"
            )
            _verify_names(function)
            _verify_marks(function)
        for op in modules.body(function):
            with blame(op.location):
                if SCHEDULE in op.attributes:
                    is_sound = isinstance(op, Anchor) and isinstance(op.attributes[SCHEDULE], ir.DictAttr)
                    require(is_sound, _SCHEDULE_RULE)
                if not isinstance(op, func.CallOp):
                    _verify_op(op)
            callers += [op] if isinstance(op, ops.Attention | ops.Recurrence) else []
        with blame(function.location):
            sizes.require_one_range_each(ranges.dims_in(function))
        loops.verify(function)
        state.verify(function)
    for op in callers:
        with blame(op.location):
            if isinstance(op, ops.Attention):
                score_functions.verify(op)
            else:
                element_functions.verify_cell(op)
    # The plan's rules depend on the kernels' bodies, without which no program can be made of it either.
    for graph in () if generated else modules.graphs(module):
        memory_plan.verify(graph)


def _verify_marks(kernel: func.FuncOp) -> None:
    require(SCHEDULE not in kernel.attributes, _SCHEDULE_RULE)
    for name in (modules.CONSTANTS, modules.OVERWRITTEN, modules.ROUNDED):
        if (marked := kernel.attributes.get(name)) is not None:
            kind, types = (
                ("results", kernel.type.results)
                if name == modules.ROUNDED
                else ("arguments", kernel.type.inputs)
            )
            is_sound = isinstance(marked, ir.DenseI64ArrayAttr) and set(marked) <= set(range(len(types)))
            require(is_sound, f"{name} must be an array<i64> of positions of the kernel's {kind}")


def _verify_names(function: func.FuncOp) -> None:
    for key in ("arg_attrs", "res_attrs"):
        if key not in function.attributes:
            continue
        for entry in function.attributes[key]:
            require(modules.NAME not in entry or is_text(entry[modules.NAME]), f"{modules.NAME} must be text")
    for kind, names in (("input", modules.input_names(function)), ("output", modules.output_names(function))):
        for name, count in collections.Counter(names).most_common(1):
            require(count == 1, f'{count} {kind}s are named "{name}"')


def _verify_op(op: ir.OpView) -> None:
    require(isinstance(op, Op), f"{op.operation.name} is not an op of the sw dialect")
    for name, parameter in op.PARAMETERS.items():
        if name in op.attributes and not parameter.accepts(op.attributes[name]):
            raise Error(f'attribute "{name}" cannot be {op.attributes[name]}')
    if isinstance(op, ops.Check):
        require(next(op.result.uses, None) is None, "the result of a check cannot be used")
    declared, inferred = type_of(op.result), op.inferred_type()
    if isinstance(op, Compute):
        same = (declared.dtype, declared.shape) == (inferred.dtype, inferred.shape)
        require(same, f"the result must have the shape and element type of {inferred}")
        require(
            not declared.layout.may_overlap, f"a computed result cannot overlap itself, as {declared} does"
        )
        if isinstance(op, ops.Concat) and op.in_place:
            slices = (
                layout.matches(Layout(layout.shape, declared.layout.strides))
                for layout in map(layout_of, op.operands)
            )
            require(all(slices), "the operands of a concat in place must have its result's strides")
    else:
        require(declared.matches(inferred), f"the result must be {inferred}")
