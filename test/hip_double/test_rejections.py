"""The double must refuse each misuse, or the tests that rely on it prove nothing."""

import ctypes
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from hip_double.arrays import call
from hip_double.harness import in_another_thread, needs_hip_python, rocm_path, under_double
from runtime import plans


class Scene:
    """A loaded kernel, three buffers and a stream."""

    def __init__(self):
        self.module = call("hipModuleLoadData", plans.add_kernel())
        self.kernel = call("hipModuleGetFunction", self.module, b"add")
        self.pointers = [int(call("hipMalloc", 256)) for _ in range(3)]
        self.stream = call("hipStreamCreateWithFlags", 1)
        self.host = np.zeros(256, np.uint8)

    def launch(self, arguments=None, grid=1, block=64, lds=0):
        arguments = tuple(arguments or self.pointers)
        call("hipModuleLaunchKernel", self.kernel, grid, 1, 1, block, 1, 1, lds, self.stream, None, arguments)

    def begin_capture(self, stream=None, mode="ThreadLocal"):
        from hip import hip

        mode = hip.hipStreamCaptureMode[f"hipStreamCaptureMode{mode}"]
        call("hipStreamBeginCapture", self.stream if stream is None else stream, mode)

    def graph(self):
        self.begin_capture()
        self.launch()
        return call("hipGraphInstantiateWithFlags", call("hipStreamEndCapture", self.stream), 0)

    def wait(self):
        call("hipStreamSynchronize", self.stream)

    def event(self):
        event = call("hipEventCreateWithFlags", 0)
        call("hipEventRecord", event, self.stream)
        return event

    def free(self):
        call("hipFree", self.pointers[0])


# Each misuse, and the reason that the double gives.
MISUSES = {
    "symbol": (lambda s: call("hipModuleGetFunction", s.module, b"add.kd"), "symbol"),
    "image": (lambda s: call("hipModuleLoadData", bytes(64)), "not an ELF"),
    "chip": (lambda s: call("hipModuleLoadData", plans.add_kernel("gfx90a")), "for this chip"),
    "too few arguments": (lambda s: s.launch(s.pointers[:2]), "argument layout"),
    "narrow argument": (lambda s: s.launch([*s.pointers[:2], ctypes.c_int(0)]), "argument layout"),
    "block": (lambda s: s.launch(block=128), "block size"),
    "empty grid": (lambda s: s.launch(grid=0), "grid"),
    "huge grid": (lambda s: s.launch(grid=2**26), "grid"),
    "lds": (lambda s: s.launch(lds=65537), "LDS"),
    "host pointer": (lambda s: s.launch([s.host.ctypes.data] * 3), "hipMalloc did not return"),
    "freed pointer": (lambda s: (s.free(), s.launch()), "freed pointer"),
    "double free": (lambda s: (s.free(), s.free()), "not a live allocation"),
    "stale graph": (
        lambda s: (graph := s.graph(), s.free(), call("hipGraphLaunch", graph, s.stream), s.wait()),
        "freed pointer",
    ),
    "kernel out of bounds": (lambda s: (s.launch([s.pointers[0] + 16] * 3), s.wait()), "faulted"),
    "unloaded too early": (lambda s: (s.launch(), call("hipModuleUnload", s.module), s.wait()), "unloaded"),
    "long copy": (lambda s: call("hipMemcpyHtoDAsync", s.pointers[0] + 1, s.host, 256, 0), "past its"),
    "device as host": (lambda s: call("hipMemcpyHtoDAsync", *s.pointers[:2], 4, 0), "not a host pointer"),
    "overlap": (lambda s: call("hipMemcpyDtoDAsync", s.pointers[0], s.pointers[0] + 4, 8, 0), "overlapping"),
    "other device": (lambda s: (call("hipSetDevice", 1), s.launch()), "another device"),
    "dead stream": (lambda s: (call("hipStreamDestroy", s.stream), s.launch()), "destroyed stream"),
    "capture of default stream": (lambda s: s.begin_capture(0), "default stream"),
    "malloc in capture": (lambda s: (s.begin_capture(), call("hipMalloc", 4)), "during capture"),
    "free in capture": (lambda s: (s.begin_capture(), s.free()), "during capture"),
    "wait in capture": (lambda s: (s.begin_capture(), s.wait()), "during capture"),
    "free in another thread's capture": (
        lambda s: (s.begin_capture(mode="Global"), in_another_thread(s.free)),
        "during capture",
    ),
    "device wait in a relaxed capture": (
        lambda s: (s.begin_capture(mode="Relaxed"), call("hipDeviceSynchronize")),
        "during capture",
    ),
    "event of a dead stream": (
        lambda s: (event := s.event(), call("hipStreamDestroy", s.stream), call("hipEventQuery", event)),
        "event of a destroyed stream",
    ),
}


@pytest.mark.parametrize("name", MISUSES)
@under_double
def test_rejects(double, name):
    misuse, reason = MISUSES[name]
    double.pretend(devices=2)
    scene = Scene()
    with pytest.raises(AssertionError, match="hipError"):
        misuse(scene)
    assert reason in double.rejection(), double.rejection()
    double.reset()


@under_double
def test_counts_resources_and_does_work_only_when_it_is_awaited(double):
    scene = Scene()
    assert double.live() == {"memory": 3, "stream": 1, "module": 1}
    for pointer in scene.pointers:
        call("hipMemcpyHtoDAsync", pointer, plans.WEIGHTS, 256, scene.stream)
    call("hipGraphLaunch", scene.graph(), scene.stream)
    early, late = np.empty((2, 64), np.float32)
    call("hipMemcpyDtoHAsync", early, scene.pointers[2], 256, 0)
    call("hipMemcpyDtoHAsync", late, scene.pointers[2], 256, scene.stream)
    assert np.isnan(early).all()
    np.testing.assert_array_equal(late, 2 * plans.WEIGHTS)
    double.reset()


@needs_hip_python
def test_device_memory_is_not_host_memory():
    script = """
import ctypes, resource
from hip import hip

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
status, pointer = hip.hipMalloc(4)
ctypes.string_at(int(pointer), 4)
"""
    finished = subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "ROCM_PATH": str(rocm_path())}
    )
    assert finished.returncode == -signal.SIGSEGV
