"""Copies that the host asks for between stages."""

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.graph import Graph


def dense(g: Graph, x: Tensor) -> dict[str, Tensor]:
    return {"y": g.contiguous(x)}


def row(g: Graph, x: Tensor, at: Tensor, axis: int) -> dict[str, Tensor]:
    return {"y": g.gather(x, at, axis, checked=False)}


def joined(g: Graph, **parts: Tensor) -> dict[str, Tensor]:
    return {"y": g.concat(list(parts.values()))}


def swapped(g: Graph, x: Tensor) -> dict[str, Tensor]:
    return {"y": g.contiguous(g.transpose(x, (1, 0, 2)))}
