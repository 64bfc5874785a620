"""How a command meets the shell: exit statuses, the standard streams and output files."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from stridewise.errors import Error, needing_compiler
from stridewise.support import files

SUCCESS, FAILURE, WRONG_USAGE = 0, 1, 2
# Stands for stdin or stdout where a file name is expected.
STANDARD_STREAM = "-"


class UsageError(Error):
    """The command line itself is wrong, whatever the model."""


def exit_status(command: str, work: Callable[[], int | None]) -> int:
    """Runs a command's work, turning refusals and warnings into messages on stderr."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: report(f"{command}: warning: {message}")
        try:
            with needing_compiler():
                return work() or SUCCESS
        except Error as error:
            report(f"{command}: error: {error}")
            return WRONG_USAGE if isinstance(error, UsageError) else FAILURE
        except MemoryError:
            report(f"{command}: error: out of memory")
            return FAILURE
        except KeyboardInterrupt:
            return 128 + signal.SIGINT


def report(message: str) -> None:
    """Progress, warnings and errors."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)


def show(text: str, path: str | None = None) -> None:
    """A result, on stdout unless a file is named."""
    with output(path) as file:
        file.write(f"{text.rstrip()}\n".encode(errors="backslashreplace"))


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    lines = ("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths)) for row in rows)
    return "\n".join(map(str.rstrip, lines))


@contextlib.contextmanager
def output(path: str | None) -> Iterator[BinaryIO]:
    """Stdout, or a file that is replaced whole or not at all."""
    to_stdout = path in (None, STANDARD_STREAM)
    try:
        with _stdout() if to_stdout else _replacing(Path(str(path))) as file:
            yield file
    except BrokenPipeError:
        # The reader has all that it wants. The work goes on, so that a failed check still sets the status.
        pass
    except OSError as error:
        where = "to stdout" if to_stdout else f'"{path}"'
        raise Error(f"cannot write {where}: {error.strerror}") from None


@contextlib.contextmanager
def _stdout() -> Iterator[BinaryIO]:
    if sys.stdout is None:
        with Path(os.devnull).open("wb") as file:
            yield file
        return
    try:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    except OSError:
        # Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        # Renaming would put a file in the place of a pipe, or of a device such as /dev/null.
        with path.open("wb") as file:
            yield file
        return
    with files.replacing(path, durable=True) as file:
        yield file
