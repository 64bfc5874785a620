"""The operators of ai.onnx.ml, and TfIdfVectorizer, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

import stridewise as sw
from helpers.classical_models import random_forest, support_vectors
from helpers.node_models import Fixed, check, integers, node_model, run_kernels
from helpers.onnx_models import interpret, normal

X = normal(7, 3)
WITH_GAPS = np.where(X > 0.5, np.nan, np.round(X))
LINEAR = {"coefficients": normal(12).tolist(), "intercepts": normal(4).tolist()}
CLASSIFIER = "ai.onnx.ml.TreeEnsembleClassifier"
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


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


def test_a_missing_value_is_not_category_zero():
    x = np.float32([np.nan, 0])
    model, feeds = node_model("ai.onnx.ml.OneHotEncoder", x, cats_int64s=[0, 1])
    assert interpret(model, feeds)["y0"].tolist() == [[0, 0], [1, 0]]
    model, feeds = node_model("OneHot", x, Fixed(2), np.float32([0, 1]))
    assert interpret(model, feeds)["y0"].tolist() == [[0, 0], [1, 0]]
    # scikit-learn's exporter casts to i64 before it encodes.
    model, feeds = node_model("Cast", x, to=7)
    assert run_kernels(model, feeds)["y0"].tolist() == [-(2**63), 0]


def test_wide_features_do_not_pass_through_f32():
    model, feeds = node_model("ai.onnx.ml.Binarizer", 2**24 + np.arange(2), threshold=2.0**24)
    assert interpret(model, feeds)["y0"].tolist() == [0, 1]
    model, feeds = node_model("ai.onnx.ml.Normalizer", np.array([3e30, 4e30]), norm="L2")
    np.testing.assert_allclose(interpret(model, feeds)["y0"], np.float32([0.6, 0.8]), strict=True)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_distances(metric):
    check("com.microsoft.CDist", X, normal(2, 3) + 1, metric=metric, run=interpret)


def test_a_strict_encoder_raises_on_an_unknown_category():
    model, _ = node_model("ai.onnx.ml.OneHotEncoder", np.array([5, 2]), cats_int64s=[2, 5, 9], zeros=0)
    with pytest.raises(sw.Error, match=r'node "node" \(OneHotEncoder\): .* category that is not listed'):
        run_kernels(model, {"x0": np.array([5, 3])})
    assert run_kernels(model, {"x0": np.array([9, 2])})["y0"].tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    x = np.float32([[0.1, 0, 0.7], [0.3, 0.99, 0.001], [0, 0.6, 1]])
    identity = {"coefficients": np.eye(3).ravel().tolist(), "targets": 3}
    check("ai.onnx.ml.LinearRegressor", x, post_transform=transform, **identity)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_a_binary_linear_classifier_with_one_row(transform):
    model = {"coefficients": [1.0, 2.0, -1.0], "intercepts": [0.5], "classlabels_ints": [7, 3]}
    check("ai.onnx.ml.LinearClassifier", X, outputs=2, post_transform=transform, run=interpret, **model)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(kernel, one_class):
    model = {"n_supports": 5, "coefficients": normal(5).tolist(), "rho": [0.1], **support_vectors(kernel, 5)}
    check("ai.onnx.ml.SVMRegressor", X, one_class=one_class, run=interpret, **model)


@pytest.mark.parametrize(
    ("counts", "has_probabilities", "transform", "run"),
    [
        ([2, 3], False, "NONE", interpret),
        ([2, 3], False, "LOGISTIC", interpret),
        ([2, 3], True, "NONE", interpret),
        ([3, 1, 2], True, "NONE", run_kernels),
        ([2, 1, 4, 2], False, "SOFTMAX", interpret),
        ([2, 1, 4, 2, 1, 3], True, "NONE", interpret),
    ],
)
def test_svm_classifier(counts, has_probabilities, transform, run):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    model = {
        "classlabels_ints": [9 - 2 * n for n in range(classes)],
        "vectors_per_class": counts,
        "coefficients": normal((classes - 1) * vectors).tolist(),
        "rho": (normal(pairs) / 4).tolist(),
        **support_vectors("RBF", vectors),
    }
    if has_probabilities:
        model |= {"prob_a": (normal(pairs) - 3).tolist(), "prob_b": (normal(pairs) / 2).tolist()}
    check("ai.onnx.ml.SVMClassifier", normal(40, 3), outputs=2, post_transform=transform, run=run, **model)


def test_svms_without_support_vectors_are_linear():
    linear = {"rho": [0.5], "kernel_params": [0.0] * 3, "run": interpret}
    check("ai.onnx.ml.SVMRegressor", X, coefficients=[1.0, 2.0, 3.0], **linear)
    classes = {"classlabels_ints": [5, 3, 9, 1], "coefficients": LINEAR["coefficients"]}
    check("ai.onnx.ml.SVMClassifier", X, outputs=2, **classes, **linear)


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


def as_classifier(forest, labels):
    lists = {
        name.replace("target_", "class_"): value for name, value in forest.items() if name != "n_targets"
    }
    return lists | {"classlabels_int64s": labels, "outputs": 2}


@pytest.mark.parametrize(
    ("targets", "labels", "transform", "run"),
    [
        (4, [5, 3, 9, 1], "SOFTMAX", run_kernels),
        (3, [5, 3, 9], "NONE", interpret),
        (1, [7, 3], "LOGISTIC", interpret),
        (1, [7, 3], "NONE", interpret),
    ],
)
def test_tree_classifiers(targets, labels, transform, run):
    model = as_classifier(random_forest(targets), labels)
    check(CLASSIFIER, np.round(normal(50, 3)), post_transform=transform, run=run, **model)


def test_a_binary_forest_of_probabilities():
    model = as_classifier(random_forest(1), [7, 3]) | {"base_values": None}
    model["class_weights"] = (np.abs(model["class_weights"]) / 7).tolist()
    check(CLASSIFIER, np.round(normal(50, 3)), run=interpret, **model)


def stumps(count, **tables):
    """Each tree tests feature 0. Its leaves are nodes 1 and 2."""
    nodes = {"nodeids": [0, 1, 2], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0], "featureids": [0] * 3}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"]}
    return {
        **{f"nodes_{name}": column * count for name, column in nodes.items()},
        "nodes_treeids": np.repeat(range(count), 3).tolist(),
        "class_treeids": np.repeat(range(count), 2).tolist(),
        "class_nodeids": [1, 2] * count,
        "class_ids": [0, 0] * count,
        "classlabels_int64s": [7, 3],
        **tables,
    }


def test_a_tied_vote_goes_to_the_first_class():
    thresholds = np.repeat(np.arange(100.0), 3).tolist()
    model = stumps(100, nodes_values=thresholds, class_weights=[0.0, 0.01] * 100)
    results = run_kernels(*node_model(CLASSIFIER, np.float32([[49], [50], [51]]), **model))
    assert results["y0"].tolist() == [7, 7, 3]


def test_tables_as_tensors_keep_their_precision():
    tables = {"nodes_values": [1 + 1e-12, 0, 0], "class_weights": [-0.25, 0.5], "base_values": [0.125]}
    tables = {f"{name}_as_tensor": numpy_helper.from_array(np.array(x)) for name, x in tables.items()}
    x = 1 + np.array([[0.5e-12], [2e-12]])
    check(CLASSIFIER, x, outputs=2, run=interpret, **stumps(1, **tables))


def test_a_tree_with_a_cycle_is_refused():
    forest = random_forest(1)
    forest["nodes_truenodeids"] = [0] * len(forest["nodes_modes"])
    with pytest.raises(sw.Error, match=r"tree levels .* check that it has no cycle"):
        interpret(*node_model("ai.onnx.ml.TreeEnsembleRegressor", X, **forest))
