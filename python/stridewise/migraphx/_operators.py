"""MIGraphX's operators as calls of `Graph` methods.

Each function takes the graph and the inputs. Its keywords are the operator's attributes, with their defaults.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise.errors import Error
from stridewise.migraphx._refusals import unsupported
from stridewise.migraphx._shapes import Enumeration, dtype_for, ordered_strides, type_t
from stridewise.support import dtypes

if TYPE_CHECKING:
    from stridewise import Graph, Tensor
else:
    Graph = Tensor = Any

Ints = Sequence[int]
Operator = Callable[..., Any]

OPERATORS: dict[str, Operator] = {}
# These take a scalar as a tensor of rank 0. For the others it has one axis.
TAKE_SCALARS = {"identity", "convert", "gather", "unsqueeze"}


class pooling_mode(Enumeration):
    average, max, lpnorm = 0, 1, 2


class rnn_direction(Enumeration):
    forward, reverse, bidirectional = 0, 1, 2


class pad_mode(Enumeration):
    constant_pad, reflect_pad, edge_pad = 0, 1, 2


def _operator(function: Operator) -> Operator:
    OPERATORS[function.__name__.lstrip("_")] = function
    return function


def _unary(kind: str) -> Operator:
    return lambda g, x: g.cast(getattr(g, kind)(x), x.dtype)


def _real(function: str | Operator) -> Operator:
    """As in C++, an integer is taken as an f64, and the result is truncated."""

    def apply(g: Graph, x: Tensor) -> Tensor:
        real = g.cast(x, dtypes.F64) if dtypes.is_integer(x.dtype) else x
        return g.cast(
            g.elementwise(function, real) if isinstance(function, str) else function(g, real), x.dtype
        )

    return apply


def _binary(kind: str) -> Operator:
    """Even a comparison keeps its operands' type."""
    return lambda g, x, y: g.cast(getattr(g, kind)(x, y), x.dtype)


