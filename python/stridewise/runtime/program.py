"""A compiled model: what it takes and returns, and the ways to run and keep it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stridewise.errors import Error
from stridewise.runtime import arguments, devices, file_format
from stridewise.runtime.bound import BoundProgram
from stridewise.runtime.bundle import Bundle
from stridewise.runtime.cubin import with_cubin
from stridewise.runtime.device import DEFAULT_STREAM, Device, Stream
from stridewise.runtime.executable import Executable
from stridewise.runtime.listing import listing
from stridewise.runtime.plan import Launch, Plan, TensorSpec
from stridewise.runtime.workspace import Workspace
from stridewise.support import files


class Program:
    """Made by `compile` or `load`. One program may be run from several threads and on several streams."""

    def __init__(self, plan: Plan, model_files: Sequence[Path] = ()) -> None:
        """`model_files` are those that the model was read from."""
        self._plan, self._executable, self._model_files = plan, Executable(plan), model_files

    @property
    def target(self) -> str:
        """The chip that the program was compiled for."""
        return self._plan.target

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
        """Everything that one run enqueues. Each has a `kernel`, a `grid` and a `block`."""
        return list(self._plan.launches)

    @property
    def code_object(self) -> bytes:
        """The HSACO, or for NVIDIA the PTX, that holds all the kernels."""
        return self._plan.code_object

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
        return listing(self._plan)

    def __repr__(self) -> str:
        return f"<Program for {self.target}: {list(self._plan.inputs)} -> {list(self._plan.outputs)}>"

    def __reduce__(self) -> tuple[Callable[[bytes], "Program"], tuple[bytes]]:
        return _unpickle, (file_format.to_bytes(Bundle.of(self._plan)),)

    def _resolve(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any], device: str | None, stream: Any
    ) -> tuple[Device, Stream | None]:
        """The device, and the stream unless we are free to pick one."""
        arguments.check_names(self._plan, inputs, out)
        array_index = arguments.gpu_index([*inputs.values(), *out.values()])
        chosen = self._executable.device(devices.requested_name(device), array_index)
        if stream is not None:
            return chosen, arguments.as_stream(stream)
        return chosen, None if array_index is None else Stream(DEFAULT_STREAM)


def executable_of(program: Program) -> Executable:
    """For the layers above the runtime. It is no method, since all of `Program`'s are public."""
    return program._executable


def plan_of(program: Program) -> Plan:
    return program._plan


def saved_form(program: Program) -> Bundle:
    return Bundle.of(with_cubin(program._plan))


def from_bundle(bundle: Bundle, label: str) -> Program:
    if bundle.session is not None:
        raise Error(f"{label} holds a session, not one program; open it with InferenceSession")
    return Program(bundle.members[0].plan)


def from_bytes(content: bytes, label: str) -> Program:
    return from_bundle(file_format.from_bytes(content, label), label)


def load(path: str | os.PathLike[str]) -> Program:
    """Reads a file that `Program.save` wrote. The program does not depend on the file afterwards."""
    return from_bundle(file_format.read(path), f'"{path}"')


def _unpickle(content: bytes) -> Program:
    return from_bytes(content, "the pickled program")
