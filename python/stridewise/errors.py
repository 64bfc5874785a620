"""The exceptions that Stridewise raises."""

import contextlib
from collections.abc import Iterable, Iterator

# For each optional package: its extra, and what needs it.
_EXTRAS = {
    "onnxruntime": ("onnxruntime", "checking against ONNX Runtime, or running inside it,"),
    "ziglang": ("simulator", "simulating a GPU"),
}
OVERFLOWS = "which overflows f16"


class Error(Exception):
    """A refusal. The message names the node, input or file, and says what to do."""


class PackageAbsent(Error, ImportError):
    """The work needs an extra that is not installed, or more than a slim install has."""


class NeedsSession(Error):
    """The model or the file is not one program, as when the data decides a shape."""


class CheckFailed(Error):
    """The values of one run broke a rule, as an index out of range does."""

    @property
    def is_overflow(self) -> bool:
        """Whether `precision` is at fault, and not the inputs."""
        return OVERFLOWS in str(self)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def check_failure(message: str, value: int, limit: int) -> str:
    """A check's message, with the numbers of an element that failed it."""
    return message.replace("{value}", str(value)).replace("{limit}", str(limit))


def needs_session(error: BaseException | None) -> bool:
    """An error is raised anew each time that it is told where it arose."""
    while error is not None and not isinstance(error, NeedsSession):
        error = error.__context__
    return error is not None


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
        if error.name in _EXTRAS:
            extra, work = _EXTRAS[error.name]
            raise PackageAbsent(
                f'"{error.name}" is not installed; {work} needs the extra "{extra}", '
                f'as in pip install ".[{extra}]"'
            ) from error
        raise PackageAbsent(
            f'"{error.name}" is not installed. A slim install only runs saved programs on a GPU; to compile '
            "or simulate, install stridewise with its dependencies"
        ) from error
