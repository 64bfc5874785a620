"""A graph's dimensions, what it requires of them, and giving them other values."""

from collections.abc import Iterable

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import memory_plan, size_attributes
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import Op, require
from stridewise.dialects.tensor_type import TensorType, from_mlir, type_of
from stridewise.support import size_text, sizes
from stridewise.support.sizes import Dim, Point, Requirement

# On a graph: the conditions on its dimensions, without which the model is not valid.
REQUIRES = "sw.requires"


def dims_in(function: func.FuncOp) -> tuple[Dim, ...]:
    """The inputs' come first."""
    body = modules.body(function)
    types = dict.fromkeys(x.type for x in (*function.arguments, *(r for op in body for r in op.results)))
    layouts = (from_mlir(each).layout for each in types)
    found = [*((x.shape, x.strides) for x in layouts), [each.condition for each in requirements(function)]]
    return sizes.dims_of(found + [list(op.changing_parameters.values()) for op in body if isinstance(op, Op)])


def requirements(graph: func.FuncOp) -> list[Requirement]:
    found, entries = [], graph.attributes.get(REQUIRES, [])
    require(isinstance(entries, ir.ArrayAttr | list), f"{REQUIRES} must be an array")
    for each in entries:
        text, reason = (size_attributes.entry(each, key, ir.StringAttr).value for key in ("that", "reason"))
        found.append(Requirement(size_text.parse_condition(text, size_attributes.read_dims(each)), reason))
    return found


def add_requirements(graph: func.FuncOp, added: Iterable[Requirement]) -> None:
    entries = list(graph.attributes[REQUIRES]) if REQUIRES in graph.attributes else []
    present = {each["that"].value for each in entries}
    for condition, reason in added:
        if not sizes.known(condition) and (text := str(condition)) not in present:
            present.add(text)
            dims = ir.Attribute.parse(size_attributes.spell_dims(sizes.dims_of(condition)), graph.context)
            words = {"that": text, "reason": reason}
            fields = {key: ir.StringAttr.get(value, graph.context) for key, value in words.items()}
            entries.append(ir.DictAttr.get(fields | {"dims": dims}, graph.context))
    if entries:
        graph.attributes[REQUIRES] = ir.ArrayAttr.get(entries, graph.context)


def substitute(module: ir.Module, point: Point) -> None:
    """Gives some dimensions a size, or another expression. Each layout is evaluated, not derived anew."""
    with modules.working_on(module):
        memory_plan.erase(module)
        for function in modules.functions(module):
            substitute_in(function, point)


def substitute_in(function: func.FuncOp, point: Point) -> None:
    required = requirements(function)
    sizes.check(required, point)
    if required:
        del function.attributes[REQUIRES]
    add_requirements(function, (Requirement(point(condition), reason) for condition, reason in required))
    body = modules.body(function)
    for op in body:
        for name, value in op.changing_parameters.items() if isinstance(op, Op) else ():
            encode = op.PARAMETERS[name].encode
            assert encode
            op.attributes[name] = encode(point(value))
    for value in (*function.arguments, *(result for op in body for result in op.results)):
        if not (old := type_of(value)).layout.is_fixed:
            value.set_type(
                TensorType(old.dtype, Layout(point(old.shape), point(old.layout.strides))).to_mlir()
            )
    modules.update_signature(function)
