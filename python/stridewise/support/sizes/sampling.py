"""Sizes that stand for a range."""

from stridewise.support.sizes.algebra import Dim


def part_way(dim: Dim, share: float, most: int) -> int:
    """On a logarithmic scale, from the least size above 0 to `most`, with the usual size halfway."""
    ends = (max(dim.least, 1), dim.usual) if share < 0.5 else (max(dim.usual, 1), min(dim.greatest, most))
    size = ends[0] * (ends[1] / ends[0]) ** (2 * share - (share >= 0.5))
    return min(max(round(size / dim.multiple_of), 1) * dim.multiple_of, dim.greatest)
