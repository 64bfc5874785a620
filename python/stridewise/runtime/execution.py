"""Gives each input and result an address, and lists the copies needed before and after the kernels."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from stridewise.runtime import arguments, host_arrays, sizing
from stridewise.runtime.arguments import Array
from stridewise.runtime.device import Enqueue, Memory, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import DeviceTensor, GpuArray
from stridewise.runtime.plan import (
    POINTER_ALIGNMENT,
    Output,
    Space,
    TensorSpec,
    origin_bytes,
    same_layout,
    span_bytes,
)
from stridewise.runtime.watch import Watch
from stridewise.runtime.workspace import STATUS, Slot, Workspace, slot_of


class Execution:
    """A program applied to particular arrays. `run` uses one once, and `bind` keeps one."""

    def __init__(
        self,
        workspace: Workspace,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any],
        stream: Stream,
        *,
        resident: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        """With `resident`, results stay on the GPU even if every input is on the host.

        `sizes` has the dimensions that no input's axis shows.
        """
        plan, device = workspace.loaded.plan, workspace.device
        self._workspace = workspace
        self._device = device
        self._stream = stream
        self._resident = resident
        self.sources = {
            name: arguments.as_input(name, inputs[name], spec, device, stream)
            for name, spec in plan.inputs.items()
        }
        plan = self.plan = sizing.for_shapes(
            plan, list(map(arguments.shape_of, self.sources.values())), sizes
        )
        workspace.arena.reserve(plan.arena_bytes)
        self.destinations = {
            name: arguments.as_out(name, out[name], output.spec, device, stream)
            for name, output in plan.outputs.items()
            if name in out
        }
        # The caller's arrays on the GPU. If there are any, a run does not wait for its own end.
        self.borrowed = _on_device(self.sources) + _on_device(self.destinations)
        # The addresses that kernels are given.
        self.addresses: dict[Slot, int] = {}
        # Where the outputs that view each buffer point: the memory, and the buffer's start in it.
        self._homes: dict[Slot, tuple[Memory, int]] = {}
        self._leases: list[Memory] = []
        self._host_images: dict[Slot, np.ndarray] = {}
        self._before: list[Callable[[], None]] = []
        self._after: list[Callable[[], None]] = []

        for position, (name, spec) in enumerate(plan.inputs.items()):
            self._place_input((Space.INPUT, position), name, spec)
        written_in_place = self._place_results()
        self.outputs: dict[str, Any] = {}
        for name, output in plan.outputs.items():
            if name in out and name not in written_in_place:
                self._deliver(name, output)
            self.outputs[name] = out[name] if name in out else self._result(output)

        # A result on the host has to be waited for too.
        on_host = len(self.destinations) > len(_on_device(self.destinations)) or bool(self._host_images)
        read = [array.memory for array in _on_device(self.sources)]
        written = [memory for (space, _), (memory, _) in self._homes.items() if space is Space.RESULT]
        written += [array.memory for array in _on_device(self.destinations)]
        self.watch = Watch(workspace, stream, read, written, waits=on_host or not self.borrowed)
        if self.watch.status:
            self.addresses[STATUS] = self.watch.status.memory.address

    def run(self, enqueue_kernels: Enqueue) -> None:
        self.watch.before_run()
        for step in self._before:
            step()
        enqueue_kernels(self._stream)
        for step in self._after:
            step()
        if not self.borrowed:
            self._device.synchronize(self._stream)
        self.watch.after_run()

    def _place_input(self, slot: Slot, name: str, spec: TensorSpec) -> None:
        source = self.sources[name]
        # An input that `out` overlaps is copied first, so that every output comes from its old values.
        # So is one that kernels update, since it is the caller's.
        if (
            isinstance(source, DeviceTensor)
            and slot[1] not in self._workspace.loaded.plan.updated_inputs
            and same_layout(source.spec, spec)
            and not any(map(source.may_overlap, _on_device(self.destinations)))
        ):
            self._homes[slot] = source.memory, source.start
            if source.start % POINTER_ALIGNMENT == 0 or not self._workspace.kernel_slots[slot]:
                self.addresses[slot] = source.start
                return
        memory = self._lease(slot, span_bytes(spec))
        staging, label = DeviceTensor(memory, memory.address, spec), arguments.input_label(name)
        stage, shape = self._workspace.converter.stage, self._workspace.loaded.plan.inputs[name].shape
        self._before.append(partial(stage, source, staging, shape, self._stream, label))

    def _place_results(self) -> set[str]:
        """Returns the outputs that kernels write straight into the caller's arrays."""
        plan = self.plan
        viewers = Counter(slot_of(output.buffer) for output in plan.outputs.values())
        in_place = set()
        for name, destination in self.destinations.items():
            output = plan.outputs[name]
            slot = slot_of(output.buffer)
            if (
                isinstance(destination, DeviceTensor)
                and viewers[slot] == 1
                and self._fits(output, destination)
            ):
                self.addresses[slot] = destination.start
                in_place.add(name)
        undefined = [self._workspace.arena.memory]
        for position, nbytes in enumerate(plan.result_bytes):
            if (Space.RESULT, position) not in self.addresses:
                undefined.append(self._lease((Space.RESULT, position), nbytes))
        if not isinstance(self._device, GpuDevice):
            self._before += [partial(self._device.invalidate, memory) for memory in undefined]
        return in_place

    def _fits(self, output: Output, destination: DeviceTensor) -> bool:
        """Whether the destination can stand in for the output's whole buffer."""
        return (
            output.buffer.space is Space.RESULT
            and same_layout(output.spec, destination.spec)
            and output.spec.is_gapless
            and destination.nbytes == output.buffer.nbytes
            and destination.start % POINTER_ALIGNMENT == 0
            and sum(map(destination.may_overlap, _on_device(self.destinations))) <= 1
        )

    def _lease(self, slot: Slot, nbytes: int) -> Memory:
        memory = self._workspace.lease(slot, nbytes, self._stream)
        self._leases.append(memory)
        self.addresses[slot] = memory.address
        self._homes.setdefault(slot, (memory, memory.address))
        return memory

    def _tensor(self, output: Output) -> DeviceTensor:
        memory, start = self._homes[slot_of(output.buffer)]
        origin = start + output.offset * output.spec.dtype.itemsize
        return DeviceTensor(memory, origin - origin_bytes(output.spec), output.spec)

    def _deliver(self, name: str, output: Output) -> None:
        deliver, shape = (
            self._workspace.converter.deliver,
            self._workspace.loaded.plan.outputs[name].spec.shape,
        )
        result, label = self._tensor(output), arguments.out_label(name)
        self._after.append(partial(deliver, result, self.destinations[name], shape, self._stream, label))

    def _result(self, output: Output) -> np.ndarray | GpuArray:
        if isinstance(self._device, GpuDevice) and (self._resident or _on_device(self.sources)):
            return GpuArray(self._device, self._tensor(output), self._stream)
        slot = slot_of(output.buffer)
        if slot not in self._host_images:
            image = self._host_images[slot] = np.zeros(output.buffer.nbytes, np.uint8)
            self._after.append(partial(self._device.download, image, self.addresses[slot], self._stream))
        origin = output.offset * output.spec.dtype.itemsize
        return host_arrays.view(self._host_images[slot], output.spec, origin)


def _on_device(arrays: Mapping[str, Array]) -> list[DeviceTensor]:
    return [array for array in arrays.values() if isinstance(array, DeviceTensor)]
