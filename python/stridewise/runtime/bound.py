"""A program over fixed buffers: the fast way to run it many times."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

from stridewise.errors import Error
from stridewise.runtime import dlpack, status
from stridewise.runtime.device import Enqueue, Stream
from stridewise.runtime.execution import Execution
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.workspace import Workspace
from stridewise.support import forking


class BoundProgram:
    """Made by `Program.bind`. Write new values into `inputs`, call `run`, and read `outputs`."""

    def __init__(
        self, workspace: Workspace, inputs: Mapping[str, Any], out: Mapping[str, Any], stream: Stream
    ) -> None:
        self._device = device = workspace.device
        execution = Execution(workspace, inputs, out, stream)
        graph = workspace.launcher.record(workspace.in_order(execution.addresses), execution.plan)
        self._state: tuple[Execution, Enqueue] | None = execution, graph
        self._lock = forking.lock()
        # A list cannot be watched for changes, so the array made from it takes its place.
        self._inputs = {
            name: inputs[name] if dlpack.device_of(inputs[name]) else source
            for name, source in execution.sources.items()
        }
        self._outputs = execution.outputs
        self._keeps_arrays_until_idle = (
            device.own(list(execution.borrowed), list.clear) if isinstance(device, GpuDevice) else None
        )

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The arrays that each run reads. Their contents may change, but they cannot be replaced."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> dict[str, Any]:
        """The arrays that each run overwrites."""
        return dict(self._outputs)

    def run(self) -> dict[str, Any]:
        """Computes `outputs` from what `inputs` now hold. With GPU arrays, it only enqueues the work."""
        with self._lock:
            if self._state is None:
                raise Error("this bound program is closed; call Program.bind again")
            execution, graph = self._state
            with self._device.current():
                execution.run(graph)
            return dict(self._outputs)

    def close(self) -> None:
        """Waits for the GPU and frees the arena and the graph. Outputs that you still hold stay valid."""
        with self._lock:
            logs = self._state[0].watch.logs if self._state else frozenset()
            self._state = self._keeps_arrays_until_idle = None
            self._inputs, self._outputs = {}, {}
        status.raise_failures(logs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
