"""The exceptions that Stridewise raises."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """A refusal. The message names the node, input or file, and says what to do."""


class PackageAbsent(Error, ImportError):
    """A slim install was asked for more than running a saved program on a GPU."""


@contextlib.contextmanager
def needing_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise Error(f"there is not enough memory to compile the model. {error}".strip()) from error


@contextlib.contextmanager
def needing_compiler() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PackageAbsent(
            f'"{error.name}" is not installed. A slim install only runs saved programs on a GPU; to compile '
            "or simulate, install stridewise with its dependencies"
        ) from error
