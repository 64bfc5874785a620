"""Recurrent layers, which Dynamo traces only when it is allowed to."""

import pytest

from helpers.torch_checks import assert_close, check, check_each, compiled, normal, torch

nn = torch.nn


@pytest.fixture(autouse=True)
def _allowed():
    torch.manual_seed(0)
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"bias": False, "nonlinearity": "relu"}),
        (nn.RNN, {"num_layers": 2}),
    ],
)
def test_a_layer_is_one_program(kind, options):
    layer = kind(5, 6, **options).eval()
    h = normal(layer.num_layers * (1 + layer.bidirectional), 3, 6, seed=1)
    state = (h, h.flip(0)) if kind is nn.LSTM else h
    assert len(check(layer, normal(3, 3, 5), state, options={"freeze": kind is nn.GRU})) == 1


def test_one_program_serves_any_length_and_batch():
    layer = nn.LSTM(5, 8).eval()
    calls = [(normal(*shape, 5),) for shape in ((4, 3), (9, 2), (2, 7))]
    assert len(check_each(lambda x: layer(x), calls, dynamic=True)) == 1


@pytest.mark.filterwarnings("ignore:stridewise")
def test_a_layer_that_needs_gradients_is_left_to_pytorchs_decomposition():
    layer, x = nn.GRU(2, 2), normal(1, 1, 2)
    got, want = (torch.autograd.grad(f(x)[0].sum(), layer.weight_ih_l0) for f in (compiled(layer), layer))
    assert_close(got, want)
