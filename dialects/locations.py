"""Source locations: which node of the model an op came from, and errors that say so."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from stridewise.errors import Error

_SPECULATED = "speculated"


class Node(NamedTuple):
    name: str
    op_type: str


class LocatedError(Error):
    """An error in one op. `line` is where the op stands, if it was parsed from text."""

    def __init__(self, location: ir.Location, reason: str) -> None:
        super().__init__(f"{describe(location)}{reason}")
        self.reason = reason
        self.line: int | None = location.start_line if location.is_a_file() else None


def node_location(node: Node, *, speculated: bool = False) -> ir.Location:
    mark = ir.Location.name(_SPECULATED) if speculated else None
    return ir.Location.name(node.name, ir.Location.name(node.op_type, mark))


def is_speculated(location: ir.Location) -> bool:
    """Whether one of its nodes is computed even when the model would skip it, on values of any size."""
    if location.is_a_fused():
        return any(map(is_speculated, location.locations))
    if not (location.is_a_name() and location.child_loc.is_a_name()):
        return False
    mark = location.child_loc.child_loc
    return mark.is_a_name() and mark.name_str == _SPECULATED


def nodes_of(location: ir.Location) -> list[Node]:
    if location.is_a_fused():
        return [node for part in location.locations for node in nodes_of(part)]
    if location.is_a_name():
        child = location.child_loc
        return [Node(location.name_str, child.name_str if child.is_a_name() else "")]
    return []


def describe(location: ir.Location) -> str:
    """The start of a message about something at this location."""
    if location.is_a_file():
        return f"line {location.start_line}: "
    return "".join(f'node "{node.name}" ({node.op_type}): ' for node in nodes_of(location)[:1])


@contextlib.contextmanager
def blame(location: ir.Location) -> Iterator[None]:
    """Gives errors raised inside this location, unless they already have one."""
    try:
        yield
    except LocatedError:
        raise
    except Error as error:
        raise LocatedError(location, str(error)) from None
