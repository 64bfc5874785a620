"""Choosing the device that a program runs on."""

import os
import re
from collections.abc import Collection, Sequence

import numpy as np

from stridewise.errors import Error
from stridewise.runtime.cuda import CudaDriver
from stridewise.runtime.device import Device
from stridewise.runtime.driver import Driver, DriverAbsent
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.hip import HipDriver
from stridewise.runtime.plan import Plan
from stridewise.runtime.simulated import SimulatedDevice
from stridewise.support import forking

_DRIVER_TYPES: dict[str, type[HipDriver | CudaDriver]] = {"hip": HipDriver, "cuda": CudaDriver}
_SIMULATORS = {device.name: device for device in (SimulatedDevice(checked=c) for c in (False, True))}

# A driver that was half opened would be of no use to a child.
_lock = forking.awaited(forking.reentrant_lock())
# A driver, or the reason for which it is absent: looking for one is slow.
_drivers: dict[str, Driver | str] = {}
_gpus: dict[tuple[str, int], GpuDevice] = {}


def detect_target(device: str | None = None, supported: Collection[str] | None = None) -> str | None:
    """The chip to compile for, or None if programs would be simulated or there is no GPU.

    A GPU or a driver that is there but cannot be used is an Error: a guess would be for the wrong chip.
    """
    name = requested_name(device)
    if name in _SIMULATORS:
        return None
    found: list[GpuDevice] = []
    fault = None
    for kind, index in map(_parse_gpu_name, [name] if name else _DRIVER_TYPES):
        try:
            found += _candidates(kind, index)
        except DriverAbsent:
            continue
        except Error as error:
            # NVIDIA's library without its GPU says nothing of what the user wants.
            fault = error if name or kind == "hip" else fault
        # Opening another vendor's driver takes time, and forbids forking.
        if any(_rank(gpu, supported) == (False, False) for gpu in found):
            break
    if fault and not found:
        raise Error(f"cannot tell which GPU to compile for: {fault}; to compile anyway, name a target")
    return min(found, key=lambda gpu: _rank(gpu, supported)).chip if found else None


def find_gpu(chip: str) -> GpuDevice | None:
    """The GPU that would run this chip's programs, of those that STRIDEWISE_DEVICE allows."""
    try:
        gpus = _candidates(*_parse_gpu_name(requested_name(None) or kind_of(chip)))
    except Error:
        return None
    return next((gpu for gpu in gpus if gpu.chip == chip), None)


def require(name: str) -> None:
    """Raises an Error that says why, unless the named device is there."""
    try:
        if name not in _SIMULATORS:
            _candidates(*_parse_gpu_name(name))
    except Error as error:
        raise Error(f'device "{name}" is not available: {error}') from None


def find_gpus(kind: str) -> list[GpuDevice]:
    """Raises an Error that says why, if the driver is absent or finds none."""
    with _lock:
        count = _driver(kind).device_count()
    return [open_gpu(kind, index) for index in range(count)]


def requested_name(device: object) -> str | None:
    return (os.environ.get("STRIDEWISE_DEVICE") or None) if device is None else str(device)


def choose(plans: Sequence[Plan], name: str | None, array_index: int | None) -> Device:
    """The named device, or else the best GPU that can run one of a program's plans.

    `array_index` says which GPU holds the caller's arrays, if any. With no name, no GPU array and no AMD GPU
    or no HIP library, the answer for an AMD program is the simulator.
    """
    kinds = list(dict.fromkeys(kind_of(plan.target) for plan in plans))
    targets = " and ".join(plan.target for plan in plans)
    if name in _SIMULATORS:
        if "hip" not in kinds:
            raise Error(f"the simulator runs only AMD programs, and this one is for {targets}")
        return _SIMULATORS[name]
    named_kind, index = (None, None) if name is None else _parse_gpu_name(name)
    if named_kind not in (None, *kinds):
        raise Error(f'a program for {targets} cannot run on device "{name}"; use device="{kinds[0]}"')
    gpus: list[GpuDevice] = []
    faults: dict[str, Error] = {}
    for kind in [named_kind] if named_kind else kinds:
        try:
            gpus += _candidates(kind, array_index if index is None else index)
        except Error as error:
            faults[kind] = error
        if able := next((gpu for gpu in gpus if plan_for(plans, gpu)), None):
            return able
    if not gpus:
        kind, fault = max(faults.items(), key=lambda pair: pair[0] == "hip")
        if isinstance(fault, DriverAbsent) and kind == "hip" and name is None and array_index is None:
            return _SIMULATORS["sim"]
        hint = '; device="sim" simulates the program on the CPU' if kind == "hip" else ""
        raise Error(f'device "{name or kind}" is not available: {fault}{hint}') from fault
    found = " and ".join(f"{gpu.name} is a {gpu.chip}" for gpu in gpus)
    if gpus[0].driver.kind == "hip" and (override := os.environ.get("HSA_OVERRIDE_GFX_VERSION")):
        found += f' under HSA_OVERRIDE_GFX_VERSION="{override}"'
    advice = (
        f'add "{gpus[0].chip}" to its targets' if plans[1:] else f'compile it with target="{gpus[0].chip}"'
    )
    raise Error(f"the program was compiled for {targets}, but {found}; {advice}")


def plan_for(plans: Sequence[Plan], device: Device) -> Plan | None:
    """The simulator takes the first AMD plan. An NVIDIA GPU takes the newest that it can run."""
    if not isinstance(device, GpuDevice):
        return next((plan for plan in plans if kind_of(plan.target) == "hip"), None)
    own = (plan for plan in plans if kind_of(plan.target) == device.driver.kind)
    able = (plan for plan in own if device.driver.can_run(plan, device.chip))
    return max(able, key=lambda plan: (len(plan.target), plan.target), default=None)


def choose_for_chip(chip: str, name: str | None) -> Device:
    """Where a program for this chip would run."""
    return choose([empty_plan(chip)], name, None)


def empty_plan(chip: str) -> Plan:
    """It stands in for a chip's programs when a device is chosen."""
    return Plan(chip, b"", {}, {}, (), np.zeros(0, np.uint8), 0, ())


def why_simulated() -> str:
    """After `choose` has fallen back on the simulator."""
    return str(_drivers.get("hip"))


def open_gpu(kind: str, index: int) -> GpuDevice:
    with _lock:
        if (kind, index) not in _gpus:
            driver = _driver(kind)
            count = driver.device_count()
            if index >= count:
                raise Error(f"there is no GPU {index}, since the driver finds {count}")
            _gpus[kind, index] = GpuDevice(driver, index)
        return _gpus[kind, index]


def _candidates(kind: str, index: int | None) -> list[GpuDevice]:
    """At least one GPU: discrete ones first, and otherwise in the driver's order."""
    gpus = find_gpus(kind) if index is None else []
    return sorted(gpus, key=lambda gpu: gpu.is_integrated) or [open_gpu(kind, index or 0)]


def _rank(gpu: GpuDevice, supported: Collection[str] | None) -> tuple[bool, bool]:
    return supported is not None and gpu.chip not in supported, gpu.is_integrated


def kind_of(chip: str) -> str:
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


def _parse_gpu_name(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(hip|cuda)(?::([0-9]{1,9}))?", name)
    if match is None:
        raise Error(
            f'unknown device {name!r}; device= and STRIDEWISE_DEVICE take "hip" or "cuda" '
            '(either may add an index, as in "hip:1"), "sim" or "sim:check"'
        )
    return match[1], None if match[2] is None else int(match[2])
