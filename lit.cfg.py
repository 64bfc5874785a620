"""Configures lit for the IR tests: `lit -v test`, from the virtual environment."""

import importlib.util
import os
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]
root = Path(__file__).resolve().parent

config.name = "stridewise"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = str(root)
config.test_exec_root = str(root / "build" / "lit")


def tool_folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder, "bin") for folder in spec.submodule_search_locations] if spec else []


# FileCheck and its companions come in the LLVM wheel.
folders = [sysconfig.get_path("scripts"), *tool_folders("llvm"), config.environment["PATH"]]
config.environment["PATH"] = os.pathsep.join(map(str, folders))
for name in ("HOME", "PYTHONPATH", "XDG_CACHE_HOME", "STRIDEWISE_CACHE_DIR"):
    if name in os.environ:
        config.environment[name] = os.environ[name]

# lit leaves its own paths unquoted, which would fail in a checkout whose path has a space.
config.substitutions += [(name, f'"{name}"') for name in ("%s", "%S", "%t")]
config.substitutions.append(("%irdl", f'"{root}/dialects/sw.irdl.mlir"'))
# Only the wheel's mlir-opt is sure to be the LLVM version whose text we print.
for folder in tool_folders("mlir"):
    if (folder / "mlir-opt").exists():
        config.available_features.add("mlir-opt")
        config.substitutions.append(("%mlir-opt", f'"{folder}/mlir-opt"'))
