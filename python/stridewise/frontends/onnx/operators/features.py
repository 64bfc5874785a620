"""The feature transforms of classical machine learning."""

import functools
import math
from typing import Literal

import numpy as np

from stridewise.dialects.building import checks
from stridewise.dialects.building.assumptions import shaped
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import cast_marking_nan, pad_or_crop
from stridewise.frontends.graph import Graph, budgets_of
from stridewise.frontends.onnx.operators.indexing import checked_indices
from stridewise.frontends.onnx.operators.scores import Floats, as_rows
from stridewise.frontends.onnx.registry import Ints, Node, operator
from stridewise.support import dtypes, sizes


def _per_feature(g: Graph, values: Floats, x: Tensor, name: str) -> Tensor:
    fits = len(values) == 1 or (x.ndim in (1, 2) and int(x.shape[-1]) == len(values))
    require(fits, f'"{name}" has {len(values)} entries, which does not fit an input of shape {x.shape}')
    return g.constant(values if len(values) > 1 else values[0], x.dtype)


def _matches(g: Graph, x: Tensor, wanted: Tensor) -> Tensor:
    """Equality, under which NaN is NaN."""
    same = g.equal(x, wanted)
    return same | (g.isnan(x) & g.isnan(wanted)) if dtypes.is_float(x.dtype) else same


@operator("ai.onnx.ml.ArrayFeatureExtractor", ranged=True)
def array_feature_extractor(g: Graph, x: Tensor, indices: Tensor, *, node: Node) -> Tensor:
    x = x if x.ndim > 1 else as_rows(x)
    checked_indices(g, node, indices, x.shape[-1], from_end=False)
    return g.gather(x, g.reshape(indices, (math.prod(indices.shape),)), -1, checked=False)


