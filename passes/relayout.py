"""The one way in which existing values change their layout."""

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import Compute, View
from stridewise.dialects.tensor_type import TensorType, dtype_of, from_mlir, layout_of, type_of
from stridewise.passes.rewrite import respell


def relayout(graph: func.FuncOp, choose: Callable[[Compute], Layout], *, keep_results: bool = True) -> None:
    """Gives each compute op, in order, the layout chosen for it, and derives the views anew.

    A `contiguous` is left where a reshape stops being a view, and where a call or the function's result
    types need the old layout.
    """
    # Listing them takes as long as there are kernels, and a kernel itself calls none.
    callees = modules.kernels(graph) if modules.calls(graph) else {}
    for op in [*modules.body(graph), modules.terminator(graph)]:
        with ir.InsertionPoint(op), op.location:
            if isinstance(op, Compute):
                _set_layout(op.result, choose(op))
            elif isinstance(op, View):
                _rederive(op)
            elif isinstance(op, ops.Update):
                _set_layout(op.result, layout_of(op.input))
            elif isinstance(op, func.CallOp):
                _conform_operands(op, callees[op.callee.value].type.inputs)
            elif isinstance(op, func.ReturnOp) and keep_results:
                _conform_operands(op, graph.type.results)
    modules.update_signature(graph)


def conform(value: ir.Value, spelling: ir.Type) -> ir.Value:
    """The value under the given type, copied if its layout is another."""
    wanted = from_mlir(spelling)
    if type_of(value).matches(wanted):
        return respell(value, spelling)
    return ops.Contiguous.build(value, layout=wanted.layout)


def _conform_operands(op: ir.OpView, spellings: Sequence[ir.Type]) -> None:
    for position, spelling in enumerate(spellings):
        op.operands[position] = conform(op.operands[position], spelling)


def _rederive(view: View) -> None:
    derived = view.derive(layout_of(view.input))
    if derived is None:
        view.operands[0] = ops.Contiguous.build(view.input)
        derived = view.inferred_type().layout
    _set_layout(view.result, derived)


def _set_layout(value: ir.Value, layout: Layout) -> None:
    if not layout.matches(layout_of(value)):
        value.set_type(TensorType(dtype_of(value), layout).to_mlir())
