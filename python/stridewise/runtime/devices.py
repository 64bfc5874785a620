"""Choosing the device that a program runs on."""

import os
import re
import threading

from stridewise.errors import Error
from stridewise.runtime.cuda import CudaDriver
from stridewise.runtime.device import Device
from stridewise.runtime.driver import Driver, DriverAbsent
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.hip import HipDriver
from stridewise.runtime.plan import Plan
from stridewise.runtime.simulated import SimulatedDevice

_DRIVER_TYPES: dict[str, type[HipDriver | CudaDriver]] = {"hip": HipDriver, "cuda": CudaDriver}
_SIMULATORS = {device.name: device for device in (SimulatedDevice(checked=c) for c in (False, True))}

_lock = threading.Lock()
# A driver, or the reason for which it is absent: looking for one is slow.
_drivers: dict[str, Driver | str] = {}
_gpus: dict[tuple[str, int], GpuDevice] = {}


def detect_target(device: str | None = None) -> str | None:
    """The chip of the GPU that programs would run on, or None if there is none."""
    name = requested_name(None if device is None else str(device))
    for candidate in [name] if name else _DRIVER_TYPES:
        try:
            kind, index = _parse_gpu_name(candidate)
            return open_gpu(kind, index or 0).chip
        except Error:
            continue
    return None


def detect_compute_units(chip: str) -> int | None:
    """The size of the first GPU that is this chip, of those that STRIDEWISE_DEVICE allows."""
    try:
        kind, index = _parse_gpu_name(requested_name(None) or _kind_of(chip))
        gpus = find_gpus(kind) if index is None else [open_gpu(kind, index)]
        return next((gpu.driver.compute_units(gpu.index) for gpu in gpus if gpu.chip == chip), None)
    except Error:
        return None


def find_gpus(kind: str) -> list[GpuDevice]:
    """Raises an Error that says why, if the driver is absent or finds none."""
    with _lock:
        count = _driver(kind).device_count()
    return [open_gpu(kind, index) for index in range(count)]


def requested_name(device: str | None) -> str | None:
    return (os.environ.get("STRIDEWISE_DEVICE") or None) if device is None else device


def choose(plan: Plan, name: str | None, array_index: int | None) -> Device:
    """The named device, or else the GPU. `array_index` says which GPU holds the caller's arrays, if any.

    With no name, no GPU array and no HIP library, the answer for an AMD program is the simulator.
    """
    kind = _kind_of(plan.target)
    if isinstance(name, str) and name in _SIMULATORS:
        if kind != "hip":
            raise Error(f"the simulator runs only AMD programs, and this one is for {plan.target}")
        return _SIMULATORS[name]
    named_kind, index = (kind, None) if name is None else _parse_gpu_name(name)
    if named_kind != kind:
        raise Error(f'a program for {plan.target} cannot run on device "{name}"; use device="{kind}"')
    try:
        gpu = open_gpu(kind, (array_index or 0) if index is None else index)
    except Error as error:
        if isinstance(error, DriverAbsent) and kind == "hip" and name is None and array_index is None:
            return _SIMULATORS["sim"]
        hint = '; device="sim" simulates the program on the CPU' if kind == "hip" else ""
        raise Error(f'device "{name or kind}" is not available: {error}{hint}') from error
    if not gpu.driver.can_run(plan, gpu.chip):
        raise Error(
            f"the program was compiled for {plan.target}, but {gpu.name} is a {gpu.chip}; "
            f'compile it with target="{gpu.chip}"'
        )
    return gpu


def open_gpu(kind: str, index: int) -> GpuDevice:
    with _lock:
        if (kind, index) not in _gpus:
            driver = _driver(kind)
            count = driver.device_count()
            if index >= count:
                raise Error(f"there is no GPU {index}, since the driver finds {count}")
            _gpus[kind, index] = GpuDevice(driver, index)
        return _gpus[kind, index]


def _kind_of(chip: str) -> str:
    return "hip" if chip.startswith("gfx") else "cuda"


def _driver(kind: str) -> Driver:
    if kind not in _drivers:
        try:
            _drivers[kind] = _DRIVER_TYPES[kind]()
        except DriverAbsent as error:
            _drivers[kind] = str(error)
    driver = _drivers[kind]
    if isinstance(driver, str):
        raise DriverAbsent(driver)
    return driver


def _parse_gpu_name(name: object) -> tuple[str, int | None]:
    match = re.fullmatch(r"(hip|cuda)(?::([0-9]{1,9}))?", str(name))
    if match is None:
        raise Error(
            f'unknown device {name!r}; device= and STRIDEWISE_DEVICE take "hip" or "cuda" '
            '(either may add an index, as in "hip:1"), "sim" or "sim:check"'
        )
    return match[1], None if match[2] is None else int(match[2])
