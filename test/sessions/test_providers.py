"""A session stands in for the provider that would have run the model, and takes that one's options."""

import numpy as np
import onnxruntime as ort
import pytest

import stridewise as sw
from helpers.onnx_models import normal, parse_model
from hip_double.harness import under_double

MIGRAPHX, CUDA, CPU = "MIGraphXExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
OURS = "StridewiseExecutionProvider"
X, W = normal(2, 20), normal(20, 16)
MODEL = parse_model("(float[2, 20] x) => (float[2, 16] y) { y = MatMul(x, w) }", initializers={"w": W})
FP16 = {"migraphx_fp16_enable": True}


def simulated(providers=None, provider_options=None, **keywords):
    return sw.InferenceSession(MODEL, None, providers, provider_options, device="sim", **keywords)


def assert_rounds_to(dtype, session):
    want = np.float32(X.astype(dtype)) @ np.float32(W.astype(dtype))
    np.testing.assert_allclose(session.run(None, {"x": X})[0], want, atol=1e-5)


@pytest.mark.parametrize(
    ("providers", "options", "dtype"),
    [
        ([(MIGRAPHX, FP16), CPU], None, np.float16),
        ([MIGRAPHX, CPU], [{"migraphx_fp16_enable": "1", "device_id": "0"}, {}], np.float16),
        ([("TensorrtExecutionProvider", {"trt_fp16_enable": "True"}), CUDA], None, np.float16),
        ([CUDA, (MIGRAPHX, FP16)], None, np.float16),
        ([CPU, (MIGRAPHX, FP16)], None, np.float32),
        ([(MIGRAPHX, {"migraphx_fp16_enable": False, "migraphx_int8_enable": 0})], None, np.float32),
        ([(MIGRAPHX, {"migraphx_model_cache_dir": "", "migraphx_mem_limit": 1 << 30})], None, np.float32),
        (
            [(CUDA, {"cudnn_conv_algo_search": "DEFAULT", "arena_extend_strategy": "kSameAsRequested"})],
            None,
            np.float32,
        ),
    ],
)
def test_the_precision_is_that_of_the_provider_that_would_run(providers, options, dtype):
    assert_rounds_to(dtype, simulated(providers, options))


def test_migraphxs_variables_override_its_options(monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    assert_rounds_to(np.float16, simulated([(MIGRAPHX, {"migraphx_fp16_enable": False})]))
    assert_rounds_to(np.float32, simulated([CPU]))


def test_programs_are_kept_in_migraphxs_cache_folder(tmp_path):
    for compilations in 1, 0:
        session = simulated([(MIGRAPHX, {"migraphx_model_cache_dir": tmp_path})])
        assert_rounds_to(np.float32, session)
        assert session.compilations == compilations
    assert [each.name for each in tmp_path.iterdir()] == ["sessions"]


def test_providers_can_be_read_and_set_again():
    session = simulated([(MIGRAPHX, FP16)])
    assert_rounds_to(np.float16, session)
    options = session.get_provider_options()
    assert options == {OURS: {"device": "sim", "precision": "f16"}}
    session.disable_fallback()
    session.set_providers([CPU])
    assert_rounds_to(np.float32, session)
    session.enable_fallback()
    session.set_providers(session.get_providers(), list(options.values()))
    assert_rounds_to(np.float16, session)
    with pytest.raises(sw.Error, match="f17"):
        session.set_providers([(OURS, {"precision": "f17"})])
    assert_rounds_to(np.float16, session)


@pytest.mark.parametrize(
    ("provider", "cause"),
    [
        ((MIGRAPHX, {"migraphx_int8_enable": True}), '"migraphx_int8_enable" is not supported: quantise'),
        ((MIGRAPHX, {"migraphx_fp8_enable": "1"}), '"migraphx_fp8_enable" is not supported'),
        ((CUDA, {"user_compute_stream": 1234}), "default stream"),
        ((MIGRAPHX, {"migraphx_fp4_enable": True}), '"migraphx_fp4_enable" is not known'),
        ((MIGRAPHX, {"migraphx_fp16_enable": "perhaps"}), "must be true or false"),
        ((MIGRAPHX, FP16), 'asks for precision "f16", but it is "bf16"'),
        ((MIGRAPHX, {"device_id": -1}), "must be the number of a GPU"),
        ((MIGRAPHX, "device_id=1"), "a name and a dict"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(provider, cause):
    with pytest.raises(sw.Error, match=cause):
        simulated([provider], precision="bf16")


@pytest.mark.skipif(
    not hasattr(ort.SessionOptions, "has_providers"), reason="this ONNX Runtime's options hold none"
)
def test_providers_hidden_in_session_options_are_refused():
    options = ort.SessionOptions()
    options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    with pytest.raises(sw.Error, match="list them in `providers`"):
        sw.InferenceSession(MODEL, options)


@under_double
def test_device_id_picks_the_gpu(double):
    double.pretend(devices=2)
    on_second = [(MIGRAPHX, {"device_id": 1})]
    session = sw.InferenceSession(MODEL, providers=on_second)
    assert_rounds_to(np.float32, session)
    assert session._running.engine._device.name == "hip:1"
    session.set_providers([(MIGRAPHX, {"device_id": 0})])
    assert_rounds_to(np.float32, session)
    assert session._running.engine._device.name == "hip:0"
    with pytest.raises(sw.Error, match='asks for device "hip:1", but it is "hip:0"'):
        sw.InferenceSession(MODEL, providers=on_second, device="hip:0")
    with pytest.raises(sw.Error, match="there is no GPU 2"):
        sw.InferenceSession(MODEL, providers=[(MIGRAPHX, {"device_id": 2})]).run(None, {"x": X})
