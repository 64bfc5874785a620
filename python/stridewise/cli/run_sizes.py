"""The sizes that a command line chooses for a run: by --at, by its inputs' files, or for a saved program."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from stridewise.cli import console
from stridewise.errors import Error, quoted
from stridewise.runtime.arguments import input_label
from stridewise.runtime.plan import TensorSpec
from stridewise.support import binding, sizes
from stridewise.support.sizes import Dim, Int, Requirement
from stridewise.tools.sample_sizes import Sampler, Values


def is_saved(path: str) -> bool:
    return Path(path).suffix.lower() == ".swx"


def samplers(
    arguments: argparse.Namespace,
    inputs: Mapping[str, TensorSpec],
    requirements: Sequence[Requirement],
    given: Mapping[str, np.ndarray],
) -> list[Sampler]:
    """One for each combination of the sizes that --at lists."""
    dims = sizes.dims_of([spec.shape for spec in inputs.values()])
    listed, shapes = dict(arguments.at or {}), {name: x.shape for name, x in given.items() if name in inputs}
    if is_saved(arguments.model):
        named = arguments.dims or {}
        written = itertools.chain(named.values(), *(arguments.shapes or {}).values())
        if not all(isinstance(size, int) for size in written):
            raise console.UsageError(f'"{arguments.model}" is already compiled, so its ranges cannot change')
        listed = {name: (size,) for name, size in named.items()} | listed
        shapes |= arguments.shapes or {}
    known = [dim.name for dim in dims]
    if unknown := [name for name in listed if name not in known]:
        raise Error(f'there is no dimension "{unknown[0]}" with a range; those with one are: {quoted(known)}')
    if unknown := [name for name in shapes if name not in inputs]:
        raise Error(f'there is no input "{unknown[0]}"; the inputs are: {quoted(inputs)}')
    pairs = [(input_label(name), inputs[name].shape, shape) for name, shape in shapes.items()] if dims else []
    shown = binding.shown_by(declared for _, declared, _ in pairs)

    def chosen(values: Values) -> Values:
        decided = [dim for dim in dims if dim in shown or dim.name in values]
        checked = [(label, _decided_axes(declared, x, decided), x) for label, declared, x in pairs]
        return dict(binding.bind(decided, checked, values).values)

    combinations = (dict(zip(listed, each)) for each in itertools.product(*listed.values()))
    return [Sampler(dims, requirements, chosen(values)) for values in combinations]


def _decided_axes(declared: Sequence[Int], actual: Sequence[int], decided: Sequence[Dim]) -> Sequence[Int]:
    """The run itself checks the others."""
    if len(declared) != len(actual):
        return declared
    return [size if set(sizes.dims_of(size)) <= set(decided) else n for size, n in zip(declared, actual)]


def only_point(found: Sequence[Sampler]) -> Values:
    if len(found) > 1:
        raise console.UsageError("this runs at one set of sizes, so --at takes one for each dimension")
    return found[0].usual()
