"""Which layers layers.py times: a fixed list of hard ones, and any number drawn from a seed."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import layer_kinds as kinds
from layer import Layer, Shape
from layer_kinds import AFTER_CONV, FIRST, LAST, arriving

# Each was once far slower than PyTorch.
FIXED = [
    kinds.along_axis("f32", (4_000_000,), "cumsum", 0),
    kinds.reduction("f16", (100_003, 256), "mean", (0,)),
    kinds.matmul("f16", 64, 64, 262_144),
    kinds.attention("f16", 64, 12, 384, 384, 64, "expanded padding"),
    kinds.along_axis("f16", (2048, 50_257), "log_softmax", 1),
    arriving(AFTER_CONV, kinds.image_norm("f16", (2, 640, 32, 32), "group", activation="silu")),
    arriving(AFTER_CONV, kinds.image_norm("f16", (2, 320, 64, 64), "group", activation="silu")),
    arriving(AFTER_CONV, kinds.conv("f16", (16, 128, 56, 56), 128, (3, 3), groups=32)),
    kinds.top("f16", (8, 672_000), 300),
    kinds.matmul("f16", 4096, 4096, 4096),
    arriving(AFTER_CONV, kinds.conv("f16", (32, 96, 56, 56), 96, (7, 7), groups=96)),
    kinds.attention("f16", 2, 32, 4096, 4096, 128, "causal"),
    kinds.attention("f16", 2, 32, 4096, 4096, 128),
    kinds.along_axis("f16", (1, 150, 512, 512), "argmax", 1),
    kinds.attention("f16", 1, 32, 1, 16_384, 128),
    arriving(AFTER_CONV, kinds.transposed_conv("f16", (8, 256, 64, 64), 128, 4, 2)),
    kinds.integer_linear(4096, 4096, 4096),
    kinds.linear("f32", 2048, 2048, 2048),
    kinds.gated("f16", 2048, 5632, 2048),
    kinds.attention("f16", 1, 32, 2048, 2048, 64, "causal", key_heads=4, tokens_first=True),
    kinds.attention("f16", 1, 32, 1, 8192, 64, key_heads=4),
    kinds.recurrent("f16", "LSTM", 35, 20, 650, layers=2),
]

# A draw is repeated until it is within these bounds, which keep a run short.
_FEWEST_ELEMENTS, _MOST_ELEMENTS, _MOST_WEIGHTS, _MOST_SCORES = 1 << 10, 1 << 27, 1 << 26, 1 << 29
_MOST_FLOPS = {"f32": 5e10, "f16": 5e11, "bf16": 5e11, "i8": 5e11}

_WIDTHS = (64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096, 5120, 8192, 11008)
_CHANNELS = (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 2048)
_SIDES = (7, 8, 13, 14, 16, 20, 28, 32, 40, 56, 64, 80, 112, 128, 160, 224, 256, 512)
_LENGTHS = (49, 64, 77, 128, 197, 256, 384, 512, 577, 1024, 1500, 2048, 4096, 8192)
_CLASSES = (2, 10, 21, 80, 1000, 21_843, 30_522, 32_000, 50_257, 128_256, 151_936)


class Draw(random.Random):
    """Most sizes are those that published models have. The rest are anything, and often prime."""

    def one(self, *choices: Any) -> Any:
        return self.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def between(self, least: float, most: float) -> int:
        """On a logarithmic scale."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def irregular(self, least: int, most: int) -> int:
        size = self.between(least, most)
        if self.chance(0.5):
            return size
        return next(n for n in itertools.count(size) if all(n % d for d in range(2, math.isqrt(n) + 1)))

    def size(self, usual: Sequence[int], irregular: float = 0.2) -> int:
        return self.irregular(usual[0], usual[-1]) if self.chance(irregular) else self.choice(usual)

    def dtype(self) -> str:
        return self.choices(["f16", "bf16", "f32"], [11, 4, 5])[0]

    def batch(self) -> int:
        return self.one(1, 1, 1, 1, 2, 3, 4, 8, 16, 32, 64)

    def width(self) -> int:
        return self.size(_WIDTHS, 0.1)

    def channels(self) -> int:
        return self.size(_CHANNELS, 0.08)

    def tokens(self) -> int:
        return self.batch() * (1 if self.chance(0.15) else self.size(_LENGTHS))

    def rank(self) -> int:
        return self.choices([1, 2, 3], [2, 7, 1])[0]

    def image(self, rank: int = 2, channels: int | None = None) -> Shape:
        """As in networks, the more channels it has, the smaller it is."""
        channels = channels or self.channels()
        while True:
            side = self.size(_SIDES)
            sides = [
                (self.irregular(50, 100_000),),
                (side, side if self.chance(0.75) else self.size(_SIDES)),
                (self.one(4, 8, 16, side), side, side),
            ][rank - 1]
            if 1 << 13 <= channels * math.prod(sides) <= 1 << 24:
                return self.batch(), channels, *sides

    def arriving(self, layer: Layer) -> Layer:
        return arriving(self.one(FIRST, LAST, AFTER_CONV), layer)

    def laid_out(self, layer: Layer) -> Layer:
        return arriving(self.one(FIRST, LAST), layer)

    def activation(self) -> str:
        return self.one("", *kinds.ACTIVATIONS)

    def lopsided(self) -> Shape:
        """Few long rows, or many short ones."""
        sizes = [self.one(1, 2, 3, 4, 8, 17, 64, 256), self.irregular(10_000, 4_000_000)]
        return tuple(sizes[:: self.one(1, -1)])

    def opset(self, layer: Layer) -> Layer:
        """From 23, ONNX has attention and more norms as single operators."""
        return dataclasses.replace(layer, opset=self.one(None, None, 23))


