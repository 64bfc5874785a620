"""Fallback, sizes that change, weights, gradients and options."""

import runpy
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from helpers.torch_checks import assert_close, check, compiled, normal, torch, watching
from stridewise.pytorch import backend

F = torch.nn.functional
ROOT = Path(__file__).parents[2]


@torch.library.custom_op("stridewise_tests::triple", mutates_args=["x"])
def triple(x: torch.Tensor) -> None:
    x.mul_(3)


def network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.LayerNorm(32)).eval()


IMAGE = normal(2, 3, 6, 6)


def test_the_entry_point_loads_neither_torch_nor_the_compiler():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert EntryPoint("stridewise", groups["torch_dynamo_backends"]["stridewise"], "").load() is backend
    script = "import sys, stridewise.pytorch; assert not {'torch', 'mlir', 'onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_backend_imports_before_anything_has_taught_numpy_bfloat16():
    subprocess.run([sys.executable, "-c", "import stridewise.pytorch.tracing"], check=True)


def test_an_unsupported_operator_warns_once_and_the_rest_compiles():
    def function(x):
        y = torch.lgamma((x.abs() + 1).T) * 2
        return torch.lgamma(y.exp())[1:] + 1, x.sin()

    assert len(check(function, normal(3, 4), fallbacks=["aten.lgamma"])) == 3


def test_a_custom_operator_may_write_in_place():
    def function(x):
        y = x + 1
        triple(y)
        return y - 2

    assert len(check(function, normal(4), fallbacks=["stridewise_tests.triple"])) == 2


def test_a_type_with_no_kernel_falls_back():
    check(
        lambda x, z: (x + 1, z.sin()), normal(4), torch.complex(normal(4), normal(4)), fallbacks=["aten.sin"]
    )


def test_f64_functions_have_kernels():
    def function(x):
        return x.sin(), x.atan(), x.erf(), torch.atan2(x, x - 0.5), torch.nn.functional.gelu(x)

    check(function, normal(40, dtype=torch.float64))


def test_random_numbers_are_pytorchs_own():
    def function(x):
        return torch.rand_like(x) + x

    with watching("aten.rand_like"):
        ours = compiled(function)
        torch.manual_seed(1)
        got = [ours(IMAGE), ours(IMAGE)]
    torch.manual_seed(1)
    assert_close(got, [function(IMAGE), function(IMAGE)])


def test_sizes_and_numbers_that_depend_on_values_are_not_compiled_in():
    def function(x):
        return (x + 1)[x > 0].sum() * 2 + x * (x > 0).sum().item()

    capturing = torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
    with capturing, pytest.warns(RuntimeWarning, match="runs in PyTorch"):
        ours = compiled(function)
        for x in (torch.tensor([1.0, -2, -3]), torch.tensor([1.0, 2, 3]), torch.tensor([-1.0, -2, -3])):
            assert_close(ours(x), function(x))


def test_numbers_may_change_between_calls():
    def function(x, count, scale):
        return x[:count] * scale + count

    ours = compiled(function)
    with watching():
        for numbers in ((2, 0.5), (3, 1.5), (3, -2.25), (2, 0.5)):
            assert_close(ours(normal(4), *numbers), function(normal(4), *numbers))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changed_weights_are_read_with_no_new_compilation(mode):
    model, bias = network(), normal(8)
    ours = compiled(model)
    with mode(), watching() as programs:
        ours(IMAGE)
        model[0].weight.data.mul_(-2)
        model[1].running_mean.add_(1)
        model[0].bias.data = bias
        assert_close(ours(IMAGE), model(IMAGE))
    assert len(programs) == 1


@pytest.mark.parametrize("replaces", [False, True])
def test_frozen_weights_are_compiled_in_until_one_changes(replaces):
    model = network()
    ours = compiled(model, options={"freeze": True})
    with torch.no_grad(), watching("frozen weight") as programs:
        assert_close([ours(IMAGE), ours(-IMAGE)], [model(IMAGE), model(-IMAGE)])
        if replaces:
            model[0].bias.data = normal(8)
        else:
            model[1].running_mean.add_(1)
        assert_close(ours(IMAGE), model(IMAGE))
    assert [len(program.inputs) for program in programs] == [1, 9]


def test_modules_that_share_a_graph_are_each_frozen():
    layers = [torch.nn.Linear(4, 4) for _ in range(3)]
    ours, x = compiled(lambda layer, x: layer(x), options={"freeze": True}), normal(2, 4)
    with torch.no_grad(), watching() as programs:
        for layer in layers * 2:
            assert_close(ours(layer, x), layer(x))
    assert [len(program.inputs) for program in programs] == [1, 1, 1]
    with torch.no_grad(), watching("frozen weight"):
        layers[1].bias = torch.nn.Parameter(normal(4))
        assert_close([ours(layer, x) for layer in layers], [layer(x) for layer in layers])


