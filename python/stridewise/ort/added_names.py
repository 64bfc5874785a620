"""Which weights a session's options replace. ONNX Runtime tells only by refusing to add a name again."""

import contextlib
import ctypes

from onnx import TensorProto

from stridewise.errors import Error
from stridewise.ort.c_api import Api, Handle


class AddedNames:
    """It tries them on a copy of the options."""

    def __init__(self, api: Api, options: Handle) -> None:
        self._api, self._options, self._absent = api, api.CloneSessionOptions(options), set[str]()
        self._number, memory = ctypes.c_float(), api.CreateCpuMemoryInfo(0, 0)
        data = ctypes.byref(self._number), ctypes.sizeof(self._number)
        self._stand_in = api.CreateTensorWithDataAsOrtValue(memory, *data, None, 0, TensorProto.FLOAT)
        api.ReleaseMemoryInfo(memory)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and name not in self._absent:
            with contextlib.suppress(Error):
                self._api.AddInitializer(self._options, name.encode(errors="replace"), self._stand_in)
                self._absent.add(name)
        return name not in self._absent

    def close(self) -> None:
        self._api.ReleaseSessionOptions(self._options)
        self._api.ReleaseValue(self._stand_in)
