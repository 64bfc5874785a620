"""The provider's shared library, which only calls Python. Each process makes its own, with addresses in it.

It is there because ONNX Runtime wants a file, and because a bare ctypes callback is not safe to give it: one
is called after Python has ended, and reports success if Ctrl-C lands on its first line.
"""

import ctypes
import inspect
import os
import platform
from collections.abc import Callable, Mapping
from ctypes import c_void_p
from typing import Any

import llvmlite.binding as llvm

from stridewise.ort import c_api
from stridewise.support import linker, llvm_modules

# Gives a status, or None for success. It takes its function's arguments, which are all pointers or sizes.
Callback = Callable[..., int | None]

_CONSTANT = "define i64 @{name}() nounwind {{ ret i64 {value} }}"
# The callback overwrites the 1 with its status, unless it is interrupted.
_CALLING_PYTHON = """
define i64 @{name}({parameters}) nounwind {{
  %outcome = alloca i64
  store i64 1, ptr %outcome
  %initialized = call i32 inttoptr (i64 {Py_IsInitialized} to ptr)()
  %is_alive = icmp ne i32 %initialized, 0
  br i1 %is_alive, label %call, label %fail
call:
  call void inttoptr (i64 {callback} to ptr)(ptr %outcome, {parameters})
  %status = load i64, ptr %outcome
  %is_interrupted = icmp eq i64 %status, 1
  br i1 %is_interrupted, label %interrupted, label %done
interrupted:
  call i32 inttoptr (i64 {Py_AddPendingCall} to ptr)(i64 {PyObject_IsTrue}, i64 {interruption})
  br label %fail
fail:
  %create_status = load ptr, ptr inttoptr (i64 {create_status} to ptr)
  %failure = call i64 %create_status(i32 {code}, i64 {message})
  ret i64 %failure
done:
  ret i64 %status
}}
"""
_PYTHON = ("Py_IsInitialized", "Py_AddPendingCall", "PyObject_IsTrue")

_libc = ctypes.PyDLL(None)
_libc.calloc.restype = _libc.strdup.restype = c_void_p


def allocated(structure: Any) -> Any:
    """Zeroed, and outside Python's memory, which may go first."""
    return structure.from_address(_libc.calloc(ctypes.c_size_t(1), ctypes.c_size_t(ctypes.sizeof(structure))))


def free(address: int) -> None:
    _libc.free(c_void_p(address))


def lasting(text: str) -> int:
    return _libc.strdup(text.encode())


class _Interruption:
    """Raises Ctrl-C, or a signal handler's exit, once ONNX Runtime has returned to Python."""

    cause: BaseException | None = None

    def __bool__(self) -> bool:
        cause, self.cause = self.cause, None
        raise cause or KeyboardInterrupt


class Library:
    """It must last as long as Python does."""

    def __init__(self, callbacks: Mapping[str, Callback], constants: Mapping[str, int]) -> None:
        self._interruption, self._callbacks = _Interruption(), list[Any]()
        # To be set to ONNX Runtime's function, by the first callback.
        self.create_status = allocated(c_void_p)
        facts = {name: _address(getattr(ctypes.pythonapi, name)) for name in _PYTHON} | {
            "interruption": id(self._interruption),
            "create_status": ctypes.addressof(self.create_status),
            "code": c_api.ORT_FAIL,
            "message": lasting("Stridewise was interrupted"),
        }
        functions = [_CONSTANT.format(name=name, value=value) for name, value in constants.items()]
        functions += [self._calling(name, callback, facts) for name, callback in callbacks.items()]
        # In memory, so that no folder need be writable or allow executable files.
        descriptor = os.memfd_create("stridewise-provider")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(_compiled("\n".join(functions)))
        self.path = f"/proc/self/fd/{descriptor}"
        self._loaded = ctypes.CDLL(self.path)

    def table(self, structure: Any, **members: str) -> Any:
        """A new one of ONNX Runtime's tables, from the name of the function for each member."""
        table = allocated(structure)
        table.ort_version_supported = c_api.VERSION
        for member, function in members.items():
            setattr(table, member, self.address(function))
        return table

    def address(self, function: str) -> int:
        return _address(getattr(self._loaded, function))

    def _calling(self, name: str, callback: Callback, facts: Mapping[str, int]) -> str:
        def entered(outcome: Any, *arguments: int | None) -> None:
            try:
                outcome[0] = callback(*arguments)
            except BaseException as interruption:
                self._interruption.cause = interruption

        count = len(inspect.signature(callback).parameters)
        self._callbacks.append(ctypes.CFUNCTYPE(None, ctypes.POINTER(c_void_p), *[c_void_p] * count)(entered))
        parameters = ", ".join(f"i64 %a{n}" for n in range(count))
        address = _address(self._callbacks[-1])
        return _CALLING_PYTHON.format(name=name, parameters=parameters, callback=address, **facts)


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _compiled(text: str) -> bytes:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(f"{platform.machine()}-unknown-linux-gnu")
    machine = target.create_target_machine(opt=1, reloc="pic", codemodel="small")
    return linker.link([machine.emit_object(llvm_modules.parse(text))])
