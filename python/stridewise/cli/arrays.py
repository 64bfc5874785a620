"""A run's inputs made complete, and its outputs as text and as an .npz file."""

import io
import zipfile
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from stridewise.cli import console
from stridewise.errors import CheckFailed, Error
from stridewise.runtime import host_arrays
from stridewise.runtime.plan import TensorSpec, origin_bytes, span_bytes
from stridewise.runtime.samples import seeded_inputs
from stridewise.support import dtypes
from stridewise.support.strided import dense_strides

T = TypeVar("T")
_MOST_ELEMENTS_SHOWN = 64
_LONGEST_MEMBER_NAME = 65_000


def run_on_inputs(
    run: Callable[[dict[str, np.ndarray]], T],
    specs: Mapping[str, TensorSpec],
    given: Mapping[str, np.ndarray],
) -> tuple[dict[str, np.ndarray], T]:
    """The inputs that were used, and the result. Made-up integers are changed if they fail a check."""
    feeds = _complete_inputs(specs, given)
    made_up = [name for name, spec in specs.items() if name not in given and dtypes.is_integer(spec.dtype)]
    # Only zero indexes a table of one row, and only one can divide.
    for fill in (0, 1) if made_up else ():
        try:
            return feeds, run(feeds)
        except CheckFailed as error:
            if error.is_overflow:
                raise
            console.report(f"{error}\ntrying {fill} for every element of {', '.join(made_up)}")
        feeds = feeds | {name: np.full_like(feeds[name], fill) for name in made_up}
    return feeds, run(feeds)


def _complete_inputs(
    specs: Mapping[str, TensorSpec], given: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The given arrays, and seeded values for the other inputs."""
    feeds = dict(given)
    for name, spec in specs.items():
        if name in given and _in_a_file(spec.dtype) == given[name].dtype == dtypes.F32:
            feeds[name] = given[name].astype(spec.dtype, copy=False)
        elif name in given:
            # `Program.run` would do this itself, but a reference must get the same values.
            feeds[name] = host_arrays.converted(given[name], spec.dtype, f'input "{name}"')
    missing = {name: spec for name, spec in specs.items() if name not in given}
    if missing:
        console.report(f"using seeded values for {', '.join(missing)}")
    return feeds | {name: _seeded(name, spec) for name, spec in missing.items()}


def check_inputs(specs: Mapping[str, TensorSpec], feeds: Mapping[str, np.ndarray]) -> None:
    """For arrays that do not go through `Program.run`, which makes its own checks."""
    for name, feed in feeds.items():
        if name not in specs:
            raise Error(f'there is no input "{name}"; the inputs are: {", ".join(specs) or "none"}')
        if feed.shape != specs[name].shape:
            raise Error(f'input "{name}" has shape {feed.shape}, but the model takes {specs[name].shape}')


def write_outputs(outputs: Mapping[str, np.ndarray], path: str) -> None:
    # In memory first, since zipfile trusts a file's position, which /dev/null does not keep.
    content = io.BytesIO()
    # numpy.savez takes names as keywords, so it cannot save an output called "file".
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in outputs.items():
            # A zip file would end the name at a NUL, without a word.
            if "\0" in name or len(name.encode()) > _LONGEST_MEMBER_NAME:
                raise Error(f"output {name!r:.80} has a name that an .npz file cannot hold; rename it")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _portable(array))
    with console.output(path) as file:
        file.write(content.getbuffer())


def describe(name: str, spec: TensorSpec | None, array: np.ndarray) -> str:
    """With no spec, it is dense."""
    spec = spec or TensorSpec(array.dtype, array.shape, dense_strides(array.shape))
    values = np.array2string(_portable(array), threshold=_MOST_ELEMENTS_SHOWN, edgeitems=2, precision=6)
    kind = f"string{list(array.shape)}" if array.dtype.kind == "U" else spec
    return f'output "{name}": {kind}\n{values}'


def _seeded(name: str, spec: TensorSpec) -> np.ndarray:
    """Elements that share an address, as those of a broadcast input do, get the same value."""
    values = seeded_inputs({name: spec})[name]
    if not spec.may_overlap:
        return values
    shared = host_arrays.view(np.empty(span_bytes(spec), np.uint8), spec, origin_bytes(spec))
    shared[...] = values
    return shared.copy()


def _portable(array: np.ndarray) -> np.ndarray:
    return array.astype(_in_a_file(array.dtype), copy=False)


def _in_a_file(dtype: np.dtype) -> np.dtype:
    """The .npy format has neither bf16 nor the narrow types."""
    return dtypes.F32 if dtypes.NAMES.get(dtype) == "bf16" else dtypes.wider(dtype)
