"""A program's plans, and what they have loaded on each device. `Program` is its public face."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from stridewise.runtime import devices
from stridewise.runtime.device import Device, Stream
from stridewise.runtime.execution import Execution
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.launcher import LoadedPlan
from stridewise.runtime.plan import Plan
from stridewise.runtime.shared_constant import SharedConstant
from stridewise.runtime.workspace import Workspace
from stridewise.support import forking


class Executable:
    def __init__(
        self, plans: Plan | Sequence[Plan], shared: Mapping[int, SharedConstant] | None = None
    ) -> None:
        """Several plans are of one graph, for a chip each, so they differ only in their kernels.

        `shared` has, by position, the constants that a session holds in place of the plans' own.
        """
        self.plans = (plans,) if isinstance(plans, Plan) else tuple(plans)
        self.plan, self.shared = self.plans[0], shared or {}
        self._lock = forking.reentrant_lock()
        # By the name asked for and the GPU that holds the arrays.
        self._devices: dict[tuple[str | None, int | None], Device] = {}
        self._loaded: dict[Device, LoadedPlan] = {}
        self._workspaces: dict[Device, Workspace] = {}

    def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any],
        chosen: Device,
        given_stream: Stream | None,
        *,
        resident: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> dict[str, Any]:
        with chosen.current():
            if given_stream:
                chosen.check_foreign_stream(given_stream)
            workspace = self._shared_workspace(chosen)
            queue = given_stream or workspace.own_stream
            with workspace.turn(queue):
                execution = Execution(workspace, inputs, out, queue, resident=resident, sizes=sizes)
                addresses = workspace.in_order(execution.addresses)
                execution.run(partial(workspace.launcher.enqueue, addresses, plan=execution.plan))
                if execution.borrowed:
                    workspace.leave_in_flight(queue, execution.borrowed)
                outputs = execution.outputs
                del execution  # Its buffers come back in time for the next thread's turn.
        return outputs

    def device(self, name: str | None, array_index: int | None) -> Device:
        with self._lock:
            if (name, array_index) not in self._devices:
                chosen = devices.choose(self.plans, name, array_index)
                if name is None and not isinstance(chosen, GpuDevice):
                    warnings.warn(
                        f"{devices.why_simulated()}. The program is simulated on the CPU, which is slow; "
                        'pass device="sim" or set STRIDEWISE_DEVICE=sim if that is what you want',
                        RuntimeWarning,
                        stacklevel=1,
                    )
                self._devices[name, array_index] = chosen
            return self._devices[name, array_index]

    def plan_for(self, device: Device) -> Plan:
        plan = devices.plan_for(self.plans, device)
        assert plan is not None
        return plan

    def load(self, device: Device) -> LoadedPlan:
        with self._lock:
            if device not in self._loaded:
                self._loaded[device] = LoadedPlan(self.plan_for(device), device, self.shared)
            return self._loaded[device]

    def _shared_workspace(self, device: Device) -> Workspace:
        with self._lock:
            if device not in self._workspaces:
                self._workspaces[device] = Workspace(self.load(device))
            return self._workspaces[device]