def _product(d: Draw) -> Layer:
    dtype, m, n, k = d.dtype(), d.tokens(), d.width(), d.width()
    layout = d.one("NN", "NN", "NT", "NT", "TN", "TT")
    match d.one(
        "linear", "linear", "linear", "head", "gated", "inputs", "batched", "batched", "long", "int8"
    ):
        case "linear":
            return kinds.linear(dtype, m, n, k, d.activation(), d.chance(0.3))
        case "head":
            return kinds.linear(dtype, m, d.size(_CLASSES), k)
        case "gated":
            return kinds.gated(dtype, m, n, k, d.one("silu", "gelu"), d.chance(0.4))
        case "inputs":
            return kinds.matmul(dtype, m, n, k, layout)
        case "batched":
            sizes = [d.size(_LENGTHS), d.one(d.size(_LENGTHS), d.width()), d.one(16, 32, 64, 80, 128, 256)]
            d.shuffle(sizes)
            return kinds.matmul(dtype, *sizes, layout, (d.batch() * d.one(1, 4, 12),))
        case "long":
            m, n = (d.one(1, 3, 16, 32, 64, 128, 256) for _ in range(2))
            return kinds.matmul(
                dtype, m, n, d.one(d.irregular(10_000, 1_000_000), 1 << d.randint(14, 19)), layout
            )
    # PyTorch's integer product takes no other sizes.
    return kinds.integer_linear(max(m, 32), d.choice(_WIDTHS), d.choice(_WIDTHS))


def _convolution(d: Draw) -> Layer:
    dtype, rank = d.dtype(), d.rank()
    if d.chance(0.2):
        size, stride = d.one((3, 1), (3, 2), (7, 2), (4, 4), (16, 16), (14, 14) if rank == 2 else (10, 5))
        sides = [(d.irregular(16_000, 480_000),), (d.one(224, 299, 384, 512, 640),) * 2, (16, 112, 112)][
            rank - 1
        ]
        shape = (d.batch(), 1 if rank == 1 else d.one(1, 3, 3, 3, 4), *sides)
        filters = d.one(384, 768, 1024) if stride > 8 else d.one(16, 32, 64, 96, 128)
        return kinds.conv(dtype, shape, filters, (size,) * rank, stride, activation=d.activation())
    shape = d.image(rank)
    size = d.one(1, 3, 5, 7, 11) if rank == 1 else d.one(1, 1, 3, 3, 3, 3, 5 if rank == 2 else 3)
    window = d.one((1, 7), (7, 1), (1, 3)) if rank == 2 and d.chance(0.08) else (size,) * rank
    filters = d.one(shape[1], shape[1], 2 * shape[1], d.channels(), d.channels(), d.one(1, 3, 21, 255))
    stride, dilation = d.one((1, 1), (1, 1), (1, 1), (2, 1), (1, d.one(2, 3, 6, 12) if size > 1 else 1))
    return d.arriving(kinds.conv(dtype, shape, filters, window, stride, dilation, 1, d.activation()))


