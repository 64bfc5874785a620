"""Small layers that between them reach every kernel template, checked against the interpreter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise import api
from stridewise.dialects import interpreter, ops
from stridewise.dialects import module as modules
from stridewise.dialects.building import loops
from stridewise.dialects.building.tensor import Tensor, build
from stridewise.frontends.graph import Graph, module_of
from stridewise.support import dtypes
from stridewise.support.sizes import Dim, Int, Point
from stridewise.tools import verification

# On the relative L2 error. Integers must be equal.
_TOLERANCES = {"f16": 2e-3, "bf16": 1e-2, "f32": 1e-5, "f64": 1e-12}
_SMALL_INTEGERS = (-100, 100)
_N, _LENGTH = Dim("n", 1, 8), Dim("length", 1, 512)
# The arena grows and is used again, and the sizes that recur replay a graph.
_RANGED_SIZES = ((2, 37), (1, 1), (2, 37), (3, 136), (2, 37), (2, 37))


@dataclass(frozen=True)
class Layer:
    function: Callable[..., Tensor]
    dtype: str
    shapes: tuple[tuple[Int, ...], ...]
    # Where the shapes have ranges, one program runs at each of these.
    points: tuple[Mapping[str, int], ...] = ({},)

    @property
    def tolerance(self) -> float:
        return _TOLERANCES.get(self.dtype, 0)

    def graph(self) -> Graph:
        g = Graph()
        inputs = [g.input(f"x{n}", shape, self.dtype) for n, shape in enumerate(self.shapes)]
        g.output("y", self.function(g, *inputs))
        return g

    def feeds(self, trial: int = 0) -> dict[str, np.ndarray]:
        point = Point(self.points[trial])
        random, dtype = np.random.default_rng(trial), dtypes.BY_NAME[self.dtype]

        def draw(shape: tuple[int, ...]) -> np.ndarray:
            if dtypes.is_float(dtype):
                return random.standard_normal(shape)
            return random.integers(*_SMALL_INTEGERS, shape)

        return {f"x{n}": draw(point(shape)).astype(dtype) for n, shape in enumerate(self.shapes)}

    def expected(self, trial: int = 0) -> np.ndarray:
        module = module_of(self.graph())
        (result,) = interpreter.interpret(modules.main_graph(module), list(self.feeds(trial).values()))
        return result

    def error(self, target: str, device: str) -> float:
        program = api.compile(self.graph(), target=target)
        return max(
            verification.relative_error(program.run(self.feeds(n), device=device)["y"], self.expected(n))
            for n in range(len(self.points))
        )


def layer(function: Callable[..., Tensor], dtype: str, *shapes: tuple[int, ...]) -> Layer:
    return Layer(function, dtype, shapes)


def ranged(function: Callable[..., Tensor], dtype: str, *shapes: tuple[Int, ...]) -> Layer:
    return Layer(function, dtype, shapes, tuple({"n": n, "length": length} for n, length in _RANGED_SIZES))


def linear(g: Graph, x: Tensor, weight: Tensor) -> Tensor:
    return x @ g.transpose(weight)


def conv(g: Graph, x: Tensor, weight: Tensor) -> Tensor:
    """On channels-last arrays, as it is inside a model."""
    first = (0, 3, 1, 2)
    groups = x.shape[-1] // weight.shape[-1]
    y = g.conv(g.transpose(x, first), g.transpose(weight, first), padding=1, groups=groups)
    return g.contiguous(g.transpose(y, (0, 2, 3, 1)))


def attention(g: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return g.softmax(q @ g.transpose(k, (0, 2, 1)) * q.shape[-1] ** -0.5) @ v


def _causal(g: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return g.attention(q, k, v, causal=True)


def _gated(g: Graph, x: Tensor, weight: Tensor) -> Tensor:
    y, half = linear(g, x, weight), weight.shape[0] // 2
    return g.sigmoid(y[:, :half] * 2.0**-4) * y[:, half:]


def _encoder(g: Graph, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    y = g.layernorm(linear(g, x, weight), scale)
    return attention(g, y, x, x) + y


def _decoder_step(g: Graph, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return linear(g, g.layernorm(x, scale), weight)


def _functions(g: Any, x: Tensor, y: Tensor) -> Tensor:
    return g.tanh(x) + g.erf(y) * g.exp(x) + g.log(abs(y) + 1) / g.sqrt(x * x + 1) + g.sin(x)


def _tiny_linear(g: Graph, x: Tensor, weight: Tensor) -> Tensor:
    """Some matrix cores flush f16's subnormals."""
    return linear(g, g.contiguous(x * 2.0**-17), weight * 2.0**10)


def _rounded(g: Graph, x: Tensor, type_name: str) -> Tensor:
    most = dtypes.largest_finite(dtypes.BY_NAME[type_name])
    return g.cast(g.cast(g.minimum(g.maximum(g.cast(x, "f32"), -most), most), type_name), "f32")


def _fp8_linear(g: Graph, x: Tensor, weight: Tensor) -> Tensor:
    """Chips differ in their format of fp8, under the same mnemonics."""
    return g.cast(linear(g, *(_rounded(g, each * 128, "f8e4m3fn") for each in (x, weight))) * 2.0**-14, "f16")