def test_stale_frozen_weights_fail_no_check():
    class Shifted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x, at):
            return x[at + self.shift.long()]

    model, x = Shifted(), normal(4)
    ours = compiled(model, options={"freeze": True})
    with torch.no_grad(), watching("frozen weight"):
        ours(x, torch.tensor([3]))
        model.shift.sub_(5)
        assert_close(ours(x, torch.tensor([8])), x[3:])


def test_a_changed_frozen_weight_draws_no_more_random_numbers():
    layer, x = torch.nn.Linear(4, 4), normal(2, 4)
    ours = compiled(lambda x: layer(x) + torch.rand_like(x), options={"freeze": True})
    with torch.no_grad(), watching("aten.rand_like", "frozen weight"):
        ours(x)
        layer.bias.neg_()
        torch.manual_seed(1)
        got = ours(x)
        torch.manual_seed(1)
        assert_close(got, layer(x) + torch.rand_like(x))


def test_weights_that_dynamo_makes_attributes_can_be_frozen():
    with torch._dynamo.config.patch(prepare_freezing=True):
        (program,) = check(network(), IMAGE, options={"freeze": True})
    assert len(program.inputs) == 1


def test_a_weight_whose_writes_are_not_counted_is_not_frozen():
    with torch.inference_mode(), watching():
        layer, x = torch.nn.Linear(4, 4), normal(2, 4)
        ours = compiled(layer, options={"freeze": True})
        ours(x)
        layer.weight.neg_()
        assert_close(ours(x), layer(x))


def test_gradients_come_from_pytorch_with_a_warning():
    model, weights = network(), normal(2, 32)
    with watching() as programs:
        y = compiled(model)(IMAGE)
    assert len(programs) == 1
    with watching("backward pass"):
        got = torch.autograd.grad(y, model.parameters(), weights)
    assert_close(got, torch.autograd.grad(model(IMAGE), model.parameters(), weights), 1e-4)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check(lambda x, w: (F.linear(x, w).relu(), x + 1), normal(4, 16), normal(8, 16))


def test_precision_is_passed_on():
    x, w = normal(16, 32), normal(32, 16)
    y = compiled(torch.mm, options={"precision": "bf16"})(x, w)
    assert_close(y, x.bfloat16().float() @ w.bfloat16().float())


@pytest.mark.parametrize("options", [{"precison": "f16"}, {"precision": "f17"}, {"target": "gfx1"}])
def test_bad_options_are_refused(options):
    with pytest.raises(Exception, match=r"precison|f17|gfx1\b"):
        compiled(lambda x: x + 1, options=options)(IMAGE)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"mode": "max-precision"}, 'mode "max-precision" is not known'),
        ({"options": {"freeze": "False"}}, '"freeze" must be True or False'),
        ({"options": {"keep_f32": 3}}, "`keep_f32` must be a list"),
    ],
)
def test_a_mode_or_value_that_means_nothing_is_refused(keywords, cause):
    with pytest.raises(Exception, match=cause):
        compiled(lambda x: x + 1, **keywords)(IMAGE)


def test_follows_a_change_of_the_default_dtype():
    def ramp(x):
        return x + torch.linspace(0, 1, 7)

    x = torch.zeros(7, dtype=torch.float64)
    compiled(ramp)(x)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(compiled(ramp)(x), ramp(x), rtol=1e-14, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_example_runs(capsys):
    torch._dynamo.reset()
    with watching():
        runpy.run_path(str(ROOT / "examples" / "torch_compile.py"), run_name="__main__")
    assert "matches eager" in capsys.readouterr().out


@pytest.mark.parametrize("writer", ["fused optimizer", "batchnorm"])
def test_freezing_notices_the_writes_that_pytorch_does_not_count(writer):
    def train(model):
        if writer == "batchnorm":
            model.train()(IMAGE * 5 + 3)
            model.eval()
        else:
            with torch.enable_grad():
                model(IMAGE)[:, 0].sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()

    model = network()
    ours = compiled(model, options={"freeze": True})
    with torch.no_grad():
        with watching():
            ours(IMAGE)
            train(network())
            assert_close(ours(IMAGE), model(IMAGE))
        train(model)
        with watching("a frozen weight"):
            assert_close(ours(IMAGE), model(IMAGE))
