"""`sw.schedule` on an anchor: one of its template's schedule records, spelled out as a dictionary."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects.op import SCHEDULE
from stridewise.errors import Error
from stridewise.passes.analysis.placement import leading_first

T = TypeVar("T")

_MOST_SUGGESTED = 3


def spell(record: Any) -> str:
    """Its class is the `kind`, and each field an entry."""
    if not dataclasses.is_dataclass(record):
        return json.dumps(record)
    kind = re.sub(r"\B(?=[A-Z])", "_", type(record).__name__).lower()
    entries = {"kind": kind} | {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}
    return "{" + ", ".join(f"{name} = {spell(value)}" for name, value in entries.items()) + "}"


def pinned(kernel: func.FuncOp) -> ir.DictAttr | None:
    return next((op.attributes[SCHEDULE] for op in modules.body(kernel) if SCHEDULE in op.attributes), None)


def pin(kernel: func.FuncOp, spelled: str | None) -> None:
    """None leaves the choice to the cost model."""
    anchor = leading_first(modules.body(kernel))[0]
    if spelled:
        anchor.attributes[SCHEDULE] = ir.Attribute.parse(spelled, kernel.context)
    elif SCHEDULE in anchor.attributes:
        del anchor.attributes[SCHEDULE]


def choose(kernel: func.FuncOp, ranked: Sequence[T], chip: str) -> list[T]:
    """The schedules that the kernel may get, best first.

    Only the template knows what it can emit correctly, so a pinned schedule must be one that it offers.
    """
    if (wanted := pinned(kernel)) is None:
        return list(ranked)

    def differences(record: T) -> int:
        offered = ir.Attribute.parse(spell(record))
        return len({(e.name, str(e.attr)) for e in offered} ^ {(e.name, str(e.attr)) for e in wanted})

    nearest = sorted(ranked, key=differences)[:_MOST_SUGGESTED]
    if not nearest:
        raise Error(f"this kernel's template has no schedules to choose from; remove {SCHEDULE}")
    if differences(nearest[0]):
        raise Error(
            f"{SCHEDULE} does not fit this kernel on {chip}; "
            f"remove it, or take one of the nearest that do: {', '.join(map(spell, nearest))}"
        )
    return nearest[:1]
