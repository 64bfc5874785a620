"""The graphs of the operators in `sessions/counting.py`."""

from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators import selection
from stridewise.support.sizes import Int


def mark(g: Graph, x: Tensor) -> dict[str, Tensor]:
    running = selection.counted(g, x)
    return {"running": running, "count": selection.count_of(g, running)}


def nonzero(g: Graph, running: Tensor, count: Int) -> dict[str, Tensor]:
    return {"y": selection.coordinates(g, selection.selected(g, running, count), running.shape)}


def compress(g: Graph, x: Tensor, running: Tensor, count: Int, axis: int | None) -> dict[str, Tensor]:
    return {"y": selection.compressed(g, x, running, count, axis)}


def mark_unique(g: Graph, x: Tensor, axis: int | None) -> dict[str, Tensor]:
    order, running = selection.mark_unique(g, x, axis)
    return {"order": order, "running": running, "count": selection.count_of(g, running)}


def unique(
    g: Graph, x: Tensor, order: Tensor, running: Tensor, count: Int, axis: int | None, is_sorted: bool
) -> dict[str, Tensor]:
    results = selection.unique_results(g, x, order, running, count, axis, is_sorted)
    return dict(zip(("y", "indices", "inverse", "counts"), results))


def range_(g: Graph, start: Tensor, delta: Tensor, count: Int) -> dict[str, Tensor]:
    first, step = widened(start), widened(delta)
    return {"y": g.cast(g.iota([count], dtype=first.dtype) * step + first, start.dtype)}
