"""Matrix products."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume_equal
from stridewise.dialects.building.tensor import Tensor, builder_of, matrix_transpose, widened
from stridewise.dialects.op import require
from stridewise.errors import Error
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.registry import operator
from stridewise.support import dtypes
from stridewise.support.sizes import Int


@operator("MatMul", ranged=True)
def matmul(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@dataclass(frozen=True, kw_only=True)
class GemmForm:
    alpha: float = 1.0
    beta: float = 1.0
    transA: bool = False
    transB: bool = False


@operator("Gemm", ranged=True)
def gemm(g: Graph, a: Tensor, b: Tensor, c: Tensor | None = None, *, form: GemmForm) -> Tensor:
    require(b.ndim == 2, f"the second factor must be a matrix, not of shape {b.shape}")
    if form.transA and a.ndim > 1:
        a = matrix_transpose(a)
    result = _scaled(a @ (g.transpose(b) if form.transB else b), form.alpha)
    if c is not None and form.beta != 0:
        result += g.broadcast(_scaled(c, form.beta), result.shape)
    return g.cast(result, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if dtypes.is_float(x.dtype):
        return widened(x) * factor
    # A whole factor keeps integers exact.
    return x * int(factor) if float(factor).is_integer() else builder_of(x).cast(x, dtypes.F64) * factor


class _Term(NamedTuple):
    """An operand of an Einsum, with a label for each axis."""

    tensor: Tensor
    labels: list[str]

    def size(self, label: str) -> Int:
        return self.tensor.shape[self.labels.index(label)]

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels."""
        g = builder_of(self.tensor)
        moved = g.transpose(self.tensor, [self.labels.index(label) for group in groups for label in group])
        return g.reshape(moved, [math.prod(map(self.size, group)) for group in groups])


@operator("Einsum", ranged=True)
def einsum(g: Graph, *operands: Tensor, equation: str) -> Tensor:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    texts = sources.split(",")
    require(len(texts) == len(operands), f'equation "{equation}" is not for {len(operands)} operands')
    terms = [
        _Term(x, _labels(text, x.ndim - len(text.replace("...", "")))) for x, text in zip(operands, texts)
    ]
    require(
        all(len(t.labels) == t.tensor.ndim for t in terms), f'equation "{equation}" does not fit the ranks'
    )
    counts = Counter(label for term in terms for label in term.labels)
    once = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(target if arrow else f"...{once}", sum(label.isdigit() for label in counts))
    is_valid = len(set(output)) == len(output) and set(output) <= set(counts)
    require(is_valid, f'equation "{equation}" has an output label that is repeated or unknown')

    result, *rest = [_diagonal(g, term) for term in terms]
    last_seen = {label: position for position, term in enumerate(rest) for label in term.labels}
    for position, other in enumerate(rest):
        later = (label for label, last in last_seen.items() if last > position)
        result = _contract(g, result, other, {*output, *later})
    return _summed(g, result, set(output)).grouped(*([label] for label in output))


def _labels(text: str, ellipsis_rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from the right, which is how they broadcast."""
    parts = re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", text)
    if not parts:
        raise Error(f'"{text}" is not a term of an equation')
    return [*parts[1], *map(str, range(ellipsis_rank if parts[2] else 0, 0, -1)), *parts[3]]


def _diagonal(g: Graph, term: _Term) -> _Term:
    """Leaves one axis for each label."""
    labels = list(dict.fromkeys(term.labels))
    if labels == term.labels:
        return term
    groups = [[axis for axis, other in enumerate(term.labels) if other == label] for label in labels]
    sizes = [term.size(label) for label in labels]
    moved = g.transpose(term.tensor, [axis for group in groups for axis in group])
    square = [size for size, group in zip(sizes, groups) for _ in group]
    assume_equal(
        g, moved.shape, square, f"axes with the same label differ in size in shape {term.tensor.shape}"
    )
    merged = g.reshape(moved, [math.prod([size] * len(group)) for size, group in zip(sizes, groups)])
    steps = [sum(math.prod([size] * n) for n in range(len(group))) for size, group in zip(sizes, groups)]
    return _Term(merged[tuple(slice(None, None, step) for step in steps)], labels)


def _summed(g: Graph, term: _Term, kept: set[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    tensor = g.reduce("sum", term.tensor, axes) if axes else term.tensor
    return _Term(tensor, [label for label in term.labels if label in kept])


def _contract(g: Graph, a: _Term, b: _Term, kept: set[str]) -> _Term:
    a, b = _summed(g, a, kept | set(b.labels)), _summed(g, b, kept | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    sizes = {label: term.size(label) for term in (a, b) for label in term.labels}
    sizes |= {label: arguments.broadcast_shape([(a.size(label),), (b.size(label),)])[0] for label in shared}
    a, b = (_Term(g.broadcast(t.tensor, [sizes[label] for label in t.labels]), t.labels) for t in (a, b))
    batch = [label for label in shared if label in kept]
    inner = [label for label in shared if label not in kept]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    outer = [[label] for label in batch]
    left, right = a.grouped(*outer, rows, inner), b.grouped(*outer, inner, columns)
    labels = batch + rows + columns
    return _Term(
        g.reshape(left @ right if inner else left * right, [sizes[label] for label in labels]), labels
    )
