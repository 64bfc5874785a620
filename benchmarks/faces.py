"""PyTorch modules with the layouts of InsightFace's detector and embedder, which photo servers run."""

from collections.abc import Sequence

import torch
from networks import conv_block
from torch import Tensor, nn


def _rectified(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return conv_block(inputs, outputs, 3, stride, nn.ReLU)


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _detector_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    branch = nn.Sequential(
        _rectified(inputs, outputs, stride), conv_block(outputs, outputs, 3, 1, nn.Identity)
    )
    shortcut = nn.Sequential()
    if stride > 1:
        shortcut.append(nn.AvgPool2d(stride, stride, ceil_mode=True, count_include_pad=False))
        shortcut.append(conv_block(inputs, outputs, 1, 1, nn.Identity))
    return nn.Sequential(_Residual(branch, shortcut), nn.ReLU())


class _Head(nn.Module):
    """For each of a cell's two anchors: a score, the distances to a box's sides, and five landmarks."""

    ANCHORS, FIGURES = 2, (1, 4, 10)

    def __init__(self, inputs: int, width: int = 80) -> None:
        super().__init__()
        self.tower = nn.Sequential(*(_rectified(each, width) for each in (inputs, width, width)))
        self.ends = nn.ModuleList(nn.Conv2d(width, self.ANCHORS * n, 3, padding=1) for n in self.FIGURES)
        self.scale = nn.Parameter(torch.tensor(0.9))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.tower(x)
        scores, sides, landmarks = (end(x) for end in self.ends)
        maps = zip((scores, sides * self.scale, landmarks), self.FIGURES)
        scores, sides, landmarks = (each.permute(2, 3, 0, 1).reshape(-1, n) for each, n in maps)
        return scores.sigmoid(), sides, landmarks


class Scrfd(nn.Module):
    """Guo et al. 2021. `stages` has each one's width and blocks. It gives every level's scores first."""

    def __init__(self, stages: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        width = inputs = stages[0][0]
        half = width // 2
        stem = _rectified(3, half, 2), _rectified(half, half), _rectified(half, width), nn.MaxPool2d(2)
        self.stem, self.stages = nn.Sequential(*stem), nn.ModuleList()
        for outputs, blocks in stages:
            first = _detector_block(inputs, outputs, 2 if self.stages else 1)
            rest = (_detector_block(outputs, outputs, 1) for _ in range(blocks - 1))
            self.stages.append(nn.Sequential(first, *rest))
            inputs = outputs

        def convs(count: int, stride: int = 1) -> nn.ModuleList:
            return nn.ModuleList(nn.Conv2d(width, width, 3, stride, 1) for _ in range(count))

        self.lateral = nn.ModuleList(nn.Conv2d(each, width, 1) for each, _ in stages[1:])
        self.top_down, self.shrink, self.bottom_up = convs(3), convs(2, 2), convs(2)
        self.heads = nn.ModuleList(_Head(width) for _ in range(3))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        x = self.stem(image)
        features = [x := stage(x) for stage in self.stages]
        levels = [conv(each) for conv, each in zip(self.lateral, features[1:])]
        for n in (1, 0):
            levels[n] = levels[n] + nn.functional.interpolate(levels[n + 1], levels[n].shape[2:])
        levels = [conv(each) for conv, each in zip(self.top_down, levels)]
        for n, shrink in enumerate(self.shrink):
            levels[n + 1] = levels[n + 1] + shrink(levels[n])
        levels[1:] = (conv(each) for conv, each in zip(self.bottom_up, levels[1:]))
        by_level = (head(each) for head, each in zip(self.heads, levels))
        return tuple(result for kind in zip(*by_level) for result in kind)


def _embedder_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    """Its first norm precedes a padded convolution, so no exporter can fold it."""
    branch = nn.Sequential(
        nn.BatchNorm2d(inputs),
        conv_block(inputs, outputs, 3, 1, lambda: _sloped(outputs)),
        conv_block(outputs, outputs, 3, stride, nn.Identity),
    )
    shortcut = conv_block(inputs, outputs, 1, stride, nn.Identity) if stride > 1 else nn.Identity()
    return _Residual(branch, shortcut)


def _sloped(channels: int) -> nn.Module:
    activation = nn.PReLU(channels)
    nn.init.uniform_(activation.weight, 0, 0.5)
    return activation


def arcface(stages: Sequence[tuple[int, int]]) -> nn.Module:
    """Deng et al. 2019: from a face of 112×112 to 512 features. `stages` has each one's width and blocks."""
    inputs = stages[0][0]
    layers = [conv_block(3, inputs, 3, 1, lambda: _sloped(inputs))]
    for outputs, blocks in stages:
        layers.append(_embedder_block(inputs, outputs, 2))
        layers += (_embedder_block(outputs, outputs, 1) for _ in range(blocks - 1))
        inputs = outputs
    features = inputs * (112 >> len(stages)) ** 2
    end = nn.BatchNorm2d(inputs), nn.Flatten(), nn.Linear(features, 512), nn.BatchNorm1d(512)
    return nn.Sequential(*layers, *end)
