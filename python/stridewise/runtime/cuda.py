"""CUDA's driver calls, through cuda-bindings."""

import ctypes
import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stridewise.errors import Error
from stridewise.runtime import dlpack
from stridewise.runtime.driver import Driver, DriverAbsent
from stridewise.runtime.plan import TILE_MAP_ITEMSIZE, Launch, Plan, TileMap

_JIT_LOG_BYTES = 4096
_NAME_BYTES = 256
_REMEMBERED = 1024
# With more workgroups for each compute unit, an uneven start evens out.
_MOST_SPREAD_WORKGROUPS = 4
# Shared memory is allocated in such steps.
_SHARED_GRANULE = 128


class SharedMemory(NamedTuple):
    """What a GPU has of it, and what a workgroup of one kernel takes without asking."""

    compute_units: int
    bytes_of_a_unit: int
    fixed_bytes: int

    def spreading(self, workgroups: int, needed: int) -> int:
        """The dynamic bytes that let no compute unit hold more than its share of a small launch.

        A launch that starts early would otherwise pile up on the units that the last one leaves free.
        """
        share = -(-workgroups // self.compute_units)
        if not 0 < share <= _MOST_SPREAD_WORKGROUPS:
            return needed
        return max(needed, self.bytes_of_a_unit // (share + 1) + _SHARED_GRANULE - self.fixed_bytes)


class _Kernel(NamedTuple):
    function: Any
    shared: SharedMemory


class _Node(NamedTuple):
    handle: Any
    workgroups: int


class CudaDriver(Driver):
    kind = "cuda"
    dlpack_device_type = dlpack.CUDA
    dlpack_default_stream = 1
    defers_destruction = True

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver as cuda

            # cuInit crashes in a forked process whose parent has already found no GPU.
            if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
                raise Error("CUDA is installed but finds no usable GPU: CUDA_VISIBLE_DEVICES hides them all")
            (status,) = cuda.cuInit(0)
        except ImportError as error:
            raise DriverAbsent("cuda-bindings is not installed; install stridewise[cuda]") from error
        except RuntimeError as error:
            raise DriverAbsent("no CUDA library (libcuda.so.1) was found; install NVIDIA's driver") from error
        if status:
            raise Error(f"CUDA is installed but finds no usable GPU ({status.name})")

        super().__init__(cuda)
        self._cuda, self._query_event = cuda, cuda.cuEventQuery
        self._contexts: dict[int, Any] = {}
        checked = self._checked
        self.allocate_pinned = checked(cuda.cuMemHostAlloc, cuda.CU_MEMHOSTALLOC_DEVICEMAP)
        self.capture_status = checked(cuda.cuStreamIsCapturing)
        self._device = checked(cuda.cuDeviceGet)
        self._push_context = checked(cuda.cuCtxPushCurrent)
        self._pop_context = checked(cuda.cuCtxPopCurrent)
        # Version 13 of the bindings dropped the suffix.
        self._add_edges = checked(getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies))
        self._exchange_mode = checked(cuda.cuThreadExchangeStreamCaptureMode)
        # Making these takes longer than a launch, and a model's layers repeat them.
        self._config = functools.lru_cache(_REMEMBERED)(self._new_config)
        self._tensor_map = functools.lru_cache(_REMEMBERED)(self._new_tensor_map)
        self._attribute = functools.cache(self._asked_attribute)
        self._modes = {int(mode): mode for mode in cuda.CUstreamCaptureMode}

    def version(self) -> str:
        number = self._version()
        return f"{number // 1000}.{number % 1000 // 10}"

    def chip(self, index: int) -> str:
        major, minor = (self._attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        return f"sm_{major}{minor}"

    def compute_units(self, index: int) -> int:
        return self._attribute(index, "MULTIPROCESSOR_COUNT")

    def is_integrated(self, index: int) -> bool:
        return bool(self._attribute(index, "INTEGRATED"))

    def product(self, index: int) -> str:
        name = self._checked(self._cuda.cuDeviceGetName)(_NAME_BYTES, self._device(index))
        return name.partition(b"\0")[0].decode(errors="replace")

    def can_run(self, plan: Plan, chip: str) -> bool:
        return ptx_runs_on(plan.code_object, chip)

    def enter(self, index: int) -> None:
        if index not in self._contexts:
            # PyTorch uses the primary context too, so pointers and streams pass between us. As in the
            # CUDA runtime, it is retained for the life of the process.
            self._contexts[index] = self._checked(self._cuda.cuDevicePrimaryCtxRetain)(self._device(index))
        self._push_context(self._contexts[index])

    def leave(self, previous: None) -> None:
        self._pop_context()

    def exchange_capture_mode(self, mode: int) -> int:
        return int(self._exchange_mode(self._modes[mode]))

    def load_module(self, code_object: bytes) -> Any:
        log, option = bytearray(_JIT_LOG_BYTES), self._cuda.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        load = self._checked(self._cuda.cuModuleLoadDataEx)
        try:
            return load(code_object + b"\0", len(options), options, [log, len(log)])
        except Error as error:
            diagnostics = log.partition(b"\0")[0].decode(errors="replace")
            raise Error(f"{error}\n{diagnostics}".strip()) from None

    def find_kernel(self, module: Any, name: str, dynamic_shared_bytes: int) -> _Kernel:
        cuda, function = self._cuda, super().find_kernel(module, name, dynamic_shared_bytes)
        attributes, index = cuda.CUfunction_attribute, int(self._checked(cuda.cuCtxGetDevice)())
        static = self._checked(cuda.cuFuncGetAttribute)(
            attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        shared = SharedMemory(
            self.compute_units(index),
            self._attribute(index, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            self._attribute(index, "RESERVED_SHARED_MEMORY_PER_BLOCK") + static,
        )
        # A kernel gets more than 48 KiB only by asking.
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._checked(cuda.cuFuncSetAttribute)(function, limit, shared.spreading(1, dynamic_shared_bytes))
        return _Kernel(function, shared)

    def launch(self, kernel: _Kernel, launch: Launch, addresses: Sequence[int], stream: int) -> None:
        shared_bytes = launch.dynamic_shared_bytes
        if launch.starts_early:
            shared_bytes = kernel.shared.spreading(launch.grid[0], shared_bytes)
        config = self._config(launch.grid, launch.block, shared_bytes, launch.starts_early, stream)
        self._launch(config, kernel.function, self._parameters(launch, addresses), 0)

    def _new_config(
        self, grid: Sequence[int], block: Sequence[int], shared_bytes: int, starts_early: bool, stream: int
    ) -> Any:
        config = self._cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes, config.hStream = shared_bytes, self._cuda.CUstream(stream)
        if starts_early:
            early = self._cuda.CUlaunchAttribute()
            early.id = self._cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        return config

    def add_node(
        self, graph: Any, after: _Node | None, kernel: _Kernel, launch: Launch, addresses: Sequence[int]
    ) -> _Node:
        cuda, workgroups = self._cuda, launch.grid[0]
        # The node's description points into these without keeping them alive.
        parameters = self._parameters(launch, addresses)
        described = cuda.CUDA_KERNEL_NODE_PARAMS()
        described.func, described.kernelParams = kernel.function, parameters
        described.gridDimX, described.gridDimY, described.gridDimZ = launch.grid
        described.blockDimX, described.blockDimY, described.blockDimZ = launch.block
        described.sharedMemBytes = launch.dynamic_shared_bytes
        if after is None or not launch.starts_early:
            earlier = [after.handle] if after else []
            return _Node(self._add_node(graph, earlier, len(earlier), described), workgroups)
        if after.workgroups + workgroups > kernel.shared.compute_units:
            described.sharedMemBytes = kernel.shared.spreading(workgroups, launch.dynamic_shared_bytes)
        node, edge = self._add_node(graph, [], 0, described), cuda.CUgraphEdgeData()
        edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        self._add_edges(graph, [after.handle], [node], [edge], 1)
        return _Node(node, workgroups)

    def _parameters(self, launch: Launch, addresses: Sequence[int]) -> Any:
        maps = [self._tensor_map(each, addresses[each.argument]) for each in launch.tile_maps]
        types = (
            (ctypes.c_void_p,) * len(addresses)
            + (None,) * len(maps)
            + (ctypes.c_uint64,) * len(launch.scalars)
        )
        return ((*addresses, *maps, *launch.scalars), types) if types else 0

    def _new_tensor_map(self, tiles: TileMap, address: int) -> Any:
        cuda = self._cuda
        return self._checked(cuda.cuTensorMapEncodeTiled)(
            cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(tiles.shape),
            address + tiles.offset * TILE_MAP_ITEMSIZE,
            [cuda.cuuint64_t(size) for size in tiles.shape],
            [cuda.cuuint64_t(stride * TILE_MAP_ITEMSIZE) for stride in tiles.strides[1:]],
            [cuda.cuuint32_t(size) for size in tiles.tile],
            [cuda.cuuint32_t(1) for _ in tiles.tile],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def _asked_attribute(self, index: int, name: str) -> int:
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self._get_attribute(attribute, self._device(index))


def ptx_runs_on(ptx: bytes, chip: str) -> bool:
    """PTX runs on its target and later chips; with the suffix "f" in that family, with "a" there alone."""
    target = re.search(rb"^\s*\.target\s+sm_(\d+)([af]?)", ptx, re.MULTILINE)
    if target is None:
        return True
    needed, found = int(target[1]), int(chip.removeprefix("sm_"))
    if target[2] == b"a":
        return found == needed
    return found >= needed and (target[2] != b"f" or found // 10 == needed // 10)
