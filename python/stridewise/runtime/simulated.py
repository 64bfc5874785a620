"""The simulator as a device. Its memory is the host's, and its work is done as soon as it is enqueued."""

import ctypes
from collections.abc import Iterable

import numpy as np

from stridewise.errors import Error, needing_compiler
from stridewise.runtime.device import DEFAULT_STREAM, Call, Device, Memory, Module, Stream
from stridewise.runtime.host_arrays import address_of, aligned_bytes
from stridewise.runtime.plan import POINTER_ALIGNMENT, Plan

# A NaN in every float type, and -1 in the signed integers.
_POISON = 0xFF


class SimulatedDevice(Device):
    def __init__(self, *, checked: bool) -> None:
        self.name = "sim:check" if checked else "sim"
        self._checked = checked

    def load(self, plan: Plan) -> Module:
        return _SimulatedModule(plan.code_object, self._checked)

    def allocate(self, nbytes: int) -> Memory:
        try:
            image = aligned_bytes(max(nbytes, 1))
        except (MemoryError, ValueError):
            raise Error(f"cannot allocate {nbytes:,} bytes for the simulator; use smaller shapes") from None
        return Memory(address_of(image), nbytes, image)

    def allocate_mapped(self, nbytes: int) -> tuple[Memory, int]:
        memory = self.allocate(nbytes)
        return memory, memory.address

    def place_constants(self, image: np.ndarray, stream: Stream) -> Memory:
        if address_of(image) % POINTER_ALIGNMENT:
            return super().place_constants(image, stream)
        return Memory(address_of(image), image.nbytes, image)

    def invalidate(self, memory: Memory) -> None:
        if self._checked:
            ctypes.memset(memory.address, _POISON, memory.nbytes)

    def upload(self, address: int, image: np.ndarray, stream: Stream) -> None:
        ctypes.memmove(address, address_of(image), image.nbytes)

    def download(self, image: np.ndarray, address: int, stream: Stream) -> None:
        ctypes.memmove(address_of(image), address, image.nbytes)

    def create_stream(self) -> Stream:
        return Stream(DEFAULT_STREAM)

    def synchronize(self, stream: Stream) -> None:
        """Nothing is ever pending."""


class _SimulatedModule(Module):
    def __init__(self, code_object: bytes, checked: bool) -> None:
        # The simulator brings in LLVM, which running on a GPU must not need.
        with needing_compiler():
            from stridewise.simulator import Simulator

        self._simulator = Simulator(code_object, checked=checked)

    def launch(self, calls: Iterable[Call], stream: Stream) -> None:
        for launch, addresses in calls:
            buffers = [
                (address, a.buffer.nbytes - a.offset) for address, a in zip(addresses, launch.arguments)
            ]
            self._simulator.launch(launch.kernel, launch.grid, launch.block, buffers, launch.scalars)
