"""Every template on dense tensors of over 2³² elements, which are made and checked on an NVIDIA GPU."""

import gc
import math

import numpy as np
import pytest

import stridewise as sw
from helpers.large_tensors import CASES
from runtime.cuda_gpu import needs_cuda
from stridewise.api import choose_target
from stridewise.runtime import sizing
from stridewise.runtime.program import plan_of

pytestmark = needs_cuda

# The data repeats after this many items. It is odd, so an index that wraps lands on other values.
PERIOD = 7
LONG = (1 << 32) + 4096
NEEDED_BYTES = 48 << 30


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.delenv("STRIDEWISE_DEVICE", raising=False)
    module = pytest.importorskip("torch")
    if not module.cuda.is_available() or module.cuda.get_device_properties(0).total_memory < NEEDED_BYTES:
        pytest.skip(f"needs PyTorch with CUDA, and a GPU of {NEEDED_BYTES >> 30} GiB")
    # Programs and tensors of earlier tests may still be held by cycles.
    gc.collect()
    module.cuda.empty_cache()
    return module


def run(torch, program, **inputs):
    """The results start as a value that none should have."""
    sized = sizing.for_shapes(plan_of(program), [tuple(x.shape) for x in inputs.values()])
    out = {
        name: torch.full(each.spec.shape, 99, dtype=getattr(torch, each.spec.dtype.name), device="cuda")
        for name, each in sized.outputs.items()
    }
    torch.cuda.synchronize()
    program.run(inputs, out=out)
    torch.cuda.synchronize()
    return list(out.values())


@pytest.mark.parametrize("is_ranged", [False, True], ids=["fixed", "ranged"])
@pytest.mark.parametrize("name", CASES)
def test_many_items(torch, name, is_ranged):
    case, target = CASES[name], choose_target(None)
    if case.schedule == "tma" and not target.tma:
        pytest.skip(f"{target.name} lacks this schedule")
    items = case.items(PERIOD)
    periods = LONG // items.size + 2
    x = torch.tensor(items, device="cuda").expand(periods, *items.shape).contiguous().flatten(0, 1)
    (y,) = run(torch, case.compile(sw.Dim("n", 1, len(x)) if is_ranged else len(x), target.name), x=x)
    want = torch.tensor(np.ascontiguousarray(case.expected(items)), device="cuda").float()
    allowed = case.tolerance * (want.abs() + want.abs().mean())
    for number, part in enumerate(y.view(periods, *want.shape).split(periods // 16 + 1)):
        assert ((part.float() - want).abs() <= allowed).all(), f"in sixteenth {number} of the result"


def long_axis_graph():
    g = sw.Graph()
    x = g.input("x", (LONG,), "u8")
    g.output("reversed", g.contiguous(x[::-1]))
    g.output("padded", g.pad(x, ((8, 8),), 7))
    g.output("joined", g.concat([x[64:], x[:64]]))
    g.output("taken", g.gather(x, g.input("at", (6,), "i64")))
    g.output("last", g.max(g.where(g.equal(x, 255), g.iota((LONG,)), -1)))
    return g


def test_one_long_axis(torch):
    # 251 is prime, and leaves 255 free as a mark.
    x = torch.arange(251, dtype=torch.uint8, device="cuda").repeat(math.ceil(LONG / 251))[:LONG]
    x[LONG - 5] = 255
    at = [5, 1 << 31, 1 << 32, LONG - 1, -5, -LONG + 3]
    program = sw.compile(long_axis_graph())
    backwards, padded, joined, taken, last = run(torch, program, x=x, at=torch.tensor(at, device="cuda"))
    assert torch.equal(backwards, x.flip(0))
    assert torch.equal(padded[8:-8], x) and padded[:8].tolist() == padded[-8:].tolist() == [7] * 8
    assert torch.equal(joined[:-64], x[64:]) and torch.equal(joined[-64:], x[:64])
    assert taken.tolist() == [x[index].item() for index in at]
    assert last.item() == LONG - 5
