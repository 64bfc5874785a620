"""Relates the shapes, ranges and strides on a command line to the dimensions that its model names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.cli import console
from stridewise.dialects import module as modules
from stridewise.dialects import ranges
from stridewise.errors import Error
from stridewise.frontends.reader import is_mlir_file, read_model
from stridewise.support import size_text, sizes
from stridewise.support.sizes import Dim, Int

Shapes = dict[str, tuple[Int, ...]]


def resolve_sizes(model: str, keywords: Mapping[str, Any], given: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The keywords that change: `shapes`, with those of the given arrays, and whatever has expressions."""
    shapes, dims = keywords.get("shapes", {}), _evaluated(keywords.get("dims", {}))
    # A graph in MLIR has its shapes or ranges already, and a run holds the arrays to them.
    if not is_mlir_file(model):
        of_arrays = {name: array.shape for name, array in given.items()}
        is_fixed = sizes.is_fixed([*shapes.values(), *dims.values()])
        shapes = of_arrays | shapes if is_fixed else _with_symbols(model, of_arrays, shapes, dims)
    resolved: dict[str, Any] = {key: x for key, x in {"shapes": shapes, "dims": dims}.items() if x}
    for keyword in ("input_strides", "output_layout"):
        layouts = keywords.get(keyword)
        if isinstance(layouts, dict) and any(map(_has_names, layouts.values())):
            module = read_model(model, shapes=shapes, dims=dims)
            known = {dim.name: dim for dim in ranges.dims_in(modules.main_graph(module))}
            resolved[keyword] = {name: _parsed(layout, known) for name, layout in layouts.items()}
    return resolved


def _evaluated(dims: Mapping[str, Int | str]) -> dict[str, Int]:
    """One that is text is an expression of those that are not."""
    plain = {name: size for name, size in dims.items() if not isinstance(size, str)}
    stand_ins = {name: Dim(name, 0, sizes.UNBOUNDED) for name in plain}
    try:
        texts = {name: size_text.parse_size(x, stand_ins) for name, x in dims.items() if isinstance(x, str)}
    except Error as error:
        raise console.UsageError(
            f"--dim takes a size, a range, or an expression of others: {error}"
        ) from None
    return plain | {name: sizes.Point(plain)(size) for name, size in texts.items()}


def _with_symbols(model: str, of_arrays: Shapes, shapes: Shapes, dims: Mapping[str, Int]) -> Shapes:
    """A range is named as the model names its axis. An array fixes only the axes that have no range."""
    from stridewise.frontends.onnx import inputs, model_file

    values = inputs.run_time_inputs(model_file.load(model)[0].graph)
    declared = {value.name: inputs.dimensions(value) or () for value in values}

    def symbols(name: str, shape: Sequence[Int]) -> list[tuple[str | None, Int]]:
        axes = dict(enumerate(declared.get(name, ())))
        return [
            (x if isinstance(x := axes.get(axis), str) else None, size) for axis, size in enumerate(shape)
        ]

    named = {name: tuple(_renamed(*axis) for axis in symbols(name, shape)) for name, shape in shapes.items()}
    every = (axis for name, shape in [*of_arrays.items(), *named.items()] for axis in symbols(name, shape))
    bound = {symbol: size for symbol, size in every if symbol} | dict(dims)
    ranged = {
        name: x
        for name, x in (bound | inputs.derived_symbols(list(bound), bound)).items()
        if not sizes.is_fixed(x)
    }
    return {
        name: tuple(ranged.get(symbol or "", size) for symbol, size in symbols(name, shape))
        for name, shape in of_arrays.items()
    } | named


def _renamed(symbol: str | None, size: Int) -> Int:
    return (
        size_text.parse_range(symbol, size_text.spell_range(size))
        if symbol and isinstance(size, Dim)
        else size
    )


def _has_names(layout: Any) -> bool:
    return isinstance(layout, tuple) and any(isinstance(stride, str) for stride in layout)


def _parsed(layout: Any, dims: Mapping[str, Dim]) -> Any:
    if not _has_names(layout):
        return layout
    try:
        return tuple(size_text.parse_size(str(stride), dims) for stride in layout)
    except Error as error:
        raise console.UsageError(
            f"strides must be numbers, or use dimensions that have ranges: {error}"
        ) from None