def _divide(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    return g.truncate_divide(x, y) if dtypes.is_integer(x.dtype) else x / y


_SAME_NAMES = ("ceil", "floor", "erf", "exp", "log", "log2", "sqrt", "sigmoid")
_TRIGONOMETRY = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_POINTWISE: dict[str, Operator] = {
    **{name: _real(name) for name in (*_SAME_NAMES, *_TRIGONOMETRY)},
    **{f"a{name}": _real(f"arc{name}") for name in _TRIGONOMETRY},
    **{name: _binary(name) for name in ("add", "pow", "mod", "fmod", "equal", "less", "greater")},
    **{name: _binary(name) for name in ("logical_and", "logical_or", "logical_xor", "bitwise_and")},
    "abs": _unary("abs"),
    "sign": _unary("sign"),
    "neg": _unary("negative"),
    "not": _unary("logical_not"),
    "nearbyint": _real("rint"),
    "sub": _binary("subtract"),
    "mul": _binary("multiply"),
    "max": _binary("maximum"),
    "min": _binary("minimum"),
    "div": _divide,
    "isnan": lambda g, x: g.isnan(x),
    "isinf": lambda g, x: g.isinf(x),
    "recip": lambda g, x: _divide(g, g.constant(1, x.dtype), x),
    "rsqrt": _real(lambda g, x: 1 / g.sqrt(x)),
    "sqdiff": lambda g, x, y: (x - y) * (x - y),
    "relu": lambda g, x: g.maximum(x, 0),
    "prelu": lambda g, x, slope: g.where(x < 0, x * slope, x),
    "leaky_relu": lambda g, x, *, alpha=0.01: g.where(x > 0, x, x * alpha),
    "elu": lambda g, x, *, alpha=1.0: g.where(x > 0, x, g.expm1(x) * alpha),
    "clip": lambda g, x, low, high: g.minimum(g.maximum(x, low), high),
    "where": lambda g, condition, x, y: g.where(condition, x, y),
}
TAKE_SCALARS |= _POINTWISE.keys()


def _reduction(kind: str, *, logical: bool = False) -> Operator:
    def reduce(g: Graph, x: Tensor, *, axes: Ints = ()) -> Tensor:
        if not axes:
            raise Error("give the axes to reduce")
        return g.cast(getattr(g, kind)(g.cast(x, "bool") if logical else x, tuple(axes), True), x.dtype)

    return reduce


@_operator
def _reduce_mean(g: Graph, x: Tensor, *, axes: Ints = ()) -> Tensor:
    if not dtypes.is_integer(x.dtype):
        return _reduction("mean")(g, x, axes=axes)
    total = _reduction("sum")(g, x if x.dtype.itemsize == 8 else g.cast(x, dtypes.I64), axes=axes)
    return g.cast(g.truncate_divide(total, math.prod(x.shape[axis] for axis in axes)), x.dtype)


def _position_of(kind: str) -> Operator:
    def find(g: Graph, x: Tensor, *, axis: int = 0, select_last_index: bool = False) -> Tensor:
        found = g.logical_or(g.equal(x, g.reduce(kind, x, axis, True)), g.not_equal(x, x))
        pick, nowhere = ("max", 0) if select_last_index else ("min", x.shape[axis])
        return g.reduce(pick, g.where(found, g.iota(x.shape, axis), nowhere), axis, True)

    return find


OPERATORS |= {
    **_POINTWISE,
    **{f"reduce_{kind}": _reduction(kind) for kind in ("sum", "prod", "max", "min")},
    "reduce_all": _reduction("min", logical=True),
    "reduce_any": _reduction("max", logical=True),
    "argmax": _position_of("max"),
    "argmin": _position_of("min"),
    "identity": lambda g, x, *others: x,
    "contiguous": lambda g, x: g.contiguous(x),
    "layout": lambda g, x, *, permutation=(): g.contiguous(x, ordered_strides(x.shape, permutation)),
    "transpose": lambda g, x, *, permutation=(): g.transpose(x, permutation),
    "scalar": lambda g, x, *, scalar_bcst_dims=(): g.broadcast(g.reshape(x, ()), scalar_bcst_dims),
    "flatten": lambda g, x, *, axis=1: g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "reshape": lambda g, x, *, dims=(): g.reshape(x, [n or x.shape[axis] for axis, n in enumerate(dims)]),
    "step": lambda g, x, *, axes=(), steps=(): _sliced(x, axes, [slice(None, None, step) for step in steps]),
    "reverse": lambda g, x, *, axes=(): g.contiguous(_sliced(x, axes, [slice(None, None, -1)] * len(axes))),
    "concat": lambda g, *parts, axis=0: g.concat(parts, axis),
    "gather": lambda g, x, indices, *, axis=0: g.gather(x if x.ndim else x[None], indices, axis),
    "softmax": lambda g, x, *, axis=1: g.softmax(x, axis),
    "dot": lambda g, a, b: g.matmul(a, b),
    "quant_dot": lambda g, a, b: g.matmul(_summable(g, a), _summable(g, b)),
    "get_tuple_elem": lambda g, values, *, index=0: values[index],
}
OPERATORS["reshape_lazy"] = OPERATORS["reshape"]


@_operator
def _multibroadcast(
    g: Graph, x: Tensor, *like: Tensor, out_lens: Ints = (), out_dyn_dims: Any = ()
) -> Tensor:
    """`out_dyn_dims` only describes what the other inputs decide."""
    from stridewise.frontends.compositions import expanded

    if out_dyn_dims and not like:
        raise Error("out_dyn_dims does not say which size a run has; give an input to broadcast against")
    return expanded(g, x, [each.shape for each in like]) if like else g.broadcast(x, out_lens)


@_operator
def _broadcast(
    g: Graph, x: Tensor, *like: Tensor, axis: int = 0, out_lens: Ints = (), out_dyn_dims: Any = ()
) -> Tensor:
    from stridewise.dialects.building.assumptions import assume_equal

    lens = like[0].shape if like else tuple(out_lens)
    misfit = f"lens {list(x.shape)} are not those of {list(lens)} from axis {axis}"
    assume_equal(g, lens[axis : axis + x.ndim], x.shape, misfit)
    return g.broadcast(g.reshape(x, x.shape + (1,) * (len(lens) - axis - x.ndim)), lens)


@_operator
def _squeeze(g: Graph, x: Tensor, *, axes: Ints = ()) -> Tensor:
    """Without `axes`, a dynamic axis stays."""
    dropped = {range(x.ndim)[axis] for axis in axes} or {a for a, size in enumerate(x.shape) if size == 1}
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@_operator
def _unsqueeze(g: Graph, x: Tensor, *, axes: Ints = (), steps: Ints = ()) -> Tensor:
    if any(step != 1 for step in steps):
        raise unsupported("steps", "use reshape")
    # NumPy says where the new axes go, and the old ones are marked by their length of 0.
    marks, old = np.expand_dims(np.empty([0] * x.ndim), tuple(axes)).shape if x.ndim else (1,), iter(x.shape)
    return g.reshape(x, [mark or next(old) for mark in marks])


@_operator
def _slice(g: Graph, x: Tensor, *, axes: Ints = (), starts: Ints = (), ends: Ints = ()) -> Tensor:
    return _sliced(x, axes, [slice(*bounds) for bounds in zip(starts, ends, strict=True)])


@_operator
def _convert(g: Graph, x: Tensor, *, target_type: int | str = type_t.half_type) -> Tensor:
    """It saturates, though an infinity stays one where the type has it."""
    dtype = dtype_for(target_type)
    if dtypes.BOOL in (x.dtype, dtype):
        return g.cast(x, dtype)
    (low, high), (lowest, highest) = _limits(dtype), _limits(x.dtype)
    x, result = g.cast(x, dtypes.wider(x.dtype)), g.cast(x, dtype)
    keeps_infinity = dtypes.is_float(x.dtype) and dtypes.is_float(dtype)
    wide = g.cast(x, dtypes.F32) if dtypes.is_float(x.dtype) and x.dtype.itemsize < 4 else x
    for beyond, limit, reachable in (
        (g.less_equal, low, lowest < low),
        (g.greater_equal, high, highest > high),
    ):
        if reachable:
            outside = beyond(wide, limit)
            outside = g.logical_and(outside, g.logical_not(g.isinf(x))) if keeps_infinity else outside
            result = g.where(outside, g.constant(limit, dtype), result)
    return result


@_operator
def _pad(g: Graph, x: Tensor, *, mode: int | str = 0, pads: Ints = (), value: float = 0.0) -> Tensor:
    widths = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    kind: Any = _member(pad_mode, mode).name.removesuffix("_pad")
    if kind == "constant":
        return g.pad(x, widths, value)
    from stridewise.frontends.onnx.operators.movement import pad

    return pad(g, x, tuple(pads), mode=kind)


@_operator
def _logsoftmax(g: Graph, x: Tensor, *, axis: int = 1) -> Tensor:
    shifted = _summable(g, x) - g.max(x, axis, True)
    return g.cast(shifted - g.log(g.sum(g.exp(shifted), axis, True)), x.dtype)


@_operator
def _prefix_scan_sum(
    g: Graph, x: Tensor, *, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    order = [slice(None, None, -1 if reverse else 1)]
    terms = _sliced(x, [axis], order)
    if exclusive:
        widths = [(int(other == axis % x.ndim), 0) for other in range(x.ndim)]
        terms = _sliced(g.pad(terms, widths), [axis], [slice(-1)])
    return g.contiguous(_sliced(g.cumsum(terms, axis), [axis], order))


@_operator
def _topk(g: Graph, x: Tensor, *, k: int = 1, axis: int = 0, largest: bool = True) -> tuple[Tensor, Tensor]:
    axis = range(x.ndim)[axis]
    indices = g.contiguous(_sliced(g.argsort(x, axis, descending=largest), [axis], [slice(k)]))
    places = [indices if other == axis else g.iota(indices.shape, other) for other in range(x.ndim)]
    return g.gather(x, sum(place * math.prod(x.shape[n + 1 :]) for n, place in enumerate(places))), indices


@_operator
def _dequantizelinear(g: Graph, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    steps = _summable(g, x) if zero_point is None else _summable(g, x) - _summable(g, zero_point)
    return g.cast(steps * _summable(g, scale), scale.dtype)


@_operator
def _convolution(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    *,
    padding: Ints = (0, 0),
    stride: Ints = (1, 1),
    dilation: Ints = (1, 1),
    group: int = 1,
    padding_mode: int | str = 0,
) -> Tensor:
    return g.conv(x, weight, stride, _window_padding(x, padding, padding_mode), dilation, group)


@_operator
def _pooling(
    g: Graph,
    x: Tensor,
    *,
    mode: int | str = pooling_mode.average,
    padding: Ints = (0, 0),
    padding_mode: int | str = 0,
    stride: Ints = (1, 1),
    lengths: Ints = (1, 1),
    dilations: Ints = (1, 1),
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    lp_order: int = 2,
    dyn_global: bool = False,
) -> Tensor:
    from stridewise.dialects.building.assumptions import assume
    from stridewise.frontends.pooling import PoolAxis, pool, taps_counted

    kind, wide = _member(pooling_mode, mode), _summable(g, x)
    if dyn_global:
        space = range(2, x.ndim)
        if kind is pooling_mode.lpnorm:
            return g.cast(g.sum(abs(wide) ** lp_order, space, True) ** (1 / lp_order), x.dtype)
        return (
            g.max(x, space, True) if kind is pooling_mode.max else g.cast(g.mean(wide, space, True), x.dtype)
        )
    widths = _window_padding(x, padding, padding_mode)
    axes = []
    for size, taps, step, gap, (low, high) in zip(
        x.shape[2:], lengths, stride, dilations, widths, strict=True
    ):
        slack = low + size + high - (taps - 1) * gap - 1
        steps = -(-slack // step) if ceil_mode else slack // step
        assume(
            g,
            steps >= 0,
            f"a window of {list(lengths)} does not fit an input of shape {x.shape}; pad it more",
        )
        axes.append(PoolAxis(size, taps, step, gap, low, high, steps + 1))
    if kind is pooling_mode.max:
        return pool(g, "max", x, axes)
    if kind is pooling_mode.lpnorm:
        return g.cast(pool(g, "sum", abs(wide) ** lp_order, axes) ** (1 / lp_order), x.dtype)
    return g.cast(pool(g, "sum", wide, axes) / taps_counted(g, axes, count_include_pad, wide.dtype), x.dtype)


@_operator
def _nonzero(g: Graph, x: Tensor) -> Tensor:
    from stridewise.migraphx._selection import nonzero

    return nonzero(g, x)


@_operator
def _nonmaxsuppression(
    g: Graph,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: bool = False,
    use_dyn_output: bool = False,
) -> Tensor:
    """Unlike in ONNX, a score may equal the threshold, and a threshold that is not positive is none."""
    from stridewise.migraphx._selection import suppressed

    least = None if score_threshold is None else g.reshape(score_threshold, ())
    passes = None if least is None else (scores >= least) | (least <= 0)
    return suppressed(
        g, boxes, scores, most, iou_threshold, passes, centered=center_point_box, trims=use_dyn_output
    )


def _window_padding(x: Tensor, padding: Ints, mode: int | str) -> list[tuple[int, int]]:
    rank = x.ndim - 2
    if mode not in (0, "default_"):
        raise unsupported("padding_mode", "give the padding itself")
    if len(padding) not in (rank, 2 * rank):
        raise Error(f"padding {list(padding)} must have one or two entries for each of {rank} axes")
    return list(zip(padding[:rank], padding[-rank:]))


def _sliced(x: Tensor, axes: Ints, slices: Sequence[slice]) -> Tensor:
    key = [slice(None)] * x.ndim
    for axis, taken in zip(axes, slices, strict=True):
        key[axis] = taken
    return x[tuple(key)]


def _summable(g: Graph, x: Tensor) -> Tensor:
    if x.dtype.itemsize >= 4:
        return x
    return g.cast(x, dtypes.I32 if dtypes.is_integer(x.dtype) else dtypes.F32)


def _limits(dtype: np.dtype) -> tuple[float, float]:
    if dtypes.is_integer(dtype):
        return dtypes.integer_range(dtype)
    return -dtypes.largest_finite(dtype), dtypes.largest_finite(dtype)


def _member(enumeration: type[Enumeration], value: int | str) -> Enumeration:
    for member in enumeration:
        if value in (member, member.name):
            return member
    raise Error(f"mode {value!r} is not one of {', '.join(enumeration.__members__)}")
