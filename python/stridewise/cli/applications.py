"""`stridewise exec`: starts a Python application in which ONNX Runtime uses our provider."""

import argparse
import os
import sys

from stridewise.cli import console
from stridewise.ort import takeover


def exec(arguments: argparse.Namespace) -> None:
    """Run an ONNX Runtime application unchanged, with Stridewise in place of MIGraphX."""
    variables = takeover.environment(arguments.replace)
    if arguments.print_env == bool(arguments.words):
        raise console.UsageError("give a script, or -m and a module, or else --print-env")
    if arguments.print_env:
        console.show("\n".join(f"{name}={value}" for name, value in variables.items()))
        return
    os.execve(
        sys.executable, [sys.executable, *["-m"] * arguments.m, *arguments.words], os.environ | variables
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--replace",
        action="append",
        default=[],
        choices=takeover.ON_REQUEST,
        help="stand in for this provider too; with CPU, for every session",
    )
    parser.add_argument(
        "--print-env", action="store_true", help="print the variables that do the same, for a container"
    )
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "words",
        metavar="SCRIPT ARGS",
        nargs=argparse.REMAINDER,
        help="the script or module, and its arguments",
    )
