"""Each kind of layer that layers.py times, as a function of its type, its sizes and its options."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from layer import Input, Layer, Shape, Weight
from torch import Tensor, nn
from torch.nn import functional as F

# How an image reaches a layer. After a 1×1 convolution, each side has it in the layout that it prefers.
ARRIVALS = FIRST, LAST, AFTER_CONV = "channels first", "channels last", "after a 1×1 conv"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "leaky relu": F.leaky_relu,
}


def _words(*words: object) -> str:
    return ", ".join(str(word) for word in words if word)


def _text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def _in_dimensions(name: str, shape: Shape) -> Any:
    """The class in `nn` for images of this shape."""
    return getattr(nn, f"{name}{len(shape) - 2}d")


def arriving(arrival: str, layer: Layer) -> Layer:
    """The layer, whose first input is an image, with that image arriving in this way."""
    if arrival == FIRST:
        return layer
    shape, description = layer.inputs[0].shape, _words(layer.description, arrival)
    if arrival == LAST:
        order = (0, *range(2, len(shape)), 1)
        inputs = [
            dataclasses.replace(x, order=order) if len(x.shape) == len(shape) else x for x in layer.inputs
        ]
        return dataclasses.replace(layer, description=description, inputs=inputs)

    def function(conv: nn.Module, *rest: Any) -> Any:
        parts, (image, *others) = rest[: -len(layer.inputs)], rest[-len(layer.inputs) :]
        return layer.function(*parts, conv(image), *others)

    return dataclasses.replace(
        layer,
        description=description,
        function=function,
        parts=lambda: [_in_dimensions("Conv", shape)(shape[1], shape[1], 1), *layer.parts()],
        flops=layer.flops + 2 * math.prod(shape) * shape[1],
    )


def linear(dtype: str, m: int, n: int, k: int, activation: str = "", residual: bool = False) -> Layer:
    return Layer(
        "product",
        _words(f"linear {m}×{k} to {n}", activation, residual and "residual"),
        dtype,
        [Input((m, k)), *[Input((m, n))] * residual],
        lambda dense, x, *skipped: sum(skipped, ACTIVATIONS[activation](dense(x))),
        lambda: [nn.Linear(k, n)],
        flops=2 * m * n * k,
        largest=m * n,
    )


def gated(dtype: str, m: int, n: int, k: int, activation: str = "silu", merged: bool = False) -> Layer:
    def function(*operands: Any) -> Tensor:
        *parts, x = operands
        gate, value = parts[0](x).chunk(2, -1) if merged else (part(x) for part in parts)
        return ACTIVATIONS[activation](gate) * value

    return Layer(
        "product",
        _words(f"gated linear {m}×{k} to {n}", activation, merged and "one weight"),
        dtype,
        [Input((m, k))],
        function,
        lambda: [nn.Linear(k, width, bias=False) for width in ([2 * n] if merged else [n, n])],
        flops=4 * m * n * k,
        largest=2 * m * n,
    )


def matmul(dtype: str, m: int, n: int, k: int, transposed: str = "NN", batch: Shape = ()) -> Layer:
    """Of two inputs. As in BLAS, T marks an operand that is stored transposed."""
    shapes = [
        (*batch, *(each[::-1] if way == "T" else each)) for each, way in zip([(m, k), (k, n)], transposed)
    ]

    def function(*operands: Tensor) -> Tensor:
        left, right = (x.transpose(-1, -2) if way == "T" else x for x, way in zip(operands, transposed))
        return torch._int_mm(left, right) if dtype == "i8" else left @ right

    return Layer(
        "product",
        _words(f"matmul {m}×{k} by {k}×{n}", transposed, batch and f"batch {_text(batch)}"),
        dtype,
        list(map(Input, shapes)),
        function,
        flops=2 * math.prod(batch) * m * n * k,
        largest=math.prod(batch) * m * n,
    )


def integer_linear(m: int, n: int, k: int) -> Layer:
    return Layer(
        "product",
        f"linear {m}×{k} to {n}",
        "i8",
        [Input((m, k))],
        lambda part, x: torch._int_mm(x, part.weight.T),
        lambda: [Weight(n, k, dtype=torch.int8)],
        flops=2 * m * n * k,
        largest=m * n,
    )


def conv(
    dtype: str,
    shape: Shape,
    filters: int,
    window: Shape,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    activation: str = "",
) -> Layer:
    """It is padded to keep its size, unless its windows are patches that do not overlap."""
    batch, channels, *sides = shape
    padding = [0 if size == stride else size // 2 * dilation for size in window]
    places = math.prod(
        (side + 2 * pad - dilation * (size - 1) - 1) // stride + 1
        for side, pad, size in zip(sides, padding, window)
    )
    grouping = "depthwise" if groups == channels > 1 else groups > 1 and f"groups of {channels // groups}"
    steps = stride > 1 and f"stride {stride}", dilation > 1 and f"dilation {dilation}"
    return Layer(
        "grouped" if groups > 1 else "convolution",
        _words(f"conv {_text(window)} of {_text(shape)} to {filters}", grouping, *steps, activation),
        dtype,
        [Input(shape)],
        lambda part, x: ACTIVATIONS[activation](part(x)),
        lambda: [_in_dimensions("Conv", shape)(channels, filters, window, stride, padding, dilation, groups)],
        flops=2 * batch * places * filters * channels // groups * math.prod(window),
        largest=batch * places * filters,
    )


def transposed_conv(dtype: str, shape: Shape, filters: int, size: int, stride: int) -> Layer:
    """It makes each side `stride` times as long."""
    padding, extra = (size - stride + 1) // 2, (size - stride) % 2
    rank = len(shape) - 2
    return Layer(
        "transposed",
        f"transposed conv {_text([size] * rank)} of {_text(shape)} to {filters}, stride {stride}",
        dtype,
        [Input(shape)],
        lambda part, x: part(x),
        lambda: [_in_dimensions("ConvTranspose", shape)(shape[1], filters, size, stride, padding, extra)],
        flops=2 * math.prod(shape) * filters * size**rank,
        largest=math.prod(shape) // shape[1] * filters * stride**rank,
    )


def pool(dtype: str, shape: Shape, kind: str, size: int, stride: int) -> Layer:
    """The kind is Max or Avg."""
    padding = 0 if size == stride else (size - 1) // 2
    return Layer(
        "pool",
        f"{kind.lower()} pool {size} of {_text(shape)}, stride {stride}",
        dtype,
        [Input(shape)],
        _in_dimensions(f"{kind}Pool", shape)(size, stride, padding).forward,
    )


def global_pool(dtype: str, shape: Shape) -> Layer:
    function = _in_dimensions("AdaptiveAvgPool", shape)(1).forward
    return Layer("pool", f"global average pool of {_text(shape)}", dtype, [Input(shape)], function)


def row_norm(dtype: str, shape: Shape, kind: str, residual: bool = False) -> Layer:
    """A layer, RMS or L2 norm. With a residual, the sum is a result too."""

    def function(part: Any, x: Tensor, *skipped: Tensor) -> tuple[Tensor, ...]:
        x = sum(skipped, x)
        return F.normalize(x, dim=-1) if kind == "L2" else part(x), *[x] * residual

    part = {"layer": nn.LayerNorm, "RMS": nn.RMSNorm, "L2": nn.Identity}[kind]
    return Layer(
        "norm",
        _words(f"{kind} norm of {_text(shape)}", residual and "residual"),
        dtype,
        [Input(shape)] * (1 + residual),
        function,
        lambda: [part(shape[-1], eps=1e-5)],
    )


def image_norm(dtype: str, shape: Shape, kind: str, groups: int = 32, activation: str = "") -> Layer:
    """A group or an instance norm, or a layer norm over the channels."""

    def function(part: nn.Module, x: Tensor) -> Tensor:
        if kind != "channel":
            return ACTIVATIONS[activation](part(x))
        order = (0, *range(2, x.ndim), 1)
        return ACTIVATIONS[activation](part(x.permute(order)).permute(0, x.ndim - 1, *range(1, x.ndim - 1)))

    parts = {
        "group": lambda: [nn.GroupNorm(groups, shape[1])],
        "instance": lambda: [_in_dimensions("InstanceNorm", shape)(shape[1], affine=True)],
        "channel": lambda: [nn.LayerNorm(shape[1])],
    }
    description = _words(f"{kind} norm of {_text(shape)}", kind == "group" and f"{groups} groups", activation)
    return Layer("norm", description, dtype, [Input(shape)], function, parts[kind])


REDUCTIONS: dict[str, Callable[[Tensor, Shape], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "variance": lambda x, axes: x.var(axes, correction=0),
    "L2 length": lambda x, axes: torch.linalg.vector_norm(x, dim=axes),
    "logsumexp": torch.logsumexp,
}


def reduction(dtype: str, shape: Shape, kind: str, axes: Shape) -> Layer:
    description = f"{kind} of {_text(shape)} over {','.join(map(str, axes))}"
    return Layer("reduction", description, dtype, [Input(shape)], lambda x: REDUCTIONS[kind](x, axes))


def along_axis(dtype: str, shape: Shape, kind: str, axis: int) -> Layer:
    family = {"softmax": "softmax", "log_softmax": "softmax", "cumsum": "scan", "argmax": "selection"}[kind]
    description = f"{kind.replace('_', '-')} of {_text(shape)} along {axis}"
    return Layer(family, description, dtype, [Input(shape)], lambda x: getattr(torch, kind)(x, axis))


def top(dtype: str, shape: Shape, count: int) -> Layer:
    return Layer(
        "selection",
        f"top {count} of {_text(shape)}",
        dtype,
        [Input(shape)],
        lambda x: x.topk(count),
        # PyTorch breaks ties in no fixed way.
        comparable=lambda inputs, results: [results[0], inputs[0].gather(-1, results[1])],
    )


MASKS = ("", "causal", "window", "padding", "expanded padding", "additive padding", "boolean", "bias")


def attention(
    dtype: str,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    width: int,
    mask: str = "",
    key_heads: int | None = None,
    tokens_first: bool = False,
) -> Layer:
    """With `tokens_first`, the operands and the result are laid out as projections have them."""
    key_heads, reach = key_heads or heads, max(keys // 8, 16)

    def padding(device: str) -> Tensor:
        return torch.arange(keys, device=device) < torch.randint(
            keys // 2, keys + 1, (batch, 1), device=device
        )

    def causal_and_padding(device: str) -> Tensor:
        return padding(device)[:, None, None].expand(-1, 1, queries, -1).tril(keys - queries)

    def as_mask(q: Tensor, given: Tensor | None = None) -> Tensor | None:
        if mask == "window":
            positions = torch.arange(keys, device=q.device)
            behind = positions[keys - queries :, None] - positions
            return (behind >= 0) & (behind < reach)
        if given is None or "padding" not in mask:
            return given
        given = given[:, None, None]
        if mask == "additive padding":
            return (1 - given.to(q.dtype)) * -10000.0
        return given.expand(batch, 1, queries, keys) if mask == "expanded padding" else given

    def function(q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) if tokens_first else x for x in (q, k, v))
        options = {"is_causal": mask == "causal", "enable_gqa": key_heads != heads}
        result = F.scaled_dot_product_attention(q, k, v, as_mask(q, *given), **options)
        return result.transpose(1, 2).flatten(2) if tokens_first else result

    sizes = [(heads, queries), (key_heads, keys), (key_heads, keys)]
    inputs = [Input((batch, *(each[::-1] if tokens_first else each), width)) for each in sizes]
    if "padding" in mask:
        inputs.append(Input((batch, keys), dtype=torch.bool, values=padding))
    elif mask == "boolean":
        inputs.append(Input((batch, 1, queries, keys), dtype=torch.bool, values=causal_and_padding))
    elif mask == "bias":
        inputs.append(Input((1, heads, queries, keys)))
    share = {"causal": 0.5, "boolean": 0.5, "window": min(reach / keys, 1)}.get(mask, 1)
    return Layer(
        "attention",
        _words(
            f"attention {batch}×{heads}×{queries}×{width}",
            keys != queries and f"{keys} keys",
            key_heads != heads and f"{key_heads} key heads",
            mask and f"{mask} mask",
            tokens_first and "tokens first",
        ),
        dtype,
        inputs,
        function,
        flops=4 * batch * heads * queries * keys * width * share,
    )


def recurrent(
    dtype: str, cell: str, steps: int, batch: int, width: int, layers: int = 1, both_ways: bool = False
) -> Layer:
    def parts() -> list[nn.Module]:
        return [getattr(nn, cell)(width, width, layers, bidirectional=both_ways)]

    ways, gates = 1 + both_ways, {"LSTM": 4, "GRU": 3}[cell]
    summed = (2 + (layers - 1) * (1 + ways)) * width
    return Layer(
        "recurrent",
        _words(
            f"{cell} of {steps}×{batch}×{width}", layers > 1 and f"{layers} layers", both_ways and "both ways"
        ),
        dtype,
        [Input((steps, batch, width))],
        lambda part, x: part(x)[0],
        parts,
        flops=2 * steps * batch * ways * gates * width * summed,
    )


def resize(dtype: str, shape: Shape, mode: str, factor: float) -> Layer:
    size = [max(int(side * factor), 1) for side in shape[2:]]
    return Layer(
        "movement",
        f"{mode} resize of {_text(shape)} to {_text(size)}",
        dtype,
        [Input(shape)],
        lambda x: F.interpolate(x, size, mode=mode),
        largest=math.prod((*shape[:2], *size)),
    )


def pixel_shuffle(dtype: str, shape: Shape, factor: int) -> Layer:
    description = f"pixel shuffle of {_text(shape)} by {factor}"
    return Layer("movement", description, dtype, [Input(shape)], lambda x: F.pixel_shuffle(x, factor))


def pad(dtype: str, shape: Shape, mode: str, width: int) -> Layer:
    description, widths = f"{mode} pad of {_text(shape)} by {width}", [width] * 2 * (len(shape) - 2)
    return Layer("movement", description, dtype, [Input(shape)], lambda x: F.pad(x, widths, mode))


def transpose(dtype: str, shape: Shape, order: Shape) -> Layer:
    return Layer(
        "movement",
        f"transpose of {_text(shape)} to {','.join(map(str, order))}",
        dtype,
        [Input(shape)],
        lambda x: x.permute(order).contiguous(),
    )


def concatenation(dtype: str, shape: Shape, axis: int, lengths: Shape) -> Layer:
    inputs = [Input((*shape[:axis], length, *shape[axis + 1 :])) for length in lengths]
    sizes = [*shape[:axis], f"({'+'.join(map(str, lengths))})", *shape[axis + 1 :]]
    return Layer("movement", f"concatenation {_text(sizes)}", dtype, inputs, lambda *xs: torch.cat(xs, axis))


def _indices(shape: Shape, limit: int) -> Input:
    return Input(shape, dtype=torch.int64, values=lambda device: torch.randint(limit, shape, device=device))


def embedding(dtype: str, rows: int, width: int, count: int) -> Layer:
    return Layer(
        "movement",
        f"embedding of {count} from {rows}×{width}",
        dtype,
        [_indices((count,), rows)],
        lambda part, indices: F.embedding(indices, part.weight),
        lambda: [Weight(rows, width)],
        largest=count * width,
        unread=max(rows - count, 0) * width,
    )


def gather(dtype: str, shape: Shape, axis: int, count: int) -> Layer:
    return Layer(
        "movement",
        f"gather of {count} from {_text(shape)} along {axis}",
        dtype,
        [Input(shape), _indices((count,), shape[axis])],
        lambda x, indices: x.index_select(axis, indices),
        unread=math.prod(shape) // shape[axis] * max(shape[axis] - count, 0),
    )


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


# Each has the shapes of its other inputs, from that of the first, which has four axes.
CHAINS: dict[str, tuple[Callable[..., Tensor], Callable[[Shape], list[Shape]]]] = {
    "add and relu": (lambda x, y: F.relu(x + y), lambda s: [s]),
    "gelu": (F.gelu, lambda s: []),
    "mish": (lambda x: x * torch.tanh(F.softplus(x)), lambda s: []),
    "channel gate": (lambda x, gate: x * gate.sigmoid(), lambda s: [(*s[:2], 1, 1)]),
    "modulation": (lambda x, a, b: F.silu(x * (1 + a) + b), lambda s: [(*s[:2], 1, 1)] * 2),
    "blend": (lambda x, y, z: x * z.sigmoid() + y * (1 - z.sigmoid()), lambda s: [s, (s[0], 1, *s[2:])]),
    "GLU": (lambda x: F.glu(x, 1), lambda s: []),
    "rotary": (_rotary, lambda s: [s[2:]] * 2),
}


def chain(dtype: str, shape: Shape, kind: str) -> Layer:
    function, others = CHAINS[kind]
    inputs = [Input(each) for each in (shape, *others(shape))]
    return Layer("elementwise", f"{kind} of {_text(shape)}", dtype, inputs, function)
