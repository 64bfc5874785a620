"""Has AOTAutograd turn Dynamo's graph into ATen ops with no mutation, autocast or tensor subclasses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from stridewise.pytorch.eager_layouts import EagerLayouts
from stridewise.pytorch.floats import GuessingGraph, floats_of
from stridewise.pytorch.freezing import FreezingGraph
from stridewise.pytorch.recurrent import keeping_recurrent_layers
from stridewise.pytorch.rehearsal import storage_of
from stridewise.pytorch.settings import Settings
from stridewise.pytorch.specialization import SpecializingGraph, side_effect


def compile_module(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any], mode: str | None
) -> Callable[..., Any]:
    settings = Settings(options, mode)

    # The arguments that the graph changes, once it is known that running it again can do no other harm.
    written: list[int] | None = None

    def for_inference(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        nonlocal written
        metadata = torch._guards.TracingContext.get().fw_metadata
        changed = [
            n for n, each in enumerate(metadata.input_info) if each.mutates_data or each.mutates_metadata
        ]
        # Arguments that are written and alias each other are merged, and then positions differ.
        is_merged = bool(changed) and _have_shared_storage(example_inputs)
        if not is_merged and not any(map(side_effect, graph.graph.nodes)):
            written = changed if not changed or len(metadata.input_info) == len(example_inputs) else None
        weights = [n for n in metadata.static_input_indices if n not in changed]
        # Without `dynamic=True`, a float is an input only because it has already changed.
        guesses = not torch._dynamo.config.assume_static_by_default and floats_of(graph)
        compiler = functools.partial(GuessingGraph if guesses else SpecializingGraph, graph, settings)
        return (
            FreezingGraph(graph, settings, weights, compiler) if settings.freeze and weights else compiler({})
        )

    def for_forward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return SpecializingGraph(graph, settings, {})

    def for_backward(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            settings.warn_once("the backward pass", "runs in PyTorch, since only inference is compiled")
            return graph(*arguments)

        return make_boxed_func(run)

    compiler = aot_autograd(
        inference_compiler=for_inference, fw_compiler=for_forward, bw_compiler=for_backward
    )
    with keeping_recurrent_layers(module):
        compiled = compiler(module, example_inputs)
    return compiled if written is None else EagerLayouts(module, compiled, written)


def _have_shared_storage(values: Sequence[Any]) -> bool:
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    return len(set(map(storage_of, tensors))) < len(tensors)
