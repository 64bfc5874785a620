"""The keywords `dims` and `shapes`, in which a size may be a number, a `Dim` or a pair (least, greatest)."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.dialects.building import arguments
from stridewise.dialects.layout import Shape
from stridewise.errors import Error
from stridewise.support import sizes
from stridewise.support.binding import axis_name
from stridewise.support.sizes import Dim, Int

GivenSize = Int | tuple[int, int]
GivenShapes = Mapping[str, Sequence[GivenSize]]
GivenDims = Mapping[str, GivenSize]
# A size, the name of a symbolic dimension, or None for an unnamed one.
Dimension = int | str | None
# For each input, or None if even its rank is unknown.
Declared = Mapping[str, Sequence[Dimension] | None]


def is_placeholder(name: str) -> bool:
    """Converters write these for any open axis, so they say nothing of which axes are equal."""
    return bool(re.fullmatch(r"\?*|-1|None", name))


def without_loose_names(axes: Sequence[Dimension], given: object) -> list[Dimension]:
    """An input's axes, without placeholders and the names to which its given shape gives several sizes."""
    pairs = set(zip(axes, map(str, given if isinstance(given, tuple | list) else ())))
    names = [name for name, _ in pairs]
    return [None if isinstance(x, str) and (is_placeholder(x) or names.count(x) > 1) else x for x in axes]


def normalized(
    shapes: GivenShapes, dims: GivenDims, declared: Declared, steps: Mapping[str, int] | None = None
) -> tuple[dict[str, Shape], dict[str, Int]]:
    """With a `Dim` for each pair. It is named as the model names that axis, or else after the input.

    `steps` has the `multiple_of` that a pair takes, by name.
    """

    def ranged(given: Any, name: str) -> Any:
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        return Dim(name, *given, multiple_of=(steps or {}).get(name, 1)) if is_pair else given

    by_input = {}
    for name, shape in shapes.items():
        what, axes = f'the shape of input "{name}"', dict(enumerate(declared.get(name) or ()))
        listed = shape if isinstance(shape, tuple | list) else _checked(shape, what)
        names = (axes.get(axis) for axis in range(len(listed)))
        symbols = [x if isinstance(x, str) else axis_name(name, axis) for axis, x in enumerate(names)]
        by_input[name] = _checked(list(map(ranged, listed, symbols)), what)
    by_symbol = {name: _checked([ranged(x, name)], f'dimension "{name}"')[0] for name, x in dims.items()}
    sizes.require_one_range_each(sizes.dims_of([*by_input.values(), *by_symbol.values()]))
    return by_input, by_symbol


def _checked(shape: object, what: str) -> Shape:
    try:
        return arguments.shape(shape)
    except Error as error:
        raise Error(f"{what}: {error}") from None
