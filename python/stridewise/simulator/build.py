"""Compiles a kernel's bitcode and the C runtime into one self-contained host library, with caching."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from stridewise.errors import Error
from stridewise.simulator.host_module import Mode
from stridewise.simulator.translate import translate
from stridewise.support import cache, llvm_modules, zig

_PACKAGE = Path(__file__).parent
_C_FLAGS = (
    *("-std=gnu23", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-ffunction-sections"),
    *("-fno-strict-aliasing", "-fno-stack-protector", "-fomit-frame-pointer", "-fno-math-errno"),
)
# Their conversions to bf16 flush denormals, which the GPU's do not.
_INEXACT_FEATURES = ("avx512bf16", "avxneconvert")


@dataclass(frozen=True)
class Host:
    architecture: str
    llvm_cpu: str
    llvm_features: str
    zig_cpu: str


@functools.cache
def current_host() -> Host:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise Error("the simulator runs only on x86-64 and AArch64 Linux")
    features = llvm.get_host_cpu_features()
    features.update({name: False for name in _INEXACT_FEATURES if name in features})
    return Host(platform.machine(), llvm.get_host_cpu_name(), features.flatten(), "native")


def build_library(bitcode: bytes, kernel: str, chip: str, wave_size: int, mode: Mode) -> bytes:
    """A shared library that exports `sw_launch`."""
    host = current_host()

    def build() -> bytes:
        code = _compile_kernel(translate(bitcode, kernel, chip, wave_size, mode), host)
        # The C library's functions stay undefined: the interpreter has already loaded them.
        return zig.build(["ld.lld", "-shared", "--gc-sections"], [code, _runtime(host)])

    settings = repr((host, kernel, chip, wave_size, mode))
    return _cached(build, _sources_digest("*.py", "native/*"), settings, bitcode)


def _cached(build: Callable[[], bytes], *inputs: str | bytes) -> bytes:
    key = cache.digest(*inputs)
    product = cache.read("simulator", key)
    if product is None:
        product = build()
        cache.write("simulator", key, product)
    return product


@functools.cache
def _sources_digest(*patterns: str) -> str:
    sources = sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern))
    versions = importlib.metadata.version("llvmlite"), zig.version()
    return cache.digest(*versions, *map(Path.read_bytes, sources))


@functools.cache
def _runtime(host: Host) -> bytes:
    source = "".join(f'#include "{path.name}"\n' for path in sorted(_PACKAGE.glob("native/*.c"))).encode()
    # An explicit target makes zig use its own C headers, so the system needs none.
    target = ("-target", f"{host.architecture}-linux-gnu", f"-mcpu={host.zig_cpu}")
    command = ["cc", *target, *_C_FLAGS, "-I", str(_PACKAGE / "native"), "-c"]
    build = functools.partial(zig.build, command, [source], ".c")
    return _cached(build, _sources_digest("native/*"), repr((host, _C_FLAGS)))


def _compile_kernel(host_ir: str, host: Host) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{host.architecture}-unknown-linux-gnu")
    # The IR is already optimised, so only the back end runs.
    machine = target.create_target_machine(
        cpu=host.llvm_cpu, features=host.llvm_features, opt=1, reloc="pic", codemodel="small"
    )
    try:
        module = llvm_modules.parse(host_ir)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise Error(f"its IR cannot be translated for the host: {error}") from error
    return machine.emit_object(module)
