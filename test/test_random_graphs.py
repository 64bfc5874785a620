"""Random graphs through the whole compiler. `--hypothesis-profile=long` tries 5,000, and 2,000 ranged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import checks
from helpers.random_graphs import RandomGraph
from helpers.ranged_graphs import check_ranged_graph


def long_axes(array):
    return [stride for size, stride in zip(array.shape, array.strides) if size > 1 and array.size]


def check_random_graph(random):
    graph, layout = RandomGraph(random), random.choice(["preserve", "preserve", "dense"])
    _, results = checks.compile_and_run(graph.g, graph.feeds, output_layout=layout)
    for got, want, (_, twin) in zip(results, checks.interpret(graph.g, graph.feeds), graph.outputs):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
        preserved = layout == "preserve" and all(stride >= 0 for stride in long_axes(twin))
        assert long_axes(got) == long_axes(twin if preserved else np.empty(twin.shape, twin.dtype))


@pytest.mark.timeout(0)  # The long profile takes half an hour.
@given(st.randoms(use_true_random=True))
def test_values_and_strides(random):
    check_random_graph(random)


@pytest.mark.timeout(0)
@settings(max_examples=settings().max_examples * 2 // 5)
@given(st.randoms(use_true_random=True))
def test_values_and_strides_at_changing_sizes(random):
    check_ranged_graph(random)
