"""The HIP runtime in a process that it shares: with captures, other GPUs, other copies of HIP, and forks."""

import contextlib
import ctypes
import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from hip_double.arrays import ForeignArray, ForeignStream, call, read
from hip_double.harness import in_another_thread, needs_hip_python, rocm_path, under_double
from runtime import plans
from stridewise.errors import Error
from stridewise.runtime.program import Program

X = plans.sample()
Y = plans.expected(X)


@contextlib.contextmanager
def captured(stream):
    """In the global mode, as PyTorch captures. Ending it fails if anything has ruined it."""
    from hip import hip

    call("hipStreamBeginCapture", stream.cuda_stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
    yield
    call("hipGraphDestroy", call("hipStreamEndCapture", stream.cuda_stream))


@under_double
def test_a_whole_life_passes_during_another_threads_capture(double):
    x = ForeignArray(X)

    def live():
        program = Program(plans.affine())
        for _ in range(3):
            np.testing.assert_array_equal(program.run({"x": X})["y"], Y)
            np.testing.assert_array_equal(program.run({"x": x})["y"], Y)
        with program.bind({"x": x}) as bound:
            np.testing.assert_array_equal(bound.run()["y"], Y)

    with captured(ForeignStream()):
        in_another_thread(live)
        assert "module" not in double.live()
    assert double.calls.count("hipStreamBeginCapture") == 1


@under_double
def test_a_program_may_be_dropped_inside_a_capture_while_it_still_runs(double):
    program, x, y = Program(plans.affine()), ForeignArray(X), ForeignArray(np.zeros_like(Y))
    program.run({"x": x}, out={"y": y})
    with captured(ForeignStream()):
        del program
    np.testing.assert_array_equal(read(y), Y)


@under_double
def test_the_threads_capture_mode_is_put_back(double):
    Program(plans.affine()).run({"x": X})
    mode = ctypes.c_int(0)
    double._library.hipThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    assert mode.value == 0


@under_double
def test_a_captured_stream_is_refused(double):
    program, stream, inputs = Program(plans.affine()), ForeignStream(), {"x": ForeignArray(X)}
    bound = program.bind(inputs, stream=stream)
    with captured(stream):
        for attempt in (program.run, program.bind, lambda *_, **__: bound.run()):
            with pytest.raises(Error, match="is being captured"):
                attempt(inputs, stream=stream)
    np.testing.assert_array_equal(bound.run()["y"], Y)


@under_double
def test_a_stream_of_another_gpu_is_refused(double):
    double.pretend(devices=2)
    with pytest.raises(Error, match="stream is on hip:0, but the program runs on hip:1"):
        Program(plans.affine()).bind({"x": X}, device="hip:1", stream=ForeignStream())


@under_double
def test_a_stream_outlives_the_events_on_it(double):
    program, x = Program(plans.affine()), ForeignArray(X)
    for _ in range(2):
        np.testing.assert_array_equal(program.run({"x": x}, stream=ForeignStream())["y"], Y)


@under_double
def test_a_forked_child_is_refused_and_frees_nothing(double):
    program = Program(plans.affine())
    program.run({"x": X})
    double.calls.clear()
    if not (child := os.fork()):
        status = 1
        try:
            with pytest.raises(Error, match="forked"):
                program.run({"x": X})
            del program
            gc.collect()
            status = len(double.calls)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


_BESIDE_PYTORCH = """
import ctypes, sys
import numpy as np
import stridewise as sw
from stridewise.runtime import hip_library

for step in sys.argv[3:]:
    if step == "import":
        ctypes.CDLL(sys.argv[2])
    try:
        if step != "import":
            sw.load(sys.argv[1]).run({"x": np.eye(8)}, device="hip", stream=0 if step == "share" else None)
    except sw.Error as error:
        print(error)
print("in use:", *hip_library.loaded())
"""


@needs_hip_python
@pytest.mark.parametrize(
    ("names_rocm", "steps", "is_shared"),
    [(True, "import share", True), (False, "run import share", True), (True, "run import share", False)],
)
def test_uses_the_copy_of_hip_that_pytorch_brings(tmp_path, names_rocm, steps, is_shared):
    bundled = tmp_path.resolve() / "torch" / "lib" / "libamdhip64.so.7"
    bundled.parent.mkdir(parents=True)
    (tmp_path / "torch" / "__init__.py").touch()
    shutil.copy(rocm_path() / "lib" / "libamdhip64.so", bundled)
    Program(plans.identity(plans.SQUARE)).save(tmp_path / "identity.swx")
    environment = {**os.environ, "ROCM_PATH": str(rocm_path()) if names_rocm else "", "ROCM_HOME": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-c", _BESIDE_PYTORCH, tmp_path / "identity.swx", bundled, *steps.split()]
    printed = subprocess.check_output(command, text=True, env=environment)
    assert printed == f"in use: {bundled}\n" if is_shared else "loaded HIP more than once" in printed
