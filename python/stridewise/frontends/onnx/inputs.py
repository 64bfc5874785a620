"""Gives each of a model's inputs a shape, whose sizes are fixed or have ranges."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

import onnx

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.layout import Shape
from stridewise.errors import Error, quoted
from stridewise.frontends.dimensions import Dimension, GivenDims, GivenShapes, normalized, without_loose_names
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.support import size_text
from stridewise.support.sizes import UNBOUNDED, Dim, Int, Point

Shapes = Mapping[str, Sequence[int]]


def run_time_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the initializers as inputs too."""
    stored = {tensor.name for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    return [value for value in graph.input if value.name not in stored]


def declare_inputs(
    graph: Graph, model: onnx.GraphProto, shapes: GivenShapes, dims: GivenDims, strides: Shapes
) -> dict[str, Tensor]:
    values = run_time_inputs(model)
    declared = {value.name: dimensions(value) for value in values}
    symbols = {size: None for sizes in declared.values() for size in sizes or () if isinstance(size, str)}
    require_known("shapes", shapes, "input", declared)
    require_known("input_strides", strides, "input", declared)
    require_known("dims", dims, "symbolic dimension", symbols)

    tied = declared | {name: without_loose_names(x, shapes[name]) for name in shapes if (x := declared[name])}
    given, named = normalized(shapes, dims, tied)
    bound = _agreed_sizes(declared, given) | _bind_symbols(tied, given, named)
    bound |= derived_symbols([symbol for symbol in symbols if symbol not in bound], bound)
    _require_bound({name: sizes for name, sizes in declared.items() if name not in given}, bound)
    tensors = {}
    for value in values:
        name = value.name
        shape = given.get(name, [bound[d] if isinstance(d, str) else d or 0 for d in tied[name] or ()])
        try:
            tensors[name] = graph.input(
                name, shape, dtype_for(value.type.tensor_type.elem_type), strides.get(name)
            )
        except Error as error:
            raise Error(f'input "{name}": {error}') from None
    return tensors


def dimensions(value: onnx.ValueInfoProto) -> list[Dimension] | None:
    """None if even the rank is unknown."""
    if not value.type.HasField("tensor_type"):
        raise Error(
            f'input "{value.name}" is not a tensor; for a sequence or an optional, use sw.InferenceSession'
        )
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param.strip("?") or None
        for d in value.type.tensor_type.shape.dim
    ]


def _agreed_sizes(
    declared: Mapping[str, list[Dimension] | None], given: Mapping[str, Shape]
) -> dict[str, Int]:
    """Even a placeholder sizes the inputs that have no shape, if all its given axes have one size."""
    pairs = {pair for name, shape in given.items() for pair in zip(declared[name] or (), shape)}
    names = [name for name, _ in pairs]
    return {name: size for name, size in pairs if isinstance(name, str) and names.count(name) == 1}


def _bind_symbols(
    declared: Mapping[str, list[Dimension] | None], given: Mapping[str, Shape], dims: Mapping[str, Int]
) -> dict[str, Int]:
    bound = dict(dims)
    bound_by = dict.fromkeys(bound, "`dims`")
    for name, shape in given.items():
        expected = declared[name]
        if expected is None:
            continue
        mismatch = f'input "{name}" has shape {_text(expected)} in the model, so it cannot be {_text(shape)}'
        if len(shape) != len(expected):
            raise Error(f"{mismatch}; pass a shape of rank {len(expected)}")
        for axis, (dimension, size) in enumerate(zip(expected, shape)):
            if isinstance(dimension, int) and dimension != size:
                raise Error(f"{mismatch}: axis {axis} is fixed at {dimension}")
            if isinstance(dimension, str):
                source = bound_by.setdefault(dimension, f'the shape of input "{name}"')
                if bound.setdefault(dimension, size) != size:
                    raise Error(f'{mismatch}: {source} makes dimension "{dimension}" {bound[dimension]}')
    return bound


def derived_symbols(symbols: Sequence[str], bound: Mapping[str, Int]) -> dict[str, Int]:
    """Exporters name a dimension by its expression, such as "past_length + length"."""
    others = {name: Dim(name, 0, UNBOUNDED) for name in bound if name.isidentifier()}
    derived: dict[str, Int] = {}
    for symbol in symbols:
        with contextlib.suppress(Error, ZeroDivisionError):
            if not isinstance(size := size_text.parse_size(symbol, others), int):
                derived[symbol] = Point(bound)(size)
    return derived


def _require_bound(declared: Mapping[str, list[Dimension] | None], bound: Mapping[str, Int]) -> None:
    for name, sizes in declared.items():
        if sizes is None or None in sizes:
            what = "no shape" if sizes is None else f"shape {_text(sizes)}, with an unnamed dimension,"
            remedy = f'pass shapes={{"{name}": (...)}} or --shape {name}=...'
            raise Error(f'input "{name}" has {what} in the model; {remedy}')
    unbound: dict[str, str] = {}
    for name, sizes in declared.items():
        for symbol in sizes or ():
            if isinstance(symbol, str) and symbol not in bound:
                unbound.setdefault(symbol, name)
    if unbound:
        listed = ", ".join(f'dimension "{symbol}" of input "{name}"' for symbol, name in unbound.items())
        keywords = ", ".join(f'"{symbol}": N' for symbol in unbound)
        flags = " ".join(f"--dim {symbol}=N" for symbol in unbound)
        raise Error(
            f"no size is given for {listed}; pass dims={{{keywords}}} or {flags}, or whole shapes. "
            "N may be a range: (1, 512) in Python, and 1..512 in a command"
        )


def require_known(keyword: str, given: Mapping[str, object], what: str, known: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise Error(f"`{keyword}` must be a dict with the name of each {what} as a key, not {given!r}")
    for name in given:
        if name not in known:
            raise Error(
                f'`{keyword}` names "{name}", but the model has no such {what}; it has {quoted(known)}'
            )


def _text(sizes: Sequence[Dimension | Int]) -> str:
    return f"({', '.join('?' if size is None else str(size) for size in sizes)})"
