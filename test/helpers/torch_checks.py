"""Compares `torch.compile` through the backend with eager PyTorch. Importing this skips without torch."""

import contextlib
import warnings
from unittest import mock

import pytest

from stridewise.pytorch import backend

torch = pytest.importorskip("torch")

from torch.utils import _pytree as pytree  # noqa: E402

from stridewise import api  # noqa: E402

# A checkout that is only on the path has no entry point.
if "stridewise" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(backend, name="stridewise")

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def compiled(function, **keywords):
    torch._dynamo.reset()
    return torch.compile(function, backend="stridewise", **{"fullgraph": True} | keywords)


@contextlib.contextmanager
def watching(*fallbacks):
    """Gives the programs that are compiled inside. There must be one warning for each of `fallbacks`."""
    programs, compile_graph = [], api.compile

    def recording(*arguments, **keywords):
        programs.append(compile_graph(*arguments, **keywords))
        return programs[-1]

    with mock.patch.object(api, "compile", recording), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "stridewise")
        yield programs
    messages = [str(each.message) for each in caught if str(each.message).startswith("stridewise")]
    assert len(messages) == len(fallbacks) and all(map(str.__contains__, messages, fallbacks)), messages


def tensors_of(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def twin(x):
    """A copy with the same strides and storage offset."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def layouts(tensors):
    """Each tensor's layout, and the first of the tensors that shares its storage."""
    storages = [x.untyped_storage()._cdata for x in tensors]
    return [
        (x.dtype, x.shape, x.stride(), x.storage_offset(), storages.index(storage))
        for x, storage in zip(tensors, storages)
    ]


def assert_close(got, want, tolerance=None):
    """Floats may differ by `tolerance` of the element plus of the typical one."""
    for x, y in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if not isinstance(y, torch.Tensor):
            assert x == y
            continue
        allowed = (tolerance or TOLERANCES[y.dtype]) if y.is_floating_point() else 0
        finite = y[y.isfinite()].double().abs()
        typical = finite.mean().item() if finite.numel() else 0
        torch.testing.assert_close(x, y, rtol=allowed, atol=allowed * typical, equal_nan=True)


def check_each(function, calls, fallbacks=(), tolerance=None, **keywords):
    """As `check`, for one compiled function that is called with each tuple of arguments."""
    ours_compiled = compiled(function, **keywords)
    with torch.no_grad(), watching(*fallbacks) as programs:
        for arguments in calls:
            ours, theirs = pytree.tree_map(twin, arguments), pytree.tree_map(twin, arguments)
            want, got = function(*theirs), ours_compiled(*ours)
            assert layouts(tensors_of((ours, got))) == layouts(tensors_of((theirs, want)))
            assert_close((ours, got), (theirs, want), tolerance)
    return programs


def check(function, *arguments, fallbacks=(), tolerance=None, **keywords):
    """Values, layouts, aliasing and what is left in the arguments must be eager's. Returns the programs."""
    return check_each(function, [arguments], fallbacks, tolerance, **keywords)
