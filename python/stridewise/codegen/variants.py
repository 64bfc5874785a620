"""A kernel whose sizes change is compiled in a few variants. A launch takes the first that serves it.

They differ in their schedules, in whether the innermost sizes are whole vectors, and in their indices' width.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from mlir.dialects import func

from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import layout_of
from stridewise.support import sizes
from stridewise.support.sizes import Dim, Int, Point, Truth

T = TypeVar("T")


class _Standard(NamedTuple):
    """When one more schedule is worth compiling. A loss is the logarithm of a time over the best one."""

    most_schedules: int
    # One of these must be exceeded.
    mean_loss: float
    worst_loss: float
    # And one of them must fall by so much.
    mean_gain: float
    worst_gain: float = 0.3


_USUAL_STANDARD = _Standard(4, 0.08, 0.5, 0.025)
_BY_FREQUENCY = {"rare": _Standard(3, 0.2, 0.8, 0.05), "frequent": _Standard(7, 0.02, 0.08, 0.002, 0.04)}
_SAMPLES_IN_AN_OCTAVE = 2
# No tensor of a sampled size has more elements than this, or than the usual sizes give it.
_MOST_SAMPLED_ELEMENTS = 1 << 27
_VECTOR = 8
# Smaller tensors take no longer than a launch, however they are loaded.
_FEWEST_ALIGNED_ELEMENTS = 1 << 18


class Choice(NamedTuple):
    """Which variant to compile. The default one serves all sizes at which 32-bit indices do."""

    # Counted from the last of the template's options.
    option: int = 0
    is_aligned: bool = False
    has_wide_indices: bool = False

    @property
    def suffix(self) -> str:
        return (
            f"_v{self.option}" * (self.option > 0)
            + "_aligned" * self.is_aligned
            + "_i64" * self.has_wide_indices
        )


DEFAULT = Choice()


class Option(NamedTuple, Generic[T]):
    """A template's schedules for some sizes, best first. Its last option has no conditions."""

    ranked: Sequence[T]
    conditions: tuple[Truth, ...] = ()


def by_work(
    candidates: Sequence[T],
    costs: Callable[[Point], Sequence[float]],
    work: Int,
    elements: Int,
    frequency: str = "",
) -> list[Option[T]]:
    """Cuts the range of `work` into a few stretches, each with the candidate that suits it best.

    `costs` gives every candidate's time at a point, and `elements` is the size of the largest tensor.
    """
    points = _samples(work, elements)
    table = np.log([costs(point) for point in points])
    losses = table - table.min(1, keepdims=True)
    sums = np.vstack([np.zeros(len(candidates)), losses.cumsum(0)])

    def lost(stretches: list[tuple[int, int]]) -> np.ndarray:
        return np.concatenate([losses[a:b, (sums[b] - sums[a]).argmin()] for a, b in stretches])

    standard = _BY_FREQUENCY.get(frequency, _USUAL_STANDARD)
    chosen, *others = itertools.islice(_best_stretches(sums), standard.most_schedules)
    for finer in others:
        old, new = lost(chosen), lost(finer)
        is_slow = old.mean() > standard.mean_loss or old.max() > standard.worst_loss
        gains = old.mean() - new.mean() >= standard.mean_gain or old.max() - new.max() >= standard.worst_gain
        if not (is_slow and gains):
            break
        chosen = finer
    options = []
    for start, end in chosen:
        ranked = [candidates[n] for n in np.argsort(sums[end] - sums[start], kind="stable")]
        between = math.isqrt(points[end - 1](work) * points[end](work)) if end < len(points) else None
        options.append(Option(ranked, () if between is None else (work <= between,)))
    return options


def _best_stretches(sums: np.ndarray) -> Iterator[list[tuple[int, int]]]:
    """One, then two, and so on. `sums` has each candidate's losses before each point, and at the end."""
    places = np.arange(len(sums))
    least = np.where(places[:, None] < places, (sums[None] - sums[:, None]).min(2), np.inf)
    totals, cuts = least[0], [[0, end] for end in places.tolist()]
    for _ in places[1:]:
        yield list(itertools.pairwise(cuts[-1]))
        extended = totals[:, None] + least
        totals, cuts = extended.min(0), [[*cuts[start], end] for end, start in enumerate(extended.argmin(0))]


def _samples(work: Int, elements: Int) -> list[Point]:
    """In order of work, evenly spread on a logarithmic scale. All the dimensions grow together."""
    dims = sizes.dims_of((work, elements))
    steps = 96 if dims else 1
    most = max(_MOST_SAMPLED_ELEMENTS, sizes.usual(elements))
    found: dict[int, Point] = {}
    for step in range(steps + 1):
        point = Point({dim.name: sizes.part_way(dim, step / steps, dim.usual << 12) for dim in dims})
        if found and point(elements) > most:
            break
        found[round(math.log2(max(point(work), 1)) * _SAMPLES_IN_AN_OCTAVE)] = point
    return [found[key] for key in sorted(found)]


def largest_sizes(dims: Sequence[Dim]) -> Point:
    """Those that a program must serve. Whoever leaves a dimension unbounded can compile again."""
    return Point({dim.name: dim.greatest if sizes.is_bounded(dim) else dim.usual for dim in dims})


def aligned_dims(kernel: func.FuncOp) -> dict[str, Dim]:
    """The dimensions that keep a large tensor from whole vectors, as the multiples that would not."""
    if any(isinstance(op, ops.Sort | ops.Search) for op in modules.body(kernel)):
        # They load single elements.
        return {}
    # These read at shifted places, which no multiple aligns.
    shifts = any(isinstance(op, ops.Conv | ops.Pool | ops.Pad) for op in modules.body(kernel))
    layouts = [layout_of(value) for value in (*kernel.arguments, *modules.returned(kernel))]
    largest = max((sizes.usual(layout.span) for layout in layouts), default=0)
    found: dict[str, Dim] = {}
    for layout in layouts[len(kernel.arguments) * shifts :]:
        is_large = 4 * sizes.usual(layout.span) >= largest and sizes.possible(
            layout.span >= _FEWEST_ALIGNED_ELEMENTS
        )
        innermost = layout.shape[layout.order[-1]] if layout.rank else 1
        if is_large and sizes.divisor(innermost) % _VECTOR:
            found |= _aligning(innermost)
    return found


def _aligning(size: Int) -> dict[str, Dim]:
    """A size after strided convolutions needs a greater multiple."""
    for step, dim in itertools.product((_VECTOR, 2 * _VECTOR, 4 * _VECTOR), sizes.dims_of(size)):
        step = math.lcm(step, dim.multiple_of)
        if dim.greatest // step * step > max(dim.least, step):
            aligned = {dim.name: Dim(dim.name, dim.least, dim.greatest, usual=dim.usual, multiple_of=step)}
            if sizes.divisor(Point(aligned)(size)) % _VECTOR == 0:
                return aligned
    return {}
