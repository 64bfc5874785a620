"""One fixed plan for all the sizes of a dimension, which its kernels read from an input.

Buffers and grids are those of the greatest size, and a workgroup that a smaller one leaves idle ends at once.
"""

import dataclasses
from typing import Any

from mlir import ir
from mlir.dialects import func

from stridewise.codegen.compilation.assemble import assemble_without_constants, pointer_offsets
from stridewise.codegen.emit.stored_size import StoredSize
from stridewise.dialects import module as modules
from stridewise.dialects import ranges
from stridewise.errors import Error
from stridewise.passes.outline import unshare_kernels
from stridewise.runtime import sizing
from stridewise.runtime.plan import Argument, Buffer, Launch, Plan, Space, span_bytes
from stridewise.support import sizes
from stridewise.support.sizes import Dim
from stridewise.targets.target import Target


def assemble_for_replay(
    graph: func.FuncOp, target: Target, dim: Dim, source: str
) -> tuple[Plan, dict[int, ir.Value]]:
    """As `assemble_without_constants`. `dim` is the graph's only dimension, and the input `source` holds it.

    The graph's requirements are left to the caller.
    """
    with modules.working_on(graph.operation.parent):
        unshare_kernels(graph)
    callees, reads_it = modules.kernels(graph), []
    for call, offsets in pointer_offsets(graph).items():
        kernel, shifts = callees[call.callee.value], tuple(0 if sizes.is_fixed(x) else x for x in offsets)
        reads_it.append(bool(ranges.dims_in(kernel) or sizes.dims_of(shifts)))
        if reads_it[-1]:
            StoredSize(dim, shifts).mark(kernel)
    plan, constants = assemble_without_constants(graph, target)
    if not plan.dims:
        return plan, constants
    if not sizes.is_fixed([(each.steps, each.moves) for each in plan.loops]):
        raise Error(f'a loop depends on "{dim.name}", so its launches cannot be replayed')
    spec = plan.inputs[source]
    size = Argument(Buffer(Space.INPUT, list(plan.inputs).index(source), span_bytes(spec)), spec, False)
    launches = [_reading(x, size) if reads else x for x, reads in zip(plan.launches, reads_it, strict=True)]
    # No kernel waits before it loads the size, so the run that wrote it must have ended before any starts.
    launches[0] = dataclasses.replace(launches[0], starts_early=False)
    ranged = dataclasses.replace(plan, launches=tuple(launches), requirements=())
    return sizing.at(ranged, _Envelope({dim.name: dim.greatest})), constants


def _reading(launch: Launch, size: Argument) -> Launch:
    unshifted = (
        x if sizes.is_fixed(x.offset) else dataclasses.replace(x, offset=0) for x in launch.arguments
    )
    return dataclasses.replace(launch, arguments=(*unshifted, size))


class _Envelope(sizes.Point):
    """Every size at its greatest, which need not be where the dimension is."""

    def __call__(self, x: Any) -> Any:
        if isinstance(x, sizes.Condition):
            return sizes.known(x)
        return sizes.greatest(x) if isinstance(x, sizes.Size) else super().__call__(x)
