"""A kernel that only checks needs no launch: the threads of any later kernel can do its work."""

import itertools

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import loops
from stridewise.dialects import module as modules
from stridewise.dialects.op import Anchor
from stridewise.dialects.tensor_type import layout_of
from stridewise.passes.cleanup import sort_topologically
from stridewise.passes.outline import merge_kernels, unshare_kernels
from stridewise.support.sizes import known, usual

# Even one workgroup gets through this many elements in less time than a launch takes.
_FEW_ELEMENTS = 4096
# These bound a kernel's compile time and arguments.
_MOST_CHECKS = 16
_MOST_BUFFERS = 56
_FURTHEST_MOVE = 16


def attach_checks(graph: func.FuncOp) -> None:
    """Moves the checks that have a kernel to themselves into a nearby one."""
    if all(call.results for call in modules.calls(graph)):
        return
    unshare_kernels(graph)
    callees, calls = modules.kernels(graph), modules.calls(graph)
    ready = _first_possible_places(graph)
    phases = list(map(loops.Phases(modules.body(graph)).of, calls))
    remaining = dict(enumerate(calls))
    for position in range(len(calls)):
        call = remaining[position]
        if call.results or any(isinstance(op, Anchor) for op in modules.body(callees[call.callee.value])):
            continue
        later = range(position + 1, position + _FURTHEST_MOVE)
        earlier = range(position - 1, max(ready[position] - 1, position - _FURTHEST_MOVE), -1)
        nearby = (place for place in itertools.chain(later, earlier) if place in remaining)
        nearby = (place for place in nearby if phases[place] == phases[position])
        hosts = [place for place in nearby if _has_room(remaining[place], call, callees)]
        if hosts:
            # One that reads the same buffers finds them in its cache, or already in its registers.
            place = max(hosts, key=lambda place: _affinity(remaining[place], call))
            remaining[place] = merge_kernels([remaining[place], remaining.pop(position)], callees, share=True)
            ready[place] = max(ready[place], ready[position])
    sort_topologically(graph)


def _first_possible_places(graph: func.FuncOp) -> list[int]:
    """For each call, the position after the last call that it depends on."""
    after: dict[ir.Value, int] = {}
    places: list[int] = []
    for op in modules.body(graph):
        place = max((after.get(operand, 0) for operand in op.operands), default=0)
        if isinstance(op, func.CallOp):
            places.append(place)
            place = len(places)
        after.update(dict.fromkeys(op.results, place))
    return places


def _has_room(host: func.CallOp, guest: func.CallOp, callees: dict[str, func.FuncOp]) -> bool:
    """A kernel has threads in proportion to what it writes."""
    present, added = (modules.checks(callees[call.callee.value]) for call in (host, guest))
    written = [*host.results] or [check.result for check in present]
    sizes = [layout_of(value).size for value in written]
    return (
        # A kernel is not launched at sizes that leave it nothing to write.
        any(known(size > 0) for size in sizes)
        and all(usual(layout_of(check.result).size) <= max(_FEW_ELEMENTS, *usual(sizes)) for check in added)
        and len(present) + len(added) <= _MOST_CHECKS
        and len(host.operands) + len(host.results) + len(guest.operands) <= _MOST_BUFFERS
    )


def _affinity(host: func.CallOp, guest: func.CallOp) -> tuple[bool, bool]:
    return bool(host.results), not set(host.operands).isdisjoint(guest.operands)
