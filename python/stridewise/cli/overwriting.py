"""Keeps a command's output away from the files that the command reads."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

from stridewise.cli import console, input_files, run_sizes
from stridewise.cli.flags import InputFile
from stridewise.support import files


def check_command(arguments: argparse.Namespace) -> None:
    """For any subcommand of `stridewise`, before it starts."""
    check(getattr(arguments, "output", None), _files_read(arguments))


def check(output: str | None, sources: Iterable[Path]) -> None:
    if output is not None and output != console.STANDARD_STREAM:
        files.require_apart(output, sources)


def _files_read(arguments: argparse.Namespace) -> Iterator[Path]:
    if not hasattr(arguments, "model"):
        return
    yield Path(arguments.model)
    yield from map(Path, getattr(arguments, "load", None) or ())
    yield from input_files.paths(getattr(arguments, "inputs", None) or ())
    yield from input_files.paths(
        InputFile("", path) for path in getattr(arguments, "calibration", None) or ()
    )
    if not run_sizes.is_saved(arguments.model):
        # Imported here, since running a saved program must not load MLIR.
        from stridewise.frontends.sources import model_files

        yield from model_files(Path(arguments.model))
