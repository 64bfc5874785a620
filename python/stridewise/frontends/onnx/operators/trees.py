"""Ensembles of decision trees. Every sample walks down every tree at once, a few gathers for each level."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from stridewise import dtypes, limits
from stridewise.dialects import elementwise
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.features import Floats, Transform, as_rows, transformed
from stridewise.frontends.onnx.registry import Ints, operator
from stridewise.frontends.sorting import take_along_axis
from stridewise.frontends.tensor import Tensor

# Whether a test holds when the feature is below the threshold, equal to it, above it, and NaN.
_TESTS = {
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
}
_MEMBERSHIP = len(_TESTS)
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


class _Branch(NamedTuple):
    feature: int
    threshold: float
    test: str
    holds_if_missing: int
    if_true: Hashable
    if_false: Hashable

    def successors(self) -> list[Hashable]:
        *ordered, missing = _TESTS[self.test]
        return [
            self.if_true if holds else self.if_false for holds in (*ordered, missing or self.holds_if_missing)
        ]


class _Forest(NamedTuple):
    """A node that is no branch is a leaf. A vote is a leaf, a target and a weight."""

    roots: Sequence[Hashable]
    branches: dict[Hashable, _Branch]
    votes: Iterable[tuple[Hashable, int, float]]

    def levels(self) -> Iterator[list[Hashable]]:
        level = list(self.roots)
        for _ in range(limits.TREE_LEVELS.most):
            if not level:
                return
            yield level
            branches = (self.branches[node] for node in level if node in self.branches)
            level = list(dict.fromkeys(node for b in branches for node in (b.if_true, b.if_false)))
        if level:
            raise limits.TREE_LEVELS.refusal("a tree has more levels")


def _scores(g: Graph, x: Tensor, forest: _Forest, targets: int, aggregate: str) -> Tensor:
    levels = list(forest.levels())
    numbers = {node: n for n, node in enumerate(dict.fromkeys(node for level in levels for node in level))}
    # A leaf leads to itself.
    nodes = [forest.branches.get(node, _Branch(0, 0, "BRANCH_EQ", 0, node, node)) for node in numbers]
    require(
        all(0 <= node.feature < x.shape[1] for node in nodes), f"a tree tests a feature beyond {x.shape[1]}"
    )
    features = g.constant([node.feature for node in nodes], "i32")
    thresholds = g.constant([node.threshold for node in nodes], x.dtype)
    successors = g.constant([numbers[to] for node in nodes for to in node.successors()], "i32")
    at = g.broadcast(
        g.constant([numbers[root] for root in forest.roots], "i32"), (x.shape[0], len(forest.roots))
    )
    for _ in levels[1:]:
        value, threshold = take_along_axis(g, x, g.gather(features, at), 1), g.gather(thresholds, at)
        outcome = g.where(
            value < threshold, 0, g.where(g.equal(value, threshold), 1, g.where(value > threshold, 2, 3))
        )
        at = g.gather(successors, at * 4 + g.cast(outcome, "i32"))

    kind = _AGGREGATES[aggregate]
    nothing, combine = (
        elementwise.identity(kind, x.dtype),
        elementwise.KINDS[elementwise.COMBINERS[kind]].numpy,
    )
    g._budgets.tables.spend(len(nodes) * max(targets, 0))
    weights = np.full((len(nodes), targets), nothing, x.dtype)
    for leaf, target, weight in forest.votes:
        require(0 <= target < targets, f"a leaf votes for target {target} of {targets}")
        if leaf in numbers:
            weights[numbers[leaf], target] = combine(weights[numbers[leaf], target], weight)
    total = g.reduce(kind, g.gather(weights, at, 0), 1)
    return total / len(forest.roots) if aggregate == "AVERAGE" else g.where(g.equal(total, nothing), 0, total)


def _rows(*columns: Sequence | np.ndarray) -> Iterator[tuple]:
    require(
        len({len(column) for column in columns}) == 1, "the lists that describe the trees differ in length"
    )
    return zip(*columns)


@operator("ai.onnx.ml.TreeEnsemble")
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
    post_transform: Literal[0, 1, 2] = 0,
) -> Tensor:
    members = iter(() if membership_values is None else membership_values.tolist())
    missing = nodes_missing_value_tracks_true or (0,) * len(nodes_modes)
    successors = _rows(nodes_trueleafs, nodes_truenodeids), _rows(nodes_falseleafs, nodes_falsenodeids)
    branches: dict[Hashable, _Branch] = {}
    nodes = _rows(nodes_featureids, nodes_splits, nodes_modes, missing, *map(list, successors))
    for n, (feature, split, mode, tracks, if_true, if_false) in enumerate(nodes):
        require(mode <= _MEMBERSHIP, f"mode {mode} is not known")
        if mode < _MEMBERSHIP:
            branches[0, n] = _Branch(feature, split, list(_TESTS)[mode], tracks, if_true, if_false)
            continue
        # Membership is a chain of tests for equality. A NaN ends each set.
        chain = list(itertools.takewhile(lambda member: not math.isnan(member), members))
        require(chain, '"membership_values" has too few sets')
        links = [(0, n), *((0, n, link) for link in range(1, len(chain))), if_false]
        for member, link, otherwise in zip(chain, links, links[1:]):
            branches[link] = _Branch(feature, member, "BRANCH_EQ", tracks, if_true, otherwise)
    votes = (
        ((1, n), target, weight) for n, (target, weight) in enumerate(_rows(leaf_targetids, leaf_weights))
    )
    forest = _Forest([(0, root) for root in tree_roots], branches, votes)
    rows = g.cast(as_rows(x), "f64" if x.dtype == dtypes.F64 else "f32")
    scores = _scores(g, rows, forest, n_targets, list(_AGGREGATES)[aggregate_function])
    return g.cast(transformed(g, scores, ("NONE", "SOFTMAX", "LOGISTIC")[post_transform]), x.dtype)


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    g: Graph,
    x: Tensor,
    *,
    n_targets: int,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Sequence[str],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    target_weights: Floats,
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM",
    base_values: Floats = (),
    nodes_hitrates: Floats = (),
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: Transform = "NONE",
) -> Tensor:
    missing = nodes_missing_value_tracks_true or (0,) * len(nodes_modes)
    roots: dict[int, Hashable] = {}
    branches: dict[Hashable, _Branch] = {}
    columns = nodes_featureids, nodes_values, nodes_modes, missing, nodes_truenodeids, nodes_falsenodeids
    for tree, node, feature, value, mode, tracks, if_true, if_false in _rows(
        nodes_treeids, nodes_nodeids, *columns
    ):
        roots.setdefault(tree, (tree, node))
        if mode != "LEAF":
            require(mode in _TESTS, f'mode "{mode}" is not known')
            branches[tree, node] = _Branch(feature, value, mode, tracks, (tree, if_true), (tree, if_false))
    votes = _rows(list(_rows(target_treeids, target_nodeids)), target_ids, target_weights)
    rows = g.cast(as_rows(x), "f64" if x.dtype == dtypes.F64 else "f32")
    scores = _scores(g, rows, _Forest(list(roots.values()), branches, votes), n_targets, aggregate_function)
    scores = scores + g.constant(base_values, rows.dtype) if base_values else scores
    return g.cast(transformed(g, scores, post_transform), "f32")
