"""Whether a replayed graph reads its inputs anew. Each check gives its worst error over many replays."""

from collections.abc import Callable

import numpy as np

from stridewise import api
from stridewise.frontends.graph import Graph
from stridewise.runtime import stopwatch
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import residence_of
from stridewise.runtime.host_arrays import address_of
from stridewise.runtime.program import Program, device_for
from stridewise.tools import verification

Feeds = dict[str, np.ndarray]

# Stale values have been reported from about 200 kernels on, and from loads that a whole wave shares.
_KERNELS, _LENGTH = 256, 64
_REPLAYS = 20


def _chain(target: str) -> Program:
    """Every kernel reads the scalar `step`."""
    g = Graph()
    x, step = g.input("x", (_LENGTH,), "i32"), g.input("step", (), "i32")
    for _ in range(_KERNELS):
        x = g.cumsum(x, 0) + step
    g.output("y", x)
    return api.compile(g, target=target)


def _feeds(seed: int) -> Feeds:
    values = np.random.default_rng(seed).integers(1, 1 << 30, _LENGTH + 1, np.int32)
    return {"x": values[1:], "step": values[:1].reshape(())}


def _worst_error(run: Callable[[Feeds], object]) -> float:
    errors = []
    for seed in range(_REPLAYS):
        feeds = _feeds(seed)
        expected = feeds["x"]
        for _ in range(_KERNELS):
            expected = np.cumsum(expected, dtype=np.int32) + feeds["step"]
        errors.append(verification.relative_error(np.asarray(run(feeds)), expected))
    return max(errors)


def of_host_arrays(target: str, device: str) -> float:
    """`Program.run` uploads, waits and replays."""
    program = _chain(target)
    return _worst_error(lambda feeds: program.run(feeds, device=device)["y"])


def of_bound_arrays(target: str, device: str) -> float:
    """The caller overwrites the inputs. On a GPU it does so on the bound stream, and does not wait."""
    program = _chain(target)
    gpu, _ = device_for(program, device)
    with gpu.current():
        inputs = stopwatch.upload(gpu, _feeds(0), program.inputs) if isinstance(gpu, GpuDevice) else _feeds(0)

        def run(feeds: Feeds) -> object:
            for name, values in feeds.items():
                if isinstance(array := inputs[name], np.ndarray):
                    array[...] = values
                else:
                    at, stream = residence_of(array), stopwatch.STREAM.handle
                    at.device.driver.upload(at.tensor.start, address_of(values), values.nbytes, stream)
            return bound.run()["y"]

        with program.bind(inputs, device=device) as bound:
            return _worst_error(run)


REPLAYS = {"replay-run": of_host_arrays, "replay-bind": of_bound_arrays}
