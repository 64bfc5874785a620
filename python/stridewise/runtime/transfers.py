"""Moves a caller's array into the layout that kernels read, and a result into a caller's array."""

import warnings

import numpy as np

from stridewise.runtime import host_arrays, spans
from stridewise.runtime.arguments import Array
from stridewise.runtime.conversions import NeedsHost
from stridewise.runtime.device import Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import DeviceTensor
from stridewise.runtime.workspace import Workspace


def stage(workspace: Workspace, source: Array, staging: DeviceTensor, stream: Stream, label: str) -> None:
    """Fills a buffer of our own, whose gaps may be overwritten."""
    device = workspace.device
    if isinstance(source, np.ndarray):
        device.upload(staging.start, host_arrays.pack(source, staging.spec, label), stream)
    elif spans.same_layout(source.spec, staging.spec):
        assert isinstance(device, GpuDevice)
        device.copy(staging.start, source.start, source.nbytes, stream)
    else:
        try:
            workspace.converter.convert(source, staging, stream)
        except NeedsHost as reason:
            stage(workspace, source.download(device, stream), staging, stream, label)
            _warn_of_detour(label, source, staging, reason, "input_strides")


def deliver(
    workspace: Workspace, result: DeviceTensor, destination: Array, stream: Stream, label: str
) -> None:
    """Writes the elements of a caller's array, and nothing between them."""
    device = workspace.device
    if isinstance(destination, np.ndarray):
        host_arrays.store(result.download(device, stream), destination, label)
        return
    try:
        workspace.converter.convert(result, destination, stream)
    except NeedsHost as reason:
        image = host_arrays.pack(result.download(device, stream), destination.spec, label)
        _warn_of_detour(label, destination, result, reason, "output_layout")
        for start, nbytes in spans.solid_ranges(destination.spec):
            device.upload(destination.start + start, image[start : start + nbytes], stream)


def _warn_of_detour(
    label: str, given: DeviceTensor, compiled: DeviceTensor, reason: NeedsHost, keyword: str
) -> None:
    warnings.warn(
        f"{label} is {given.spec} and the program's is {compiled.spec}. It is converted on the host, which "
        f"is slow, because {reason}; pass an array of the program's layout, or compile with {keyword}=",
        RuntimeWarning,
        stacklevel=1,
    )
