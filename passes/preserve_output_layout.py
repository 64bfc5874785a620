"""Fixes the function's result types, which every later pass must honour."""

from collections.abc import Mapping, Sequence

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.tensor_type import TensorType, type_of
from stridewise.errors import Error
from stridewise.passes.relayout import conform
from stridewise.passes.rewrite import apply_patterns, pattern
from stridewise.support.sizes import Size

Policy = str | Sequence[int]


def preserve_output_layout(graph: func.FuncOp, *, layout: str | Mapping[str, Policy] = "preserve") -> None:
    """Gives each result the strides that NumPy would, or the ones asked for, copying only where it must."""
    names = modules.output_names(graph)
    policies = dict(layout) if isinstance(layout, Mapping) else dict.fromkeys(names, layout)
    known = set(names)
    if unknown := [name for name in policies if name not in known]:
        raise Error(f'output_layout names "{unknown[0]}", but the outputs are {names}')
    contract = [
        _result_type(name, type_of(value), policies.get(name, "preserve")).to_mlir()
        for name, value in zip(names, modules.returned(graph))
    ]
    graph.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(graph.type.inputs, contract))
    apply_patterns(graph, [meet_result_types])


@pattern(func.ReturnOp)
def meet_result_types(terminator: func.ReturnOp) -> func.ReturnOp | None:
    contract = terminator.operation.parent.opview.type.results
    if all(value.type == spelling for value, spelling in zip(terminator.operands, contract)):
        return None
    return func.ReturnOp([conform(value, spelling) for value, spelling in zip(terminator.operands, contract)])


def _result_type(name: str, natural: TensorType, policy: Policy) -> TensorType:
    if isinstance(policy, str):
        if policy not in ("preserve", "dense"):
            raise Error(f'output layout "{policy}" is not known; use "preserve", "dense" or strides')
        # PyTorch cannot hold a negative stride. On an axis of size 1, its sign makes no difference.
        if policy == "dense" or natural.layout.has_negative_stride:
            return TensorType.dense(natural.dtype, natural.shape)
        return TensorType(natural.dtype, Layout(natural.shape, tuple(map(abs, natural.layout.strides))))
    try:
        strides = tuple(s if isinstance(s, Size) else s.__index__() for s in policy)
        wanted = TensorType(natural.dtype, Layout(natural.shape, strides))
    except (AttributeError, TypeError):
        raise Error(f'output "{name}": the layout {policy!r} is neither a word nor strides') from None
    if len(policy) != len(natural.shape):
        raise Error(f'output "{name}" has shape {natural.shape}, which strides {tuple(policy)} do not fit')
    if wanted.layout.may_overlap and not wanted.matches(natural):
        raise Error(
            f'output "{name}": with strides {tuple(policy)}, elements of {natural.shape} would overlap'
        )
    return wanted
