"""Gives a large matmul of narrow elements whole, aligned vectors to load."""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import Builder, BuilderAt
from stridewise.dialects.building.tensor import Tensor, building, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.tensor_type import TensorType, dtype_of, layout_of, shape_of
from stridewise.passes.analysis.compile_time import compile_time_values, decoded_weights
from stridewise.passes.analysis.copy_cost import (
    elements_in_a_vector,
    loads_widely,
    repays_packing,
    summed_axis,
)
from stridewise.passes.cleanup import erase_dead_ops, merge_duplicates
from stridewise.support import dtypes, sizes

# A smaller weight loads in no more time than a launch takes, however it lies.
_SMALLEST_PADDED_WEIGHT = 1 << 16
# The padded result of a shorter sum costs more to copy than the wide loads save.
_SHORTEST_SUM_WITH_PADDED_RESULT = 256


def pack_factors(graph: func.FuncOp, *, precision: str | None = None) -> None:
    """Pads or copies the factors of a large matmul, where they would not load as whole vectors."""
    narrowed = (dtypes.F32,) if precision in ("f16", "bf16") else ()
    matmuls = [op for op in modules.body(graph) if isinstance(op, ops.Matmul)]
    unaligned = [
        op
        for op in matmuls
        if (
            dtypes.is_half(dtype_of(op.input))
            or dtypes.is_e4m3(dtype_of(op.input))
            or dtype_of(op.input) in (dtypes.I8, *narrowed)
        )
        and not all(loads_widely(op, at, layout_of(x)) for at, x in enumerate(op.operands))
    ]
    if not unaligned:
        return
    constants, decoded = compile_time_values(graph), decoded_weights(graph)
    packed = [
        _pack(op, constants)
        for op in unaligned
        if op.result not in constants and decoded.isdisjoint(op.operands)
    ]
    if any(packed):
        erase_dead_ops(graph)
        merge_duplicates(graph)


def _pack(op: ops.Matmul, constants: set[ir.Value]) -> bool:
    vector, depth = elements_in_a_vector(op), shape_of(op.input)[-1]
    inner = [_axis_to_pack(op, at, x in constants) for at, x in enumerate(op.operands)]
    if inner == [None, None]:
        return False
    # Zeros along K must meet zeros. Those along another axis give results that are then left out.
    more_depth = -depth % vector if any(axis == summed_axis(op, at) for at, axis in enumerate(inner)) else 0
    g, operands = BuilderAt(op), []
    for at, (x, axis) in enumerate(zip(op.operands, inner)):
        extra = [0] * len(shape_of(x))
        extra[summed_axis(op, at)] = more_depth
        if axis is not None:
            extra[axis] = -shape_of(x)[axis] % vector
        operands.append(x if axis is None and not more_depth else _packed(g, x, extra, axis))
    if all(shape_of(x)[-2 + at] == shape_of(op.result)[-2 + at] for at, x in enumerate(operands)):
        op.operands[0], op.operands[1] = operands
        return True
    shape = (*shape_of(operands[0])[:-1], shape_of(operands[1])[-1])
    with building(g):
        padded = op.rebuild(operands, Layout.dense(shape, layout_of(op.result).order))
        rank = len(shape)
        wanted = ops.Slice.build(padded, starts=(0,) * rank, steps=(1,) * rank, shape=shape_of(op.result))
        op.result.replace_all_uses_with(ops.Contiguous.build(wanted, layout=layout_of(op.result)))
    return True


def _axis_to_pack(op: ops.Matmul, position: int, is_constant: bool) -> int | None:
    """Which axis of a factor its packed form has innermost, if it should have one."""
    layout, k = layout_of(op.operands[position]), summed_axis(op, position)
    other = 2 * layout.rank - 3 - k
    if (
        loads_widely(op, position, layout)
        or not sizes.is_fixed(layout.shape[k])
        or {k, other} & {*layout.repeated_axes}
    ):
        return None
    if is_constant:
        is_worth = repays_packing(op, position) or sizes.usual(layout.span) >= _SMALLEST_PADDED_WEIGHT
        return k if is_worth and views.is_fixed(op.operands[position]) else None
    if not repays_packing(op, position):
        return None
    # A copy that also transposed would load or store single elements far apart.
    if layout.strides[other] != 1 or layout.strides[k] == 1 or dtype_of(op.input).itemsize == 1:
        return k
    is_long = layout.shape[k] >= _SHORTEST_SUM_WITH_PADDED_RESULT
    return other if is_long and sizes.is_fixed(layout.shape[other]) else None


def _packed(g: Builder, x: ir.Value, extra: Sequence[int], inner: int | None) -> ir.Value:
    layout = layout_of(x)
    order = sorted(layout.order, key=lambda axis: axis == inner)
    with building(g):
        once = views.without_repeats(x, [axis for axis in layout.repeated_axes if not extra[axis]])
        wanted = Layout.dense([size + more for size, more in zip(shape_of(once), extra)], order)
        if any(extra):
            packed = value_of(g.pad(Tensor(g, once), [(0, more) for more in extra]))
            packed.set_type(TensorType(dtype_of(x), wanted).to_mlir())
        else:
            remark = (
                f"a product reads each element many times, and strides {layout.strides} allow no wide loads"
            )
            packed = ops.Contiguous.build(once, layout=wanted, remark=remark)
    return value_of(g.broadcast(Tensor(g, packed), [size + more for size, more in zip(layout.shape, extra)]))