@operator("ai.onnx.ml.Binarizer", ranged=True)
def binarizer(g: Graph, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    real = x if dtypes.is_float(x.dtype) else g.cast(x, "f64")
    return g.cast(real > threshold, x.dtype)


@operator("ai.onnx.ml.Scaler", ranged=True)
def scaler(g: Graph, x: Tensor, *, offset: Floats = (0,), scale: Floats = (1,)) -> Tensor:
    x = x if dtypes.is_float(x.dtype) else g.cast(x, "f32")
    return g.cast((x - _per_feature(g, offset, x, "offset")) * _per_feature(g, scale, x, "scale"), "f32")


@operator("ai.onnx.ml.Normalizer", ranged=True)
def normalizer(g: Graph, x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    rows = g.cast(as_rows(x), x.dtype if x.dtype == dtypes.F64 else "f32")
    total = g.max(rows, 1) if norm == "MAX" else g.sum(abs(rows) if norm == "L1" else rows * rows, 1)
    divisor = g.where(g.equal(total, 0), 1, g.sqrt(total) if norm == "L2" else total)
    return g.reshape(g.cast(rows / divisor[:, None], "f32"), x.shape)


@operator("com.microsoft.CDist", ranged=True)
def distances(
    g: Graph, a: Tensor, b: Tensor, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"
) -> Tensor:
    """Between all pairs of rows. Expanding the square into a matmul would cancel for near neighbours."""
    misfit = f"shapes {a.shape} and {b.shape} are not rows of one length"
    require(a.ndim == 2, misfit)
    differences = a[:, None] - shaped(g, b, (None, a.shape[1]), misfit)
    squares = g.sum(differences * differences, 2)
    return g.sqrt(squares) if metric == "euclidean" else squares


@operator("ai.onnx.ml.Imputer", ranged=True)
def imputer(
    g: Graph,
    x: Tensor,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    is_float = dtypes.is_float(x.dtype)
    missing = g.constant(replaced_value_float if is_float else replaced_value_int64, x.dtype)
    values = imputed_value_floats if is_float else imputed_value_int64s
    return g.where(_matches(g, x, missing), _per_feature(g, values, x, "imputed_value"), x)


@operator("ai.onnx.ml.OneHotEncoder", ranged=True)
def one_hot_encoder(g: Graph, x: Tensor, *, cats_int64s: Ints, zeros: bool = True) -> Tensor:
    categories = cast_marking_nan(g, x, dtypes.I64)[..., None]
    hot = g.cast(g.equal(categories, g.constant(cats_int64s, "i64")), "f32")
    if not zeros:
        checks.ensure(g, g.sum(hot, -1) > 0, 'the input has a category that is not listed, and "zeros" is 0')
    return hot


@operator("ai.onnx.ml.LabelEncoder", ranged=True)
def label_encoder(
    g: Graph,
    x: Tensor,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_tensor: np.ndarray | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: np.ndarray | None = None,
) -> Tensor:
    keys = g.constant(keys_floats or keys_int64s if keys_tensor is None else keys_tensor, x.dtype)
    values = values_tensor
    if values is None:
        values = np.array(values_floats or values_int64s, np.float32 if values_floats else np.int64)
    require(keys.shape == values.shape and values.ndim == 1, "it needs as many keys as values")
    default = default_float if dtypes.is_float(values.dtype) else default_int64
    table = np.append(
        np.asarray(default if default_tensor is None else default_tensor).astype(values.dtype), values
    )
    numbers = g.where(_matches(g, x[..., None], keys), g.iota(keys.shape, 0, "i32") + 1, 0)
    return g.gather(table, g.maximum(g.max(numbers, -1), 0), checked=False)


@operator("ai.onnx.ml.FeatureVectorizer", ranged=True)
def feature_vectorizer(g: Graph, *parts: Tensor, inputdimensions: Ints) -> Tensor:
    require(len(parts) == len(inputdimensions), '"inputdimensions" needs an entry for each input')
    rows = (g.cast(as_rows(part), "f32") for part in parts)
    return g.concat(
        [pad_or_crop(g, x, [(0, 0), (0, n - x.shape[1])]) for x, n in zip(rows, inputdimensions)], 1
    )


@operator("TfIdfVectorizer", ranged=True)
def count_ngrams(
    g: Graph,
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Tensor:
    """Compares every n-gram of the pool with every place in the text."""
    text = g.cast(as_rows(x), "i64")
    batch, size = text.shape
    columns = []
    for length, (start, end) in enumerate(zip(ngram_counts, (*ngram_counts[1:], len(pool_int64s))), 1):
        require(
            0 <= start <= end and (end - start) % length == 0, f"the pool's {length}-grams are incomplete"
        )
        grams = np.array(pool_int64s[start:end], np.int64).reshape(-1, length)
        count = g.broadcast(0.0, (batch, len(grams)))
        steps = range(1, min(max_skip_count + 1, sizes.greatest(size)) + 1 if length > 1 else 2)
        steps = steps if min_gram_length <= length <= max_gram_length else steps[:0]
        budgets_of(g).steps.spend(len(steps) * length)
        for step in steps:
            places = sizes.maximum(size - (length - 1) * step, 0)
            words = (
                g.equal(text[:, None, n * step :][..., :places], grams[:, n, None]) for n in range(length)
            )
            count += g.sum(functools.reduce(g.bitwise_and, words), 2)
        columns.append(count)
    counts = g.concat(columns, 1)
    fits = counts.shape[1] == len(ngram_indexes) > 0 and min(ngram_indexes) >= 0
    require(fits, '"ngram_indexes" needs a position for each n-gram of the pool')
    counts = g.minimum(counts, 1) if mode == "IDF" else counts
    counts = counts * g.constant(weights, "f32") if weights and mode != "TF" else counts
    y = g.put_along_axis(g.broadcast(0.0, (batch, max(ngram_indexes) + 1)), [ngram_indexes], counts, 1, "sum")
    return y[0] if x.ndim == 1 else y
