"""BERT-base in TensorFlow, and its conversion by tf2onnx.

It is spelled as BERT's first release was, which is what published conversions hold: tokens are the rows of a
matrix, a norm is `moments` and `batch_normalization`, GELU is a tanh, and a mask adds -10,000.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf2onnx
from models import Feeds

# By the name that `transformers` gives a weight, and its shape there.
Weights = Callable[[str, tuple[int, ...]], np.ndarray]

_LAYERS, _WIDTH, _HEADS, _VOCABULARY, _POSITIONS = 12, 768, 12, 30522, 512


def export(repository: str | None, feeds: Feeds, outputs: Sequence[str], path: Path) -> None:
    """The batch is left open, as a served model's is. Without a repository, the weights are random."""
    bert = _Bert(_published(repository) if repository else _random())
    signature = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, name) for name, x in feeds.items()]
    function = tf.function(lambda *inputs: dict(zip(outputs, bert(*inputs))), autograph=False)
    tf2onnx.convert.from_function(function, signature, output_path=str(path))


def _published(repository: str) -> Weights:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download(repository, "model.safetensors"))
    return lambda name, _: tensors[f"bert.{name}"]


def _random() -> Weights:
    """With the gains that `models` gives PyTorch's layers."""
    random = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("gamma"):
            return random.uniform(0.7, 1.3, shape).astype(np.float32)
        gain = 1.6 if name.endswith(("query.weight", "key.weight")) else 0.7
        scale = 0.05 if len(shape) == 1 else 1 if "embeddings" in name else gain * shape[1] ** -0.5
        return scale * random.standard_normal(shape, np.float32)

    return draw


class _Bert:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __call__(self, ids: tf.Tensor, mask: tf.Tensor, segments: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        batch, length = tf.shape(ids)[0], ids.shape[1]
        x = tf.reshape(self._embed(ids, segments), (-1, _WIDTH))
        visible = tf.ones((batch, length, 1)) * tf.cast(tf.reshape(mask, (batch, 1, length)), tf.float32)
        for layer in (f"encoder.layer.{n}" for n in range(_LAYERS)):
            mixed = self._attend(f"{layer}.attention.self", x, visible, batch)
            x = self._add_and_normalize(f"{layer}.attention.output", mixed, x)
            wide = _gelu(self._dense(f"{layer}.intermediate.dense", x, 4 * _WIDTH))
            x = self._add_and_normalize(f"{layer}.output", wide, x)
        x = tf.reshape(x, (batch, length, _WIDTH))
        return x, tf.tanh(self._dense("pooler.dense", tf.squeeze(x[:, 0:1], 1)))

    def _embed(self, ids: tf.Tensor, segments: tf.Tensor) -> tf.Tensor:
        def table(kind: str, rows: int) -> np.ndarray:
            return self._weights(f"embeddings.{kind}_embeddings.weight", (rows, _WIDTH))

        shape = tf.shape(ids)[0], ids.shape[1], _WIDTH
        x = tf.reshape(tf.gather(table("word", _VOCABULARY), tf.reshape(ids, [-1])), shape)
        x += tf.reshape(tf.matmul(tf.one_hot(tf.reshape(segments, [-1]), 2), table("token_type", 2)), shape)
        x += tf.slice(table("position", _POSITIONS), (0, 0), (ids.shape[1], -1))[None]
        return self._normalize("embeddings", x)

    def _attend(self, name: str, x: tf.Tensor, visible: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
        def heads(kind: str) -> tf.Tensor:
            shape = batch, visible.shape[1], _HEADS, _WIDTH // _HEADS
            return tf.transpose(tf.reshape(self._dense(f"{name}.{kind}", x), shape), (0, 2, 1, 3))

        scores = tf.matmul(heads("query"), heads("key"), transpose_b=True) * (_WIDTH // _HEADS) ** -0.5
        scores += (1 - tf.expand_dims(visible, 1)) * -10000
        mixed = tf.matmul(tf.nn.softmax(scores), heads("value"))
        return tf.reshape(tf.transpose(mixed, (0, 2, 1, 3)), (-1, _WIDTH))

    def _add_and_normalize(self, name: str, x: tf.Tensor, residual: tf.Tensor) -> tf.Tensor:
        return self._normalize(name, self._dense(f"{name}.dense", x) + residual)

    def _dense(self, name: str, x: tf.Tensor, width: int = _WIDTH) -> tf.Tensor:
        kernel = self._weights(f"{name}.weight", (width, x.shape[1])).T
        return tf.nn.bias_add(tf.matmul(x, kernel), self._weights(f"{name}.bias", (width,)))

    def _normalize(self, name: str, x: tf.Tensor) -> tf.Tensor:
        beta, gamma = (self._weights(f"{name}.LayerNorm.{each}", (_WIDTH,)) for each in ("beta", "gamma"))
        mean, variance = tf.nn.moments(x, [x.shape.rank - 1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-12)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return x * (0.5 * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * tf.pow(x, 3)))))
