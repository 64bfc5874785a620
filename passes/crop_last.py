"""An epilogue cannot follow its convolution through a slice, such as trims a transposed convolution's edges.

So it is computed on the edges too, and the slice comes after it.
"""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import Pointwise
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis.crops import crop_behind
from stridewise.passes.rewrite import Pattern, apply_patterns
from stridewise.support import dtypes


def crop_last(graph: func.FuncOp) -> None:
    """Moves a slice that trims a convolution's result past the pointwise ops that follow it."""
    apply_patterns(graph, [Pattern((ops.Elementwise, ops.Where), _before_the_crop)])


def _before_the_crop(op: Pointwise) -> ir.Value | None:
    crops = [crop_behind(x) for x in op.operands]
    first = next(filter(None, crops), None)
    # What is computed for the edges must not be able to fail, as an integer's division can.
    if first is None or any(dtypes.is_integer(dtype_of(x)) for x in op.operands):
        return None
    whole = shape_of(first.input)
    cut = [axis for axis, size in enumerate(shape_of(op.result)) if size != whole[axis]]
    # Any other operand is the same all along the axes that are cut.
    varying = {
        x: crop for x, crop in zip(op.operands, crops) if not set(cut) <= set(layout_of(x).repeated_axes)
    }
    if not all(
        crop and (crop.starts, shape_of(crop.input)) == (first.starts, whole) for crop in varying.values()
    ):
        return None
    g = BuilderAt(op)
    operands = [
        Tensor(g, crop.input)
        if (crop := varying.get(x))
        else g.broadcast(Tensor(g, views.without_repeats(x, cut)), whole)
        for x in op.operands
    ]
    layout = Layout.dense(whole, layout_of(first.input).order)
    result = build(g, type(op), *operands, layout=layout, **op.parameters)
    return value_of(g.layout_like(build(g, ops.Slice, result, **first.parameters), Tensor(g, op.result)))
