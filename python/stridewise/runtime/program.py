"""A compiled model: what it takes and returns, and the ways to run and keep it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stridewise.errors import Error, NeedsSession, quoted
from stridewise.runtime import arguments, devices, file_format
from stridewise.runtime.bound import BoundProgram
from stridewise.runtime.bundle import Bundle, require_no_generator
from stridewise.runtime.cubin import with_cubin
from stridewise.runtime.device import DEFAULT_STREAM, Device, Stream
from stridewise.runtime.executable import Executable
from stridewise.runtime.listing import listing
from stridewise.runtime.plan import Launch, Plan, TensorSpec
from stridewise.runtime.workspace import Workspace
from stridewise.support import files
from stridewise.support.sizes import Dim


class Program:
    """Made by `compile` or `load`. One program may be run from several threads and on several streams."""

    def __init__(
        self,
        plans: Plan | Sequence[Plan],
        model_files: Sequence[Path] = (),
        layer_errors: Sequence[tuple[str, float]] = (),
    ) -> None:
        """There is a plan for each chip. `model_files` are those that the model was read from."""
        self._executable, self._model_files = Executable(plans), model_files
        self._layer_errors = layer_errors
        self._plan, self._plans = self._executable.plan, self._executable.plans
        self._is_for_both_vendors = len(set(map(devices.kind_of, self.targets))) > 1

    @property
    def target(self) -> str:
        """The chip that the program was compiled for; of several, the first."""
        return self._plan.target

    @property
    def targets(self) -> tuple[str, ...]:
        """Every chip that the program has kernels for."""
        return tuple(plan.target for plan in self._plans)

    @property
    def dims(self) -> dict[str, Dim]:
        """The sizes that may change from run to run, by name."""
        return {dim.name: dim for dim in self._plan.dims}

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """Each input's dtype, shape and strides (in elements), in the model's order."""
        return dict(self._plan.inputs)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        """Each output's dtype, shape and strides (in elements), in the model's order."""
        return {name: output.spec for name, output in self._plan.outputs.items()}

    @property
    def launches(self) -> list[Launch]:
        """Everything that one run enqueues on `target`. Each has a `kernel`, a `grid` and a `block`."""
        return list(self._plan.launches)

    @property
    def layer_errors(self) -> list[tuple[str, float]]:
        """The nodes of each layer that `compile` quantised, and its error on the samples. It is not saved."""
        return list(self._layer_errors)

    @property
    def code_object(self) -> bytes:
        """The HSACO, or for NVIDIA the PTX, that holds all the kernels for `target`."""
        return self._plan.code_object

    def for_target(self, target: str) -> "Program":
        """A program for only one of `targets`."""
        if target not in self.targets:
            raise Error(
                f"the program has no kernels for {target!r:.80}; its targets are {quoted(self.targets)}"
            )
        return Program(self._plans[self.targets.index(target)], self._model_files, self._layer_errors)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        device: str | None = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Computes the outputs, by name.

        NumPy inputs give NumPy results. If an input is a GPU array (DLPack), the results are GPU arrays
        and the work is only enqueued on `stream`. Outputs named in `out` are written to the arrays there.
        """
        out = {} if out is None else out
        chosen, given_stream = self._resolve(inputs, out, device, stream)
        return self._executable.run(inputs, out, chosen, given_stream)

    def bind(
        self,
        inputs: Mapping[str, Any],
        *,
        device: str | None = None,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> BoundProgram:
        """Prepares to run many times over the same arrays, with an arena of its own and one graph."""
        out = {} if out is None else out
        chosen, given_stream = self._resolve(inputs, out, device, stream)
        with chosen.current():
            if given_stream:
                chosen.check_foreign_stream(given_stream)
            workspace = Workspace(self._executable.load(chosen))
            return BoundProgram(workspace, inputs, out, given_stream or workspace.own_stream)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained file, which `load` reads. It never replaces a file of the model's."""
        files.require_apart(path, self._model_files)
        file_format.write(saved_form(self), path)

    def __str__(self) -> str:
        return "\n\n".join(map(listing, self._plans))

    def __repr__(self) -> str:
        targets = ", ".join(self.targets)
        return f"<Program for {targets}: {list(self._plan.inputs)} -> {list(self._plan.outputs)}>"

    def __reduce__(self) -> tuple[Callable[[bytes], "Program"], tuple[bytes]]:
        return _unpickle, (file_format.to_bytes(Bundle.of(*self._plans)),)

    def _resolve(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any], device: str | None, stream: Any
    ) -> tuple[Device, Stream | None]:
        """The device, and the stream unless we are free to pick one."""
        arguments.check_names(self._plan, inputs, out)
        arrays, name = [*inputs.values(), *out.values()], devices.requested_name(device)
        array_index = arguments.gpu_index(arrays)
        if name is None and self._is_for_both_vendors:
            name = arguments.gpu_kind(arrays)
        chosen = self._executable.device(name, array_index)
        if stream is not None:
            return chosen, arguments.as_stream(stream)
        return chosen, None if array_index is None else Stream(DEFAULT_STREAM)


def executable_of(program: Program) -> Executable:
    """For the layers above the runtime. It is no method, since all of `Program`'s are public."""
    return program._executable


def plan_of(program: Program) -> Plan:
    """That of its first target."""
    return program._plan


def device_for(program: Program, name: str | None) -> tuple[Device, Plan]:
    """Where it would run on host arrays, and with which plan."""
    device = devices.choose(program._plans, devices.requested_name(name), None)
    return device, program._executable.plan_for(device)


def saved_form(program: Program) -> Bundle:
    return Bundle.of(*map(with_cubin, program._plans))


def from_bundle(bundle: Bundle, label: str) -> Program:
    require_no_generator(bundle, label)
    if bundle.session is not None:
        raise NeedsSession(f"{label} holds a session, not one program; open it with InferenceSession")
    return Program([member.plan for member in bundle.members])


def from_bytes(content: bytes, label: str) -> Program:
    return from_bundle(file_format.from_bytes(content, label), label)


def load(path: str | os.PathLike[str]) -> Program:
    """Reads a file that `Program.save` wrote. The program does not depend on the file afterwards."""
    return from_bundle(file_format.read(path), f'"{path}"')


def _unpickle(content: bytes) -> Program:
    return from_bytes(content, "the pickled program")
