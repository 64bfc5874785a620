"""`run` and `verify` for what is not one program: a model whose data decides a shape, or a saved session."""

import argparse
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.cli import console, run_sizes, running
from stridewise.runtime import devices
from stridewise.runtime.plan import TensorSpec
from stridewise.sessions.session import running_of
from stridewise.sessions.signature import Declared
from stridewise.support import size_text
from stridewise.support.sizes import UNBOUNDED, Dim, Int
from stridewise.support.strided import dense_strides


def runner_for(arguments: argparse.Namespace, given: Mapping[str, np.ndarray]) -> running.Runner:
    is_saved = run_sizes.is_saved(arguments.model)
    keywords = {} if is_saved else running.compile_keywords(arguments, given)
    if not is_saved:
        console.report("the model needs a session, so it is compiled in stages as it runs")
    session = sw.InferenceSession(arguments.model, device=arguments.device, **keywords)
    declared, chips = running_of(session).signature.inputs, running_of(session).engine.chips
    for each in declared.values():
        if each.dtype is None or not each.type.startswith("tensor("):
            what = "strings" if each.dtype is None else f"a {each.type}"
            raise sw.Error(f'input "{each.name}" holds {what}; give them to sw.InferenceSession, in Python')
    specs = (
        _saved_inputs(declared, arguments, given) if is_saved else _model_inputs(arguments.model, keywords)
    )
    stand_ins = [devices.empty_plan(chip) for chip in chips]
    device = devices.choose(stand_ins, devices.requested_name(arguments.device), None)
    plan = devices.plan_for(stand_ins, device)
    assert plan is not None
    names = [output.name for output in session.get_outputs()]

    def run(feeds: running.Arrays) -> running.Arrays:
        return dict(zip(names, map(as_array, names, session.run(None, feeds))))

    return running.Runner(specs, run, device, running.announce(device, plan.target))


def _model_inputs(path: str, keywords: Mapping[str, Any]) -> dict[str, TensorSpec]:
    # Imported here, since running a saved session needs no onnx.
    from stridewise.frontends.onnx import inputs, model_file

    binding = (keywords.get(keyword, {}) for keyword in ("shapes", "dims", "input_strides"))
    tensors = inputs.declare_inputs(sw.Graph(), model_file.load(path)[0].graph, *binding)
    return {name: TensorSpec(x.dtype, x.shape, x.strides) for name, x in tensors.items()}


def _saved_inputs(
    declared: Mapping[str, Declared], arguments: argparse.Namespace, given: Mapping[str, np.ndarray]
) -> dict[str, TensorSpec]:
    """An axis that was given no range has no usual size, so the command line must give it one."""
    shapes = {name: array.shape for name, array in given.items()} | (arguments.shapes or {})
    axes = (zip(each.shape or (), shapes.get(name, ())) for name, each in declared.items())
    symbols: dict[str, Int] = {x: size for pairs in axes for x, size in pairs if isinstance(x, str)}
    symbols |= {name: Dim(name, 0, UNBOUNDED) for name in (arguments.dims or {}) | (arguments.at or {})}
    ranges = {dim.name: dim for each in declared.values() for dim in each.ranges.values()}

    def size_of(each: Declared, axis: int, size: int | str | None) -> Int:
        if (dim := each.ranges.get(axis)) is not None:
            # A range that follows from others has their expression for its name.
            with contextlib.suppress(sw.Error):
                return size_text.parse_size(dim.name, ranges)
            return dim
        if isinstance(size, int) or size in symbols:
            return size if isinstance(size, int) else symbols[size]
        flag = f"--dim {size}=N, " if size else ""
        raise sw.Error(
            f'no size is given for axis {axis} of input "{each.name}"; pass {flag}--shape or --input'
        )

    specs = {}
    for name, each in declared.items():
        listed = shapes.get(name, each.shape)
        if listed is None:
            raise sw.Error(f'input "{name}" has no shape; pass --shape or --input')
        shape = tuple(size_of(each, axis, size) for axis, size in enumerate(listed))
        assert each.dtype is not None
        specs[name] = TensorSpec(each.dtype, shape, dense_strides(shape))
    return specs


def as_array(name: str, result: Any) -> np.ndarray:
    """A ZipMap's dicts become rows, in the order of their keys."""
    if isinstance(result, np.ndarray | np.generic):
        return np.asarray(result, str if result.dtype == object else None)
    if result and all(isinstance(row, dict) for row in result):
        return np.array([list(row.values()) for row in result], np.float32)
    raise sw.Error(f'output "{name}" is not a tensor; get it from sw.InferenceSession, in Python')
