"""PyTorch modules that make pictures, for latency.py. Their libraries are not among our dependencies."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_GROUPS, _LATENT_CHANNELS = 32, 4


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


def _normed_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(_GROUPS, inputs), nn.SiLU(), _conv(inputs, outputs))


def _enlarge(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), _conv(width, width))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int = 0) -> None:
        super().__init__()
        self.first, self.second = _normed_conv(inputs, outputs), _normed_conv(outputs, outputs)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs)) if time_width else None
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        hidden = self.first(x)
        if self.time:
            hidden = hidden + self.time(time)[:, :, None, None]
        return self.shortcut(x) + self.second(hidden)


class _Attention(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.query, self.out = heads, nn.Linear(width, width, False), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(context_width, width, False) for _ in range(2))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        operands = self.query(x), self.key(context), self.value(context)
        by_head = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in operands)
        return self.out(F.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2))


def _as_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2)


def _as_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


class _Block(nn.Module):
    """A residual block, and then a transformer over the pixels that also attends to the prompt."""

    def __init__(self, inputs: int, width: int, time_width: int, prompt_width: int, heads: int = 8) -> None:
        super().__init__()
        self.residual = _Residual(inputs, width, time_width)
        self.enter = nn.Sequential(nn.GroupNorm(_GROUPS, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.to_pixels, self.to_prompt = (_Attention(width, each, heads) for each in (width, prompt_width))
        self.expand, self.contract = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        image = self.residual(image, time)
        x = _as_tokens(self.enter(image))
        normed = self.norms[0](x)
        x = x + self.to_pixels(normed, normed)
        x = x + self.to_prompt(self.norms[1](x), prompt)
        value, gate = self.expand(self.norms[2](x)).chunk(2, -1)
        x = x + self.contract(value * F.gelu(gate))
        return image + self.leave(_as_image(x, image))


class DiffusionUNet(nn.Module):
    """Stable Diffusion 1's widths and blocks, with one block to a level going down and two going up.

    It takes the time step already spelt out in sines and cosines.
    """

    def __init__(self, widths: Sequence[int], prompt_width: int = 768) -> None:
        super().__init__()
        first, time_width = widths[0], 4 * widths[0]
        self.time = nn.Sequential(nn.Linear(first, time_width), nn.SiLU(), nn.Linear(time_width, time_width))
        self.enter, self.leave = _conv(_LATENT_CHANNELS, first), _normed_conv(first, _LATENT_CHANNELS)
        self.shrink = nn.ModuleList(_conv(width, width, 2) for width in widths[:-1])
        self.enlarge = nn.ModuleList(_enlarge(width) for width in widths[:0:-1])
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        skipped, inputs = [], first
        for width in widths:
            self.down.append(_Block(inputs, width, time_width, prompt_width))
            skipped += [inputs, inputs := width]
        for width in (width for width in reversed(widths) for _ in range(2)):
            self.up.append(_Block(inputs + skipped.pop(), width, time_width, prompt_width))
            inputs = width

    def forward(self, latent: Tensor, step: Tensor, prompt: Tensor) -> tuple[Tensor]:
        x, time, skipped = latent, self.time(step), []
        for arrive, block in zip([self.enter, *self.shrink], self.down):
            skipped.append(arrive(x))
            skipped.append(x := block(skipped[-1], time, prompt))
        for level, depart in enumerate([*self.enlarge, self.leave]):
            for block in self.up[2 * level : 2 * level + 2]:
                x = block(torch.cat([x, skipped.pop()], 1), time, prompt)
            x = depart(x)
        return (x,)


class VaeDecoder(nn.Module):
    """Stable Diffusion's, from a latent to a picture whose sides are eight times as long."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        inputs = widths[0]
        self.enter = nn.Sequential(_conv(_LATENT_CHANNELS, inputs), _Residual(inputs, inputs))
        self.norm, self.attention = nn.GroupNorm(_GROUPS, inputs), _Attention(inputs, inputs, 1)
        self.rest = nn.Sequential(_Residual(inputs, inputs))
        for level, width in enumerate(widths):
            if level:
                self.rest.append(_enlarge(inputs))
            self.rest.extend(_Residual(each, width) for each in (inputs, width, width))
            inputs = width
        self.rest.append(_normed_conv(inputs, 3))

    def forward(self, latent: Tensor) -> tuple[Tensor]:
        x = self.enter(latent)
        tokens = _as_tokens(self.norm(x))
        return (self.rest(x + _as_image(self.attention(tokens, tokens), x)),)


class _Dense(nn.Module):
    """Each convolution reads the results of all those before it."""

    def __init__(self, width: int, growth: int = 32) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_conv(width + n * growth, growth) for n in range(4))
        self.last = _conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.convs:
            parts.append(F.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(parts, 1))


class Upscaler(nn.Module):
    """ESRGAN's generator, which makes each side four times as long."""

    def __init__(self, blocks: int, width: int = 64) -> None:
        super().__init__()
        self.enter, self.after_blocks = _conv(3, width), _conv(width, width)
        self.blocks = nn.ModuleList(nn.Sequential(*(_Dense(width) for _ in range(3))) for _ in range(blocks))
        tail = _enlarge(width), _enlarge(width), _conv(width, width)
        self.leave = nn.Sequential(*(x for each in tail for x in (each, nn.LeakyReLU(0.2))), _conv(width, 3))

    def forward(self, image: Tensor) -> tuple[Tensor]:
        x = entered = self.enter(image)
        for block in self.blocks:
            x = x + 0.2 * block(x)
        return (self.leave(entered + self.after_blocks(x)),)
