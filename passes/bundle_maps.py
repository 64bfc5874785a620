"""A small map costs little more than its launch, so those that can run at the same time share one."""

import itertools
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops
from stridewise.dialects import module as modules
from stridewise.dialects.op import Anchor
from stridewise.dialects.tensor_type import layout_of
from stridewise.passes.cleanup import sort_topologically
from stridewise.passes.outline import merge_kernels, unshare_kernels
from stridewise.support.sizes import usual

# A larger map takes longer than a launch, and may want a schedule of its own.
_MOST_ELEMENTS = 1 << 18
_MOST_OPS = 128
_MOST_BUFFERS = 32
# A map that moves further keeps buffers alive for long, and makes alike layers differ.
_FURTHEST_MOVE = 8


@dataclass(eq=False)
class _Launch:
    position: int
    calls: list[func.CallOp]
    ops: int
    buffers: int
    phase: int
    is_read: bool = False


def bundle_maps(graph: func.FuncOp) -> None:
    """Puts small pointwise kernels that do not depend on each other in one launch."""
    unshare_kernels(graph)
    callees = modules.kernels(graph)
    bundles: list[_Launch] = []
    writers: dict[ir.Value, set[_Launch]] = {}
    positions = itertools.count()
    phases = loops.Phases(modules.body(graph))
    for op in modules.body(graph):
        sources = set[_Launch]().union(*(writers.get(operand, ()) for operand in op.operands))
        # A kernel with no results only checks, and `attach-checks` finds it a place.
        if isinstance(op, func.CallOp) and op.results:
            for source in sources:
                source.is_read = True
            body = modules.body(callees[op.callee.value])
            buffers = len(op.operands) + len(op.results)
            launch = _Launch(next(positions), [op], len(body), buffers, phases.of(op))
            is_small = all(usual(layout_of(result).size) <= _MOST_ELEMENTS for result in op.results)
            if is_small and not any(isinstance(each, Anchor) for each in body):
                if bundles and bundles[-1].phase == launch.phase and _takes(bundles[-1], launch, sources):
                    launch = bundles[-1]
                else:
                    bundles.append(launch)
            sources = {launch}
        writers.update(dict.fromkeys(op.results, sources))
    merged = [bundle.calls for bundle in bundles if len(bundle.calls) > 1]
    for calls in merged:
        # Each map keeps its own iteration space, which a shared argument would join to another.
        merge_kernels(calls, callees, share=False)
    if merged:
        sort_topologically(graph)


def _takes(bundle: _Launch, later: _Launch, sources: set[_Launch]) -> bool:
    """The later map moves up if its operands are ready. Else the bundle waits, if nothing has read it."""
    ops, buffers = bundle.ops + later.ops, bundle.buffers + later.buffers
    if later.position - bundle.position > _FURTHEST_MOVE or ops > _MOST_OPS or buffers > _MOST_BUFFERS:
        return False
    if any(source.position >= bundle.position for source in sources):
        if bundle.is_read:
            return False
        bundle.position = later.position
    bundle.calls, bundle.ops, bundle.buffers = bundle.calls + later.calls, ops, buffers
    return True
