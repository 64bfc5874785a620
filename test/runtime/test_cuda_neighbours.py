"""The CUDA runtime in a process whose other threads capture graphs and wait for the device."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import plans
from runtime.cuda_gpu import TARGET, needs_cuda
from stridewise.errors import Error
from stridewise.runtime import devices
from stridewise.runtime.program import Program

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error::RuntimeWarning")]

X = plans.sample()
Y = plans.expected(X)


@pytest.fixture
def affine(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_DEVICE", "cuda")
    return Program(plans.affine(target=TARGET))


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


def test_another_thread_may_wait_for_the_device_while_we_bind(affine):
    gpu, done = devices.open_gpu("cuda", 0), threading.Event()

    def keep_waiting():
        with gpu.current():
            while not done.is_set():
                gpu.driver.synchronize_device()

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(keep_waiting)
        try:
            for _ in range(50):
                np.testing.assert_array_equal(affine.bind({"x": X}).run()["y"], Y)
        finally:
            done.set()
        waiting.result()


def test_runs_pass_during_another_threads_capture(affine, torch):
    affine.run({"x": X})
    count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()

    def work():
        bound = affine.bind({"x": X})
        return bound, [bound.run()["y"], *(affine.run({"x": X})["y"] for _ in range(3))]

    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        count += 1
        kept, results = pool.submit(work).result()
    kept.close()
    graph.replay()
    assert count.item() == 1
    np.testing.assert_array_equal(results, [Y] * 4)


def test_a_captured_stream_is_refused(affine, torch):
    stream, inputs = torch.cuda.Stream(), {"x": torch.from_numpy(X).cuda()}
    count, bound = torch.zeros(1, device="cuda"), affine.bind(inputs, stream=stream)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        count += 1
        for attempt in (affine.run, affine.bind, lambda *_, **__: bound.run()):
            with pytest.raises(Error, match="is being captured"):
                attempt(inputs, stream=stream)
    np.testing.assert_array_equal(bound.run()["y"], Y)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused(affine):
    affine.run({"x": X})
    if not (child := os.fork()):
        status = 1
        try:
            affine.run({"x": X})
        except Error as error:
            status = "forked" not in str(error)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(affine.run({"x": X})["y"], Y)
