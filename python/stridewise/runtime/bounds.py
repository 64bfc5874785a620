"""The runtime copies by a plan's numbers, which may come from a file, so none may reach outside its memory.

Each function raises a ValueError.
"""

from collections.abc import Iterable, Mapping

from stridewise.runtime.plan import CHECK_BYTES, Buffer, Output, Plan, Space, origin_bytes, span_bytes


def check_loaded(plan: Plan, shared_bytes: Mapping[int, int]) -> None:
    """`shared_bytes` has, by position, the size of each constant that stands in for the plan's own.

    Of a ranged plan, it checks what is the same at all sizes, and `check_sized` the rest.
    """
    slots = {Space.INPUT: len(plan.inputs), Space.RESULT: len(plan.result_bytes)}
    if plan.dims:
        slots[Space.ARENA] = len(plan.arena)
    for buffer in _buffers(plan):
        if buffer.space in slots and buffer.position >= slots[buffer.space]:
            raise _outside(buffer)
        if buffer.space is Space.CONSTANT:
            room = shared_bytes.get(buffer.position, plan.constants.nbytes - buffer.position)
            if not isinstance(buffer.nbytes, int) or buffer.nbytes > room:
                raise _outside(buffer)
    for launch in plan.launches:
        if any(each.written and each.buffer.space is Space.CONSTANT for each in launch.arguments):
            raise ValueError("a launch writes to the constants")
        maps = [each for variant in launch.every_variant for each in variant.tile_maps]
        if any(each.argument >= len(launch.arguments) for each in maps):
            raise ValueError("a tile map is of no argument")
    if any(earlier >= n for n, buffer in enumerate(plan.arena) for earlier in buffer.above):
        raise ValueError("an arena buffer lies above a later one")
    _check_loops(plan)
    if not plan.dims:
        check_sized(plan)


def _check_loops(plan: Plan) -> None:
    end = 0
    for loop in plan.loops:
        if not end <= loop.first <= len(plan.launches) - len(loop.moves):
            raise ValueError("a loop overlaps an earlier one, or ends after the last launch")
        end = loop.first + len(loop.moves)
        for launch, moves in zip(plan.launches[loop.first : end], loop.moves):
            if any(move.argument >= len(launch.arguments) for move in moves):
                raise ValueError("a loop moves an argument that its launch lacks")


def check_sized(plan: Plan) -> None:
    """Of a fixed plan. A run at a new size waits for this."""
    slots = {Space.INPUT: list(map(span_bytes, plan.inputs.values())), Space.RESULT: plan.result_bytes}
    totals = {Space.ARENA: plan.arena_bytes, Space.STATUS: len(plan.checks) * CHECK_BYTES}
    _check_counts([plan.arena_bytes, *plan.result_bytes], 63)
    for spec in (*plan.inputs.values(), *(output.spec for output in plan.outputs.values())):
        _check_counts([*spec.shape, *map(abs, spec.strides)], 63)
    _check_counts({size for launch in plan.launches for size in launch.grid}, 32)
    for launch in plan.launches:
        for each in launch.tile_maps:
            _check_counts([each.offset, *each.strides, *each.shape], 63)
        for argument in launch.arguments:
            if not 0 <= argument.offset <= argument.buffer.nbytes:
                raise ValueError("an argument starts outside its buffer")
    for buffer in _buffers(plan):
        if buffer.space is Space.ARENA or buffer.space is Space.STATUS:
            if buffer.position + buffer.nbytes > totals[buffer.space]:
                raise _outside(buffer)
        elif buffer.space is not Space.CONSTANT and buffer.nbytes > slots[buffer.space][buffer.position]:
            raise _outside(buffer)
    for name, output in plan.outputs.items():
        if output.buffer.space not in slots or not _is_inside(output):
            raise ValueError(f'output "{name}" lies outside its buffer')


def _is_inside(output: Output) -> bool:
    start = output.offset * output.spec.dtype.itemsize - origin_bytes(output.spec)
    return output.spec.is_empty or 0 <= start <= output.buffer.nbytes - span_bytes(output.spec)


def _check_counts(values: Iterable[int], bits: int) -> None:
    for value in values:
        if value >> bits:
            raise ValueError(f"{value} is out of range")


def _buffers(plan: Plan) -> list[Buffer]:
    given = [argument.buffer for launch in plan.launches for argument in launch.arguments]
    return given + [output.buffer for output in plan.outputs.values()]


def _outside(buffer: Buffer) -> ValueError:
    return ValueError(f"{buffer.space.value} buffer {buffer.position} is out of bounds")
