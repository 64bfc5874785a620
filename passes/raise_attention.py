"""Finds attention that a model spells out: a matmul, pointwise ops, a softmax and a matmul."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, value_of
from stridewise.dialects.op import Compute
from stridewise.dialects.tensor_type import shape_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.attention_pieces import fused_attention, keeps_rows, ops_behind, ops_between
from stridewise.passes.decompose_attention import fits_a_kernel
from stridewise.passes.group_heads import group_heads
from stridewise.passes.raise_quantized_attention import raise_quantized
from stridewise.passes.rewrite import Pattern, apply_patterns


def raise_attention(graph: func.FuncOp) -> None:
    """Makes one op of a matmul, pointwise ops, a softmax and a matmul, if nothing else reads between them."""
    if not any(isinstance(op, ops.Softmax | ops.Attention) for op in modules.body(graph)):
        return
    constants = compile_time_values(graph)

    def raise_from_pieces(mix: ops.Matmul) -> ir.Value | None:
        weighting = _back_to_softmax(mix)
        # Weights that are known when compiling leave a plain matmul.
        if not weighting or (softmax := weighting[-1]).result in constants:
            return None
        for product in (op for op in ops_behind(softmax) if isinstance(op, ops.Matmul)):
            scoring = ops_between(product, softmax)
            results = (op.result for op in weighting)
            if scoring and fits_a_kernel(product.input, mix.result, product.operands[1], *results):
                g = BuilderAt(mix, ir.Location.fused([op.location for op in (*scoring, mix)]))
                factors = [Tensor(g, x) for x in (*product.operands, mix.operands[1])]
                precision = mix.precision if mix.precision == product.precision else None
                result = fused_attention(g, scoring, mix, factors, precision=precision, dtype=mix.dtype)
                return None if result is None else value_of(g.layout_like(result, mix.result))
        return None

    def raise_from_codes(mix: ops.Matmul) -> ir.Value | None:
        return None if mix.input in constants else raise_quantized(mix)

    raising = [Pattern(ops.Matmul, each) for each in (raise_from_pieces, raise_from_codes)]
    apply_patterns(graph, [*raising, Pattern(ops.Attention, group_heads)])


def _back_to_softmax(reader: Compute) -> list[Compute] | None:
    """The casts and copies behind a first operand, and then the softmax, if nothing else reads them."""
    op = views.storage(reader.input).owner
    if not isinstance(op, ops.Softmax | ops.Cast | ops.Contiguous) or not keeps_rows(reader.input):
        return None
    if len(list(views.readers(op.result))) > 1:
        return None
    if isinstance(op, ops.Softmax):
        return [op] if op.axes == (len(shape_of(op.result)) - 1,) else None
    earlier = _back_to_softmax(op)
    return earlier and [op, *earlier]
