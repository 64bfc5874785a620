"""Imports a model once, with sizes that change, and compares it with ONNX Runtime at several of them."""

import inspect

import stridewise as sw
from helpers import checks
from helpers.onnx_models import assert_same
from stridewise.dialects import interpreter, verifier
from stridewise.dialects import module as modules
from stridewise.frontends.graph import module_of
from stridewise.frontends.onnx import import_model
from stridewise.support.sizes import UNBOUNDED
from stridewise.tools.verification import reference_outputs

_USUAL = (3, 5, 4, 6)


def changing_shapes(case, *, apart):
    """`case` gives a model and its feeds for some sizes, in which the feeds' shapes must be linear.

    With `apart`, each axis that changes has a dimension of its own, as if nobody had named them.
    """
    usual = dict(zip(inspect.signature(case).parameters, _USUAL))
    _, feeds = case(**usual)
    shapes = {name: list(feed.shape) for name, feed in feeds.items()}
    for name, size in usual.items():
        dim = sw.Dim(name, 0, UNBOUNDED, usual=size)
        for key, feed in case(**usual | {name: size + 1})[1].items():
            for axis, (was, now) in enumerate(zip(feeds[key].shape, feed.shape)):
                if apart and now != was:
                    shapes[key][axis] = sw.Dim(f"{key}_{axis}", 0, UNBOUNDED, usual=was)
                elif not apart:
                    shapes[key][axis] += (now - was) * (dim - size)
    model, _ = case(**usual)
    for value in model.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, shapes[value.name]):
            if not isinstance(size, int):
                axis.Clear()
    return model, shapes


def interpreted(model, shapes=None, dims=None):
    module = module_of(import_model(model, shapes=shapes, dims=dims))
    verifier.verify(module)

    def run(feeds):
        graph = modules.main_graph(module)
        results = interpreter.interpret(graph, [feeds[name] for name in modules.input_names(graph)])
        return dict(zip(modules.output_names(graph), results))

    return run


def compiled(model, shapes):
    program = sw.compile(model, shapes=shapes, target=checks.TARGET)
    return lambda feeds: program.run(feeds, device=checks.DEVICE)


def check_sizes(case, tried, *, apart=False, runner=interpreted, compare=assert_same):
    model, shapes = changing_shapes(case, apart=apart)
    run = runner(model, shapes)
    for sizes in tried:
        _, feeds = case(*sizes[: len(inspect.signature(case).parameters)])
        compare(run(feeds), reference_outputs(model, feeds))
