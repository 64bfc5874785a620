"""Random graphs whose sizes change.

Each call of the builder is recorded, and made again with fixed sizes. That graph, interpreted, is the oracle.
"""

import math

import numpy as np

import stridewise as sw
from helpers import checks
from stridewise.support import sizes
from stridewise.support.strided import dense_strides

FIXED = [1, 1, 2, 3, 4, 5, 8, 8, 16, 17, 32, 64]
# Primes, and sizes around the edges of vectors, waves and tiles.
AWKWARD = [0, 1, 2, 3, 7, 8, 9, 13, 16, 17, 31, 32, 33, 64, 65, 67, 127, 128, 129, 131, 257]
LARGEST = 150_000


class RangedGraph:
    def __init__(self, random):
        self.random, self.g, self.calls, self.inputs = random, sw.Graph(), [], {}
        self.dims = [self.dim(name) for name in "nmk"[: random.choice([1, 2, 2, 3])]]
        self.values = [self.new_input(self.shape())]
        for _ in range(random.randint(1, 10)):
            x = self.values[-1] if random.random() < 0.7 else random.choice(self.values)
            result = getattr(self, random.choice(STEPS))(x)
            if result is not None and self.elements(result.shape) <= LARGEST:
                self.values.append(result)
        self.outputs = [
            self.values[-1],
            *random.sample(self.values, min(random.randint(0, 2), len(self.values))),
        ]
        for n, output in enumerate(self.outputs):
            self.call("output", f"y{n}", output)
        # So that every dimension has an axis that shows it.
        self.new_input(tuple(self.dims), strides=(0,) * len(self.dims))

    def call(self, method, *arguments, **keywords):
        result = getattr(self.g, method)(*arguments, **keywords)
        self.calls.append((method, arguments, keywords, result))
        return result

    def fixed_at(self, point):
        g, twins = sw.Graph(), {}

        def fixed(x):
            if isinstance(x, list | tuple):
                return type(x)(map(fixed, x))
            if isinstance(x, slice):
                return slice(*point((x.start, x.stop, x.step)))
            return twins[x] if isinstance(x, sw.Tensor) else point(x)

        for method, arguments, keywords, result in self.calls:
            twins[result] = getattr(g, method)(
                *fixed(arguments), **{k: fixed(x) for k, x in keywords.items()}
            )
        return g

    def feeds_at(self, point):
        feeds = {}
        for seed, (name, tensor) in enumerate(self.inputs.items()):
            shape, strides = point(tensor.shape), point(tensor.strides)
            reach = [max(size - 1, 0) * stride for size, stride in zip(shape, strides)]
            stored = checks.normal(1 + sum(map(abs, reach)), seed=seed)
            first = stored[-sum(x for x in reach if x < 0) :]
            feeds[name] = np.lib.stride_tricks.as_strided(first, shape, [4 * stride for stride in strides])
        return feeds

    def points(self):
        """The bounds, all ones, and some awkward sizes."""

        def within(dim, size):
            return min(max(size // dim.multiple_of * dim.multiple_of, dim.least), dim.greatest)

        wanted = [[size] * len(self.dims) for size in (0, 1, 1000)]
        wanted += [
            [self.random.choice([n for n in AWKWARD if n <= dim.greatest]) for dim in self.dims]
            for _ in range(3)
        ]
        found = dict.fromkeys(tuple(map(within, self.dims, each)) for each in wanted)
        return [sizes.Point({dim.name: size for dim, size in zip(self.dims, each)}) for each in found]

    def dim(self, name):
        choice = self.random.choice
        greatest = choice([9, 33, 70, 131, 260] if name == "n" else [5, 9, 17, 67])
        usual = choice([None, None, greatest])
        return sw.Dim(
            name, choice([0, 1, 1, 1, 3]), greatest, usual=usual, multiple_of=choice([1, 1, 1, 1, 4])
        )

    def elements(self, shape):
        return math.prod(max(sizes.greatest(size), 1) for size in shape)

    def size(self):
        dim = self.random.choice(self.dims)
        return self.random.choice([dim, dim, dim, dim + 1, 2 * dim, *self.random.sample(FIXED, 5)])

    def shape(self):
        shape = [self.random.choice(self.dims)]
        for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 3, 3])):
            size = self.size()
            shape.insert(
                self.random.randint(0, len(shape)),
                size if self.elements([*shape, size]) <= LARGEST // 4 else 2,
            )
        return tuple(shape)

    def new_input(self, shape, strides=None):
        random, rank = self.random, len(shape)
        if strides is None and random.random() < 0.4:
            steps = [random.choice([1, 1, 1, 2, -1, 0]) for _ in shape]
            stored = [size * abs(step) if step else 1 for size, step in zip(shape, steps)]
            strides = [a * b for a, b in zip(dense_strides(stored, random.sample(range(rank), rank)), steps)]
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.call("input", name, shape, "f32", strides)
        return self.inputs[name]

    def operand(self, shape, *, broadcast=False):
        """An earlier value of this shape, a constant or a new input."""
        random, shape = self.random, tuple(shape)
        if (fitting := [x for x in self.values if x.shape == shape]) and random.random() < 0.5:
            return random.choice(fitting)
        if broadcast and random.random() < 0.6:
            shape = tuple(size if random.random() < 0.5 else 1 for size in shape)[
                random.randint(0, len(shape)) :
            ]
        if random.random() < (0.6 if sizes.is_fixed(shape) else 0.15):
            # As a table of position embeddings is used.
            table = checks.normal([sizes.greatest(size) for size in shape], seed=random.randint(100, 200))
            return self.call("slice", self.call("constant", table), tuple(slice(size) for size in shape))
        return self.new_input(shape)

    def axes(self, x):
        if self.random.random() < 0.5:
            return tuple(range(x.ndim))[-1:]
        return tuple(self.random.sample(range(x.ndim), self.random.randint(min(x.ndim, 1), x.ndim)))

    def averaged(self, total, count):
        return self.call("divide", total, count + 1)

    def transpose(self, x):
        return self.call("transpose", x, self.random.sample(range(x.ndim), x.ndim))

    def slice(self, x):
        def some(size):
            at = self.random.choice([1, 2, -1, -3, 8, size // 2, size - 1, self.random.choice(self.dims)])
            return slice(
                *self.random.choice(
                    [(None,), (None,), (at, None), (at,), (None, at, 2), (at, None, -1), (None, None, -1)]
                )
            )

        return self.call("slice", x, tuple(map(some, x.shape)))

    def broadcast(self, x):
        grown = [self.size() if size == 1 else size for size in x.shape]
        return self.call("broadcast", x, [self.size()] * (x.ndim < 4 and self.random.randint(0, 1)) + grown)

    def reshape(self, x):
        factors = []
        for size in x.shape:
            part = self.random.choice([n for n in (1, 1, 2, 4) if sizes.divisor(size) % n == 0])
            factors += [size // part, part]
        if self.random.random() < 0.3:
            self.random.shuffle(factors)
        cuts = sorted(self.random.randint(0, len(factors)) for _ in range(self.random.randint(0, 3)))
        return self.call("reshape", x, [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None])])

    def unary(self, x):
        return self.call(self.random.choice(["tanh", "negative", "abs", "sigmoid", "contiguous"]), x)

    def binary(self, x):
        operands = self.random.sample([x, self.operand(x.shape, broadcast=True)], 2)
        return self.call(self.random.choice(["add", "subtract", "maximum"]), *operands)

    def where(self, x):
        if not x.ndim:
            return None
        axis = self.axes(x)[0]
        is_early = self.call("less", self.call("iota", x.shape, axis), x.shape[axis] // 2)
        return self.call("where", is_early, x, self.operand(x.shape, broadcast=True))

    def reduce(self, x):
        axes, keepdims = self.axes(x), self.random.random() < 0.7
        count = math.prod(x.shape[axis] for axis in axes)
        if not sizes.known(count > 0):
            return self.averaged(self.call("sum", x, axes, keepdims), count)
        return self.call(self.random.choice(["mean", "max", "min"]), x, axes, keepdims)

    def norm(self, x):
        return self.call("layernorm", x, axis=self.axes(x), epsilon=0.5, centered=self.random.random() < 0.7)

    def norm_in_pieces(self, x):
        axes = self.axes(x)
        deviation = self.call("subtract", x, self.call("mean", x, axes, True))
        variance = self.call("mean", self.call("power", deviation, 2), axes, True)
        return self.call("divide", deviation, self.call("sqrt", self.call("add", variance, 0.5)))

    def softmax(self, x):
        return self.call("softmax", x, self.axes(x))

    def scan(self, x):
        axes = self.axes(x)
        return self.averaged(self.call("cumsum", x, axes[0]), x.shape[axes[0]]) if axes else None

    def matmul(self, x):
        if x.ndim < 2:
            return None
        (*batch, rows, columns), size = x.shape, self.size()
        if self.elements([*x.shape, size]) > 40 * LARGEST:
            return None
        batch = batch if self.random.random() < 0.4 else []
        if self.random.random() < 0.7:
            return self.averaged(self.call("matmul", x, self.operand((*batch, columns, size))), columns)
        return self.averaged(self.call("matmul", self.operand((*batch, size, rows)), x), rows)

    def gates(self, x):
        count, size = self.random.randint(2, 4), self.random.choice(FIXED)
        if x.ndim < 2 or self.elements([*x.shape[:-1], count * size]) > LARGEST:
            return None
        whole = self.averaged(self.call("matmul", x, self.operand((x.shape[-1], count * size))), x.shape[-1])
        result = self.call("tanh", self.columns(whole, slice(0, size)))
        for start in range(size, count * size, size):
            result = self.call("subtract", result, self.columns(whole, slice(start, start + size)))
        return result

    def columns(self, x, which):
        return self.call("slice", x, (*[slice(None)] * (x.ndim - 1), which))

    def attention(self, x):
        keys, columns = self.size(), self.random.choice(FIXED)
        if (
            x.ndim < 2
            or self.elements([*x.shape, keys]) > 10 * LARGEST
            or self.elements([*x.shape[:-2], keys, columns]) > LARGEST
        ):
            return None
        *batch, queries, head = x.shape
        scale, v = 1 / (1 + sizes.greatest(head)), self.operand((*batch, keys, columns))
        bias = self.operand((*batch, queries, keys), broadcast=True)
        if self.random.random() < 0.5:
            options = {"causal": self.random.random() < 0.5, "window": (self.random.choice([-1, 2]), -1)}
            k = self.operand((*batch, keys, head))
            return self.call("attention", x, k, v, bias, scale=scale, score=lambda g, s, b: s + b, **options)
        scores = self.call("multiply", self.call("matmul", x, self.operand((*batch, head, keys))), scale)
        return self.call("matmul", self.call("softmax", self.call("add", scores, bias)), v)

    def branches(self, x):
        """Several anchors of one value, concatenated."""
        results = [self.random.choice([self.norm, self.softmax, self.scan])(x) for _ in range(2)]
        return self.call("concat", results, self.axes(x)[0]) if x.ndim else None

    def window(self, space):
        """It fits at all sizes."""
        window, padding, choice = [], [], self.random.choice
        dilations = [choice([1, 1, 2]) for _ in space]
        for size, dilation in zip(space, dilations):
            window.append(choice([1, 2, 3]))
            missing = max((window[-1] - 1) * dilation + 1 - sizes.bounds(size)[0], 0)
            padding.append((low := choice([0, window[-1] // 2]), max(missing - low, choice([0, 1]))))
        return window, {
            "strides": [choice([1, 1, 2]) for _ in space],
            "padding": padding,
            "dilations": dilations,
        }

    def conv(self, x):
        if x.ndim < 3 or sizes.greatest(channels := x.shape[1]) > 70 or channels == 0:
            return None
        window, sliding = self.window(x.shape[2:])
        groups = self.random.choice(
            [n for n in (1, 1, 2, channels) if sizes.is_fixed(n) and channels % n == 0]
        )
        shape = (groups * self.random.choice([1, 2, 8, 9]), channels // groups, *window)
        result = self.call("conv", x, self.operand(shape), groups=groups, **sliding)
        return self.averaged(result, math.prod(shape[1:]))

    def pool(self, x):
        window, sliding = self.window(x.shape[-self.random.randint(1, 2) :])
        if not window:
            return None
        return self.call(
            "maximum", self.call("pool", self.random.choice(["max", "sum"]), x, window, **sliding), -9
        )

    def pad(self, x):
        choice = self.random.choice
        widths = [(choice([0, 0, 1, 4]), choice([0, 0, 0, 3, -size % 4])) for size in x.shape]
        return self.call("pad", x, widths, choice([0.0, 1.5]))

    def concat(self, x):
        if not x.ndim:
            return None
        axis = self.axes(x)[0]
        shape = (*x.shape[:axis], self.size(), *x.shape[axis + 1 :])
        if self.elements(shape) > LARGEST:
            return None
        return self.call("concat", self.random.sample([x, self.operand(shape)], 2), axis)

    def gather(self, x):
        if not x.ndim:
            return None
        axis = self.axes(x)[0]
        least = sizes.bounds(x.shape[axis])[0]
        indices = [self.random.randint(-4, 4) for _ in range(self.random.choice([1, 3, 8]))]
        return self.call("gather", x, indices, axis, checked=all(-least <= n < least for n in indices))


STEPS = [
    *["transpose", "transpose", "slice", "slice", "broadcast", "reshape", "reshape", "unary", "unary"],
    *["binary", "binary", "binary", "where", "reduce", "norm", "norm_in_pieces", "softmax", "scan"],
    *[
        "matmul",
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
        "attention",
        "branches",
    ],
]


def check_ranged_graph(random):
    graph = RangedGraph(random)
    layout = random.choice(["preserve", "preserve", "dense"])
    # Half precision takes the matrix cores' paths.
    precision = random.choice([None, None, "f16"])
    program = sw.compile(graph.g, target=checks.TARGET, output_layout=layout, precision=precision)
    tolerance = 3e-2 if precision else 1e-4
    for point in graph.points():
        feeds = graph.feeds_at(point)
        results, wanted = (
            program.run(feeds, device=checks.DEVICE),
            checks.interpret(graph.fixed_at(point), feeds),
        )
        for (name, got), want, tensor in zip(results.items(), wanted, graph.outputs, strict=True):
            label = f"{name} at {point.values}"
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True, err_msg=label)
            is_kept = layout == "preserve" and all(
                sizes.known(x >= 0) for n, x in zip(tensor.shape, tensor.strides) if n != 1
            )
            strides = point(tensor.strides) if is_kept else dense_strides(got.shape)
            steps = zip(got.shape, checks.element_strides(got), strides)
            assert not got.size or all(size == 1 or a == b for size, a, b in steps), label
