"""Linear regressors and classifiers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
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


@dataclass(frozen=True, kw_only=True)
class Linear:
    coefficients: Floats
    intercepts: Floats = ()
    post_transform: Transform = "NONE"

    def scores(self, g: Graph, x: Tensor, count: int) -> Tensor:
        rows = g.cast(as_rows(x), "f32")
        fits = len(self.coefficients) == count * int(rows.shape[1]) and len(self.intercepts) in (0, count)
        require(
            fits, f"the coefficients and intercepts do not give {count} scores of {rows.shape[1]} features"
        )
        scores = rows @ np.array(self.coefficients, np.float32).reshape(count, rows.shape[1]).T
        return scores + g.constant(self.intercepts, "f32") if self.intercepts else scores


@operator("ai.onnx.ml.LinearRegressor", ranged=True)
def linear_regressor(g: Graph, x: Tensor, *, model: Linear, targets: int = 1) -> Tensor:
    return transformed(g, model.scores(g, x, targets), model.post_transform)


@operator("ai.onnx.ml.LinearClassifier", ranged=True)
def linear_classifier(
    g: Graph, x: Tensor, *, model: Linear, classlabels_ints: Ints, multi_class: bool = False
) -> Iterator[Tensor]:
    """`multi_class` says only how the model was trained."""
    require(len(classlabels_ints) > 1, "it needs two classes or more")
    has_one_row = len(model.intercepts) < 2 and len(model.coefficients) == as_rows(x).shape[1]
    if has_one_row and len(classlabels_ints) == 2:
        score = model.scores(g, x, 1)
        yield binary_label(g, score > 0, classlabels_ints)
        yield both_classes(g, score, model.post_transform, is_probability=True)
        return
    scores = model.scores(g, x, len(classlabels_ints))
    yield top_label(g, scores, classlabels_ints)
    yield transformed(g, scores, model.post_transform)
