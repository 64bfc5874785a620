"""The kernels that can serve each call of a fused graph. With fixed sizes there is one."""

from collections.abc import Mapping
from typing import NamedTuple

from mlir.dialects import func

from stridewise.codegen.compilation.library import KernelSource, variants_of
from stridewise.codegen.kernel import CompiledKernel
from stridewise.dialects import module as modules
from stridewise.dialects import ranges
from stridewise.runtime.listing import when
from stridewise.runtime.plan import Variant
from stridewise.support.sizes import usual


class Variants(NamedTuple):
    # In the order in which a launch tries them.
    every: tuple[Variant, ...]
    # The one for the usual sizes.
    usual: Variant

    def serves(self, variant: Variant) -> str:
        """In words; empty if there is no choice."""
        return when(variant, self.every) if self.every[1:] else ""


def variants_by_call(
    graph: func.FuncOp, sources: Mapping[func.CallOp, KernelSource], kernels: Mapping[str, CompiledKernel]
) -> dict[func.CallOp, Variants]:
    functions = (graph, *modules.kernels(graph).values())
    dims = {dim.name: dim for function in functions for dim in ranges.dims_in(function)}

    def variants(source: KernelSource) -> Variants:
        every = variants_of(source, kernels, dims)
        return Variants(every, next((each for each in every if all(usual(each.conditions))), every[-1]))

    by_source = {source: variants(source) for source in set(sources.values())}
    return {call: by_source[source] for call, source in sources.items()}
