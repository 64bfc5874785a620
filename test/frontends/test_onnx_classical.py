"""The operators of ai.onnx.ml, and TfIdfVectorizer, against ONNX Runtime."""

import numpy as np
import pytest

import stridewise as sw
from support.node_models import check, integers, node_model, run_kernels
from support.onnx_models import interpret, normal

X = normal(7, 3)
WITH_GAPS = np.where(X > 0.5, np.nan, np.round(X))
LINEAR = {"coefficients": normal(12).tolist(), "intercepts": normal(4).tolist()}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [X[0], np.array([[2, 0], [0, 1]])], {}),
        ("Binarizer", [X], {"threshold": 0.25}),
        ("Scaler", [integers(-9, 9, 4, 3)], {"offset": [1.0, 2.5, 3.0], "scale": [0.5, -2.0, 1.0]}),
        *[("Normalizer", [np.vstack([X, 0 * X])], {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Imputer", [WITH_GAPS], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", [integers(0, 3, 4, 3)], {"imputed_value_int64s": [5], "replaced_value_int64": 2}),
        ("OneHotEncoder", [integers(0, 6, 4, 2)], {"cats_int64s": [4, 1, 2]}),
        ("LabelEncoder", [integers(0, 6, 9)], {"keys_int64s": [4, 1], "values_floats": [0.5, 2.0]}),
        (
            "LabelEncoder",
            [WITH_GAPS],
            {"keys_floats": [np.nan, -1.0], "values_int64s": [3, 8], "ml_opset": 4},
        ),
        ("FeatureVectorizer", [X, normal(7, 2)], {"inputdimensions": [3, 2]}),
        ("LinearRegressor", [X], {"targets": 4, "post_transform": "LOGISTIC", **LINEAR}),
        ("LinearRegressor", [X], {"coefficients": [1.0, 2.0, 3.0], "post_transform": "LOGISTIC"}),
        (
            "LinearClassifier",
            [X],
            {"classlabels_ints": [5, 3, 9, 1], "post_transform": "SOFTMAX", "outputs": 2, **LINEAR},
        ),
    ],
)
def test_features(op_type, inputs, attributes):
    check(f"ai.onnx.ml.{op_type}", *inputs, run=interpret, **attributes)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams(mode):
    pool = {
        "pool_int64s": [0, 2, 1, 2, 2, 2, 0, 1, 2],
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": [4, 0, 2, 1, 3],
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    weights = [1.0, 2.0, 3.0, 4.0, 5.0]
    check(
        "TfIdfVectorizer", integers(0, 3, 4, 11), mode=mode, weights=weights, run=interpret, **pool, **lengths
    )


def random_forest(targets):
    random = np.random.default_rng(0)
    nodes, votes = [], []
    for tree, branches in enumerate([0, 1, 6, 12, 9]):
        for node in range(2 * branches + 1):
            test = f"BRANCH_{random.choice(['LEQ', 'LT', 'GTE', 'GT', 'EQ', 'NEQ'])}"
            mode, children = (test, (2 * node + 1, 2 * node + 2)) if node < branches else ("LEAF", (0, 0))
            feature, value, missing = (int(random.integers(n)) for n in (3, 2, 2))
            nodes.append((tree, node, mode, feature, float(-value), missing, *children))
            votes += [(tree, node, target, random.normal()) for target in range(targets) if mode == "LEAF"]
    names = [
        "treeids",
        "nodeids",
        "modes",
        "featureids",
        "values",
        "missing_value_tracks_true",
        "truenodeids",
        "falsenodeids",
    ]
    attributes = {f"nodes_{name}": column for name, column in zip(names, zip(*nodes))}
    attributes |= {
        f"target_{name}": c for name, c in zip(["treeids", "nodeids", "ids", "weights"], zip(*votes))
    }
    return attributes | {"n_targets": targets, "base_values": [0.5] * targets}


@pytest.mark.parametrize(
    ("aggregate", "targets", "transform", "run"),
    [
        ("SUM", 1, "LOGISTIC", run_kernels),
        ("AVERAGE", 3, "SOFTMAX", interpret),
        ("MIN", 4, "NONE", interpret),
        ("MAX", 2, "LOGISTIC", interpret),
    ],
)
def test_trees(aggregate, targets, transform, run):
    x = np.round(normal(50, 3))
    x[x > 1] = np.nan
    options = {"aggregate_function": aggregate, "post_transform": transform}
    check("ai.onnx.ml.TreeEnsembleRegressor", x, run=run, **random_forest(targets), **options)


def test_a_tree_with_a_cycle_is_refused():
    forest = random_forest(1)
    forest["nodes_truenodeids"] = [0] * len(forest["nodes_modes"])
    with pytest.raises(sw.Error, match=r"tree levels .* check that it has no cycle"):
        interpret(*node_model("ai.onnx.ml.TreeEnsembleRegressor", X, **forest))
