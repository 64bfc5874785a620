"""Finds attention that a model spells out: a matmul, pointwise ops, a softmax and a matmul."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, score_functions, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, value_of
from stridewise.dialects.op import SPARE_OPERANDS, Compute, Pointwise
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.decompose_attention import fits_a_kernel
from stridewise.passes.group_heads import group_heads
from stridewise.passes.rewrite import Pattern, apply_patterns

MOST_SCORE_OPS = 16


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
            scoring = _ops_between(product, softmax)
            results = (op.result for op in weighting)
            if scoring and fits_a_kernel(product.input, mix.result, product.operands[1], *results):
                return _attention(scoring, softmax, mix)
        return None

    apply_patterns(graph, [Pattern(ops.Matmul, raise_from_pieces), Pattern(ops.Attention, group_heads)])


def ops_behind(softmax: ops.Softmax) -> list[Compute]:
    """The softmax, the pointwise ops and concats that lead to it, and what they start from. Nearest first."""
    found: list[Compute] = [softmax]
    for op in found:
        if (op is softmax or isinstance(op, Pointwise | ops.Concat)) and len(found) < 4 * MOST_SCORE_OPS:
            producers = dict.fromkeys(views.storage(operand).owner for operand in op.operands)
            found += [each for each in producers if isinstance(each, Compute) and each not in found]
    return found


def _back_to_softmax(reader: Compute) -> list[Compute] | None:
    """The casts and copies behind a first operand, and then the softmax, if nothing else reads them."""
    op = views.storage(reader.input).owner
    if not isinstance(op, ops.Softmax | ops.Cast | ops.Contiguous) or not _keeps_matrices(reader.input):
        return None
    if len(list(views.readers(op.result))) > 1:
        return None
    if isinstance(op, ops.Softmax):
        return [op] if op.axes == (len(shape_of(op.result)) - 1,) else None
    earlier = _back_to_softmax(op)
    return earlier and [op, *earlier]


def _ops_between(product: ops.Matmul, softmax: ops.Softmax) -> list[Compute] | None:
    """The product and all that depends on it, if that all ends in the softmax and keeps matrices in place."""
    found: list[Compute] = [product]
    for op in found:
        for reader, position in views.readers(op.result):
            is_scoring = isinstance(reader, Pointwise) and not isinstance(reader, ops.Check)
            if not (is_scoring or (reader, position) == (softmax, 0)):
                return None
            if not _keeps_matrices(reader.operands[position]) or len(found) > MOST_SCORE_OPS:
                return None
            found += [reader] if is_scoring and reader not in found else []
    return modules.in_program_order(found)


def _keeps_matrices(value: ir.Value) -> bool:
    """Whether the views behind a value only regroup the batch axes."""
    base, chain = views.trace(value)
    return all(map(views.only_reshapes, chain)) and shape_of(base)[-2:] == shape_of(value)[-2:]


def _attention(scoring: list[Compute], softmax: ops.Softmax, mix: ops.Matmul) -> ir.Value | None:
    product, *pointwise = scoring
    read = (x for op in (*pointwise, softmax) for x in op.operands if views.storage(x).owner not in scoring)
    numbers = {x: views.uniform_constant(x) for x in read}
    operands = [x for x, number in numbers.items() if number is None]
    if len(operands) > SPARE_OPERANDS:
        return None

    def score(*arguments: ir.Value) -> list[ir.Value]:
        elements = dict(zip([product.result, *operands], arguments))
        elements |= {x: ops.Constant.of(n, dtype_of(x)) for x, n in numbers.items() if n is not None}

        def element(x: ir.Value) -> ir.Value:
            return elements[x if x in numbers else views.storage(x)]

        for op in pointwise:
            given = list(map(element, op.operands))
            is_copy = isinstance(op, ops.Contiguous)
            elements[op.result] = given[0] if is_copy else op.build(*given, **op.parameters)
        return list(map(element, softmax.operands))

    name = score_functions.define(map(dtype_of, [product.result, *operands]), score)
    g = BuilderAt(mix, ir.Location.fused([op.location for op in (*scoring, softmax, mix)]))
    q, k, v, *others = (Tensor(g, x) for x in (*product.operands, mix.operands[1], *operands))
    options = {flag: getattr(softmax, flag) for flag in ("masked_to_zero", "nan_to_zero")}
    options["precision"] = mix.precision if mix.precision == product.precision else None
    k = g.transpose(k, (*range(k.ndim - 2), -1, -2))
    result = build(g, ops.Attention, q, k, v, *others, score=name, dtype=mix.dtype, **options)
    return value_of(g.layout_like(g.reshape(result, shape_of(mix.result)), mix.result))
