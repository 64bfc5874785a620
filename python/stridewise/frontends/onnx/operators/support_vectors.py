"""Support vector machines, in the form that LIBSVM trains them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph, budgets_of
from stridewise.frontends.onnx.operators.linear_models import Linear
from stridewise.frontends.onnx.operators.scores import (
    Floats,
    Transform,
    as_rows,
    both_classes,
    top_label,
    transformed,
)
from stridewise.frontends.onnx.registry import Ints, operator

# LIBSVM's least probability for one of a pair, and its tolerance in coupling the pairs.
_LEAST_PROBABILITY = 1e-7
_TOLERANCE = 0.005


@dataclass(frozen=True, kw_only=True)
class Machine:
    coefficients: Floats
    rho: Floats
    kernel_params: Floats = ()
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"] = "LINEAR"
    post_transform: Transform = "NONE"
    support_vectors: Floats = ()


def _kernel_values(g: Graph, x: Tensor, svm: Machine, count: int) -> Tensor:
    """Of each sample with each support vector."""
    rows = g.cast(as_rows(x), "f32")
    fits = len(svm.support_vectors) == count * int(rows.shape[1])
    require(fits, f'"support_vectors" is not {count} vectors of {rows.shape[1]} features')
    require(len(svm.kernel_params) in (0, 3), '"kernel_params" must be gamma, coef0 and the degree')
    gamma, coef0, degree = svm.kernel_params or (0, 0, 0)
    table = np.array(svm.support_vectors, np.float32).reshape(count, rows.shape[1])
    if svm.kernel_type == "RBF":
        # Expanding the square into a matmul would cancel for a sample near a vector.
        differences = rows[:, None] - table
        return g.exp(g.sum(differences * differences, 2) * -gamma)
    products = rows @ table.T
    if svm.kernel_type == "LINEAR":
        return products
    shifted = products * gamma + coef0
    return g.tanh(shifted) if svm.kernel_type == "SIGMOID" else shifted**degree


@operator("ai.onnx.ml.SVMRegressor", ranged=True)
def svm_regressor(
    g: Graph, x: Tensor, *, svm: Machine, n_supports: int = 0, one_class: bool = False
) -> Tensor:
    if n_supports:
        x = _kernel_values(g, x, svm, n_supports)
    score = Linear(coefficients=svm.coefficients, intercepts=svm.rho).scores(g, x, 1)
    return g.where(score > 0, 1.0, -1.0) if one_class else transformed(g, score, svm.post_transform)


@operator("ai.onnx.ml.SVMClassifier", ranged=True)
def svm_classifier(
    g: Graph,
    x: Tensor,
    *,
    svm: Machine,
    classlabels_ints: Ints,
    prob_a: Floats = (),
    prob_b: Floats = (),
    vectors_per_class: Ints = (),
) -> Iterator[Tensor]:
    """Each pair of classes has a score, and votes for its first class if that is positive."""
    classes, rho, post_transform = len(classlabels_ints), svm.rho, svm.post_transform
    require(classes > 1 and rho, 'it needs "rho", and two classes or more')
    if not any(vectors_per_class):
        scores = Linear(coefficients=svm.coefficients, intercepts=[rho[0]] * classes).scores(g, x, classes)
        yield top_label(g, scores, classlabels_ints)
        yield transformed(g, scores, post_transform)
        return

    pairs = classes * (classes - 1) // 2
    fits = len(vectors_per_class) == classes and min(vectors_per_class) >= 0
    require(fits, f'"vectors_per_class" needs a count for each of {classes} classes')
    require(len(rho) == pairs, f'"rho" needs an entry for each of {pairs} pairs of classes')
    values = _kernel_values(g, x, svm, sum(vectors_per_class))
    scores = values @ _pair_weights(g, svm.coefficients, vectors_per_class) + g.constant(rho, "f32")
    wins = _against_each_other(g, g.cast(scores > 0, "i32"), classes)
    yield top_label(g, g.sum(wins, 2), classlabels_ints)

    if prob_a or prob_b:
        require(len(prob_a) == len(prob_b) == pairs, f'"prob_a" and "prob_b" need {pairs} entries each')
        first = g.sigmoid(-(scores * g.constant(prob_a, "f32") + g.constant(prob_b, "f32")))
        first = g.minimum(g.maximum(first, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
        yield transformed(g, _coupled(g, _against_each_other(g, first, classes)), post_transform)
    elif classes == 2:
        yield both_classes(g, scores, post_transform, is_probability=post_transform != "NONE")
    else:
        yield transformed(g, scores, post_transform)


def _pair_weights(g: Graph, coefficients: Floats, vectors_per_class: Ints) -> np.ndarray:
    """Each vector's weight in each pair's score. It is listed with one for each class but its own."""
    classes, vectors = len(vectors_per_class), sum(vectors_per_class)
    fits = len(coefficients) == (classes - 1) * vectors
    require(fits, f'"coefficients" needs {classes - 1} entries for each of {vectors} vectors')
    listed = np.reshape(coefficients, (classes - 1, vectors))
    bounds = itertools.accumulate(vectors_per_class, initial=0)
    of_class = [slice(start, end) for start, end in itertools.pairwise(bounds)]
    pairs = list(itertools.combinations(range(classes), 2))
    budgets_of(g).tables.spend(vectors * len(pairs))
    weights = np.zeros((vectors, len(pairs)), np.float32)
    for pair, (i, j) in enumerate(pairs):
        weights[of_class[i], pair] = listed[j - 1, of_class[i]]
        weights[of_class[j], pair] = listed[i, of_class[j]]
    return weights


def _against_each_other(g: Graph, first: Tensor, classes: int) -> Tensor:
    """From the first class's share in each pair, that of class i against class j at [sample, i, j]."""
    pair = np.zeros((classes, classes), np.int32)
    pair[np.triu_indices(classes, 1)] = range(first.shape[1])
    shares = g.gather(first, pair + pair.T, 1)
    i, j = np.indices(pair.shape)
    return g.where(i < j, shares, g.where(i > j, 1 - shares, 0))


def _coupled(g: Graph, shares: Tensor) -> Tensor:
    """Class probabilities from pairwise ones, by Wu, Lin and Weng's descent on pᵀQp with Σp = 1.

    LIBSVM stops well short of the minimum, so its probabilities depend on taking the same steps.
    """
    samples, classes, _ = shares.shape
    opposite = g.transpose(shares, (0, 2, 1))
    diagonal = g.sum(opposite * opposite, 2)
    q = g.where(np.eye(classes, dtype=bool), diagonal[..., None], -shares * opposite)
    p = g.broadcast(1 / classes, (samples, classes))
    # A sample takes up to 2 sweeps with 2 classes, 5 with 10, and 7 with 26.
    sweeps = 3 + classes.bit_length()
    budgets_of(g).steps.spend(sweeps * classes)
    for _ in range(sweeps):
        qp, pqp = _products(g, q, p)
        has_converged = g.max(abs(qp - pqp), 1, keepdims=True) < _TOLERANCE / classes
        for i in range(classes):
            qp, pqp = _products(g, q, p) if i else (qp, pqp)
            step = g.where(has_converged, 0, (pqp - qp[:, i, None]) / diagonal[:, i, None])
            p = g.where(np.arange(classes) == i, p + step, p) / (1 + step)
    return p


def _products(g: Graph, q: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """Qp and pᵀQp for each sample."""
    qp = g.sum(q * p[:, None], 2)
    return qp, g.sum(p * qp, 1, keepdims=True)
