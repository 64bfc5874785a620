"""Lists the launches of every step of a plan's loops."""

import dataclasses
from collections.abc import Sequence

from stridewise.runtime.plan import Argument, Launch, Loop, Move
from stridewise.support import limits
from stridewise.support.sizes import Point


def unrolled(launches: Sequence[Launch], loops: Sequence[Loop], point: Point) -> list[Launch]:
    """`launches` are fixed already, and have the first step of each loop. Empty ones are left out."""
    limits.ROLLED_STEPS.check(sum(max(point(loop.steps), 0) for loop in loops), "the loops take {} steps")
    found: list[Launch] = []
    end = 0
    for loop in loops:
        found += launches[end : loop.first]
        end, steps = loop.first + len(loop.moves), max(point(loop.steps), 0)
        body = zip(launches[loop.first : end], loop.moves)
        columns = [_in_each_step(launch, moves, steps, point) for launch, moves in body]
        found += (launch for step in zip(*columns) for launch in step)
    return [launch for launch in (*found, *launches[end:]) if launch.grid[0] > 0]


def _in_each_step(launch: Launch, moves: Sequence[Move], steps: int, point: Point) -> list[Launch]:
    distinct = min(steps, 2) if all(move.alternates for move in moves) else steps
    columns = [[argument] * distinct for argument in launch.arguments]
    for position, stride, alternates in moves:
        first = launch.arguments[position]
        stride = 0 if first.spec.is_empty else point(stride)
        places = range(min(distinct, 2) if alternates else distinct)
        moved = [Argument(first.buffer, first.spec, first.written, first.offset + n * stride) for n in places]
        columns[position] = moved * distinct if alternates else moved
    rows = ([column[step] for column in columns] for step in range(distinct))
    made = [dataclasses.replace(launch, arguments=tuple(row)) for row in rows]
    return [made[step % distinct] for step in range(steps)]
