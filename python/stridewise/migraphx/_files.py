"""Saving and loading. Whatever its name or `format`, a file is a plain .swx."""

import os

import stridewise as sw
from stridewise.migraphx._programs import program
from stridewise.migraphx._refusals import Refusal, refusing
from stridewise.runtime import file_format
from stridewise.runtime.program import from_bytes, saved_form
from stridewise.support import files


@refusing()
def save(p: program, filename: str | os.PathLike[str], format: str = "msgpack") -> None:
    """A program that is not compiled is saved as `compile(get_target("gpu"))` would make it."""
    _check_format(format)
    files.require_apart(filename, p._files)
    (p._compiled or p._compile()).save(filename)


@refusing()
def save_buffer(p: program) -> bytes:
    return file_format.to_bytes(saved_form(p._compiled or p._compile()))


@refusing()
def load(filename: str | os.PathLike[str], format: str = "msgpack") -> program:
    _check_format(format)
    try:
        return _wrapped(sw.load(filename))
    except file_format.ForeignFile as error:
        raise Refusal(
            f"{error}. Files that MIGraphX itself saved cannot be read: "
            "parse and compile the ONNX model, and save it again"
        ) from None


@refusing()
def load_buffer(b: bytes) -> program:
    return _wrapped(from_bytes(bytes(b), "the buffer"))


def _wrapped(compiled: sw.Program) -> program:
    result = program()
    result._adopt(compiled)
    return result


def _check_format(format: str) -> None:
    if format not in ("msgpack", "json"):
        raise Refusal(f'format "{format}" is unknown; use "msgpack" or "json"')
