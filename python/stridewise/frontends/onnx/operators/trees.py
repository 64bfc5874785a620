"""Ensembles of decision trees, from the lists that describe them."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.forests import AGGREGATES, TESTS, Branch, Forest, forest_scores
from stridewise.frontends.onnx.operators.scores import (
    Floats,
    Transform,
    as_rows,
    binary_label,
    both_classes,
    top_label,
    transformed,
)
from stridewise.frontends.onnx.registry import Ints, operator
from stridewise.support import dtypes

Column = Sequence | np.ndarray

# TreeEnsemble's mode after the comparisons.
_MEMBERSHIP = len(TESTS)


def _features(g: Graph, x: Tensor, *tables: np.ndarray) -> Tensor:
    """In f64 if they or the tables are."""
    is_wide = dtypes.F64 in (x.dtype, *(table.dtype for table in tables))
    return g.cast(as_rows(x), "f64" if is_wide else "f32")


def _rows(*columns: Column) -> Iterator[tuple]:
    require(
        len({len(column) for column in columns}) == 1, "the lists that describe the trees differ in length"
    )
    return zip(*columns)


@operator("ai.onnx.ml.TreeEnsemble", ranged=True)
def tree_ensemble(
    g: Graph,
    x: Tensor,
    *,
    leaf_targetids: Ints,
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: np.ndarray | None = None,
    nodes_hitrates: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Tensor:
    members = iter(() if membership_values is None else membership_values.tolist())
    missing = nodes_missing_value_tracks_true or (0,) * len(nodes_modes)
    successors = _rows(nodes_trueleafs, nodes_truenodeids), _rows(nodes_falseleafs, nodes_falsenodeids)
    branches: dict[Hashable, Branch] = {}
    nodes = _rows(nodes_featureids, nodes_splits, nodes_modes, missing, *map(list, successors))
    for n, (feature, split, mode, tracks, if_true, if_false) in enumerate(nodes):
        require(mode <= _MEMBERSHIP, f"mode {mode} is not known")
        if mode < _MEMBERSHIP:
            branches[0, n] = Branch(feature, split, list(TESTS)[mode], tracks, if_true, if_false)
            continue
        # Membership is a chain of tests for equality. A NaN ends each set.
        chain = list(itertools.takewhile(lambda member: not math.isnan(member), members))
        require(chain, '"membership_values" has too few sets')
        links = [(0, n), *((0, n, link) for link in range(1, len(chain))), if_false]
        for member, link, otherwise in zip(chain, links, links[1:]):
            branches[link] = Branch(feature, member, "BRANCH_EQ", tracks, if_true, otherwise)
    votes = (
        ((1, n), target, weight) for n, (target, weight) in enumerate(_rows(leaf_targetids, leaf_weights))
    )
    forest = Forest([(0, root) for root in tree_roots], branches, votes)
    rows = _features(g, x)
    scores = forest_scores(g, rows, forest, n_targets, list(AGGREGATES)[aggregate_function], rows.dtype)
    return g.cast(transformed(g, scores, get_args(Transform)[post_transform]), x.dtype)


def _table(listed: Floats, as_tensor: np.ndarray | None) -> np.ndarray:
    require(as_tensor is None or not listed, "a table is given both as a list and as a tensor")
    return np.array(listed, np.float32) if as_tensor is None else as_tensor.ravel()


@dataclass(frozen=True, kw_only=True)
class ListedTrees:
    """Nodes are numbered within their tree, whose root is listed first."""

    nodes_falsenodeids: Ints
    nodes_featureids: Ints
    nodes_modes: Sequence[str]
    nodes_nodeids: Ints
    nodes_treeids: Ints
    nodes_truenodeids: Ints
    base_values: Floats = ()
    base_values_as_tensor: np.ndarray | None = None
    nodes_hitrates: Floats = ()
    nodes_hitrates_as_tensor: np.ndarray | None = None
    nodes_missing_value_tracks_true: Ints = ()
    nodes_values: Floats = ()
    nodes_values_as_tensor: np.ndarray | None = None

    def read(
        self, g: Graph, x: Tensor, *votes: Column, weights: np.ndarray
    ) -> tuple[Tensor, Forest, np.ndarray]:
        """The rows of features, the forest, and the base values."""
        thresholds = _table(self.nodes_values, self.nodes_values_as_tensor)
        missing = self.nodes_missing_value_tracks_true or (0,) * len(self.nodes_modes)
        links = self.nodes_treeids, self.nodes_nodeids, self.nodes_truenodeids, self.nodes_falsenodeids
        nodes = _rows(*links, self.nodes_featureids, thresholds, self.nodes_modes, missing)
        roots: dict[int, Hashable] = {}
        branches: dict[Hashable, Branch] = {}
        for tree, node, if_true, if_false, feature, split, mode, tracks in nodes:
            roots.setdefault(tree, (tree, node))
            if mode != "LEAF":
                require(mode in TESTS, f'mode "{mode}" is not known')
                branches[tree, node] = Branch(feature, split, mode, tracks, (tree, if_true), (tree, if_false))
        cast = [((tree, node), target, weight) for tree, node, target, weight in _rows(*votes, weights)]
        base = _table(self.base_values, self.base_values_as_tensor)
        return _features(g, x, thresholds, weights), Forest(list(roots.values()), branches, cast), base


@operator("ai.onnx.ml.TreeEnsembleRegressor", ranged=True)
def tree_ensemble_regressor(
    g: Graph,
    x: Tensor,
    *,
    n_targets: int,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    trees: ListedTrees,
    post_transform: Transform = "NONE",
    target_weights: Floats = (),
    target_weights_as_tensor: np.ndarray | None = None,
) -> Tensor:
    weights = _table(target_weights, target_weights_as_tensor)
    rows, forest, base = trees.read(g, x, target_treeids, target_nodeids, target_ids, weights=weights)
    require(len(base) in (0, 1, n_targets), f"{len(base)} base values do not fit {n_targets} targets")
    scores = forest_scores(g, rows, forest, n_targets, aggregate_function, rows.dtype)
    scores = scores + g.constant(base, rows.dtype) if len(base) else scores
    return g.cast(transformed(g, scores, post_transform), "f32")


@operator("ai.onnx.ml.TreeEnsembleClassifier", ranged=True)
def tree_ensemble_classifier(
    g: Graph,
    x: Tensor,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    classlabels_int64s: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: np.ndarray | None = None,
    trees: ListedTrees,
    post_transform: Transform = "NONE",
) -> Iterator[Tensor]:
    weights = _table(class_weights, class_weights_as_tensor)
    rows, forest, base = trees.read(g, x, class_treeids, class_nodeids, class_ids, weights=weights)
    classes = len(classlabels_int64s)
    require(len(base) <= classes, f"{len(base)} base values do not fit {classes} classes")
    # In f32, the order of the sum would decide a tied vote.
    totals = forest_scores(g, rows, forest, classes, "SUM", dtypes.F64)
    scores = g.cast(totals + np.pad(base, (0, classes - len(base))), rows.dtype)

    # Exporters give a binary model's leaves the second class's score alone, and most list it as class 0.
    voted = set(class_ids)
    if classes == 2 and len(voted) == 1:
        score = scores[:, class_ids[0], None]
        is_probability = post_transform != "LOGISTIC" and bool(weights.min() >= 0)
        yield binary_label(g, score > (0.5 if is_probability else 0), classlabels_int64s)
        if voted == {0}:
            yield g.cast(both_classes(g, score, post_transform, is_probability=is_probability), "f32")
            return
    else:
        yield top_label(g, scores, classlabels_int64s)
    yield g.cast(transformed(g, scores, post_transform), "f32")
