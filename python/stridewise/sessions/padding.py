"""Decides whether a graph for larger inputs can stand in for one for smaller inputs.

It can if, given the small inputs in the leading corners of the large ones and anything at all around them,
every small result is the leading corner of the large one. That is proved op by op, from the results back.
"""

import numpy as np
from mlir import ir

from stridewise.dialects import interpreter, ops
from stridewise.dialects import module as modules
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import Op, Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.frontends.graph import Graph

Pair = tuple[ir.Value, ir.Value]


def stands_in_for(large: Graph, small: Graph) -> bool:
    functions = [modules.main_graph(graph._finished()) for graph in (small, large)]
    if modules.output_names(functions[0]) != modules.output_names(functions[1]):
        return False
    pending: list[Pair] = list(zip(*map(modules.returned, functions)))
    seen = set(zip(*(function.arguments for function in functions)))
    while pending:
        pair = pending.pop()
        if pair not in seen:
            seen.add(pair)
            premises = _premises(*pair)
            if premises is None:
                return False
            pending += premises
    return True


def _premises(small: ir.Value, large: ir.Value) -> list[Pair] | None:
    """The pairs that must be corners for this one to be, or None if that would not be enough."""
    if dtype_of(small) != dtype_of(large) or not _fits(small, large):
        return None
    if 0 in shape_of(small):
        return []
    a, b = small.owner, large.owner
    if isinstance(a, ops.Constant) or isinstance(b, ops.Constant):
        first, second = map(interpreter.constant_value, (small, large))
        agree = first is not None and second is not None and _is_corner(first, second)
        return [] if agree else None
    if _only_moves(a) or _only_moves(b):
        return _through_views(small, large)
    if not isinstance(a, Op) or type(a) is not type(b) or _attributes(a) != _attributes(b):
        return None
    pairs = list(zip(a.operands, b.operands))
    if not all(_fits(*pair) for pair in pairs):
        return None
    return (
        pairs if _keeps_padding_apart(a, [_grown_axes(*pair) for pair in [*pairs, (small, large)]]) else None
    )


def _keeps_padding_apart(op: Op, grown: list[set[int]]) -> bool:
    """`grown` has the padded axes of each operand, and then of the result."""
    if not any(grown) or isinstance(op, Pointwise | ops.Iota | ops.Scan):
        return True
    if isinstance(op, ops.Reduce | ops.Softmax | ops.Layernorm):
        return grown[0].isdisjoint(op.axes)
    if isinstance(op, ops.Gather | ops.Concat):
        return op.axis not in grown[0]
    if isinstance(op, ops.Pad):
        return not any(op.high[axis] for axis in grown[0])
    rank = len(shape_of(op.input)) if len(op.operands) else 0
    if isinstance(op, ops.Matmul):
        return rank - 1 not in grown[0]
    if isinstance(op, ops.Conv):
        return grown[0] == {0} and not grown[1]
    if isinstance(op, ops.Pool):
        return max(grown[0]) < rank - len(op.window)
    return False


def _through_views(small: ir.Value, large: ir.Value) -> list[Pair] | None:
    """Numbers the elements behind two chains of views, and looks at where the numbers arrive."""
    (small_source, small_views), (large_source, large_views) = _views_behind(small), _views_behind(large)
    if not _fits(small_source, large_source):
        return None
    same_views = [(type(view), view.parameters) for view in small_views] == [
        (type(view), view.parameters) for view in large_views
    ]
    if not same_views or _grown_axes(small_source, large_source):
        shape = shape_of(large_source)
        numbers = np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)
        seen = _viewed(_corner(numbers, shape_of(small_source)), small_views)
        if not _is_corner(seen, _viewed(numbers, large_views)):
            return None
    return [(small_source, large_source)]


def _only_moves(op: object) -> bool:
    return isinstance(op, View | ops.Contiguous)


def _views_behind(value: ir.Value) -> tuple[ir.Value, list[Op]]:
    views = []
    while _only_moves(value.owner):
        views.append(value.owner)
        value = value.owner.input
    return value, views[::-1]


def _viewed(array: np.ndarray, views: list[Op]) -> np.ndarray:
    for view in views:
        array = interpreter._meaning(view, array)
    return array


def _attributes(op: Op) -> dict[str, object]:
    return {name: getattr(op, name) for name, parameter in op.PARAMETERS.items() if parameter.encode}


def _fits(small: ir.Value, large: ir.Value) -> bool:
    sizes, room = shape_of(small), shape_of(large)
    return len(sizes) == len(room) and all(size <= most for size, most in zip(sizes, room))


def _grown_axes(small: ir.Value, large: ir.Value) -> set[int]:
    return {axis for axis, (size, room) in enumerate(zip(shape_of(small), shape_of(large))) if size != room}


def _corner(array: np.ndarray, shape: Shape) -> np.ndarray:
    return np.asarray(np.asarray(array)[tuple(slice(size) for size in shape)])


def _is_corner(small: np.ndarray, large: np.ndarray) -> bool:
    return np.asarray(small).tobytes() == _corner(large, np.shape(small)).tobytes()
