"""Checks that a run makes of its data. A failure is an error that names the node being built."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mlir import ir

from stridewise.dialects import locations, ops
from stridewise.dialects.building import arguments
from stridewise.dialects.building.tensor import Tensor, build, building
from stridewise.errors import Error
from stridewise.support import dtypes
from stridewise.support.sizes import Int

if TYPE_CHECKING:
    from stridewise.dialects.building.builder import Builder

# For a builder, a bool of rank 0. Where it is false, the ops being built are computed only to be thrown away.
_IS_LIVE: dict["Builder", Tensor | None] = {}
_SPECULATING: list["Builder"] = []


def ensure(g: "Builder", condition: Any, message: str, value: Any = 0, limit: Any = 0) -> None:
    """Fails the run unless every element of `condition` is true.

    The run goes on meanwhile, so the ops that follow must be safe either way. `value` and `limit` are
    integers that broadcast with the condition, and fill in "{value}" and "{limit}" in the message.
    """
    condition = g.cast(condition, "bool")
    if (is_live := _IS_LIVE.get(g)) is not None:
        condition |= ~is_live
    operands = [x if isinstance(x, Tensor) else g.constant(x) for x in (condition, value, limit)]
    shape = arguments.broadcast_shape(x.shape for x in operands)
    with building(g):
        message = locations.describe(ir.Location.current) + message
    build(g, ops.Check, *(g.broadcast(x, shape) for x in operands), message=message)


def indices(g: "Builder", x: Tensor, size: Int, *, from_end: bool = True) -> None:
    """With `from_end`, negative ones are valid."""
    if not dtypes.is_integer(x.dtype):
        raise Error(f"indices must be integers, not {dtypes.NAMES[x.dtype]}")
    is_signed = x.dtype.kind == "i"
    wide = g.cast(x, "i64" if is_signed else "u64")
    inside = (wide >= (-size if from_end else 0)) & (wide < size) if is_signed else wide < size
    message = "index {value} is out of range for an axis of size {limit}; the range is "
    ensure(g, inside, message + ("[-{limit}, {limit})" if from_end else "[0, {limit})"), wide, size)


def in_range(g: "Builder", x: Tensor, name: str, least: int, greatest: Int) -> None:
    """For lengths and offsets."""
    wide = g.cast(x, "i64")
    message = f"{name} is {{value}}, but must be from {least} to {{limit}}"
    ensure(g, (wide >= least) & (wide <= greatest), message, wide, greatest)


@contextlib.contextmanager
def only_if(g: "Builder", is_taken: Any) -> Iterator[None]:
    """For a branch or a loop's step that is computed whether or not it is taken. None says that it is."""
    outer = _IS_LIVE.get(g)
    if is_taken is not None:
        _IS_LIVE[g] = g.cast(is_taken, "bool") if outer is None else outer & is_taken
    try:
        yield
    finally:
        _IS_LIVE[g] = outer
        if outer is None:
            del _IS_LIVE[g]


@contextlib.contextmanager
def speculating(g: "Builder", is_taken: Any) -> Iterator[None]:
    """As `only_if`, for a whole subgraph. Its nodes are marked, so that `precision` leaves them alone."""
    with only_if(g, is_taken), contextlib.ExitStack() as stack:
        if is_taken is not None:
            _SPECULATING.append(g)
            stack.callback(_SPECULATING.remove, g)
        yield


def is_speculating(g: "Builder") -> bool:
    return g in _SPECULATING
