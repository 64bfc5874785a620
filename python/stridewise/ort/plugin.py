"""The functions that ONNX Runtime calls. They keep the tables that it sees, and make our failures its own."""

import ctypes
import functools
import logging
import os
from collections.abc import Callable
from ctypes import c_char_p, c_size_t
from importlib import metadata
from typing import Any

from stridewise.errors import Error
from stridewise.ort import c_api, native
from stridewise.ort.added_names import AddedNames
from stridewise.ort.c_api import Handle, pointers
from stridewise.ort.piece import Piece
from stridewise.ort.provider import Provider
from stridewise.sessions.ort.providers import NAME

_log = logging.getLogger("stridewise")
# What ONNX Runtime matches `device_id` with, for any vendor. Its other key would be every session's option.
_INDEX = "cuda_device_id"
# Each of these is the method of its name.
CALLBACKS = """
    CreateEpFactories GetSupportedDevices CreateDataTransfer CreateEp ReleaseEp
    GetPreferredDataLayout GetCapability Compile ReleaseNodeComputeInfos OnRunStart CreateState Compute
""".split()  # noqa: SIM905


class Plugin:
    api: c_api.Api

    def __init__(self) -> None:
        # By the address of the table that ONNX Runtime knows each by.
        self._providers: dict[Handle, Provider] = {}
        self._pieces: dict[Handle, tuple[Provider, Piece]] = {}
        texts = {"name": NAME, "vendor": "Stridewise", "version": _version()}
        constants = {key: native.lasting(text) for key, text in texts.items()}
        self.library = native.Library(
            {name: self._reporting(getattr(self, name)) for name in CALLBACKS},
            constants | {"zero": 0, "ReleaseEpFactory": 0},
        )

    def CreateEpFactories(
        self, name: Handle, base: Handle, logger: Handle, factories: Handle, room: int, count: Handle
    ) -> None:
        self.api = c_api.Api(base)
        self.library.create_status.value = pointers(self.api.table)[c_api.FUNCTIONS["CreateStatus"].position]
        factory = self._table(
            c_api.OrtEpFactory,
            GetName="name",
            GetVendor="vendor",
            GetVersion="version",
            GetVendorId="zero",
            IsStreamAware="zero",
        )
        pointers(factories)[0], c_size_t.from_address(count).value = factory, 1

    def GetSupportedDevices(
        self, factory: Handle, devices: Handle, count: int, found: Handle, room: int, found_count: Handle
    ) -> None:
        """To ONNX Runtime each is the CPU, since tensors come and go in host memory.

        It refuses a `device_id` that none has. So there are as many as it allows, and no GPU is asked yet.
        """
        api, listed = self.api, pointers(devices)[:count]
        cpu = next(
            each for each in listed if api.HardwareDevice_Type(each) == c_api.OrtHardwareDeviceType_CPU
        )
        for index in range(room):
            about = ctypes.c_void_p()
            api.CreateKeyValuePairs(ctypes.byref(about))
            api.AddKeyValuePair(about, _INDEX.encode(), str(index).encode())
            pointers(found)[index] = api.CreateEpDevice(factory, cpu, about, None)
            api.ReleaseKeyValuePairs(about)
        c_size_t.from_address(found_count).value = room

    def CreateDataTransfer(self, factory: Handle, transfer: Handle) -> None:
        pointers(transfer)[0] = None

    def CreateEp(
        self,
        factory: Handle,
        devices: Handle,
        about: Handle,
        count: int,
        options: Handle,
        log: Handle,
        ep: Handle,
    ) -> None:
        """It must not refuse an option: ONNX Runtime's Python class would then use the CPU."""
        entries = self.api.GetSessionOptionsConfigEntries(options)
        config, index = self._pairs(entries), self._pairs(pointers(about)[0])[_INDEX]
        self.api.ReleaseKeyValuePairs(entries)
        provider = Provider(self.api, config, AddedNames(self.api, options), index, log)
        table = pointers(ep)[0] = self._table(c_api.OrtEp, GetName="name")
        self._providers[table] = provider

    def ReleaseEp(self, factory: Handle, ep: Handle) -> None:
        self._providers.pop(ep).added_names.close()
        native.free(ep)

    def GetPreferredDataLayout(self, ep: Handle, layout: Handle) -> None:
        """The model's own, so that ONNX Runtime adds no transposes. It asks before it shows any nodes."""
        self._providers[ep].has_nodes = True
        ctypes.c_int.from_address(layout).value = c_api.OrtEpDataLayout_NCHW

    def GetCapability(self, ep: Handle, graph: Handle, claims: Handle) -> None:
        options = c_api.OrtNodeFusionOptions(c_api.VERSION, drop_constant_initializers=True)
        for nodes in self._providers[ep].claim(graph):
            array = (ctypes.c_void_p * len(nodes))(*nodes)
            self.api.EpGraphSupportInfo_AddNodesToFuse(claims, array, len(nodes), ctypes.byref(options))

    def Compile(
        self, ep: Handle, graphs: Handle, nodes: Handle, count: int, tables: Handle, context_nodes: Handle
    ) -> None:
        provider = self._providers[ep]
        for n in range(count):
            piece = provider.piece(pointers(graphs)[n], pointers(nodes)[n])
            table = pointers(tables)[n] = self._table(c_api.OrtNodeComputeInfo, ReleaseState="zero")
            self._pieces[table] = provider, piece

    def ReleaseNodeComputeInfos(self, ep: Handle, tables: Handle, count: int) -> None:
        for table in pointers(tables)[:count]:
            del self._pieces[table]
            native.free(table)

    def CreateState(self, table: Handle, context: Handle, state: Handle) -> None:
        pointers(state)[0] = None
        self._pieces[table][0].report()

    def OnRunStart(self, ep: Handle, options: Handle) -> None:
        """A session in which nothing was claimed first comes back here. Later runs skip Python."""
        self._providers[ep].report()
        c_api.OrtEp.from_address(ep).OnRunStart = self.library.address("zero")

    def Compute(self, table: Handle, state: Handle, context: Handle) -> None:
        self._pieces[table][1].compute(context)

    def _table(self, structure: Any, **constants: str) -> Handle:
        callbacks = {name: name for name, _ in structure._fields_ if name in CALLBACKS}
        return ctypes.addressof(self.library.table(structure, **callbacks, **constants))

    def _pairs(self, pairs: Handle) -> dict[str, str]:
        count = c_size_t()
        columns = ctypes.POINTER(c_char_p)(), ctypes.POINTER(c_char_p)()
        self.api.GetKeyValuePairs(pairs, *map(ctypes.byref, (*columns, count)))
        keys, values = ([os.fsdecode(text) for text in each[: count.value]] for each in columns)
        return dict(zip(keys, values))

    def _reporting(self, method: Callable[..., None]) -> native.Callback:
        @functools.wraps(method)
        def reporting(*arguments: int | None) -> int | None:
            try:
                method(*arguments)
            except Exception as error:
                if not isinstance(error, Error):
                    _log.exception("the provider failed")
                reason = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                return self.api.CreateStatus(c_api.ORT_FAIL, f"Stridewise: {reason}".encode(errors="replace"))
            return None

        return reporting


def _version() -> str:
    try:
        return metadata.version("stridewise")
    except metadata.PackageNotFoundError:
        return "0.0.0"
