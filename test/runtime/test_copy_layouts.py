import numpy as np

from runtime import plans
from stridewise.runtime.copy_layouts import Copy, generalized
from stridewise.support.sizes import Dim, Point, dims_of
from stridewise.tools.sample_sizes import sized


def random_view(chance, shape, *, may_repeat):
    order, strides, step = chance.permutation(len(shape)), [0] * len(shape), 1
    for axis in order:
        step = step * int(chance.choice([1, 1, 2])) + int(chance.choice([0, 0, 3]))
        strides[axis] = step * int(chance.choice([1, 1, -1, 0] if may_repeat else [1, 1, -1]))
        step *= 1 if may_repeat and chance.random() < 0.2 else shape[axis]
    return plans.spec(shape, tuple(strides))


def test_a_generalized_copy_is_the_copy_at_its_sizes():
    chance = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(map(int, chance.integers(1, 5, chance.integers(5))))
        declared = tuple(Dim(f"d{n}", 0, 9) if chance.random() < 0.6 else x for n, x in enumerate(shape))
        source, destination = (random_view(chance, shape, may_repeat=x) for x in (True, False))
        copy, values = generalized(Copy(source, lead := int(chance.integers(3)), destination), declared)
        found = sized({"source": copy.source, "destination": copy.destination}, values)
        assert found["source"].matches(source) and found["destination"].matches(destination)
        assert Point(values)(copy.lead) == lead and not copy.destination.may_overlap
        for dim in dims_of([copy.lead, copy.source.shape, copy.source.strides, copy.destination.strides]):
            assert dim.least <= values[dim.name] <= dim.greatest
