"""Moves a caller's array into the layout that kernels read, and a result into a caller's array.

A GPU array's layout or element type is changed on the GPU, where the compiler is there to make the kernel.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from stridewise.errors import Error
from stridewise.runtime import host_arrays, sizing
from stridewise.runtime.arguments import Array
from stridewise.runtime.copy_layouts import Copy, generalized
from stridewise.runtime.device import Device, GrowingMemory, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import DeviceTensor
from stridewise.runtime.launcher import Launcher, LoadedPlan
from stridewise.runtime.plan import POINTER_ALIGNMENT, Plan, Space, TensorSpec, same_layout, span_bytes
from stridewise.support import dtypes
from stridewise.support.lru import LruCache
from stridewise.support.sizes import Int, Point

Shape = tuple[Int, ...]
_REMEMBERED_CONVERSIONS = 32

# The compiler is above the runtime, and a slim install lacks it, so the package supplies this function.
compile_copy: Callable[[Copy, str], Plan]


class _NeedsHost(Exception):
    """Says why the GPU cannot do a conversion."""


class Converter:
    """It belongs to a workspace, whose turns keep two runs from using its buffers at once.

    Its methods take the `shape` that the program declares, which may have changing sizes.
    """

    def __init__(self, device: Device, *, is_ranged: bool) -> None:
        self._device, self._is_ranged = device, is_ranged
        self._loaded: LruCache[_Conversion] = LruCache(_REMEMBERED_CONVERSIONS)

    def stage(self, source: Array, staging: DeviceTensor, shape: Shape, stream: Stream, label: str) -> None:
        """Fills a buffer of our own, whose gaps may be overwritten."""
        if isinstance(source, np.ndarray):
            self._device.upload(staging.start, host_arrays.pack(source, staging.spec, label), stream)
        elif same_layout(source.spec, staging.spec):
            assert isinstance(self._device, GpuDevice)
            self._device.copy(staging.start, source.start, source.nbytes, stream)
        else:
            try:
                self._convert(source, staging, shape, stream)
            except _NeedsHost as reason:
                self.stage(source.download(self._device, stream), staging, shape, stream, label)
                _warn_of_detour(label, source.spec, staging.spec, reason, "input_strides")

    def deliver(
        self, result: DeviceTensor, destination: Array, shape: Shape, stream: Stream, label: str
    ) -> None:
        """Writes the elements of a caller's array, and nothing between them."""
        if isinstance(destination, np.ndarray):
            host_arrays.store(result.download(self._device, stream), destination, label)
            return
        try:
            self._convert(result, destination, shape, stream)
        except _NeedsHost as reason:
            image = host_arrays.pack(result.download(self._device, stream), destination.spec, label)
            _warn_of_detour(label, destination.spec, result.spec, reason, "output_layout")
            for start, nbytes in solid_ranges(destination.spec):
                self._device.upload(destination.start + start, image[start : start + nbytes], stream)

    def _convert(self, source: DeviceTensor, destination: DeviceTensor, shape: Shape, stream: Stream) -> None:
        if source.spec.size == 0:
            return
        source, destination = _without_shared_repeats(source, destination)
        if same_layout(source.spec, destination.spec):
            self._copy_ranges(source.start, destination, stream)
            return
        conversion, plan = self._conversion(source, destination.spec, shape)
        is_aligned = destination.start % POINTER_ALIGNMENT == 0
        written = destination.start if is_aligned else conversion.scratch.reserve(destination.nbytes).address
        conversion.enqueue(plan, source.start - source.start % POINTER_ALIGNMENT, written, stream)
        if not is_aligned:
            self._copy_ranges(written, destination, stream)

    def _copy_ranges(self, source: int, destination: DeviceTensor, stream: Stream) -> None:
        assert isinstance(self._device, GpuDevice)
        for start, nbytes in solid_ranges(destination.spec):
            self._device.copy(destination.start + start, source + start, nbytes, stream)

    def _conversion(
        self, source: DeviceTensor, destination: TensorSpec, shape: Shape
    ) -> "tuple[_Conversion, Plan]":
        lead, spare_bytes = divmod(source.start % POINTER_ALIGNMENT, source.spec.dtype.itemsize)
        if spare_bytes:
            raise _NeedsHost("its elements are not aligned")
        if destination.may_overlap:
            raise _NeedsHost("it must be checked that its values repeat")
        if source.spec.dtype != destination.dtype and any(
            map(dtypes.is_narrow, (source.spec.dtype, destination.dtype))
        ):
            raise _NeedsHost("an 8-bit float's values must be checked")
        assert isinstance(self._device, GpuDevice)
        copy = Copy(source.spec, lead, destination)
        copy, values = generalized(copy, shape) if self._is_ranged else (copy, {})
        known = self._loaded.get(copy)
        known = known or self._loaded.put(copy, _Conversion(self._device, _plan(copy, self._device.chip)))
        plan = sizing.for_shapes(known.plan, [Point(values)(known.plan.inputs["source"].shape)], values)
        written = plan.outputs["copy"].buffer
        assert written.space is Space.RESULT and written.nbytes == span_bytes(destination)
        return known, plan


class _Conversion:
    def __init__(self, device: GpuDevice, plan: Plan) -> None:
        self._device, self.plan = device, plan
        self._launcher = Launcher(LoadedPlan(plan, device, {}))
        self._arena, self.scratch = GrowingMemory(device), GrowingMemory(device)
        self._changed = device.allocate(1) if "changed" in plan.outputs else None

    def enqueue(self, plan: Plan, source: int, destination: int, stream: Stream) -> None:
        """`plan` is the fixed one for this copy."""
        results = [self._changed.address if self._changed else 0] * len(plan.result_bytes)
        results[plan.outputs["copy"].buffer.position] = destination
        self._launcher.enqueue(
            (source, *results, self._arena.reserve(plan.arena_bytes).address), stream, plan
        )
        if self._changed:
            answer = np.empty(1, np.uint8)
            self._device.download(answer, self._changed.address, stream)
            if answer[0]:
                raise _NeedsHost("its values would change")


def _plan(copy: Copy, chip: str) -> Plan:
    try:
        return compile_copy(copy, chip)  # noqa: F821
    except (ImportError, Error) as error:
        raise _NeedsHost(f"no kernel can be compiled for it ({error})") from None


def _without_shared_repeats(*tensors: DeviceTensor) -> list[DeviceTensor]:
    """Along an axis that both broadcast, one element stands for all."""
    axes = zip(tensors[0].spec.shape, *(x.spec.strides for x in tensors))
    shape = tuple(size if any(strides) else 1 for size, *strides in axes)
    return [replace(x, spec=replace(x.spec, shape=shape)) for x in tensors]


def solid_ranges(spec: TensorSpec) -> Iterator[tuple[int, int]]:
    """Ranges (start, nbytes) of the span that cover every element and no gap. It must not be empty."""
    outer = list(itertools.dropwhile(lambda axis: axis[0] <= axis[2], spec.nesting()))
    solid = outer[0][2] if outer else spec.span
    for steps in itertools.product(*(range(0, size * stride, stride) for stride, size, _ in outer)):
        yield sum(steps) * spec.dtype.itemsize, solid * spec.dtype.itemsize


def _warn_of_detour(label: str, given: TensorSpec, wanted: TensorSpec, why: _NeedsHost, keyword: str) -> None:
    warnings.warn(
        f"{label} is {given} and the program's is {wanted}. It is converted on the host, which "
        f"is slow, because {why}; pass an array of the program's layout, or compile with {keyword}=",
        RuntimeWarning,
        stacklevel=1,
    )
