"""Python runs this first if its folder is on PYTHONPATH. It waits for `onnxruntime` to be imported."""

import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _ThenTakeOver(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        # A child process may be of another Python.
        if importlib.util.find_spec("stridewise") is None:
            warnings.warn(
                f"Stridewise is not installed for {sys.executable}, so it is not used", stacklevel=1
            )
            return
        from stridewise.ort import takeover

        takeover.install(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "onnxruntime" else None
        if spec and spec.origin:
            spec.loader = _ThenTakeOver(name, spec.origin)
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120  (pathlib is slow to import)
    spec = PathFinder.find_spec(__name__, [each for each in sys.path if os.path.realpath(each) != here])
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.meta_path.insert(0, _Finder)
_run_the_one_that_this_hides()
