"""The attributes of small classical models."""

import numpy as np

from helpers.onnx_models import normal


def support_vectors(kernel, count):
    vectors = normal(count, 3).ravel().tolist()
    return {"kernel_type": kernel, "kernel_params": [0.4, -0.5, 3.0], "support_vectors": vectors}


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
