"""A type rule may hold for only some sizes, as when a window must fit in an image. Runs must test those."""

from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ranges
from stridewise.dialects.locations import describe
from stridewise.dialects.op import Op, undecided_rules
from stridewise.support.sizes import Point, Requirement


def record_requirements(graph: func.FuncOp) -> None:
    """Lists on the graph what its ops need of the changing sizes, before any of them is rewritten."""
    if not ranges.dims_in(graph):
        return
    # Text may spell one type in many ways, which passes would take for different types.
    for function in modules.functions(graph.operation.parent):
        ranges.substitute_in(function, Point({}))
    found = []
    for op in modules.body(graph):
        with undecided_rules() as rules:
            if isinstance(op, Op):
                op.inferred_type()
        found += [Requirement(condition, describe(op.location) + reason) for condition, reason in rules]
    ranges.add_requirements(graph, found)
