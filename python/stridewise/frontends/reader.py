"""Any kind of model as a module of its own, which passes are free to change."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlir import ir

from stridewise.dialects import module as modules
from stridewise.dialects import ranges, verifier
from stridewise.dialects.screening import screen
from stridewise.dialects.tensor_type import shape_of
from stridewise.dialects.upgrade import upgrade
from stridewise.errors import Error, quoted
from stridewise.frontends import text_weights
from stridewise.frontends.dimensions import GivenDims, GivenShapes, normalized
from stridewise.frontends.graph import Graph, module_of
from stridewise.support import file_versions, lookalikes, size_text, sizes
from stridewise.support.sizes import Dim, Int

ByInput = Mapping[str, Sequence[int]] | None


def read_model(
    model: Any,
    *,
    shapes: GivenShapes | None = None,
    dims: GivenDims | None = None,
    input_strides: ByInput = None,
) -> ir.Module:
    if isinstance(model, Graph):
        module = modules.clone(module_of(model))
    elif is_mlir_file(model):
        module = _parse_file(Path(model))
    else:
        # Imported here, since onnx is slow to import and the other kinds of model do not need it.
        from stridewise.frontends.onnx import import_model

        return module_of(import_model(model, shapes=shapes, dims=dims, input_strides=input_strides))
    if shapes or dims:
        _narrow(module, shapes or {}, dims or {})
    return module


def _narrow(module: ir.Module, shapes: GivenShapes, dims: GivenDims) -> None:
    """The graph was built for its own ranges, so it cannot take wider ones."""
    graph = modules.main_graph(module)
    own = {dim.name: dim for dim in ranges.dims_in(graph)}
    inputs = dict(zip(modules.input_names(graph), map(shape_of, graph.arguments)))
    declared = {
        name: [str(x) if x not in own.values() else sizes.dims_of(x)[0].name for x in shape]
        for name, shape in inputs.items()
    }
    given, values = normalized(shapes, dims, declared, {name: dim.multiple_of for name, dim in own.items()})
    if unknown := [name for name in values if name not in own]:
        raise Error(f'there is no dimension "{unknown[0]}"; the graph has {quoted(own)}')
    for name, shape in given.items():
        values = {x: size for x, size in zip(declared.get(name, ()), shape) if x in own} | values
    for name, size in values.items():
        _require_within(own[name], size)
    point = sizes.Point(values)
    for name, shape in given.items():
        if point(inputs.get(name)) != shape:
            state = "have the shapes" if own else "are fixed at"
            raise Error(f'shape {shape} was given for "{name}", but the inputs {state} {inputs}')
    if values:
        ranges.substitute(module, point)
        verifier.verify(module)


def _require_within(dim: Dim, size: Int) -> None:
    is_within = sizes.known(size >= dim.least) and sizes.known(size <= dim.greatest)
    if not is_within or sizes.divisor(size) % dim.multiple_of:
        given = size_text.spell_range(size) if isinstance(size, Dim) else size
        raise Error(
            f'dimension "{dim.name}" has the range {size_text.spell_range(dim)}, so it cannot be {given}'
        )


def is_mlir_file(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".mlir"


def is_onnx_file(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and not is_mlir_file(model)


def _parse_file(path: Path) -> ir.Module:
    try:
        content = file_versions.read_whole(path)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if diagnosis := lookalikes.diagnosis(content[: lookalikes.HEAD_BYTES], "MLIR text"):
        raise Error(f"{path} {diagnosis}")
    try:
        text = content.decode("utf-8-sig")
        screen(text)
        module = modules.parse(text)
        upgrade(module)
        verifier.verify(module)
        modules.main_graph(module)
        text_weights.add_digests(module, path)
    except UnicodeError as error:
        raise Error(f"{path} is not MLIR text in UTF-8: {error}") from None
    except Error as error:
        raise Error(f"{path}: {error}") from None
    return module
