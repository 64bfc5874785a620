"""The backend on an NVIDIA GPU: whole models, streams, and no copies through the host."""

import contextlib
import gc

import pytest

from helpers.torch_checks import assert_close, check, compiled, layouts, normal, torch, watching
from runtime.cuda_gpu import needs_cuda

pytestmark = [
    needs_cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA"),
]

F = torch.nn.functional
# Long enough that work which failed to wait for it would overtake it.
DELAY_CYCLES = 50_000_000


@pytest.fixture(autouse=True)
def _exact_inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def resnet50():
    model = pytest.importorskip("timm").create_model("resnet50", zero_init_last=False)
    # Statistics that fit the random weights keep the activations moderate.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.cuda().train()(normal(8, 3, 224, 224).cuda())
    return model.eval(), [(normal(2, 3, 224, 224, seed=seed).cuda(),) for seed in range(4)]


def bert_base():
    transformers = pytest.importorskip("transformers")
    model = transformers.BertModel(transformers.BertConfig()).cuda().eval()
    masks = [(torch.arange(128) < torch.tensor([[128], [90 + n]])).long().cuda() for n in range(4)]
    batches = [(torch.randint(30000, (2, 128)).cuda(), mask) for mask in masks]
    return (lambda ids, mask: model(ids, attention_mask=mask)[:2]), batches


def device_activity(work):
    """The names of the kernels and copies that the GPU ran."""
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name for event in on_gpu if not event.is_user_annotation]


@pytest.mark.parametrize("build", [resnet50, bert_base])
def test_a_model_matches_eager_on_any_stream_and_only_our_kernels_run(build):
    torch.manual_seed(0)
    model, batches = build()
    ours, wanted = compiled(model), [model(*batch) for batch in batches]
    with watching() as programs:
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            inputs = [torch.zeros_like(x) for x in batches[0]]
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for batch, want in zip(batches * 2, wanted * 2):
                    torch.cuda._sleep(DELAY_CYCLES)
                    assert_close(ours(*(x.copy_(new) for x, new in zip(inputs, batch))), want, 2e-3)
    with torch.cuda.stream(stream):
        names = device_activity(lambda: [ours(*inputs) for _ in range(3)])
    assert names and set(names) <= {launch.kernel for launch in programs[-1].launches}
    # The profiler does show a copy where there is one.
    assert any("DtoH" in name for name in device_activity(inputs[0].cpu))


def test_layouts():
    def function(x, w):
        y = F.conv2d(x, w)
        return y, y[1:, ::2].mT, F.adaptive_avg_pool2d(y, 1).expand(2, 8, 3, 3), x[0], x.clone(), x[:0] + 1

    check(
        function, normal(2, 8, 6, 6).cuda().to(memory_format=torch.channels_last), normal(8, 8, 3, 3).cuda()
    )
    check(lambda x: x * 2, normal(9, 7).cuda()[1::2, 2:])


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_each_of_pytorchs_attention_kernels(kernel):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    heads = [
        normal(2, 128, 4, 64, dtype=torch.float16, seed=seed).cuda().transpose(1, 2) for seed in range(3)
    ]
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), *heads, tolerance=1e-2)


def test_numbers_on_the_host():
    def function(x, scale, shift):
        return torch.where(x > 0, x * scale, torch.tensor(0.5, device=x.device)) + shift

    ours, x = compiled(function), normal(8).cuda()
    with watching():
        for scale in (0.5, 1.5, 2.5):
            assert_close(ours(x, scale, torch.tensor(scale)), function(x, scale, torch.tensor(scale)))


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"freeze": True, "precision": "f16"}, "autocast"])
def test_options_and_autocast(options):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(64, 64, 3), torch.nn.BatchNorm2d(64), torch.nn.ReLU(), torch.nn.Linear(32, 256)
    model, x = torch.nn.Sequential(*layers).cuda().eval(), normal(2, 64, 34, 34).cuda()
    casts = options == "autocast"
    with torch.autocast("cuda") if casts else contextlib.nullcontext(), watching():
        got, want = compiled(model, options=None if casts else options)(x), model(x)
    assert layouts([got]) == layouts([want])
    assert_close(got, want, 1e-2 if casts or "precision" in options else 1e-4)


def test_a_call_can_be_captured_in_the_callers_graph():
    def function(x):
        return (x @ x).softmax(0) @ x

    ours, x, graph = compiled(function), normal(32, 32).cuda(), torch.cuda.CUDAGraph()
    ours(x)
    gc.collect()  # Freeing an earlier test's program would wait for the GPU, which a capture forbids.
    with torch.cuda.graph(graph):
        y = ours(x)
    x.copy_(normal(32, 32, seed=1))
    graph.replay()
    assert_close(y, function(x), 1e-4)


def test_results_that_are_kept_stay_as_they_were_while_inputs_move():
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))]
    model = torch.nn.Sequential(*layers).cuda()
    ours, inputs = (
        compiled(model, options={"freeze": True}),
        [normal(8, 64, seed=n).cuda() for n in range(12)],
    )
    torch.cuda._sleep(DELAY_CYCLES)
    assert_close([ours(x) for x in inputs * 2], [model(x) for x in inputs * 2], 1e-4)


def test_a_recurrent_layer():
    layer = torch.nn.LSTM(24, 20, 2, batch_first=True, bidirectional=True).cuda().eval()
    with torch._dynamo.config.patch(allow_rnn=True):
        check(layer, normal(3, 5, 24).cuda(), tolerance=1e-4)


def test_one_ranged_program_serves_streams_replays_and_the_callers_graphs():
    def function(x, at):
        return (x @ x.T / len(x) ** 0.5).softmax(0)[at] @ x

    def inputs(rows, seed=0):
        return normal(rows, 32, seed=seed).cuda(), torch.arange(rows - 1, device="cuda").flip(0)

    ours, captured = compiled(function, dynamic=True), []
    with watching() as programs:
        # Sizes recur, and the allocator gives different ones the same addresses.
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                for rows in (9, 10, 9, 10, 9, 10, 257, 9):
                    assert_close(ours(*inputs(rows)), function(*inputs(rows)), 1e-4)
        gc.collect()
        for rows in (9, 65):  # The second has never run.
            given, graph = inputs(rows), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                captured.append((graph, given, ours(*given)))
    for graph, (x, at), y in captured * 2:
        ours(*inputs(11))
        x.neg_().add_(0.25)
        graph.replay()
        assert_close(y, function(x, at), 1e-4)
    assert len(programs) == 1


@pytest.mark.parametrize("name", ["resnet50", "bert_base"])
def test_a_model_is_compiled_once_for_all_sizes(name):
    torch.manual_seed(0)
    if name == "resnet50":
        model, _ = resnet50()
        shapes = (2, 3, 224, 192), (5, 3, 97, 130), (4, 3, 320, 321)
        batches = [(normal(*shape).cuda(),) for shape in shapes]
    else:
        model, _ = bert_base()
        ids = [torch.randint(30000, shape).cuda() for shape in ((2, 126), (5, 17), (3, 301))]
        batches = [(each, (torch.arange(each.shape[1]).cuda() < 12 + each % 99).long()) for each in ids]
    ours, counts = compiled(model, dynamic=True), torch._dynamo.utils.counters["stats"]
    counts.clear()
    with watching() as programs:
        for batch in batches:
            assert_close(ours(*batch), model(*batch), 2e-3)
    assert len(programs) == counts["unique_graphs"] < len(batches)
