"""PyTorch modules for the suite: architectures that no library here has, and adapters for those that do."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class Positional(nn.Module):
    """A `transformers` network, from its inputs in order to a tuple of its outputs."""

    def __init__(self, network: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.network, self.inputs, self.outputs = network, inputs, outputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.network(**dict(zip(self.inputs, inputs)))
        return tuple(results[output] for output in self.outputs)


class _Adapter(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network


class OneResult(_Adapter):
    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        return (self.network(*inputs),)


class WithoutCache(_Adapter):
    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.network(tokens, attention_mask=mask, use_cache=False).logits


class WithCache(_Adapter):
    """One step of decoding. Each layer's keys and values come in, and go out one token longer."""

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        result = self.network(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class DeformableDetr(_Adapter):
    """TorchScript's exporter makes the reference points f64, at which ONNX Runtime cannot sample."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        points = network.model.encoder.get_reference_points
        network.model.encoder.get_reference_points = lambda *given, **named: points(*given, **named).float()

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        result = self.network(image)
        return result.logits, result.pred_boxes


class WhisperEncoder(nn.Module):
    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.encoder = whisper.model.encoder

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features).last_hidden_state


class WhisperDecoder(nn.Module):
    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, tokens: Tensor, mask: Tensor, audio: Tensor) -> Tensor:
        result = self.decoder(tokens, attention_mask=mask, encoder_hidden_states=audio, use_cache=False)
        return self.head(result.last_hidden_state)


class RecurrentLanguageModel(nn.Module):
    """Two layers of 650 units over WikiText-2's vocabulary."""

    def __init__(self, cell: str, words: int = 33278, width: int = 650) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.recurrence = getattr(nn, cell)(width, width, num_layers=2)
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        paired = len(state) > 1
        hidden, last = self.recurrence(self.embedding(tokens), state if paired else state[0])
        return self.head(hidden), *(last if paired else [last])


class Dlrm(nn.Module):
    """Naumov et al. 2019 with MLPerf's layer widths: bags of embeddings, and their dot products in pairs."""

    def __init__(self, table_rows: Sequence[int], width: int = 128) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in table_rows)
        features = len(table_rows) + 1
        self.pairs = torch.tril_indices(features, features, -1).tolist()
        self.bottom = _perceptron(13, 512, 256, width)
        self.top = _perceptron(width + len(self.pairs[0]), 1024, 1024, 512, 256, 1)[:-1]

    def forward(self, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
        x = self.bottom(dense)
        bags = [table(sparse[:, n]).mean(1) for n, table in enumerate(self.tables)]
        features = torch.stack([x, *bags], 1)
        products = features @ features.transpose(1, 2)
        logits = self.top(torch.cat([x, products[:, self.pairs[0], self.pairs[1]]], 1))
        return logits, logits.sigmoid()


def _perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


def conv_block(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, activation: Any = nn.SiLU
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    """Ronneberger et al. 2015, with padding and batchnorm."""

    def __init__(self, widths: Sequence[int], classes: int = 2) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                conv_block(inputs, outputs, 3, 1, nn.ReLU), conv_block(outputs, outputs, 3, 1, nn.ReLU)
            )

        rising = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(block(*pair) for pair in pairwise([3, *widths]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in rising)
        self.up = nn.ModuleList(block(*pair) for pair in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up):
            x = block(torch.cat([skipped.pop(), enlarge(x)], 1))
        return self.head(x)


class _CrossStage(nn.Module):
    """Half of the channels go through a chain of bottlenecks, and every link is concatenated."""

    def __init__(self, inputs: int, outputs: int, links: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = conv_block(inputs, outputs), conv_block((2 + links) * half, outputs)
        self.chain = nn.ModuleList(
            nn.Sequential(conv_block(half, half, 3), conv_block(half, half, 3)) for _ in range(links)
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = list(self.first(torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]).chunk(2, 1))
        for link in self.chain:
            parts.append(parts[-1] + link(parts[-1]) if self.residual else link(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """The layout of YOLOv8n. It gives each cell's box, by its corners, and a score for each class."""

    BINS = 16
    # Few cells hold an object. Training would put this in the last biases.
    PRIOR = -5.5

    def __init__(self, classes: int) -> None:
        super().__init__()

        def stage(width: int, links: int) -> nn.Module:
            return nn.Sequential(conv_block(width // 2, width, 3, 2), _CrossStage(width, width, links, True))

        def branch(inputs: int, outputs: int) -> nn.Module:
            last = nn.Conv2d(outputs, outputs, 1)
            return nn.Sequential(conv_block(inputs, outputs, 3), conv_block(outputs, outputs, 3), last)

        self.stages = nn.ModuleList(
            [nn.Sequential(conv_block(3, 16, 3, 2), stage(32, 1), stage(64, 2)), stage(128, 2), stage(256, 1)]
        )
        self.before_pools, self.after_pools = conv_block(256, 128), conv_block(512, 256)
        self.top_down = nn.ModuleList([_CrossStage(384, 128), _CrossStage(192, 64)])
        self.shrink = nn.ModuleList([conv_block(64, 64, 3, 2), conv_block(128, 128, 3, 2)])
        self.bottom_up = nn.ModuleList([_CrossStage(192, 128), _CrossStage(384, 256)])
        self.sides = nn.ModuleList(branch(width, 4 * self.BINS) for width in (64, 128, 256))
        self.classes = nn.ModuleList(branch(width, classes) for width in (64, 128, 256))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        levels = self._pyramid(image)
        heads = zip(self.sides, self.classes, levels)
        cells = torch.cat([torch.cat([box(x), kind(x)], 1).flatten(2) for box, kind, x in heads], 2)
        bins, logits = cells[:, : 4 * self.BINS], cells[:, 4 * self.BINS :]
        weights = bins.unflatten(1, (4, self.BINS)).transpose(1, 2).softmax(1)
        expectation = torch.arange(self.BINS, dtype=image.dtype).view(1, -1, 1, 1)
        before, after = nn.functional.conv2d(weights, expectation)[:, 0].chunk(2, 1)
        centres, strides = [], []
        for level, stride in zip(levels, (8, 16, 32)):
            rows, columns = (torch.arange(int(size)) + 0.5 for size in level.shape[2:])
            centres.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1))
            strides.append(torch.full((len(rows) * len(columns),), float(stride)))
        centre = torch.cat(centres, 1)
        boxes = torch.cat([centre - before, centre + after], 1) * torch.cat(strides)
        return boxes, (logits + self.PRIOR).sigmoid()

    def _pyramid(self, x: Tensor) -> list[Tensor]:
        fine, middle, coarse = [x := stage(x) for stage in self.stages]
        pooled = [self.before_pools(coarse)]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.after_pools(torch.cat(pooled, 1))
        middle = self.top_down[0](nn.functional.interpolate(coarse, scale_factor=2), middle)
        fine = self.top_down[1](nn.functional.interpolate(middle, scale_factor=2), fine)
        middle = self.bottom_up[0](self.shrink[0](fine), middle)
        return [fine, middle, self.bottom_up[1](self.shrink[1](middle), coarse)]


class WithSuppression(_Adapter):
    """A detector's tail, whose results have a length that depends on the image."""

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        from torchvision.ops import nms

        boxes, by_class = (result[0].T for result in self.network(image))
        scores, classes = by_class.max(1)
        scores, cells = scores.topk(100)
        likely = scores > 0.25
        scores, cells = scores[likely], cells[likely]
        boxes, classes = boxes[cells], classes[cells]
        # Boxes of different classes are moved apart, so that they do not suppress each other.
        kept = nms(boxes + 2048.0 * classes[:, None], scores, 0.45)
        return boxes[kept], scores[kept], classes[kept]
