"""Activation functions."""

from typing import Any, Literal

from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.frontends import compositions
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.registry import Node, operator, rounded_once
from stridewise.support import dtypes

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_FORMULAS: dict[str, Any] = {
    "LeakyRelu": lambda g, x, *, alpha=0.01: g.where(x < 0, x * alpha, x),
    "Elu": lambda g, x, *, alpha=1.0: g.where(x < 0, g.expm1(x) * alpha, x),
    "Selu": lambda g, x, *, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: _FORMULAS["Elu"](g, x, alpha=alpha) * gamma,
    "Celu": lambda g, x, *, alpha=1.0: g.where(x < 0, g.expm1(x / alpha) * alpha, x),
    "HardSigmoid": lambda g, x, *, alpha=0.2, beta=0.5: compositions.clipped(g, x * alpha + beta, 0, 1),
    "HardSwish": lambda g, x: x * _FORMULAS["HardSigmoid"](g, x, alpha=1 / 6),
    "Swish": lambda g, x, *, alpha=1.0: x * g.sigmoid(x if alpha == 1 else x * alpha),
    # log(1 + exp(x)) would overflow.
    "Softplus": lambda g, x: g.maximum(x, 0) + g.log1p(g.exp(-abs(x))),
    "Mish": lambda g, x: x * g.tanh(_FORMULAS["Softplus"](g, x)),
    "Softsign": lambda g, x: x / (abs(x) + 1),
}
ACTIVATIONS = {name: rounded_once(formula) for name, formula in _FORMULAS.items()}
ACTIVATIONS["Relu"] = lambda g, x: g.maximum(x, 0)
for _name, _function in ACTIVATIONS.items():
    operator(_name, ranged=True)(_function)


@operator("PRelu", ranged=True)
def parametric_relu(g: Graph, x: Tensor, slope: Tensor, *, node: Node) -> Tensor:
    if node.opset < 7 and slope.ndim == 1 and x.ndim > 2:
        slope = g.reshape(slope, (-1, *[1] * (x.ndim - 2)))
    return g.where(x < 0, x * g.broadcast(slope, x.shape), x)


@operator("ThresholdedRelu", in_any_opset=True, ranged=True)
def thresholded_relu(g: Graph, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return g.where(widened(x) > alpha, x, 0)


@operator("Gelu", ranged=True)
@rounded_once
def gelu(g: Graph, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return compositions.gelu(g, x, with_tanh=approximate == "tanh")


@operator("Shrink", ranged=True)
@rounded_once
def shrink(g: Graph, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if dtypes.is_float(x.dtype) else g.cast(x, dtypes.F64)
    # Integers stay exact if the bias is one too.
    is_exact = dtypes.is_integer(x.dtype) and bias % 1 == 0 and abs(bias) < 2**63
    value, step = (x, g.cast(g.constant(int(bias)), x.dtype)) if is_exact else (real, bias)
    return g.where(real < -lambd, value + step, g.where(real > lambd, value - step, 0))
