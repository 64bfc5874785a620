"""Finds the size of each dimension from the shapes of some arrays, and holds the arrays to their ranges."""

from collections.abc import Iterable, Mapping, Sequence

from stridewise.support import sizes
from stridewise.support.sizes import Dim, Int, Point, Refused, Size

# A label, the shape that is declared, and the one that is given.
Shapes = Sequence[tuple[str, Sequence[Int], Sequence[int]]]


def bind(dims: Iterable[Dim], shapes: Shapes, given: Mapping[str, int] | None = None) -> Point:
    """`given` has the dimensions that no axis shows."""
    values = dict(given or {})
    sources = dict.fromkeys(values, "it")
    for label, declared, actual in shapes:
        if len(declared) != len(actual):
            raise Refused(f"{label} has shape {tuple(actual)}, but it must have shape {tuple(declared)}")
        for axis, (size, length) in enumerate(zip(declared, actual)):
            if (shown := _linear(size)) and shown[0].name not in values:
                dim, factor, offset = shown
                values[dim.name] = (length - offset) // factor
                sources[dim.name] = from_axis(label, actual, axis)
    for dim in dims:
        if dim.name not in values:
            raise Refused(f'no input has an axis that gives the size of dimension "{dim.name}"')
        if not admits(dim, values[dim.name]):
            raise out_of_range(dim, values[dim.name], sources[dim.name])
    point = Point(values)
    for label, declared, actual in shapes:
        if point(declared) != tuple(actual):
            found = ", ".join(f"{dim} is {values[dim.name]}" for dim in sizes.dims_of(declared))
            here = f", which is {point(declared)} where {found}" if found else ""
            raise Refused(
                f"{label} has shape {tuple(actual)}, but it must have shape {tuple(declared)}{here}"
            )
    return point


def admits(dim: Dim, size: int) -> bool:
    return dim.least <= size <= dim.greatest and size % dim.multiple_of == 0


def out_of_range(dim: Dim, size: int, source: str) -> Refused:
    step = f", in multiples of {dim.multiple_of}" if dim.multiple_of > 1 else ""
    return Refused(
        f'dimension "{dim.name}" has the range {dim.least}..{dim.greatest}{step}, but '
        f"{source} is {size}; pass a size in it, or compile for another"
    )


def from_axis(label: str, shape: Sequence[int], axis: int) -> str:
    """A `source` for `out_of_range`."""
    return f"{label} has shape {tuple(shape)}, so from its axis {axis} it"


def axis_name(input: str, axis: int) -> str:
    """For a dimension that neither the model nor the user has named."""
    return f"{input}_axis{axis}"


def shown_by(shapes: Iterable[Sequence[Int]]) -> set[Dim]:
    """The dimensions that `bind` can find in arrays of these shapes."""
    return {shown[0] for shape in shapes for size in shape if (shown := _linear(size))}


def _linear(size: Int) -> tuple[Dim, int, int] | None:
    """(dim, factor, offset), if the size is dim * factor + offset."""
    if isinstance(size, Dim):
        return size, 1, 0
    if not isinstance(size, Size) or len(dims := sizes.dims_of(size)) > 1:
        return None
    offset = sizes.constant_of(size)
    factor = sizes.quotient(size - offset, dims[0])
    return (dims[0], factor, offset) if isinstance(factor, int) else None
