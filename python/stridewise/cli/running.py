"""From a command line to a program, and running it."""

import argparse
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import stridewise as sw
from stridewise.cli import arrays, console, flags, input_files, precision, run_sizes
from stridewise.runtime import devices
from stridewise.runtime.device import Device
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.plan import Plan, TensorSpec
from stridewise.runtime.program import device_for
from stridewise.tools import sample_sizes
from stridewise.tools.sample_sizes import Sampler, Values

Arrays = dict[str, np.ndarray]


class Runner(NamedTuple):
    """A program or a session, on its device."""

    inputs: Mapping[str, TensorSpec]
    run: Callable[[Arrays], Arrays]
    device: Device
    # Where outputs are computed, in words.
    place: str
    # None for a session.
    plan: Plan | None = None

    def samplers(self, arguments: argparse.Namespace, given: Mapping[str, np.ndarray]) -> list[Sampler]:
        return run_sizes.samplers(arguments, self.inputs, self.plan.requirements if self.plan else (), given)

    def execute(self, given: Mapping[str, np.ndarray], values: Values) -> tuple[Arrays, Arrays]:
        """The inputs, of which those that are not given are made up, and the outputs."""
        return arrays.run_on_inputs(self.run, sample_sizes.sized(self.inputs, values), given)


def compile_keywords(arguments: argparse.Namespace, given: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The flags as keywords. An input's file supplies its shape, and a named device its chip."""
    if run_sizes.is_saved(arguments.model):
        raise console.UsageError(f'"{arguments.model}" is already compiled; give the model that it came from')
    keywords = flags.compile_keywords(arguments)
    if "calibration" in keywords:
        keywords["calibration"] = input_files.read_samples(arguments)
    if files := getattr(arguments, "load", None):
        # Imported here, since running a saved program must not load MLIR.
        from stridewise.patterns.loading import load_patterns

        keywords["patterns"] = [pattern for file in files for pattern in load_patterns(file)]
    # Imported here for the same reason.
    from stridewise.cli.model_sizes import resolve_sizes

    keywords |= resolve_sizes(arguments.model, keywords, given)
    if "target" not in keywords and (device := getattr(arguments, "device", None)):
        keywords["target"] = _chip_of(device)
    return keywords


def compile_model(path: str, keywords: Mapping[str, Any]) -> sw.Program:
    console.report(f"compiling {path}")
    program = sw.compile(path, **keywords)
    precision.show_layer_errors(program)
    return program


def load_or_compile(arguments: argparse.Namespace, given: Mapping[str, np.ndarray]) -> sw.Program:
    if not run_sizes.is_saved(arguments.model):
        return compile_model(arguments.model, compile_keywords(arguments, given))
    _require_no_compiling_flag(arguments, is_ranged=True)
    program = sw.load(arguments.model)
    _require_no_compiling_flag(arguments, is_ranged=bool(program.dims))
    return program


def _require_no_compiling_flag(arguments: argparse.Namespace, *, is_ranged: bool) -> None:
    """With ranges, --dim and --shape choose among the sizes."""
    if (
        flags.compile_keywords(arguments).keys() - ({"dims", "shapes"} if is_ranged else set())
        or arguments.load
    ):
        allowed = "--device and, if it has ranges, --dim and --shape" if is_ranged else "--device"
        raise console.UsageError(
            f'"{arguments.model}" is already compiled, so it takes no compiling flag but {allowed}'
        )


def runner_for(program: sw.Program, device: str | None) -> Runner:
    chosen, plan = device_for(program, device)
    run = functools.partial(program.run, device=device)
    return Runner(program.inputs, run, chosen, announce(chosen, plan.target), plan)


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
