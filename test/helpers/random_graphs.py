"""Random graphs with awkward sizes, shared values and strided inputs.

Each tensor has a NumPy twin that goes through the same views, and so has the strides that must be preserved.
Values stay bounded and well conditioned, so that any large difference is a fault.
"""

import math
from typing import NamedTuple

import numpy as np

import stridewise as sw
from helpers.checks import element_strides, normal

SIZES = [1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 33, 70]
LARGEST = 20_000


class Pair(NamedTuple):
    tensor: sw.Tensor
    twin: np.ndarray


class RandomGraph:
    def __init__(self, random, steps=None):
        self.random, self.g, self.feeds = random, sw.Graph(), {}
        self.values = [self.new_input(self.shape())]
        choices = [getattr(self, name) for name in (*VIEWS, *COMPUTED)]
        for _ in range(random.randint(1, 12) if steps is None else steps):
            x = self.pick()
            result = random.choice(choices)(x if random.random() < 0.95 else self.new_input(self.shape()))
            if isinstance(result, sw.Tensor):
                result = Pair(result, np.empty(result.shape, np.float32))
            if result is not None and result.twin.size <= LARGEST:
                self.values.append(result)
        others = [random.choice(self.values) for _ in range(random.randint(0, 2))]
        self.outputs = [self.values[-1], *others] if steps != 0 else []
        for n, output in enumerate(self.outputs):
            self.g.output(f"y{n}", output.tensor)

    def pick(self):
        return self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)

    def shape(self):
        sizes = []
        for _ in range(self.random.choice([0, 1, 2, 2, 3, 3, 3, 4, 4])):
            size = 0 if self.random.random() > 0.99 else self.random.choice(SIZES)
            sizes.append(size if math.prod(sizes) * size <= LARGEST // 4 else 1)
        return tuple(sizes)

    def new_input(self, shape):
        random, rank = self.random, len(shape)
        array = normal(shape, seed=len(self.feeds))
        if rank and random.random() < 0.5:
            order, steps = (
                random.sample(range(rank), rank),
                [random.choice([1, 1, 1, 2, -1, 0]) for _ in shape],
            )
            stored = normal([shape[a] * abs(steps[a]) or 1 for a in order], seed=len(self.feeds))
            gapped = stored.transpose(np.argsort(order))[tuple(slice(None, None, s or 1) for s in steps)]
            array = np.broadcast_to(gapped, shape)
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        return Pair(self.g.input(name, shape, "f32", element_strides(array)), array)

    def operand(self, shape, *, broadcast=False):
        """An earlier value of this shape, a constant or a new input."""
        random = self.random
        fitting = [value for value in self.values if _broadcasts(value.twin.shape, shape, broadcast)]
        if fitting and random.random() < 0.6:
            return random.choice(fitting).tensor
        if broadcast and random.random() < 0.5:
            shape = tuple(size if random.random() < 0.5 else 1 for size in shape)[
                random.randint(0, len(shape)) :
            ]
        if random.random() < 0.4:
            return self.g.constant(normal(shape, seed=random.randint(100, 200)))
        return self.new_input(shape).tensor

    def axes(self, x):
        rank = x.twin.ndim
        if self.random.random() < 0.5:
            return tuple(range(rank))[-1:]
        return tuple(self.random.sample(range(rank), self.random.randint(min(rank, 1), rank)))

    def transpose(self, x):
        order = self.random.sample(range(x.twin.ndim), x.twin.ndim)
        return Pair(self.g.transpose(x.tensor, order), x.twin.transpose(order))

    def slice(self, x):
        def some(size):
            start = self.random.randint(0, size // 2)
            bounds = [(None, None, None), (start, None, 1), (None, size - start, 2), (None, None, -1)]
            return slice(*self.random.choice(bounds))

        key = (*map(some, x.twin.shape), ...)
        return Pair(x.tensor[key], x.twin[key])

    def broadcast(self, x):
        grown = [self.random.choice([1, 2, 4]) if size == 1 else size for size in x.twin.shape]
        shape = [self.random.choice([1, 2, 3])] * (len(grown) < 4 and self.random.randint(0, 1)) + grown
        return Pair(self.g.broadcast(x.tensor, shape), np.broadcast_to(x.twin, shape))

    def reshape(self, x):
        rest, shape = x.twin.size, []
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in range(1, 40) if rest % n == 0]))
            rest //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), rest)
        return Pair(self.g.reshape(x.tensor, shape), x.twin.reshape(shape))

    def unary(self, x):
        g = self.g
        functions = [g.tanh, g.negative, g.abs, g.sigmoid, g.erf, g.contiguous, lambda t: g.maximum(t, 0)]
        return self.random.choice(functions)(x.tensor)

    def binary(self, x):
        g, operands = self.g, [x.tensor, self.operand(x.twin.shape, broadcast=True)]
        self.random.shuffle(operands)
        functions = [g.add, g.subtract, g.maximum, lambda a, b: a * g.tanh(b), lambda a, b: a / (abs(b) + 1)]
        return self.random.choice(functions)(*operands)

    def where(self, x):
        condition = self.new_input(x.twin.shape[self.random.randint(0, x.twin.ndim) :]).tensor > 0
        return self.g.where(condition, x.tensor, self.operand(x.twin.shape, broadcast=True))

    def reduce(self, x):
        function = self.random.choice([self.g.mean, self.g.max, self.g.min])
        return function(x.tensor, self.axes(x), self.random.random() < 0.7) if x.twin.size else None

    def norm(self, x):
        return self.g.layernorm(x.tensor, axis=self.axes(x), epsilon=0.5, centered=self.random.random() < 0.7)

    def norm_in_pieces(self, x):
        """With `keepdims` off it only resembles a norm, where it broadcasts at all."""
        g, axes = self.g, self.axes(x)
        keepdims = self.random.random() < 0.7 or len(set(x.twin.shape)) > 1
        deviation = x.tensor - g.mean(x.tensor, axes, keepdims) if self.random.random() < 0.7 else x.tensor
        return deviation / g.sqrt(g.mean(deviation**2, axes, keepdims) + 0.5)

    def softmax(self, x):
        return self.g.softmax(x.tensor, self.axes(x))

    def scan(self, x):
        axes = self.axes(x)
        return self.g.cumsum(x.tensor, axes[0]) / (1 + x.twin.shape[axes[0]]) if axes else None

    def matmul(self, x):
        if x.twin.ndim < 2:
            return None
        *batch, rows, columns = x.twin.shape
        batch, size = batch if self.random.random() < 0.5 else [], self.random.choice(SIZES)
        if self.random.random() < 0.6:
            return x.tensor @ self.operand((*batch, columns, size)) * (1 / (1 + columns))
        return self.operand((*batch, size, rows)) @ x.tensor * (1 / (1 + rows))

    def gates(self, x):
        if x.twin.ndim < 2:
            return None
        count, size, depth = self.random.randint(2, 4), self.random.choice(SIZES), x.twin.shape[-1]
        whole = x.tensor @ self.operand((depth, count * size)) * (1 / (1 + depth))
        in_turn = self.random.random() < 0.3
        first, *others = (
            whole[..., n::count] if in_turn else whole[..., n * size : (n + 1) * size] for n in range(count)
        )
        return sum(others, self.g.tanh(first))

    def attention(self, x):
        if x.twin.ndim < 2:
            return None
        g, (*batch, queries, head), keys = self.g, x.twin.shape, self.random.choice(SIZES)
        if self.random.random() < 0.4:
            k, v = (self.operand((*batch, keys, size)) for size in (head, self.random.choice(SIZES)))
            window, bias = (self.random.choice([-1, 2]), -1), self.operand((queries, keys), broadcast=True)
            options = {"scale": 1 / (1 + head), "causal": self.random.random() < 0.5, "window": window}
            return g.attention(x.tensor, k, v, bias, score=lambda g, score, bias: score + bias, **options)
        scores = x.tensor @ self.operand((*batch, head, keys)) * (1 / (1 + head))
        if self.random.random() < 0.5:
            scores = self.operand((*batch, queries, keys), broadcast=True) + scores
        return g.softmax(scores) @ self.operand((*batch, keys, self.random.choice(SIZES)))

    def branches(self, x):
        """Several anchors of one value, concatenated."""
        results = [self.random.choice([self.norm, self.softmax, self.scan])(x) for _ in range(3)]
        return self.g.concat(results, self.axes(x)[0]) if x.twin.ndim else None

    def window(self, space):
        choice = self.random.choice
        window, dilations = [choice([1, 2, 3]) for _ in space], [choice([1, 1, 2]) for _ in space]
        padding = [(choice([0, w // 2]), choice([0, w // 2])) for w in window]
        fits = all(
            n + sum(p) > (w - 1) * d and n > 2 for n, p, w, d in zip(space, padding, window, dilations)
        )
        sliding = {"strides": [choice([1, 1, 2]) for _ in space], "padding": padding, "dilations": dilations}
        return (window, sliding) if fits and space else (None, None)

    def conv(self, x):
        window, sliding = self.window(x.twin.shape[2:])
        if not window:
            return None
        channels = x.twin.shape[1]
        groups = self.random.choice([n for n in (1, 1, 2, channels) if n and channels % n == 0])
        shape = (groups * self.random.choice([1, 2, 8, 9]), channels // groups, *window)
        return self.g.conv(x.tensor, self.operand(shape), groups=groups, **sliding) / (
            1 + math.prod(shape[1:])
        )

    def pool(self, x):
        window, sliding = self.window(x.twin.shape[-self.random.randint(1, 2) :])
        return window and self.g.pool(self.random.choice(["max", "sum"]), x.tensor, window, **sliding)

    def pad(self, x):
        widths = [(self.random.choice([0, 0, 1, 4]), self.random.choice([0, 0, 3])) for _ in x.twin.shape]
        return self.g.pad(x.tensor, widths, self.random.choice([0.0, 1.5]))

    def concat(self, x):
        if not x.twin.ndim:
            return None
        axis, parts = self.axes(x)[0], [x.tensor]
        for _ in range(self.random.randint(1, 2)):
            size = self.random.choice([x.twin.shape[axis], 1, 4])
            parts.append(self.operand((*x.twin.shape[:axis], size, *x.twin.shape[axis + 1 :])))
        self.random.shuffle(parts)
        return self.g.concat(parts, axis)

    def gather(self, x):
        if not x.twin.ndim:
            return None
        axis = self.axes(x)[0]
        size = x.twin.shape[axis]
        indices = [self.random.randint(-size - 1, size) for _ in range(self.random.choice([1, 3, 8]))]
        return self.g.gather(x.tensor, indices, axis, checked=all(-size <= n < size for n in indices))


VIEWS = ["transpose", "transpose", "slice", "broadcast", "reshape", "reshape"]
COMPUTED = [
    *["unary"] * 2,
    *["binary"] * 4,
    *["where", "reduce", "norm", "norm_in_pieces", "softmax", "scan"],
    *[
        "matmul",
        "matmul",
        "gates",
        "conv",
        "conv",
        "pool",
        "pad",
        "concat",
        "gather",
        "attention",
        "branches",
    ],
]


def _broadcasts(shape, wanted, allowed):
    fits = len(shape) <= len(wanted) and all(a in (1, b) for a, b in zip(reversed(shape), reversed(wanted)))
    return shape == tuple(wanted) or (allowed and fits)
