"""Removes copies. One that remains is an identity map, which fuses like any other."""

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops, views
from stridewise.dialects.op import Compute
from stridewise.dialects.tensor_type import layout_of
from stridewise.passes import history
from stridewise.passes.analysis.compile_time import compile_time_values, decoded_weights
from stridewise.passes.analysis.copy_cost import copy_pays
from stridewise.passes.rewrite import Pattern, apply_patterns, pattern


def eliminate_contiguous(graph: func.FuncOp) -> None:
    """Drops a copy, reads through it, or has its producer store in the wanted layout."""
    # Copying a constant costs nothing at run time, and is how a weight gets the layout that suits it.
    decoded = decoded_weights(graph)
    packed = {value for value in compile_time_values(graph) if _packs_a_factor(value, decoded)}
    apply_patterns(graph, [drop_redundant_copy, read_through_copies(packed), store_in_copied_layout])
    constants = compile_time_values(graph)
    for op in modules.body(graph):
        if isinstance(op, ops.Contiguous) and op.result not in constants:
            op.attributes["remark"] = ir.StringAttr.get(_why_kept(op))


@pattern(ops.Contiguous)
def drop_redundant_copy(copy: ops.Contiguous) -> ir.Value | None:
    """A copy into the layout that its operand already has is that operand."""
    if not layout_of(copy.input).matches(layout_of(copy.result)):
        return None
    history.explain(copy, "its operand already has these strides")
    return copy.input


def read_through_copies(kept: set[ir.Value]) -> Pattern:
    def read_through_copy(consumer: Compute) -> ir.Value | None:
        """Kernels take any strides, so a consumer can view the copy's operand instead."""
        for position, operand in enumerate(consumer.operands):
            copy = views.storage(operand).owner
            if not isinstance(copy, ops.Contiguous):
                continue
            if copy.result in kept or (ops.is_factor(consumer, position) and copy_pays(copy)):
                continue
            if (direct := views.before_copy(operand)) is not None:
                history.explain(copy, f"the {consumer.word} that follows reads its operand directly")
                operands = list(consumer.operands)
                operands[position] = direct
                return consumer.rebuild(operands)
        return None

    return Pattern(Compute, read_through_copy)


@pattern(ops.Contiguous)
def store_in_copied_layout(copy: ops.Contiguous) -> ir.Value | None:
    """A producer that only the copy reads can store where the copy would."""
    base, chain = views.trace(copy.input)
    producer = base.owner
    if not isinstance(producer, Compute) or any(reader != copy for reader, _ in views.readers(base)):
        return None
    layout = views.underive(chain, layout_of(copy.result))
    if layout is None:
        return None
    history.explain(copy, f"the {producer.word} before it stores in this layout instead")
    return views.replay(chain, producer.rebuild(list(producer.operands), layout))


def _why_kept(copy: ops.Contiguous) -> str:
    source, readers = layout_of(copy.input), [reader for reader, _ in views.readers(copy.result)]
    if copy_pays(copy):
        return f"a product reads each element many times, and strides {source.strides} allow no wide loads"
    if any(isinstance(reader, func.ReturnOp) for reader in readers):
        return f"an output needs strides {layout_of(copy.result).strides}, not {source.strides}"
    if any(isinstance(reader, func.CallOp) for reader in readers):
        return "a kernel that is already fused takes this layout"
    return f"with strides {source.strides}, the reshape that follows would not be a view"


def _packs_a_factor(value: ir.Value, decoded: set[ir.Value]) -> bool:
    copy = value.owner
    if not isinstance(copy, ops.Contiguous) or layout_of(copy.input).repeated_axes:
        return False
    reads = ((reader, at) for reader, at in views.readers(value) if isinstance(reader, Compute))
    return any(ops.is_factor(reader, at) or reader.result in decoded for reader, at in reads)
