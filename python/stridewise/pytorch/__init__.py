"""The `torch.compile` backend. PyTorch finds `backend` through an entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    # Imported here, so that listing the backends loads no compiler.
    from stridewise.pytorch.tracing import compile_module

    return compile_module(module, example_inputs, options or {}, mode)
