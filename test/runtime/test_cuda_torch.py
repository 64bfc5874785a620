"""The CUDA runtime beside PyTorch, sharing tensors and streams."""

import numpy as np
import pytest

from runtime import plans
from runtime.cuda_gpu import TARGET, needs_cuda
from stridewise.errors import Error
from stridewise.runtime.program import Program

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error::RuntimeWarning")]

X = plans.sample()
Y = plans.expected(X)
# Long enough that work which failed to wait for it would overtake it.
DELAY_CYCLES = 50_000_000


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.delenv("STRIDEWISE_DEVICE", raising=False)
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.fixture
def affine():
    return Program(plans.affine(target=TARGET))


def test_results_keep_their_strides_and_views_alias_the_input(torch):
    x, program = torch.tensor(X).cuda(), Program(plans.views(TARGET))
    results = {name: torch.from_dlpack(result) for name, result in program.run({"x": x}).items()}
    assert {name: y.stride() for name, y in results.items()} == {
        n: s.strides for n, s in program.outputs.items()
    }
    del program
    np.testing.assert_equal({name: y.cpu().numpy() for name, y in results.items()}, plans.expected_views(X))
    assert results["x_t"].data_ptr() == x.data_ptr()


def test_results_survive_later_runs(torch, affine):
    inputs = [plans.sample(seed) for seed in range(8)]
    results = [torch.from_dlpack(affine.run({"x": torch.tensor(x).cuda()})["y"]) for x in inputs]
    np.testing.assert_equal([y.cpu().numpy() for y in results], [plans.expected(x) for x in inputs])


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "int64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("place", ["cuda", "cpu"])
def test_dtypes_and_shapes_pass_through(torch, dtype, shape, place):
    x = torch.ones(shape, dtype=getattr(torch, dtype), device=place)
    y = Program(plans.identity(plans.spec(shape, dtype=dtype), TARGET)).run({"x": x})["y"]
    np.testing.assert_array_equal(np.asarray(y), np.ones(shape, dtype), strict=True)
    if place == "cuda":
        torch.testing.assert_close(torch.from_dlpack(y), x)


def test_producer_program_and_consumer_may_each_have_a_stream(torch, affine):
    producer, ours, consumer = (torch.cuda.Stream() for _ in range(3))
    x = torch.zeros(8, 8, device="cuda")
    for seed in range(4):
        values = torch.tensor(plans.sample(seed)).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(DELAY_CYCLES)
            result = affine.run({"x": x.copy_(values)}, stream=ours)["y"]
        with torch.cuda.stream(consumer):
            y = torch.from_dlpack(result).cpu()
        np.testing.assert_array_equal(y.numpy(), plans.expected(plans.sample(seed)))


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_bound_program_follows_its_inputs(torch, affine, own_stream):
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    x = torch.zeros(8, 8, device="cuda")
    with affine.bind({"x": x}, stream=stream) as bound, torch.cuda.stream(stream):
        y = torch.from_dlpack(bound.outputs["y"])
        for seed in range(3):
            x.copy_(torch.tensor(plans.sample(seed)))
            bound.run()
            np.testing.assert_array_equal(y.cpu().numpy(), plans.expected(plans.sample(seed)))


def test_a_misaligned_input_may_also_be_out(torch, affine):
    x = torch.zeros(65, device="cuda")[1:].view(8, 8).copy_(torch.tensor(X))
    assert affine.run({"x": x}, out={"y": x})["y"] is x
    np.testing.assert_array_equal(x.cpu().numpy(), Y)


def test_other_strides_are_converted(torch, affine):
    wide = torch.zeros(8, 16, device="cuda")
    affine.run({"x": torch.tensor(X).cuda().T.double()}, out={"y": wide[:, 8:]})
    np.testing.assert_array_equal(wide.cpu().numpy(), np.hstack([np.zeros_like(X), plans.expected(X.T)]))


def test_a_tensor_that_needs_gradients_is_refused_by_name(torch, affine):
    with pytest.raises(Error, match=r'input "x".*detach'):
        affine.run({"x": torch.zeros(8, 8, device="cuda", requires_grad=True)})
