"""The experimental operators that left ONNX at opset 10. Old models have them, and ONNX Runtime runs them."""

from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import per_channel
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.activations import ACTIVATIONS
from stridewise.frontends.onnx.operators.scores import Floats
from stridewise.frontends.onnx.operators.views import slice_
from stridewise.frontends.onnx.registry import Ints, Sizes, operator, rounded_once
from stridewise.support import dtypes


def _floats(x: Tensor) -> Tensor:
    """These operators have no schema to check that."""
    require(dtypes.is_float(x.dtype), f"the input must be a float, not {dtypes.NAMES[x.dtype]}")
    return x


@operator("Affine", in_any_opset=True, ranged=True)
@rounded_once
def affine(g: Graph, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return _floats(x) * alpha + beta


@operator("Scale", in_any_opset=True, ranged=True)
@rounded_once
def scaled(g: Graph, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return _floats(x) * scale


@operator("ImageScaler", in_any_opset=True, ranged=True)
@rounded_once
def image_scaler(g: Graph, x: Tensor, *, bias: Floats = (), scale: float = 1.0) -> Tensor:
    y = _floats(x) * scale
    return y + per_channel(g, g.constant(bias, x.dtype), x) if bias else y


@operator("ScaledTanh", in_any_opset=True, ranged=True)
@rounded_once
def scaled_tanh(g: Graph, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return g.tanh(_floats(x) * beta) * alpha


@operator("ParametricSoftplus", in_any_opset=True, ranged=True)
@rounded_once
def parametric_softplus(g: Graph, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ACTIVATIONS["Softplus"](g, _floats(x) * beta) * alpha


@operator("Crop", in_any_opset=True, ranged=True)
def crop(g: Graph, x: Tensor, *, border: Ints, scale: Ints = ()) -> Tensor:
    """`scale` is the result's height and width, which then overrule the right and bottom borders."""
    fits = x.ndim == 4 and len(border) == 4 and len(scale) in (0, 2)
    require(fits, 'it needs an input of rank 4, four numbers in "border", and none or two in "scale"')
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for margin in (*border, height, width, x.shape[2] - top - height, x.shape[3] - left - width):
        assume(g, margin >= 0, f"the region does not lie inside an input of shape {x.shape}")
    return x[..., top : top + height, left : left + width]


@operator("DynamicSlice", gives_views=True, in_any_opset=True, ranged=True)
def dynamic_slice(g: Graph, x: Tensor, starts: Sizes, ends: Sizes, axes: Ints | None = None) -> Tensor:
    return slice_(g, x, starts, ends, axes)
