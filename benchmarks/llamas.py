"""Decoders of Llama's design with random weights: as onnxruntime-genai would write them, and in PyTorch."""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

BLOCK, _EPSILON = 32, 1e-5
# Every weight is a stretch of one pool, and starts this much after the last, so that no two are equal.
_SHIFT = 4096


class Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int = 32000

    @property
    def head(self) -> int:
        return self.width // self.heads

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """Each weight's columns and depth."""
        packed, width, inner = self.width + 2 * self.key_heads * self.head, self.width, self.inner
        layer = {"qkv": (packed, width), "out": (width, width), "gate": (inner, width), "up": (inner, width)}
        layer["down"] = width, inner
        named = {f"{name}{n}": shape for n in range(self.layers) for name, shape in layer.items()}
        return named | {"head": (self.vocabulary, width)}

    def step_bytes(self, bits: int, cached: int) -> int:
        """What one token must read."""
        weights = sum(map(math.prod, self.products.values()))
        scales = 2 * weights // BLOCK if bits == 4 else 0
        return weights * bits // 8 + scales + self.layers * 2 * self.key_heads * cached * self.head * 2


class Weights:
    """In f16, or as 4-bit codes with a scale for each block. The pools are files in a folder."""

    def __init__(self, model: Llama, bits: int, folder: Path) -> None:
        self.model, self.bits, self.folder = model, bits, folder
        self.starts = {name: n * _SHIFT for n, name in enumerate([*model.products, "words"])}
        size = max(map(math.prod, model.products.values())) + len(self.starts) * _SHIFT
        random, deviation = np.random.default_rng(0), model.width**-0.5
        self.pools = {
            "floats": (random.standard_normal(size, np.float32) * deviation).astype(np.float16),
            "codes": (random.integers(1, 16, (size, 2), np.uint8) << np.uint8([0, 4])).sum(1, np.uint8),
            "scales": (random.uniform(0.5, 1.5, size) * deviation / 4.5).astype(np.float16),
        }
        for name, pool in self.pools.items():
            pool.tofile(folder / name)

    def stored(self, name: str, pool: str, shape: tuple[int, ...]) -> TensorProto:
        dtype = self.pools[pool].dtype
        tensor = TensorProto(
            name=f"{name}.{pool}", dims=shape, data_type=helper.np_dtype_to_tensor_dtype(dtype)
        )
        tensor.data_location = TensorProto.EXTERNAL
        offset, length = self.starts[name] * dtype.itemsize, math.prod(shape) * dtype.itemsize
        for key, value in {"location": pool, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def taken(self, name: str, pool: str, shape: tuple[int, ...], device: str) -> Tensor:
        return (
            torch.from_numpy(self.pools[pool][self.starts[name] :][: math.prod(shape)]).view(shape).to(device)
        )

    def matrix(self, name: str, device: str) -> Tensor:
        """As `linear` takes it, in f16."""
        columns, depth = self.model.products[name]
        if self.bits == 16:
            return self.taken(name, "floats", (depth, columns), device).T.contiguous()
        codes = self.taken(name, "codes", (columns, depth // BLOCK, BLOCK // 2), device)
        values = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).half() - 8
        return (values * self.taken(name, "scales", (columns, depth // BLOCK, 1), device)).flatten(1)


def _angles(model: Llama, positions: int) -> np.ndarray:
    return np.outer(np.arange(positions), 1e4 ** -np.linspace(0, 1, model.head // 2, endpoint=False))


def write_onnx(weights: Weights, positions: int) -> Path:
    model, nodes, names = weights.model, [], map("value{}".format, itertools.count())
    angles = _angles(model, positions)
    small = {"cos": np.cos(angles), "sin": np.sin(angles), "gain": np.ones(model.width)}
    small = {name: x.astype(np.float16) for name, x in small.items()} | {
        "one": np.int64(1),
        "ones": np.int64([1]),
    }
    stored = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in small.items()]
    stored.append(weights.stored("words", "floats", (model.vocabulary, model.width)))

    def node(op_type: str, *inputs: str, outputs: tuple[str, ...] = (), **attributes: object) -> str:
        domain, _, op_type = op_type.rpartition(":")
        outputs = outputs or (next(names),)
        nodes.append(helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def product(x: str, name: str) -> str:
        columns, depth = model.products[name]
        if weights.bits == 16:
            stored.append(weights.stored(name, "floats", (depth, columns)))
            return node("MatMul", x, stored[-1].name)
        stored.append(weights.stored(name, "codes", (columns, depth // BLOCK, BLOCK // 2)))
        stored.append(weights.stored(name, "scales", (columns, depth // BLOCK)))
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        return node("com.microsoft:MatMulNBits", x, stored[-2].name, stored[-1].name, **sizes)

    def added_and_normed(x: str, added: str) -> tuple[str, str]:
        outputs = next(names), "", "", next(names)
        node(
            "com.microsoft:SkipSimplifiedLayerNormalization",
            x,
            added,
            "gain",
            outputs=outputs,
            epsilon=_EPSILON,
        )
        return outputs[3], outputs[0]

    last = node("Cast", node("Sub", node("ReduceSum", "attention_mask", "ones"), "one"), to=TensorProto.INT32)
    total = node("Cast", node("Gather", node("Shape", "attention_mask"), "one"), to=TensorProto.INT32)
    x = node("Gather", "words.floats", "input_ids")
    normed = node("SimplifiedLayerNormalization", x, "gain", epsilon=_EPSILON)
    caches = [(f"{n}.key", f"{n}.value") for n in range(model.layers)]
    for n, pair in enumerate(caches):
        mixed = node(
            "com.microsoft:GroupQueryAttention",
            *(
                product(normed, f"qkv{n}"),
                "",
                "",
                *(f"past_key_values.{x}" for x in pair),
                last,
                total,
                "cos",
                "sin",
            ),
            outputs=(next(names), *(f"present.{x}" for x in pair)),
            num_heads=model.heads,
            kv_num_heads=model.key_heads,
            do_rotary=1,
        )
        x, normed = added_and_normed(x, product(mixed, f"out{n}"))
        gate = product(normed, f"gate{n}")
        gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), product(normed, f"up{n}"))
        x, normed = added_and_normed(x, product(gated, f"down{n}"))
    node("Identity", product(normed, "head"), outputs=("logits",))

    def declared(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = "batch", model.key_heads, length, model.head
        parts = itertools.chain.from_iterable(caches)
        return [helper.make_tensor_value_info(f"{prefix}.{x}", TensorProto.FLOAT16, shape) for x in parts]

    lengths = {"input_ids": "new", "attention_mask": "total"}
    inputs = [helper.make_tensor_value_info(x, TensorProto.INT64, ("batch", n)) for x, n in lengths.items()]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT16, ("batch", "new", model.vocabulary))
    graph = helper.make_graph(
        nodes,
        "llama",
        inputs + declared("past_key_values", "past"),
        [logits, *declared("present", "total")],
        stored,
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=opsets), path := weights.folder / "model.onnx"
    )
    return path


class InPyTorch(torch.nn.Module):
    """Its caches have a fixed size, and are written in place."""

    def __init__(self, weights: Weights, positions: int, device: str) -> None:
        super().__init__()
        self.model = model = weights.model
        tensors = {name: weights.matrix(name, device) for name in model.products}
        tensors["words"] = weights.taken("words", "floats", (model.vocabulary, model.width), device)
        tensors["gain"] = torch.ones(model.width, dtype=torch.half, device=device)
        angles = torch.from_numpy(_angles(model, positions)).to(device)
        tensors |= {"cos": angles.cos().half(), "sin": angles.sin().half()}
        self.weights = torch.nn.ParameterDict(
            {name: torch.nn.Parameter(x, False) for name, x in tensors.items()}
        )
        shape = 1, model.key_heads, positions, model.head
        for n, name in itertools.product(range(model.layers), ("keys", "values")):
            self.register_buffer(f"{name}{n}", torch.zeros(shape, dtype=torch.half, device=device))

    def forward(self, ids: Tensor, past: int, kept: int = 1) -> Tensor:
        """The last `kept` tokens' logits. Several tokens must start the text."""
        model, w, total = self.model, self.weights, past + len(ids)
        x, cos, sin = w["words"][ids], w["cos"][past:total], w["sin"][past:total]

        def normed(x: Tensor) -> Tensor:
            return functional.rms_norm(x, (model.width,), w["gain"], _EPSILON)

        def rotated(x: Tensor) -> Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        for n in range(model.layers):
            heads = (
                functional.linear(normed(x), w[f"qkv{n}"]).view(1, len(ids), -1, model.head).transpose(1, 2)
            )
            q, k, v = heads.split([model.heads, model.key_heads, model.key_heads], 1)
            keys, values = (getattr(self, f"{name}{n}") for name in ("keys", "values"))
            keys[:, :, past:total], values[:, :, past:total] = rotated(k), v
            mixed = functional.scaled_dot_product_attention(
                rotated(q), keys[:, :, :total], values[:, :, :total], is_causal=not past, enable_gqa=True
            )
            x = x + functional.linear(mixed[0].transpose(0, 1).flatten(1), w[f"out{n}"])
            gate, up = (functional.linear(normed(x), w[f"{name}{n}"]) for name in ("gate", "up"))
            x = x + functional.linear(functional.silu(gate) * up, w[f"down{n}"])
        return functional.linear(normed(x[-kept:]), w["head"])
