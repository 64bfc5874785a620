"""One layer of layers.py: a PyTorch module, what it takes, and the work that it must do."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "i8": torch.int8}
# A prime, so that no two rows of a weight are the same.
_DISTINCT_WEIGHTS = 1_000_003


@dataclass(frozen=True)
class Input:
    shape: Shape
    # Its axes in memory, outermost first. They are in order by default.
    order: Shape = ()
    # With these, it is not normal noise of the layer's type. `values` takes the device.
    dtype: torch.dtype | None = None
    values: Callable[[str], Tensor] | None = None

    def empty(self, dtype: torch.dtype, device: str) -> Tensor:
        order = self.order or range(len(self.shape))
        return torch.empty_permuted(self.shape, tuple(order), dtype=self.dtype or dtype, device=device)


@dataclass(frozen=True)
class Layer:
    family: str
    # All that sets it apart from other layers, but for its type.
    description: str
    dtype: str
    inputs: Sequence[Input]
    # Takes the modules that `parts` makes, and then the inputs.
    function: Callable[..., Any]
    parts: Callable[[], Sequence[nn.Module]] = tuple
    # Of its products, without those that a mask makes needless.
    flops: float = 0
    # The elements of its largest result or intermediate, where that may be larger than its inputs.
    largest: int = 0
    # Of a table of weights, the elements that a run does not read.
    unread: int = 0
    # The ONNX opset, if not the exporter's default.
    opset: int | None = None
    # From the inputs and the results, what to compare with the reference, where results may rightly differ.
    comparable: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]] = lambda _, results: results

    @property
    def title(self) -> str:
        return f"{self.dtype} {self.description}" + (f", opset {self.opset}" if self.opset else "")

    def result_strides(self) -> Shape | None:
        """An image leaves in the layout in which it came. Other results are in row-major order."""
        if not (order := self.inputs[0].order):
            return None
        (result,) = self._weightless()(*(each.empty(torch.float32, "meta") for each in self.inputs))
        return (
            Input(result.shape, order).empty(result.dtype, "meta").stride()
            if result.ndim == len(order)
            else None
        )

    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self._weightless().parameters())

    def module(self, device: str) -> nn.Module:
        """Its weights are the same on any device."""
        dtype = DTYPES[self.dtype]
        module = self._weightless().to(dtype if dtype.is_floating_point else None).to_empty(device=device)
        noise = _noise(device)
        for n, (name, weight) in enumerate([*module.named_parameters(), *module.named_buffers()]):
            count, start = weight.numel(), 7919 * n
            values = noise.repeat(-(-(start + count) // len(noise)))[start : start + count].view(weight.shape)
            if not weight.is_floating_point():
                values = _as_bytes(values)
            elif weight.ndim > 1:
                values *= weight[0].numel() ** -0.5
            else:
                values = 0.1 * values + ("bias" not in name)
            weight.copy_(values)
        return module

    def arguments(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)

        def filled(each: Input) -> Tensor:
            x = each.empty(DTYPES[self.dtype], device)
            if each.values:
                return x.copy_(each.values(device))
            return x.normal_() if x.is_floating_point() else x.copy_(_as_bytes(torch.randn_like(x.half())))

        return list(map(filled, self.inputs))

    def elements(self) -> int:
        return max(sum(math.prod(each.shape) for each in self.inputs), self.largest)

    def _weightless(self) -> nn.Module:
        with torch.device("meta"):
            return _Module(self.function, self.parts()).eval().requires_grad_(False)


class Weight(nn.Module):
    """A part that is only a constant."""

    def __init__(self, *shape: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class _Module(nn.Module):
    def __init__(self, function: Callable[..., Any], parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.function(*self.parts, *inputs)
        return (results,) if isinstance(results, Tensor) else tuple(results)


@functools.cache
def _noise(device: str) -> Tensor:
    return torch.randn(_DISTINCT_WEIGHTS, generator=torch.Generator().manual_seed(0)).to(device)


def _as_bytes(noise: Tensor) -> Tensor:
    return (noise * 40).clamp(-127, 127)
