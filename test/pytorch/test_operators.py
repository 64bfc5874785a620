"""Each family of ATen operators against eager PyTorch, with no fallback."""

import math

import pytest

import stridewise as sw
from helpers import checks
from helpers.torch_checks import assert_close, check, normal, torch

F = torch.nn.functional
X, Y = normal(4, 6), normal(4, 6, seed=1)
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 2.5, -7.5, 0.1, math.inf, -math.inf, math.nan])
WHOLE = torch.tensor([[-7, 5, 0, 3], [2, -3, 9, -1]])
PICKS = torch.tensor([[3, 0, 1], [2, 2, 0]])
IMAGE = normal(2, 4, 7, 6)
HEADS = normal(1, 4, 5, 8), normal(1, 2, 7, 8, seed=1), normal(1, 2, 7, 8, seed=2)
MASK = torch.tensor([[True] * 4 + [False] * 3] * 4 + [[False] * 7])

CASES = {
    "special values": (
        lambda x: (x.sign(), x.relu(), x.trunc(), x.clamp(-1, 2), x.isnan(), x // 0.1),
        SPECIAL,
    ),
    "angles": (lambda x: torch.atan2(x, x[:, None]), SPECIAL),
    "integers": (lambda n: (n // -2, n % 3, n.div(2, rounding_mode="trunc"), n / 2, n > 0.5, ~n << 1), WHOLE),
    "booleans": (lambda m: (m + m.flip(0), m * m.flip(1), m.sum(0), m.any(1), m.all(), m.cumsum(1)), MASK),
    "numbers beyond f16": (lambda x: (x * 1e-9 * 1e5, x / torch.tensor(1e6), x == 0.1), (X * 1000).half()),
    "activations": (lambda x: F.gelu(x) + F.silu(x) + F.hardswish(x) + F.elu(x) + F.softplus(x), X),
    "scaled sums": (
        lambda x, y: (x.sub(y, alpha=2), 1 - x, torch.addmm(x[:, :4], x, y.T, beta=2, alpha=3)),
        X,
        Y,
    ),
    "statistics": (lambda x: (torch.var_mean(x, 1), x.norm(dim=0), x.log_softmax(1)), X),
    "extremes": (lambda x: (tuple(x.max(1)), x.argmin(), x.amin(0)), torch.stack([SPECIAL, SPECIAL.isinf()])),
    "sorts": (lambda x: (tuple(x.topk(2)), x.argsort(dim=0, descending=True)), X),
    "gathers": (lambda x, n: (x[n], x[n, -n], x.gather(1, n), x.view(4, 2, 3)[n, :, n % 3]), X, PICKS),
    "gathers on a grid": (
        lambda x, n: (x[:, :, n[0, :, None], -n[1]], x[n[:1, 1:2], n[1]], x[:, n[:, :1], n[:, 1:]]),
        IMAGE,
        PICKS,
    ),
    "slices of padding": (
        lambda x: [F.pad(x, (0, 2))[at] + 1 for at in ((..., slice(6)), (..., slice(1, 7)), slice(3))],
        X,
    ),
    "scatters": (lambda x, n: (x.scatter_add(1, n, x), x.index_put((n[0],), x[0])), X, PICKS),
    "movement": (lambda x: (x.repeat(2, 1, 2), x.roll(2, 1), x.tril(), F.pad(x, (2, -1), value=3)), X),
    "norms": (lambda x: (F.group_norm(x, 2), F.layer_norm(x, (7, 6), x[0, 0]), F.rms_norm(x, (6,))), IMAGE),
    "pools with huge windows": (
        lambda x: (F.avg_pool2d(x, 999, 999, 0, True), F.max_pool2d(x, 999, 999, 0, 1, True, True)),
        normal(1, 2, 5, 7),
    ),
    "pools": (
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.max_pool2d(x, 2, 2, 0, 1, True, True)),
        IMAGE,
    ),
    "resizing": (lambda x: [F.interpolate(x, (9, 4), mode=m) for m in ("nearest", "bilinear")], IMAGE),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2), IMAGE, normal(4, 3, 3, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_like_eager(name):
    check(*CASES[name])


@pytest.mark.parametrize("masking", [{"is_causal": True}, {"attn_mask": MASK}], ids=["causal", "masked"])
def test_attention_is_one_kernel(masking):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **masking)

    (program,) = check(function, *HEADS)
    assert len(program.launches) == 1


aten = torch.ops.aten
Q, K, V = (normal(1, 2, 8, 8, seed=seed) for seed in range(3))
BIAS, NORM = normal(1, 2, 8, 8, seed=3), (IMAGE, *normal(4, 4).abs(), False, 0.1, 0.5)
# Each with its arguments, and the same in terms that the CPU has.
ONLY_ON_GPUS = {
    "_scaled_dot_product_flash_attention": ((Q, K, V, 0.0, True), (Q, K, V, None, 0.0, True)),
    "_scaled_dot_product_efficient_attention": ((Q, K, V, BIAS, False), (Q, K, V, BIAS)),
    "_scaled_dot_product_cudnn_attention": ((Q, K, V, None, False, 0.0, True), (Q, K, V, None, 0.0, True)),
    "cudnn_batch_norm": (NORM, (*NORM, False)),
    "miopen_batch_norm": (NORM, (*NORM, False)),
}


@pytest.mark.parametrize("name", ONLY_ON_GPUS)
def test_operators_that_only_gpu_graphs_hold(name):
    from stridewise.frontends.aten.importer import registry

    arguments, on_cpu = ONLY_ON_GPUS[name]
    g = sw.Graph()
    operands = [g.constant(x.numpy()) if isinstance(x, torch.Tensor) else x for x in arguments]
    op = getattr(aten, name).default
    g.output("y", registry.apply(g, op, operands, {})[0])
    reference = torch.batch_norm if "norm" in name else F.scaled_dot_product_attention
    assert_close(torch.tensor(checks.interpret(g, {})[0]), reference(*on_cpu))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=["post", "pre"])
def test_pytorchs_own_transformer_layers(options):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    masks = {"src_mask": torch.ones(7, 7).triu(1) > 0} if options else {"src_key_padding_mask": ~MASK[:2]}
    weights = list(layer.self_attn.parameters())

    def function(x):
        return layer(x, **masks), torch._native_multi_head_attention(x, -x, x + 1, 8, 2, *weights)

    check(function, normal(2, 7, 8))


def test_a_layernorm_fuses_with_its_neighbours():
    (program,) = check(lambda x, y: F.layer_norm(x + y, (6,), x[0], y[0]).relu(), X, Y)
    assert len(program.launches) == 1
