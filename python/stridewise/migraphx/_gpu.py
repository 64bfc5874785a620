"""Arguments in the memory of the device that programs run on. The simulator's memory is the host's."""

import numpy as np

from stridewise.migraphx._arguments import AtPointer, OnGpu, argument, fill_argument
from stridewise.migraphx._refusals import refusing, unsupported
from stridewise.migraphx._shapes import shape, spec_of
from stridewise.runtime import devices, host_arrays, status
from stridewise.runtime.device import DEFAULT_STREAM, Device, Memory, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import DeviceTensor
from stridewise.runtime.plan import origin_bytes, span_bytes

# Any AMD chip leads to the same choice between the simulator and an error.
_WITHOUT_A_GPU = "gfx942"


@refusing()
def to_gpu(arg: argument, host: bool = False) -> argument:
    if host:
        raise unsupported("host=True, which asks for pinned memory", "leave it out")
    source, device = argument(arg), _default_device()
    if not isinstance(device, GpuDevice):
        return _copy(source)
    spec = spec_of(source.get_shape())
    image = host_arrays.pack(np.asarray(source), spec, "the argument")
    with device.current():
        memory = device.place_constants(image, Stream(DEFAULT_STREAM))
    return OnGpu(device, DeviceTensor(memory, memory.address, spec))


@refusing()
def from_gpu(arg: argument) -> argument:
    """Waits for the GPU."""
    return _copy(located(arg, _default_device()) if isinstance(arg, AtPointer) else argument(arg))


def allocate_gpu(s: shape, host: bool = False) -> argument:
    return to_gpu(fill_argument(s, 0), host)


@refusing()
def gpu_sync() -> None:
    if isinstance(device := _default_device(), GpuDevice):
        status.wait_for(device)


def located(pointer: AtPointer, device: Device) -> argument:
    """Takes the pointer to be into this device's memory."""
    if not isinstance(device, GpuDevice):
        return argument(np.asarray(pointer))
    spec = spec_of(pointer.get_shape())
    start = pointer.data_ptr() - origin_bytes(spec)
    return OnGpu(device, DeviceTensor(Memory(start, span_bytes(spec), None), start, spec))


def _default_device() -> Device:
    """Wherever a program compiled now would run. If that is the simulator, running is what warns."""
    return devices.choose_for_chip(devices.detect_target() or _WITHOUT_A_GPU, devices.requested_name(None))


def _copy(source: argument) -> argument:
    result = fill_argument(source.get_shape(), 0)
    np.asarray(result)[...] = np.asarray(source)
    return result
