"""Random graphs before, within and after loops, through the whole compiler."""

from random import Random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.random_graphs import COMPUTED, LARGEST, VIEWS, Pair, RandomGraph
from helpers.ranged_graphs import STEPS, RangedGraph
from stridewise.dialects.building import loops


class RandomLoops(RandomGraph):
    def __init__(self, random):
        super().__init__(random, steps=0)
        results = []
        for _ in range(random.randint(1, 2)):
            self.grow(random.randint(0, 3))
            results += self.loop(random.randint(0, 4))
        self.grow(random.randint(0, 3))
        for n, output in enumerate([self.values[-1].tensor, *random.sample(results, 2)]):
            self.g.output(f"y{n}", output)

    def add(self, tensors):
        self.values += [Pair(x, np.empty(x.shape, np.float32)) for x in tensors]

    def grow(self, count):
        for _ in range(count):
            result = getattr(self, self.random.choice([*VIEWS, *COMPUTED]))(self.pick())
            tensor = result.tensor if isinstance(result, Pair) else result
            self.add([tensor] if isinstance(tensor, sw.Tensor) and np.prod(tensor.shape) <= LARGEST else [])

    def loop(self, steps):
        g, random, before = self.g, self.random, list(self.values)

        def following(state):
            if random.random() < 0.4:
                return self.operand(state.shape)
            return g.tanh(state + g.tanh(g.sum(self.pick().tensor) / LARGEST))

        def step(states, rows):
            self.add(random.sample([*states, *rows], len(states) + len(rows)))
            self.grow(random.randint(1, 6))
            return list(map(following, states)), [self.pick().tensor for _ in range(random.randint(1, 2))]

        initial = [self.pick().tensor for _ in range(random.randint(1, 3))]
        scanned = [self.operand((steps, *random.choice(initial).shape)) for _ in range(random.randint(0, 2))]
        last, stacks = loops.repeat(g, steps, step, initial, scanned)
        self.values = before
        self.add([*last, *stacks])
        return [*last, *stacks]


class RangedLoop(RangedGraph):
    """A loop of changing length after a random graph."""

    def __init__(self, random):
        super().__init__(random)
        g, steps = self.g, min(self.dims, key=lambda dim: dim.greatest) + random.randint(0, 1)

        def small():
            fitting = [x for x in self.values if self.elements([steps, *x.shape]) <= LARGEST]
            return random.choice(fitting[-3:]) if fitting else self.new_input(())

        def step(states, rows):
            self.values += [*states, *rows]
            for _ in range(random.randint(1, 4)):
                result = getattr(self, random.choice(STEPS))(small())
                self.values += [] if result is None else [result]
            mixed = g.tanh(g.sum(small()) / LARGEST)
            return [g.tanh(self.operand(state.shape) + mixed) for state in states], [small()]

        initial = [small() for _ in range(random.randint(1, 2))]
        last, stacks = loops.repeat(g, steps, step, initial, [self.operand((steps, *initial[0].shape))])
        for n, result in enumerate([*last, *stacks]):
            g.output(f"loop{n}", result)


@pytest.mark.parametrize("seed", range(3))
def test_a_loop_whose_length_changes(seed):
    graph = RangedLoop(Random(seed))
    program = sw.compile(graph.g, target=checks.TARGET)
    for feeds in map(graph.feeds_at, graph.points()):
        results = program.run(feeds, device=checks.DEVICE).values()
        for got, want in zip(results, checks.interpret(graph.g, feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_loops_among_random_ops(seed):
    graph = RandomLoops(Random(seed))
    _, results = checks.compile_and_run(graph.g, graph.feeds)
    for got, want in zip(results, checks.interpret(graph.g, graph.feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
