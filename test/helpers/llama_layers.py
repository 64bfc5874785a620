"""The products and norms of a Llama's layer, as ONNX Runtime's exporter writes them, with random weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stridewise.frontends.onnx.tensors import ELEMENT_TYPES
from stridewise.support import dtypes


class Layers:
    """`form` is "float", "nbits" or "nbits_zeros", or a type of code such as "i8" for DequantizeLinear."""

    def __init__(self, dtype="f16", form="float", block=32, bits=4):
        self.dtype, self.form, self.block, self.bits = dtypes.as_dtype(dtype), form, block, bits
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def floats(self, low, high, *shape):
        return self.constant(self.random.uniform(low, high, shape).astype(self.dtype))

    def codes(self, dtype, *shape):
        dtype = dtypes.as_dtype(dtype)
        return self.constant(
            self.random.integers(*dtypes.integer_range(dtype), shape, dtypes.wider(dtype), True).astype(dtype)
        )

    def node(self, op_type, *inputs, outputs=1, **attributes):
        domain, _, op_type = op_type.rpartition(".")
        names = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def product(self, x, depth, columns):
        size = (3 / depth) ** 0.5
        if self.form == "float":
            return self.node("MatMul", x, self.floats(-size, size, depth, columns))
        if self.form.startswith("nbits"):
            blocks, step = -(-depth // self.block), size / 2 ** (self.bits - 1)
            codes = self.codes("u8", columns, blocks, self.block * self.bits // 8)
            scales = self.floats(step / 2, step, columns * blocks)
            zeros = [self.codes("u8", columns * -(-blocks * self.bits // 8))] * (self.form == "nbits_zeros")
            sizes = {"K": depth, "N": columns, "block_size": self.block, "bits": self.bits}
            return self.node("com.microsoft.MatMulNBits", x, codes, scales, *zeros, **sizes)
        step = size / 2 ** (dtypes.bit_width(dtypes.as_dtype(self.form)) - 1)
        shape = (-(-depth // self.block), columns) if self.block else (columns,)
        zeros = [self.codes(self.form, *shape)] if self.form.startswith("u") else []
        operands = self.codes(self.form, depth, columns), self.floats(step / 2, step, *shape), *zeros
        weight = self.node("DequantizeLinear", *operands, axis=int(not self.block), block_size=self.block)
        return self.node("MatMul", x, weight)

    def added_and_normalized(self, x, skip, width):
        kind, scale = "com.microsoft.SkipSimplifiedLayerNormalization", self.floats(0.5, 1.5, width)
        normalized, _, _, total = self.node(kind, x, skip, scale, outputs=4, epsilon=1e-5)
        self.nodes[-1].output[1:3] = ["", ""]
        return normalized, total

    def rotated(self, x, head):
        tables = (self.floats(-1, 1, 64, head // 2) for _ in range(2))
        return self.node("com.microsoft.RotaryEmbedding", x, self.constant(np.array([0])), *tables)

    def llama(self, rows, width=128, inner=352, heads=4, key_heads=2, layers=1, words=200):
        """From the embeddings to the logits. Each position attends to those of the same run."""
        head, total = width // heads, "x"
        x = self.node("SimplifiedLayerNormalization", total, self.floats(0.5, 1.5, width), epsilon=1e-5)
        for _ in range(layers):
            q, k, v = (self.product(x, width, n * head) for n in (heads, key_heads, key_heads))
            q, k = (self.rotated(each, head) for each in (q, k))
            mixed = self.node("Attention", q, k, v, q_num_heads=heads, kv_num_heads=key_heads, is_causal=1)
            x, total = self.added_and_normalized(self.product(mixed, width, width), total, width)
            gate, up = (self.product(x, width, inner) for _ in range(2))
            x = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            x, total = self.added_and_normalized(self.product(x, inner, width), total, width)
        return self.model((1, rows, width), self.product(x, width, words))

    def model(self, shape, *outputs):
        graph = helper.make_graph(
            self.nodes,
            "layers",
            [helper.make_tensor_value_info("x", ELEMENT_TYPES[self.dtype], shape)],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            self.weights,
        )
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)