def _block_scaled_linear(g: Graph, x: Tensor, weight: Tensor) -> Tensor:
    def scaled(x: Tensor, type_name: str) -> Tensor:
        blocks = g.reshape(x, (x.shape[0], -1, 32))
        exponents = g.cast(g.cast(abs(blocks[:, :, :1]) * 2, "i32") + 125, "u8")
        scales = g.cast(build(g, ops.Bitcast, exponents, dtype=dtypes.E8M0), "f32")
        return g.reshape(_rounded(g, blocks, type_name) * scales, x.shape)

    return g.cast(linear(g, scaled(x, "f8e4m3fn"), scaled(weight, "f4e2m1fn")) * 2.0**-4, "f16")


def _one_key_ahead(g: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The other keys' weights are below f16's normal range, and together are a sixth of the sum."""
    lead = np.zeros(k.shape[1], np.float16)
    lead[0] = 10
    return g.softmax(q @ g.transpose(k, (0, 2, 1)) * 2.0**-8 + lead) @ (v + 1)


def _scatter(g: Graph, x: Tensor, updates: Tensor) -> Tensor:
    return g.put_along_axis(x, updates % x.shape[0], updates, 0, "sum")


def _recurrent(g: Graph, x: Tensor, weight: Tensor, first: Tensor) -> Tensor:
    units = first.shape[-1]

    def step(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        sums = states[0] @ (weight * units**-0.5) + rows[0]
        following = g.sigmoid(sums[:, :units]) * g.tanh(sums[:, units:])
        return [following], [following]

    return loops.repeat(g, x.shape[0], step, [first], [x])[1][0]


# Sizes are ragged, so that tiles hang over the edges.
LAYERS = {
    "functions-f32": layer(_functions, "f32", (257, 131), (131,)),
    "functions-f64": layer(_functions, "f64", (65, 33), (33,)),
    "transpose": layer(lambda g, x: g.contiguous(g.transpose(x)), "f16", (264, 520)),
    "gather": layer(lambda g, table, ids: g.gather(table, ids % table.shape[0], 0), "i32", (97, 64), (301,)),
    "sum": layer(lambda g, x: g.sum(x, -1), "f32", (3, 70_001)),
    "layernorm": layer(lambda g, x, y, scale: g.layernorm(x + y, scale), "f16", (67, 768), (67, 768), (768,)),
    "softmax": layer(Graph.softmax, "f32", (129, 1001)),
    "scan": layer(lambda g, x: g.cumsum(x, -1), "i32", (5, 3001)),
    "sort": layer(Graph.argsort, "i32", (3, 5003)),
    "scatter": layer(_scatter, "i32", (211, 4), (1009, 4)),
    "pool": layer(lambda g, x: g.pool("max", x, (3, 3), 2, 1), "f16", (2, 16, 29, 29)),
    "depthwise": layer(conv, "f16", (2, 29, 29, 32), (32, 3, 3, 1)),
    "conv": layer(conv, "f16", (2, 29, 29, 32), (72, 3, 3, 32)),
    "gemm-f16": layer(linear, "f16", (1100, 136), (1096, 136)),
    "gemm-f16-large": layer(linear, "f16", (4090, 520), (2048, 520)),
    "gemm-f16-rows": layer(Graph.matmul, "f16", (515, 72), (72, 520)),
    "gemm-bf16": layer(linear, "bf16", (515, 136), (520, 136)),
    "gemm-f32": layer(linear, "f32", (515, 68), (520, 68)),
    "gemm-f32-large": layer(linear, "f32", (1530, 132), (1400, 132)),
    "gemm-gated": layer(_gated, "f16", (21, 264), (144, 264)),
    "gemm-i8": layer(lambda g, *xs: linear(g, *(g.cast(x, "i32") for x in xs)), "i8", (515, 144), (520, 144)),
    "gemm-fp8": layer(_fp8_linear, "f16", (515, 144), (520, 144)),
    "gemm-block-scaled": layer(_block_scaled_linear, "f16", (131, 160), (136, 160)),
    "gemm-split": layer(linear, "f16", (29, 4104), (72, 4104)),
    "gemm-thin": layer(Graph.matmul, "f16", (1, 1032), (1032, 2056)),
    "gemm-matvec": layer(_decoder_step, "f16", (1, 1032), (2056, 1032), (1032,)),
    "gemm-subnormal": layer(_tiny_linear, "f16", (131, 264), (136, 264)),
    "attention-f16": layer(attention, "f16", (3, 197, 64), (3, 197, 64), (3, 197, 64)),
    "attention-causal": layer(_causal, "f16", (2, 331, 64), (2, 331, 64), (2, 331, 64)),
    "attention-f32": layer(attention, "f32", (2, 67, 32), (2, 131, 32), (2, 131, 32)),
    "attention-large": layer(attention, "f16", (150, 197, 64), (150, 131, 64), (150, 131, 64)),
    "attention-outer": layer(attention, "f32", (100, 131, 32), (100, 67, 32), (100, 67, 32)),
    "attention-long": layer(_one_key_ahead, "f16", (1, 32, 32), (1, 4096, 32), (1, 4096, 32)),
    "recurrent": layer(_recurrent, "f32", (9, 3, 344), (172, 344), (3, 172)),
    "ranged-encoder": ranged(_encoder, "f16", (_N, _LENGTH, 64), (64, 64), (64,)),
    "ranged-conv": ranged(conv, "f16", (_N, 5, _LENGTH, 16), (24, 3, 3, 16)),
}
