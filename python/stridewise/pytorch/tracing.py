"""Has AOTAutograd turn Dynamo's graph into ATen ops with no mutation, autocast or tensor subclasses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from stridewise.pytorch.settings import Settings
from stridewise.pytorch.specialization import SpecializingGraph


def compile_module(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any], mode: str | None
) -> Callable[..., Any]:
    settings = Settings(options, mode)

    def for_inference(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return SpecializingGraph(graph, settings, _weight_positions() if settings.freeze else [])

    def for_forward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return SpecializingGraph(graph, settings, [])

    def for_backward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            settings.warn_once("the backward pass", "runs in PyTorch, since only inference is compiled")
            return graph(*arguments)

        return make_boxed_func(run)

    compiler = aot_autograd(
        inference_compiler=for_inference, fw_compiler=for_forward, bw_compiler=for_backward
    )
    return compiler(module, example_inputs)


def _weight_positions() -> list[int]:
    """The inputs that are parameters and buffers, and that the graph does not write."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    return sorted(set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices))
