"""Applies `input_strides` to a graph that was built with others."""

from collections.abc import Mapping, Sequence

from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects.building import arguments
from stridewise.dialects.layout import Layout
from stridewise.dialects.tensor_type import TensorType, layout_of, type_of
from stridewise.errors import Error
from stridewise.passes.relayout import relayout


def set_input_strides(graph: func.FuncOp, *, strides: Mapping[str, Sequence[int]]) -> None:
    """Gives inputs new strides. Their views follow, so this comes before the result types are fixed."""
    inputs = dict(zip(modules.input_names(graph), graph.arguments))
    for name, given in strides.items():
        if name not in inputs:
            raise Error(f'input_strides names "{name}", but the inputs are {list(inputs)}')
        steps = arguments.sizes(given, f'the strides of input "{name}"')
        old = type_of(inputs[name])
        if len(steps) != len(old.shape):
            raise Error(f'input "{name}" has shape {old.shape}, which strides {steps} do not fit')
        inputs[name].set_type(TensorType(old.dtype, Layout(old.shape, steps)).to_mlir())
    relayout(graph, lambda op: layout_of(op.result), keep_results=False)
