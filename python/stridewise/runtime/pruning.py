"""Which of a plan's launches a run can leave out, if it wants only some results."""

import dataclasses
from collections.abc import Collection

from stridewise.errors import OVERFLOWS
from stridewise.runtime.plan import CHECK_BYTES, Buffer, Plan, Space


def without_outputs(plan: Plan, names: Collection[str]) -> Plan:
    """These outputs' buffers are then undefined. Every check is still made, but for overflows in them."""
    if plan.loops:
        return plan
    others = {output.buffer for name, output in plan.outputs.items() if name not in names}
    unwanted = {plan.outputs[name].buffer for name in names} - others
    read: set[Buffer] = set()

    def is_wanted(buffer: Buffer) -> bool:
        if buffer.space is Space.STATUS:
            own = plan.checks[buffer.position // CHECK_BYTES :][: buffer.nbytes // CHECK_BYTES]
            return not all(OVERFLOWS in check.message for check in own)
        # A later launch may read only a part of what this one writes, or the same bytes as another tensor.
        is_read = any(_overlap(buffer, each, plan) for each in read)
        return is_read or (buffer.space is not Space.ARENA and buffer not in unwanted)

    kept = []
    for launch in reversed(plan.launches):
        if any(each.written and is_wanted(each.buffer) for each in launch.arguments):
            kept.append(launch)
            read.update(x.buffer for x in launch.arguments if not x.written and x.buffer.space in _WRITTEN)
    if kept and not plan.launches[0].starts_early:
        kept[-1] = dataclasses.replace(kept[-1], starts_early=False)
    return dataclasses.replace(plan, launches=tuple(reversed(kept)))


_WRITTEN = Space.ARENA, Space.RESULT


def _overlap(a: Buffer, b: Buffer, plan: Plan) -> bool:
    # In a ranged plan, a position is the number of a whole buffer.
    if a.space is b.space is Space.ARENA and not plan.dims:
        return a.position < b.position + b.nbytes and b.position < a.position + a.nbytes
    return (a.space, a.position) == (b.space, b.position)
