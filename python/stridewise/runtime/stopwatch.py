"""Times work on a GPU by the host's clock. Everything here needs the GPU to be current."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

from stridewise.runtime import host_arrays
from stridewise.runtime.arguments import input_label
from stridewise.runtime.device import DEFAULT_STREAM, Memory, Module, Stream
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.gpu_array import DeviceTensor, GpuArray
from stridewise.runtime.plan import Argument, Launch, Space, TensorSpec, aligned
from stridewise.runtime.samples import seeded_inputs

STREAM = Stream(DEFAULT_STREAM)
# A batch lasts long enough that starting it and waiting for its end cost little.
_BATCHES, _BATCH_SECONDS = 5, 0.002
# A graph repeats a launch until it has moved this many bytes, within these bounds.
_BYTES_PER_GRAPH, _FEWEST_REPEATS, _MOST_REPEATS = 1 << 30, 2, 64
_DISTINCT_VALUES = 100_003


def upload(
    gpu: GpuDevice, feeds: Mapping[str, np.ndarray], specs: Mapping[str, TensorSpec]
) -> dict[str, GpuArray]:
    inputs = {}
    for name, spec in specs.items():
        memory = gpu.place_constants(host_arrays.pack(feeds[name], spec, input_label(name)), STREAM)
        inputs[name] = GpuArray(gpu, DeviceTensor(memory, memory.address, spec), STREAM)
    return inputs


def batch_seconds(gpu: GpuDevice, enqueue: Callable[[], object], runs: int) -> float:
    started = time.perf_counter()
    for _ in range(runs):
        enqueue()
    gpu.synchronize(STREAM)
    return time.perf_counter() - started


def seconds_per_run(gpu: GpuDevice, enqueue: Callable[[], object], batch: float = _BATCH_SECONDS) -> float:
    """The median over batches of runs that follow each other with no wait. Each lasts `batch` seconds."""
    batch_seconds(gpu, enqueue, 1)
    runs = 1
    while batch_seconds(gpu, enqueue, runs) < batch:
        runs *= 2
    return statistics.median(batch_seconds(gpu, enqueue, runs) for _ in range(_BATCHES)) / runs


class Operands:
    """Random values for a launch's arguments, on which to time it apart from its program.

    Each repeat reads its own copy of the weights: in a model, other layers push them out of the cache.
    """

    def __init__(self, gpu: GpuDevice, launch: Launch) -> None:
        self._gpu = gpu
        nbytes = sum(argument.buffer.nbytes for argument in launch.arguments)
        self._repeats = min(max(_BYTES_PER_GRAPH // max(nbytes, 1), _FEWEST_REPEATS), _MOST_REPEATS)
        self._memories = [self._filled(argument) for argument in launch.arguments]

    def seconds(self, module: Module, launch: Launch) -> float:
        """The time of any launch that takes the same arguments."""

        def addresses(repeat: int) -> list[int]:
            places = zip(self._memories, launch.arguments)
            return [memory.address + repeat * _step(each) + each.offset for memory, each in places]

        calls = [(launch, addresses(repeat)) for repeat in range(self._repeats)]
        replay = module.record(calls)
        return seconds_per_run(self._gpu, lambda: replay(STREAM)) / self._repeats

    def _filled(self, argument: Argument) -> Memory:
        nbytes, step, dtype = argument.buffer.nbytes, _step(argument), argument.spec.dtype
        memory = self._gpu.allocate(nbytes + (self._repeats - 1) * step)
        if not argument.written:
            (values,) = seeded_inputs({"": TensorSpec(dtype, (_DISTINCT_VALUES,), (1,))}).values()
            self._gpu.upload(memory.address, np.resize(values.view(np.uint8), nbytes), STREAM)
            for repeat in range(1, self._repeats if step else 1):
                self._gpu.copy(memory.address + repeat * step, memory.address, nbytes, STREAM)
        return memory


def _step(argument: Argument) -> int:
    """From one repeat's copy of the argument to the next one's."""
    return aligned(argument.buffer.nbytes) if argument.buffer.space is Space.CONSTANT else 0
