"""One compilation of a stage, and the test of whether it serves a run's inputs."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from stridewise.runtime import arguments, sizing
from stridewise.runtime.executable import Executable
from stridewise.runtime.gpu_array import residence_of
from stridewise.runtime.plan import TensorSpec
from stridewise.sessions import values
from stridewise.sessions.random_keys import Draw
from stridewise.sessions.values import Array, Kind, SequenceType, Value
from stridewise.support import binding
from stridewise.support.sizes import Dim, Int, Refused

# The elements of an input that decides shapes: a few integers, which may be sizes, or else its bytes.
Elements = tuple[Int, ...] | bytes
_MOST_INTEGERS = 64


class NeedsData(Exception):
    """A rehearsal has come to a stage whose shapes only a run can tell."""


class Inputs:
    """The values that one run gives a stage. `sizes` are further integers, which are no tensors."""

    def __init__(self, given: Mapping[str, Value], sizes: Mapping[str, int] | None = None) -> None:
        self.kinds = {name: values.kind_of(value) for name, value in given.items()}
        self.tensors = dict(pair for name, value in given.items() for pair in values.flattened(name, value))
        self._read_back = {name: np.array(size) for name, size in sizes.items()} if sizes else {}

    def specs(self) -> dict[str, TensorSpec]:
        return {name: values.spec_of(array) for name, array in self.tensors.items()}

    def read(self, name: str) -> np.ndarray:
        if name not in self._read_back:
            if isinstance(self.tensors[name], values.Blank):
                raise NeedsData
            self._read_back[name] = np.asarray(self.tensors[name])
        return self._read_back[name]

    def elements(self, name: str) -> Elements | None:
        if name not in self.tensors and name not in self._read_back:
            return None
        array = self.read(name)
        is_few = array.dtype.kind in "iu" and array.size <= _MOST_INTEGERS
        return tuple(array.ravel().tolist()) if is_few else array.tobytes()

    def key(self, deciding: Iterable[str]) -> Hashable:
        layouts = [
            (x.dtype, x.shape) if isinstance(x, np.ndarray) else residence_of(x).tensor.spec
            for x in self.tensors.values()
        ]
        return *self.kinds.items(), *layouts, *((name, self.elements(name)) for name in deciding)


@dataclass(frozen=True, eq=False)
class Version:
    """The inputs' shapes and strides, and what it requires of its dimensions, are in its program's plans."""

    kinds: Mapping[str, Kind]
    dims: tuple[Dim, ...]
    deciding: Mapping[str, Elements]
    outputs: Mapping[str, Kind]
    # The outputs that are known without a kernel.
    folded: Mapping[str, np.ndarray]
    # The inputs that take a random key.
    draws: Mapping[str, Draw]
    program: Executable

    def sizes_for(self, inputs: Inputs, chip: int, *, any_strides: bool = False) -> dict[str, int]:
        """What its program must be told. Raises `Refused` if it does not serve these inputs."""
        return self._sizes(inputs.kinds, inputs.specs(), inputs.elements, chip, any_strides)

    def replaces(self, other: "Version") -> bool:
        """Whether the other is for one set of sizes, which this serves too."""
        if other.dims:
            return False
        try:
            for chip in range(len(self.program.plans)):
                self._sizes(other.kinds, other.program.plan.inputs, other.deciding.get, chip, False)
        except Refused:
            return False
        return True

    def results(self, arrays: Mapping[str, Array]) -> dict[str, Value]:
        """The stage's, from its program's."""
        return {**self.folded, **{name: _value(name, kind, arrays) for name, kind in self.outputs.items()}}

    def _sizes(
        self,
        kinds: Mapping[str, Kind],
        specs: Mapping[str, TensorSpec],
        elements: Callable[[str], Elements | None],
        chip: int,
        any_strides: bool,
    ) -> dict[str, int]:
        if kinds != self.kinds:
            raise Refused("it was compiled for sequences of other lengths, or for other optional inputs")
        plan = self.program.plans[chip]
        pairs = {name: (x, x if name in self.draws else specs[name]) for name, x in plan.inputs.items()}
        shown = []
        for name, (wanted, given) in pairs.items():
            if wanted.dtype != given.dtype:
                raise Refused(f"{arguments.input_label(name)} is {given.dtype}, not {wanted.dtype}")
            shown.append((arguments.input_label(name), wanted.shape, given.shape))
        for name, compiled in self.deciding.items():
            found = elements(name)
            if isinstance(compiled, tuple) and isinstance(found, tuple):
                shown.append((f'the tensor that "{name}" describes', compiled, found))
            elif compiled != found:
                raise Refused(f'"{name}" decides a shape, and it was compiled for other values')
        pitches = set(self.dims) - binding.shown_by(wanted for _, wanted, _ in shown)
        point = binding.bind(self.dims, shown, _pitches(pitches, pairs.values()))
        for name, (wanted, given) in pairs.items():
            if not (any_strides or given.matches(dataclasses.replace(given, strides=point(wanted.strides)))):
                raise Refused(f"{arguments.input_label(name)} was compiled for strides {wanted.strides}")
        sizes = {dim.name: point(dim) for dim in plan.dims}
        sizing.for_shapes(plan, [given.shape for _, given in pairs.values()], sizes)
        return sizes


def _pitches(dims: set[Dim], pairs: Iterable[tuple[TensorSpec, TensorSpec]]) -> dict[str, int]:
    """The dimensions that stand for strides."""
    found: dict[str, int] = {}
    for wanted, given in pairs if dims else ():
        for stride, actual, size in zip(wanted.strides, given.strides, given.shape):
            for dim in dims:
                if stride in (dim, -dim) and (size > 1 or dim.name not in found):
                    found[dim.name] = max(abs(actual), 1)
    return found


def _value(name: str, kind: Kind, arrays: Mapping[str, Array]) -> Value:
    if isinstance(kind, SequenceType):
        return values.Items(kind.dtype, tuple(arrays[values.item_name(name, n)] for n in range(kind.length)))
    return None if kind is None else arrays[name]
