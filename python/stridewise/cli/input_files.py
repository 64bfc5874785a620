"""What `--input` names: NumPy's .npy and .npz files, and ONNX's .pb tensors and folders of test data."""

import argparse
import functools
import io
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

import stridewise as sw
from stridewise.cli import run_sizes
from stridewise.cli.flags import InputFile
from stridewise.errors import Error, NeedsSession, quoted
from stridewise.support import file_versions, lookalikes

_NUMBERED = re.compile(r"input_([0-9]+)\.pb")
_DAMAGED_ARRAY = (EOFError, OverflowError, SyntaxError, TypeError, ValueError, tokenize.TokenError)
# RuntimeError is for encryption and unknown compression.
_DAMAGED_ARCHIVE = (*_DAMAGED_ARRAY, RuntimeError, zipfile.BadZipFile, zlib.error)


def read(arguments: argparse.Namespace) -> dict[str, np.ndarray]:
    """The arrays, by input."""
    # Only a file that is given without a name needs these.
    return _read(arguments.inputs or (), functools.cache(lambda: _input_names(arguments.model)))


def read_samples(arguments: argparse.Namespace) -> list[dict[str, np.ndarray]]:
    names = functools.cache(lambda: _input_names(arguments.model))
    return [_read([InputFile("", path)], names) for path in arguments.calibration]


def _read(files: Iterable[InputFile], names: Callable[[], list[str]]) -> dict[str, np.ndarray]:
    inputs: dict[str, np.ndarray] = {}
    for given in files:
        for name, array in _named(*given) if given.name else _unnamed(given.path, names):
            if name in inputs:
                raise Error(f'input "{name}" is given twice, the second time by "{given.path}"')
            inputs[name] = array
    return inputs


def paths(given: Iterable[InputFile]) -> Iterator[Path]:
    for each in given:
        path = Path(each.path)
        # A folder's expected outputs are not read, but are as easily lost.
        yield from path.glob("*.pb") if path.is_dir() else [path]


def _named(name: str, path: str) -> Iterator[tuple[str, np.ndarray]]:
    try:
        arrays = _arrays_in(path)
        if name not in arrays and len(arrays) != 1:
            raise Error(f'"{path}" has no array of that name; it has {quoted(arrays)}')
    except Error as error:
        raise Error(f'input "{name}": {error}') from None
    yield name, arrays[name] if name in arrays else next(iter(arrays.values()))


def _unnamed(path: str, names: Callable[[], list[str]]) -> Iterator[tuple[str, np.ndarray]]:
    if path and Path(path).is_dir():
        tensors = [file for file in sorted(Path(path).glob("*.pb")) if _NUMBERED.fullmatch(file.name)]
        if not tensors:
            raise Error(
                f'"{path}" has no input_0.pb; name a folder of ONNX test data, such as test_data_set_0'
            )
        for file in tensors:
            yield from _unnamed(str(file), names)
        return
    for stored, array in _arrays_in(path).items():
        yield _input_for(stored, path, names()), array


def _input_for(stored: str, path: str, names: list[str]) -> str:
    """By its stored name, else by its number in test data, else the only input if it has no name."""
    numbered = _NUMBERED.fullmatch(Path(path).name)
    if stored in names:
        return stored
    if numbered and int(numbered[1]) < len(names):
        return names[int(numbered[1])]
    if not (stored or numbered) and len(names) == 1:
        return names[0]
    what = f'"{stored}", which is not an input' if stored else "an array with no name"
    raise Error(f'"{path}" holds {what}; use --input NAME=FILE for each of {quoted(names)}')


def _arrays_in(path: str) -> dict[str, np.ndarray]:
    """By their stored names, which are empty where the file has none."""
    try:
        content = file_versions.read_whole(path)
    except OSError as error:
        raise Error(f'cannot read "{path}": {error.strerror or error}') from None
    if content.startswith(b"PK"):
        return _archive(content, path)
    if diagnosis := lookalikes.diagnosis(content[: lookalikes.HEAD_BYTES], "an array"):
        raise Error(f'"{path}" {diagnosis}')
    if Path(path).suffix.lower() == ".pb":
        return _tensor(content, path)
    try:
        return {"": np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)}
    except _DAMAGED_ARRAY as error:
        raise Error(f'"{path}" is not an array saved by numpy.save ({error})') from None


def _archive(content: bytes, path: str) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {
                member.removesuffix(".npy"): np.lib.format.read_array(
                    archive.open(member), allow_pickle=False
                )
                for member in archive.namelist()
            }
    except _DAMAGED_ARCHIVE as error:
        raise Error(f'"{path}" is not an archive of arrays saved by numpy.savez ({error})') from None


def _tensor(content: bytes, path: str) -> dict[str, np.ndarray]:
    # Imported here, since running a saved program needs no onnx.
    import onnx

    from stridewise.frontends.onnx.tensors import dtype_for

    try:
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == tensor.EXTERNAL:
            raise Error("its data is in another file")
        dtype = dtype_for(tensor.data_type)
        return {str(tensor.name): onnx.numpy_helper.to_array(tensor).view(dtype)}
    except Exception as error:  # Protobuf, onnx and NumPy each have their own.
        raise Error(f'"{path}" is not an ONNX tensor that can be an input ({error})') from None


def _input_names(model: str) -> list[str]:
    if run_sizes.is_saved(model):
        try:
            return list(sw.load(model).inputs)
        except NeedsSession:
            return [each.name for each in sw.InferenceSession(model).get_inputs()]
    from stridewise.dialects import module as modules
    from stridewise.frontends.onnx import inputs, model_file
    from stridewise.frontends.reader import is_mlir_file, read_model

    if is_mlir_file(model):
        module = read_model(model)
        return modules.input_names(modules.main_graph(module))
    return [value.name for value in inputs.run_time_inputs(model_file.load(model)[0].graph)]