def _grouped(d: Draw) -> Layer:
    rank, each = d.rank(), d.one(1, 1, 1, 1, 1, 2, 4, 8, 16, 32)
    shape = d.image(rank, max(d.channels() // each, 2) * each)
    sizes = [(3, 4, 7, 15, 31), (3, 3, 3, 5, 7, 7, 13) if each == 1 else (3,), (3, 3, 5)][rank - 1]
    stride, dilation = d.one((1, 1), (1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (1, 2))
    filters, window = shape[1] * d.one(1, 1, 1, 1, 2), (d.choice(sizes),) * rank
    layer = kinds.conv(d.dtype(), shape, filters, window, stride, dilation, shape[1] // each, d.activation())
    return d.arriving(layer)


def _transposed(d: Draw) -> Layer:
    shape = d.image(d.rank())
    size, stride = d.one((2, 2), (4, 2), (3, 2), (16, 8) if len(shape) == 3 else (4, 2))
    filters = d.one(shape[1], shape[1] // 2, shape[1] // 2, 3)
    return d.arriving(kinds.transposed_conv(d.dtype(), shape, filters, size, stride))


def _pool(d: Draw) -> Layer:
    dtype, shape = d.dtype(), d.image(d.rank())
    size, stride = d.one((2, 2), (3, 2), (3, 1), (5, 1), (13, 1), (7, 7), (16, 16), (30, 30))
    if size > min(shape[2:]) or d.chance(0.25):
        return d.arriving(kinds.global_pool(dtype, shape))
    return d.arriving(kinds.pool(dtype, shape, d.one("Max", "Avg"), size, stride))


def _norm(d: Draw) -> Layer:
    dtype, kind = (
        d.dtype(),
        d.one("layer", "layer", "RMS", "RMS", "L2", "group", "group", "instance", "channel"),
    )
    if kind in ("layer", "RMS", "L2"):
        return d.opset(kinds.row_norm(dtype, (d.tokens(), d.width()), kind, kind != "L2" and d.chance(0.4)))
    shape = d.image(d.rank())
    groups = math.gcd(shape[1], d.one(1, 8, 32, 32, 32))
    return d.opset(d.arriving(kinds.image_norm(dtype, shape, kind, groups, d.one("", "silu", "relu"))))


def _tensor(d: Draw) -> Shape:
    return d.one(d.image(), (d.batch(), d.size(_LENGTHS), d.width()), (d.tokens(), d.width()), d.lopsided())


def _long_axis(d: Draw, shape: Shape) -> int:
    return d.choice([axis for axis, size in enumerate(shape) if size > 1])


def _reduction(d: Draw) -> Layer:
    shape = _tensor(d)
    axes = tuple(sorted({_long_axis(d, shape) for _ in range(d.randint(1, len(shape)))}))
    layer = kinds.reduction(d.dtype(), shape, d.one("mean", "sum", *kinds.REDUCTIONS), axes)
    return d.laid_out(layer) if len(shape) == 4 else layer


def _over_classes(d: Draw, kind: str) -> Layer:
    dtype, length = d.dtype(), d.size(_LENGTHS)
    match d.one("logits", "logits", "pixels", "scores", "any"):
        case "logits":
            return kinds.along_axis(dtype, (d.tokens(), d.size(_CLASSES)), kind, 1)
        case "pixels":
            return d.laid_out(kinds.along_axis(dtype, d.image(2, d.one(2, 19, 21, 80, 150)), kind, 1))
        case "scores":
            return kinds.along_axis(dtype, (d.batch() * 12, length, length), kind, 2)
    shape = _tensor(d)
    return kinds.along_axis(dtype, shape, kind, _long_axis(d, shape))


def _scan(d: Draw) -> Layer:
    shape = _tensor(d)
    return kinds.along_axis(d.one("f32", d.dtype()), shape, "cumsum", _long_axis(d, shape))


def _selection(d: Draw) -> Layer:
    if d.chance(0.45):
        return _over_classes(d, "argmax")
    rows, length, count = d.one(
        (d.batch(), d.size(_CLASSES[4:]), d.one(1, 5, 40, 50)),
        (d.batch(), d.irregular(8000, 1_000_000), d.one(10, 100, 300, 1000)),
        (d.tokens(), d.one(8, 64, 256), d.one(2, 4, 8)),
        (d.tokens(), d.size(_LENGTHS), d.one(10, 16, 20, 32)),
    )
    return kinds.top(d.dtype(), (rows, length), count)


def _attention(d: Draw) -> Layer:
    batch, heads, keys = d.batch(), d.one(1, 4, 6, 8, 8, 12, 12, 16, 20, 32, 32), d.size(_LENGTHS)
    width, mask = (
        d.one(32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 256),
        d.one("", "causal", *kinds.MASKS),
    )
    queries, key_heads = keys, heads // math.gcd(heads, d.one(1, 1, 1, 4, 8))
    if d.chance(0.2):
        queries, keys, mask = 1, keys * d.one(1, 4), d.one("", "padding", "additive padding")
    elif d.chance(0.2):
        queries, key_heads, mask = d.size(_LENGTHS), heads, d.one("", "", "padding", "additive padding")
    if batch * heads * queries * keys > _MOST_SCORES:
        return _attention(d)
    return d.opset(
        kinds.attention(d.dtype(), batch, heads, queries, keys, width, mask, key_heads, d.chance(0.6))
    )


def _recurrent(d: Draw) -> Layer:
    sizes = d.irregular(8, 300), d.batch(), d.one(48, 64, 128, 200, 256, 384, 512, 768, 1024)
    return kinds.recurrent(
        d.one("f16", "f32"), d.one("LSTM", "LSTM", "GRU"), *sizes, d.one(1, 2), d.chance(0.4)
    )


def _movement(d: Draw) -> Layer:
    dtype, shape = d.dtype(), _tensor(d)
    match d.one(
        "resize", "resize", "shuffle", "pad", "transpose", "transpose", "join", "embedding", "gather"
    ):
        case "resize":
            mode, factor = (
                d.one("nearest", "nearest", "bilinear", "bilinear", "bicubic"),
                d.one(2, 2, 2, 4, 0.5, 1.3),
            )
            return d.arriving(kinds.resize(dtype, d.image(2, d.one(3, 21, None, None)), mode, factor))
        case "shuffle":
            factor = d.one(2, 2, 3, 4)
            return d.arriving(kinds.pixel_shuffle(dtype, d.image(2, factor**2 * d.one(3, 16, 64)), factor))
        case "pad":
            mode = d.one("constant", "reflect", "replicate")
            return d.laid_out(kinds.pad(dtype, d.image(d.one(1, 2, 2)), mode, d.one(1, 3)))
        case "transpose":
            shape = d.one(shape, (d.batch(), d.size(_LENGTHS), d.one(8, 12, 32), d.one(40, 64, 128)))
            order = d.sample(range(len(shape)), len(shape))
            moved = [axis for axis in order if shape[axis] > 1]
            return _movement(d) if moved == sorted(moved) else kinds.transpose(dtype, shape, tuple(order))
        case "join":
            axis = 1 if len(shape) == 4 else _long_axis(d, shape)
            others = (d.one(shape[axis], shape[axis], 1, 32) for _ in range(d.randint(1, 3)))
            layer = kinds.concatenation(dtype, shape, axis, (shape[axis], *others))
            return d.laid_out(layer) if len(shape) == 4 else layer
        case "embedding":
            return kinds.embedding(
                dtype, d.size(_CLASSES[4:]), d.one(16, 64, d.width(), d.width()), d.tokens()
            )
    axis = _long_axis(d, shape)
    return kinds.gather(dtype, shape, axis, d.between(1, shape[axis]))


def _elementwise(d: Draw) -> Layer:
    kind = d.one(*kinds.CHAINS)
    if kind == "rotary":
        return kinds.chain(d.dtype(), (d.batch(), d.one(8, 32), d.size(_LENGTHS), d.one(64, 80, 128)), kind)
    return d.laid_out(kinds.chain(d.dtype(), d.image(2, d.choice(_CHANNELS)), kind))


# How to draw each, and its share of the layers.
FAMILIES: dict[str, tuple[Callable[[Draw], Layer], int]] = {
    "product": (_product, 8),
    "convolution": (_convolution, 6),
    "attention": (_attention, 6),
    "norm": (_norm, 5),
    "movement": (_movement, 5),
    "grouped": (_grouped, 4),
    "reduction": (_reduction, 3),
    "softmax": (lambda d: _over_classes(d, d.one("softmax", "softmax", "log_softmax")), 2),
    "pool": (_pool, 2),
    "transposed": (_transposed, 2),
    "selection": (_selection, 2),
    "elementwise": (_elementwise, 2),
    "scan": (_scan, 1),
    "recurrent": (_recurrent, 1),
}


def drawn(seed: int, families: Sequence[str] = ()) -> Iterator[Layer]:
    """Any first few have the families in proportion. Leaving out a family changes no other."""
    counts = dict.fromkeys(families or FAMILIES, 0)
    while True:
        family = min(counts, key=lambda name: (counts[name] + 0.5) / FAMILIES[name][1])
        d = Draw(f"{seed} {family} {counts[family]}")
        counts[family] += 1
        yield next(filter(_is_within_bounds, (FAMILIES[family][0](d) for _ in itertools.count())))


def _is_within_bounds(layer: Layer) -> bool:
    return (
        _FEWEST_ELEMENTS <= layer.elements() <= _MOST_ELEMENTS
        and layer.flops <= _MOST_FLOPS[layer.dtype]
        and layer.weight_count() <= _MOST_WEIGHTS
    )
