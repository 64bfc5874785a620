"""From a command line to a program, and running it."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import stridewise as sw
from stridewise.cli import arrays, console, flags
from stridewise.runtime import devices
from stridewise.runtime.device import Device
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.program import device_for


class Run(NamedTuple):
    feeds: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    # Where the outputs were computed, in words.
    place: str
    # None for a session.
    program: sw.Program | None = None


def is_saved_program(path: str) -> bool:
    return Path(path).suffix.lower() == ".swx"


def compile_keywords(arguments: argparse.Namespace, given: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The flags as keywords. An input's file supplies its shape, and a named device its chip."""
    if is_saved_program(arguments.model):
        raise console.UsageError(f'"{arguments.model}" is already compiled; give the model that it came from')
    keywords = flags.compile_keywords(arguments)
    if files := getattr(arguments, "load", None):
        # Imported here, since running a saved program must not load MLIR.
        from stridewise.patterns.loading import load_patterns

        keywords["patterns"] = [pattern for file in files for pattern in load_patterns(file)]
    if given:
        keywords["shapes"] = {name: array.shape for name, array in given.items()} | keywords.get("shapes", {})
    if "target" not in keywords and (device := getattr(arguments, "device", None)):
        keywords["target"] = _chip_of(device)
    return keywords


def compile_model(path: str, keywords: Mapping[str, Any]) -> sw.Program:
    console.report(f"compiling {path}")
    return sw.compile(path, **keywords)


def load_or_compile(arguments: argparse.Namespace, given: Mapping[str, np.ndarray]) -> sw.Program:
    if not is_saved_program(arguments.model):
        return compile_model(arguments.model, compile_keywords(arguments, given))
    if flags.compile_keywords(arguments) or arguments.load:
        raise console.UsageError(
            f'"{arguments.model}" is already compiled, so it takes no compiling flag but --device'
        )
    return sw.load(arguments.model)


def execute(program: sw.Program, given: Mapping[str, np.ndarray], device: str | None) -> Run:
    chosen, plan = device_for(program, device)
    place = announce(chosen, plan.target)
    results = arrays.run_on_inputs(lambda feeds: program.run(feeds, device=device), program.inputs, given)
    return Run(*results, place, program)


def announce(chosen: Device, target: str) -> str:
    simulated = f"the simulator ({target} kernels on the CPU)"
    place = f"{chosen.name} ({chosen.chip})" if isinstance(chosen, GpuDevice) else simulated
    console.report(f"running on {place}")
    return place


def _chip_of(device: str) -> str:
    # Imported here, since running a saved program must not load MLIR.
    from stridewise.targets import chips

    devices.require(device)
    return chips.default_name(device)
