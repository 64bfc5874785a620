"""One program, run on PyTorch's tensors. All its memory but the constants comes from PyTorch's allocator.

It runs on the current stream, so lifetimes and ordering are those of any PyTorch operator.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from stridewise import api
from stridewise.dialects.layout import Layout
from stridewise.errors import Error
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.formulas import evaluated
from stridewise.frontends.graph import Graph
from stridewise.pytorch.settings import Settings
from stridewise.runtime import devices, sizing, status
from stridewise.runtime.device import DEFAULT_STREAM, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.launcher import Launcher
from stridewise.runtime.plan import POINTER_ALIGNMENT, Output, Plan, Space, span_bytes
from stridewise.runtime.program import executable_of, plan_of
from stridewise.support import sizes
from stridewise.support.sizes import Point
from stridewise.targets import chips

_log = logging.getLogger("stridewise")


class Place(NamedTuple):
    torch_device: torch.device
    # As `device=` and `target=` spell them.
    name: str
    target: str


def open_device(device: torch.device, target: str | None) -> Place:
    if device.type == "cpu":
        if target is not None and not target.startswith("gfx"):
            raise Error(f'CPU tensors run on the simulator, which cannot run target "{target}"; move them')
        checks = devices.requested_name(None) == "sim:check"
        return Place(device, "sim:check" if checks else "sim", target or chips.DEFAULT)
    # PyTorch's ROCm builds call their GPUs "cuda" too.
    gpu = devices.open_gpu("hip" if torch.version.hip else "cuda", device.index)
    return Place(device, gpu.name, target or gpu.chip)


class _Sized(NamedTuple):
    """What one set of sizes makes of a segment."""

    plan: Plan
    inputs: list[Described]
    outputs: list[tuple[Output, Described]]
    # By result buffer, the first output that fills it. Kernels write straight into that.
    owners: dict[int, int]
    # The other outputs. The compiler found them to be views of other memory, where PyTorch has a copy.
    copied: list[int]


class Segment:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Described],
        outputs: Sequence[Described],
        unguarded: Sequence[int],
        place: Place,
        settings: Settings,
    ) -> None:
        """`unguarded` lists the inputs whose strides Dynamo does not check."""
        program = api.compile(graph, target=place.target, **settings.keywords)
        _log.info("%s", program)
        self._plan = plan = plan_of(program)
        self._runner = executable_of(program).device(place.name, None)
        with self._runner.current():
            # PyTorch and we must have loaded the same driver.
            self._runner.check_foreign_stream(Stream(DEFAULT_STREAM))
            self._launcher = Launcher(executable_of(program).load(self._runner))
            self._statuses = None
            if plan.checks and isinstance(self._runner, GpuDevice):
                self._statuses = status.Statuses(self._runner, plan.checks)
        self._device, self._is_gpu = place.torch_device, place.torch_device.type != "cpu"
        self._inputs, self._outputs, self._unguarded = inputs, outputs, unguarded
        self._on_host = [n for n, x in enumerate(inputs) if x.device != self._device]
        self._changing = [n for n, x in enumerate(inputs) if not sizes.is_fixed((x.shape, x.strides))]

    def at(self, point: Point) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
        """From the inputs to the outputs, at these sizes. Raises `Refused` if it does not take them."""
        inputs, outputs = list(self._inputs), evaluated(list(self._outputs), point)
        for n in self._changing:
            inputs[n] = evaluated(inputs[n], point)
        given = {dim.name: point(dim) for dim in self._plan.dims}
        plan = sizing.for_shapes(self._plan, [x.shape for x in inputs], given)
        placed = list(zip(plan.outputs.values(), outputs))
        owners: dict[int, int] = {}
        for n, (output, _) in enumerate(placed):
            if output.buffer.space is Space.RESULT and output.buffer.nbytes == span_bytes(output.spec):
                owners.setdefault(output.buffer.position, n)
        copied = sorted(set(range(len(placed))) - set(owners.values()))
        return functools.partial(self._run, _Sized(plan, inputs, placed, owners, copied))

    def _run(self, sized: _Sized, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = self._as_compiled(tensors, sized.inputs)
        addresses = list(map(torch.Tensor.data_ptr, inputs))
        if math.gcd(*addresses) % POINTER_ALIGNMENT:
            inputs = [_realigned(x) if x.data_ptr() % POINTER_ALIGNMENT else x for x in inputs]
            addresses = list(map(torch.Tensor.data_ptr, inputs))
        # First, so that results which the caller keeps do not take the block that the last arena had.
        arena = self._bytes(sized.plan.arena_bytes)
        outputs = [described.allocate() for _, described in sized.outputs]
        buffers = [
            outputs[sized.owners[n]] if n in sized.owners else self._bytes(nbytes)
            for n, nbytes in enumerate(sized.plan.result_bytes)
        ]
        addresses += map(torch.Tensor.data_ptr, (*buffers, arena))
        self._enqueue(sized.plan, tuple(addresses))
        for n in sized.copied:
            output, described = sized.outputs[n]
            holders = inputs if output.buffer.space is Space.INPUT else buffers
            if not described.is_empty:
                outputs[n].copy_(_view(holders[output.buffer.position], output, described.torch_dtype))
        return outputs

    def _enqueue(self, plan: Plan, addresses: tuple[int, ...]) -> None:
        # What Inductor calls too. `torch.cuda.current_stream` takes as long as a launch.
        handle = torch._C._cuda_getCurrentRawStream(self._device.index) if self._is_gpu else DEFAULT_STREAM
        is_captured = self._is_gpu and torch.cuda.is_current_stream_capturing()
        enqueue = self._launcher.enqueue_each if is_captured else self._launcher.enqueue
        with self._runner.current():
            if not self._plan.checks:
                enqueue(addresses, Stream(handle), plan)
                return
            own = self._status(Stream(handle), is_captured)
            enqueue((*addresses[:-1], own.memory.address, addresses[-1]), Stream(handle), plan)
            if not self._statuses:
                status.raise_failures([own])

    def _status(self, stream: Stream, is_captured: bool) -> status.Status:
        """PyTorch does all the waiting, so on a GPU a failed check is raised by a later call."""
        if not (self._statuses and isinstance(self._runner, GpuDevice)):
            return status.Status(self._runner, self._plan.checks)
        replayed = status.captured_log(self._runner)
        if is_captured:
            return self._statuses.of(replayed, is_idle=False)
        if replayed.has_failed():
            status.raise_pending_errors()
        log = status.log_of(self._runner, stream.handle)
        status.raise_if_seen_to_fail(log, stream)
        # Nothing marks the end of a run, and a server that starts a thread for each must not grow for ever.
        return self._statuses.of(log, is_idle=True)

    def _as_compiled(self, tensors: Sequence[torch.Tensor], described: list[Described]) -> list[torch.Tensor]:
        inputs = list(tensors)
        for n in self._on_host:
            inputs[n] = torch.full((), inputs[n].item(), dtype=inputs[n].dtype, device=self._device)
        for n in self._unguarded:
            given, expected = inputs[n], described[n]
            if (given.shape, given.dtype) != (expected.shape, expected.torch_dtype):
                raise Error(
                    f"an operator gave {given.dtype}{list(given.shape)}, and before {expected.torch_dtype}"
                    f"{list(expected.shape)}; its fake implementation must declare a size that can change"
                )
            if given.stride() != expected.strides:
                inputs[n] = dataclasses.replace(expected, device=self._device).allocate().copy_(given)
        return inputs

    def _bytes(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)


def _realigned(x: torch.Tensor) -> torch.Tensor:
    span = Layout(tuple(x.shape), x.stride()).span
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


def _view(holder: torch.Tensor, output: Output, dtype: torch.dtype) -> torch.Tensor:
    typed = holder if holder.dtype == dtype else holder.view(dtype)
    return typed.as_strided(output.spec.shape, output.spec.strides, typed.storage_offset() + output.offset)
