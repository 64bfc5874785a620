"""The part of ONNX Runtime's C interface that the provider uses, under its own names.

`test/ort/test_declarations.py` holds every position, type and number here to the real headers.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

from stridewise.errors import Error

VERSION = 24
# ONNX Runtime's Python class answers ORT_EP_FAIL by running on the CPU instead, so failures are not that.
ORT_FAIL = 1
ORT_LOGGING_LEVEL_WARNING = 2
OrtHardwareDeviceType_CPU = 0
OrtEpDataLayout_NCHW = 0
ONNX_TYPE_TENSOR, ONNX_TYPE_SEQUENCE, ONNX_TYPE_OPTIONAL = 1, 2, 6
ORT_OP_ATTR_INT, ORT_OP_ATTR_INTS, ORT_OP_ATTR_FLOAT, ORT_OP_ATTR_FLOATS = 1, 2, 3, 4
ORT_OP_ATTR_STRING, ORT_OP_ATTR_STRINGS, ORT_OP_ATTR_GRAPH, ORT_OP_ATTR_TENSOR = 5, 6, 7, 8

Handle = int
_P, _N = c_void_p, c_size_t


class Status(c_void_p):
    """Null, or a failure."""


class Function(NamedTuple):
    position: int
    takes: Sequence[Any]
    # What it writes through a last parameter, if anything.
    gives: Any = None
    returns: Any = Status


FUNCTIONS = {
    "CreateStatus": Function(0, [c_int, c_char_p], returns=_P),
    "GetErrorMessage": Function(2, [_P], returns=c_char_p),
    "CloneSessionOptions": Function(12, [_P], _P),
    "CreateTensorWithDataAsOrtValue": Function(49, [_P, _P, _N, _P, _N, c_int], _P),
    "GetTensorMutableData": Function(51, [_P], _P),
    "CastTypeInfoToTensorInfo": Function(55, [_P], _P),
    "GetOnnxTypeFromTypeInfo": Function(56, [_P], c_int),
    "GetTensorElementType": Function(60, [_P], c_int),
    "GetDimensionsCount": Function(61, [_P], _N),
    "GetDimensions": Function(62, [_P, _P, _N]),
    "GetSymbolicDimensions": Function(63, [_P, _P, _N]),
    "CreateCpuMemoryInfo": Function(69, [c_int, c_int], _P),
    "CreateValue": Function(82, [_P, _N, c_int], _P),
    "KernelContext_GetInput": Function(90, [_P, _N], _P),
    "KernelContext_GetOutput": Function(91, [_P, _N, _P, _N], _P),
    "ReleaseStatus": Function(93, [_P], returns=None),
    "ReleaseMemoryInfo": Function(94, [_P], returns=None),
    "ReleaseValue": Function(96, [_P], returns=None),
    "ReleaseTypeInfo": Function(98, [_P], returns=None),
    "ReleaseSessionOptions": Function(100, [_P], returns=None),
    "CastTypeInfoToSequenceTypeInfo": Function(104, [_P], _P),
    "GetSequenceElementType": Function(107, [_P], _P),
    "AddInitializer": Function(150, [_P, c_char_p, _P]),
    "Logger_LogMessage": Function(247, [_P, c_int, c_char_p, c_char_p, c_int, c_char_p]),
    "CastTypeInfoToOptionalTypeInfo": Function(250, [_P], _P),
    "GetOptionalContainedTypeInfo": Function(251, [_P], _P),
    "ReadOpAttr": Function(272, [_P, c_int, _P, _N, _P]),
    "GetValueInfoName": Function(289, [_P], c_char_p),
    "GetValueInfoTypeInfo": Function(290, [_P], _P),
    "CreateKeyValuePairs": Function(295, [_P], returns=None),
    "AddKeyValuePair": Function(296, [_P, c_char_p, c_char_p], returns=None),
    "GetKeyValuePairs": Function(298, [_P, _P, _P, _P], returns=None),
    "ReleaseKeyValuePairs": Function(300, [_P], returns=None),
    "HardwareDevice_Type": Function(307, [_P], returns=c_int),
    "GetEpApi": Function(317, [], returns=_P),
    "GetTensorSizeInBytes": Function(318, [_P], _N),
    "ValueInfo_GetInitializerValue": Function(326, [_P], _P),
    "ValueInfo_GetExternalInitializerInfo": Function(327, [_P], _P),
    "ValueInfo_IsOptionalGraphInput": Function(329, [_P], c_bool),
    "ValueInfo_IsConstantInitializer": Function(331, [_P], c_bool),
    "Graph_GetName": Function(333, [_P], c_char_p),
    "Graph_GetModelPath": Function(334, [_P], c_char_p),
    "Graph_GetNumOperatorSets": Function(336, [_P], _N),
    "Graph_GetOperatorSets": Function(337, [_P, _P, _P, _N]),
    "Graph_GetNumInputs": Function(338, [_P], _N),
    "Graph_GetInputs": Function(339, [_P, _P, _N]),
    "Graph_GetNumOutputs": Function(340, [_P], _N),
    "Graph_GetOutputs": Function(341, [_P, _P, _N]),
    "Graph_GetNumInitializers": Function(342, [_P], _N),
    "Graph_GetInitializers": Function(343, [_P, _P, _N]),
    "Graph_GetNumNodes": Function(344, [_P], _N),
    "Graph_GetNodes": Function(345, [_P, _P, _N]),
    "Graph_GetParentNode": Function(346, [_P], _P),
    "Node_GetName": Function(349, [_P], c_char_p),
    "Node_GetOperatorType": Function(350, [_P], c_char_p),
    "Node_GetDomain": Function(351, [_P], c_char_p),
    "Node_GetNumInputs": Function(353, [_P], _N),
    "Node_GetInputs": Function(354, [_P, _P, _N]),
    "Node_GetNumOutputs": Function(355, [_P], _N),
    "Node_GetOutputs": Function(356, [_P, _P, _N]),
    "Node_GetNumImplicitInputs": Function(357, [_P], _N),
    "Node_GetImplicitInputs": Function(358, [_P, _P, _N]),
    "Node_GetNumAttributes": Function(359, [_P], _N),
    "Node_GetAttributes": Function(360, [_P, _P, _N]),
    "OpAttr_GetTensorAttributeAsOrtValue": Function(362, [_P], _P),
    "OpAttr_GetType": Function(363, [_P], c_int),
    "OpAttr_GetName": Function(364, [_P], c_char_p),
    "Node_GetNumSubgraphs": Function(365, [_P], _N),
    "Node_GetSubgraphs": Function(366, [_P, _P, _N, _P]),
    "Node_GetEpName": Function(368, [_P], c_char_p),
    "ReleaseExternalInitializerInfo": Function(369, [_P], returns=None),
    "ExternalInitializerInfo_GetFilePath": Function(370, [_P], returns=c_char_p),
    "ExternalInitializerInfo_GetFileOffset": Function(371, [_P], returns=c_int64),
    "GetTensorData": Function(378, [_P], _P),
    "GetSessionOptionsConfigEntries": Function(379, [_P], _P),
    "TensorTypeAndShape_HasShape": Function(390, [_P], returns=c_bool),
    "GetTensorElementTypeAndShapeDataReference": Function(414, [_P, _P, _P], _N),
}
EP_FUNCTIONS = {
    "CreateEpDevice": Function(0, [_P, _P, _P, _P], _P),
    "EpGraphSupportInfo_AddNodesToFuse": Function(2, [_P, _P, _N, _P]),
}


def _table(members: str) -> list[tuple[str, Any]]:
    return [("ort_version_supported", c_uint32), *((name, _P) for name in members.split())]


class OrtApiBase(ctypes.Structure):
    _fields_ = (
        ("GetApi", ctypes.PYFUNCTYPE(_P, c_uint32)),
        ("GetVersionString", ctypes.PYFUNCTYPE(c_char_p)),
    )


class OrtEpFactory(ctypes.Structure):
    _fields_ = _table("""
        GetName GetVendor GetSupportedDevices CreateEp ReleaseEp GetVendorId GetVersion
        ValidateCompiledModelCompatibilityInfo CreateAllocator ReleaseAllocator CreateDataTransfer
        IsStreamAware CreateSyncStreamForDevice GetHardwareDeviceIncompatibilityDetails
        CreateExternalResourceImporterForDevice GetNumCustomOpDomains GetCustomOpDomains
    """)


class OrtEp(ctypes.Structure):
    _fields_ = _table("""
        GetName GetCapability Compile ReleaseNodeComputeInfos GetPreferredDataLayout
        ShouldConvertDataLayoutForOp SetDynamicOptions OnRunStart OnRunEnd CreateAllocator
        CreateSyncStreamForDevice GetCompiledModelCompatibilityInfo GetKernelRegistry IsConcurrentRunSupported
    """)


class OrtNodeComputeInfo(ctypes.Structure):
    _fields_ = _table("CreateState Compute ReleaseState")


class OrtNodeFusionOptions(ctypes.Structure):
    _fields_ = (("ort_version_supported", c_uint32), ("drop_constant_initializers", c_bool))


class Api:
    """Has a method for each function. One returns what the function gives, and raises its failure."""

    def __init__(self, base: Handle) -> None:
        entry = OrtApiBase.from_address(base)
        self.release = tuple(map(int, entry.GetVersionString().split(b".")[:2]))
        self.table = entry.GetApi(VERSION)
        vars(self).update({name: self._bound(self.table, each) for name, each in FUNCTIONS.items()})
        vars(self).update({name: self._bound(self.GetEpApi(), each) for name, each in EP_FUNCTIONS.items()})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(name)

    def listed(self, function: str, owner: Handle) -> list[Handle]:
        """What a function such as Node_GetInputs gives. One that is left out is None."""
        found = (_P * getattr(self, function.replace("_Get", "_GetNum"))(owner))()
        getattr(self, function)(owner, found, len(found))
        return list(found)

    def _bound(self, table: Handle, function: Function) -> Callable[..., Any]:
        gives, last = function.gives, [_P] if function.gives else []
        # These keep the GIL. None of them waits, and another thread could hold it for milliseconds.
        call = ctypes.PYFUNCTYPE(function.returns, *function.takes, *last)(pointers(table)[function.position])
        if function.returns is not Status:
            return call

        def checked(*arguments: Any) -> None:
            if status := call(*arguments):
                raise self._failure(status)

        def giving(*arguments: Any) -> Any:
            result = gives()
            if status := call(*arguments, ctypes.byref(result)):
                raise self._failure(status)
            return result.value

        return giving if gives else checked

    def _failure(self, status: Status) -> Error:
        message = self.GetErrorMessage(status).decode(errors="replace")
        self.ReleaseStatus(status)
        return Error(message)


def pointers(array: Handle) -> Any:
    return ctypes.cast(array, ctypes.POINTER(_P))
