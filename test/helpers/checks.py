"""Runs graphs through the real kernels, and compares them with the dialect's interpreter."""

import numpy as np

import stridewise as sw
from stridewise.dialects import interpreter
from stridewise.dialects import module as modules
from stridewise.frontends.graph import module_of
from stridewise.runtime.plan import Space
from stridewise.support import dtypes

# Set from pytest's --target and --device.
TARGET, DEVICE = "gfx942", "sim:check"

TOLERANCES = {"f64": 1e-12, "f32": 2e-5, "f16": 2e-3, "bf16": 2e-2}


def normal(shape, dtype="f32", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtypes.as_dtype(dtype))


def small_integers(shape, dtype="f32", seed=0):
    """Their products and sums are exact in any order, so a swapped axis cannot hide in a tolerance."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtypes.as_dtype(dtype))


def element_strides(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def build(function, *arrays):
    """The graph of `function(g, *inputs)`, whose inputs have the arrays' own strides, and its feeds."""
    g = sw.Graph()
    feeds = {f"x{n}": array for n, array in enumerate(arrays)}
    results = function(g, *(g.input(name, x.shape, x.dtype, element_strides(x)) for name, x in feeds.items()))
    for n, result in enumerate(results if isinstance(results, tuple | list) else [results]):
        g.output(f"y{n}", result)
    return g, feeds


def interpret(g, feeds):
    module = module_of(g)
    return interpreter.interpret(modules.main_graph(module), list(feeds.values()))


def compile_and_run(model, feeds, **options):
    program = sw.compile(model, **{"target": TARGET} | options)
    return program, list(program.run(feeds, device=DEVICE).values())


def written(*launches):
    """The specs of the tensors that they write."""
    arguments = (each for launch in launches for each in launch.arguments)
    return [each.spec for each in arguments if each.written and each.buffer.space is not Space.STATUS]


def assert_close(got, want, tolerance=None):
    """Integers must be equal. Floats may differ by `tolerance` of the element plus of the typical one."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if not dtypes.is_float(want.dtype):
        np.testing.assert_array_equal(got, want)
        return
    tolerance = TOLERANCES[dtypes.NAMES[want.dtype]] if tolerance is None else tolerance
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.abs(want[np.isfinite(want)])
    np.testing.assert_allclose(
        got, want, rtol=tolerance, atol=tolerance * finite.mean() if finite.size else 0
    )


def check(function, *arrays, tolerance=None, launches=None, **options):
    g, feeds = build(function, *arrays)
    program, results = compile_and_run(g, feeds, **options)
    for got, want in zip(results, interpret(g, feeds), strict=True):
        assert_close(got, want, tolerance)
    if launches is not None:
        assert len(program.launches) == launches, str(program)
    return program
