"""The graphs of the operators in `sessions/counting.py`."""

from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators import selection
from stridewise.support.sizes import Int


def nonzero(g: Graph, x: Tensor) -> dict[str, Tensor]:
    return _named(*selection.nonzero_of(g, x))


def compress(g: Graph, x: Tensor, condition: Tensor, axis: int | None) -> dict[str, Tensor]:
    return _named(*selection.compress_of(g, x, condition, axis))


def unique(g: Graph, x: Tensor, axis: int | None, is_sorted: bool) -> dict[str, Tensor]:
    return _named(*selection.unique_of(g, x, axis, is_sorted))


def range_(g: Graph, start: Tensor, delta: Tensor, count: Int) -> dict[str, Tensor]:
    first, step = widened(start), widened(delta)
    return {"y": g.cast(g.iota([count], dtype=first.dtype) * step + first, start.dtype)}


def _named(results: list[selection.Counted], count: Tensor) -> dict[str, Tensor]:
    return {"count": count, **{f"result{n}": result.tensor for n, result in enumerate(results)}}
