"""Execution providers. A session stands in for whichever would have run the model, and takes its options."""

import dataclasses
import fnmatch
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.errors import Error
from stridewise.runtime import devices

NAME = "StridewiseExecutionProvider"
_MIGRAPHX, CPU = "MIGraphXExecutionProvider", "CPUExecutionProvider"
# The same as `device_id`, under a name that ONNX Runtime passes to a plugin unread.
ANY_DEVICE_ID = "gpu_index"
_FOR_GPUS = {
    "hip": (NAME, _MIGRAPHX, "ROCMExecutionProvider"),
    "cuda": (NAME, "CUDAExecutionProvider", "TensorrtExecutionProvider"),
}

# What each switch sets when it is on.
_SWITCHES: dict[str, tuple[str, Any]] = {
    "migraphx_fp16_enable": ("precision", "f16"),
    "migraphx_bf16_enable": ("precision", "bf16"),
    "migraphx_exhaustive_tune": ("tune", True),
    "trt_fp16_enable": ("precision", "f16"),
    "trt_bf16_enable": ("precision", "bf16"),
}
_MIGRAPHX_CACHE = "migraphx_model_cache_dir"
_QUANTISE = "quantise the model first, as onnxruntime.quantization does"
_OWN_STREAM = "a session runs on the default stream; Program.run takes another"
# These must be off.
_REFUSED = {
    "migraphx_int8_enable": _QUANTISE,
    "migraphx_fp8_enable": _QUANTISE,
    "trt_int8_enable": _QUANTISE,
    "migraphx_load_compiled_model": "programs are compiled from the model, and cached",
    "trt_dla_enable": "kernels run only on the GPU",
    "has_user_compute_stream": _OWN_STREAM,
    "user_compute_stream": _OWN_STREAM,
}
# These steer a provider's memory, caches, logs and choice of kernels, or serve an option that is refused.
_IGNORED = """
    *arena* *_mem_limit *_external_alloc *_external_free *_external_empty_cache *workspace*
    *cache* migraphx_save_* migraphx_load_*_name migraphx_load_*_path *_dump_* *_log trt_ep_context_*
    *cudnn* miopen_* tunable_op_* *_cuda_graph* *_hip_graph* *_default_stream *_unified_stream
    prefer_nhwc fuse_conv_bias sdpa_kernel use_tf32 enable_skip_layer_norm_strict_mode external_data_loader_*
    migraphx_max_* trt_profile_* trt_build* trt_max_* trt_min_* trt_force_* trt_auxiliary_streams
    trt_context_memory_sharing_enable trt_engine_hw_compatible trt_layer_norm_fp32_fallback
    trt_op_types_to_exclude trt_sparsity_enable trt_tactic_sources
    *_calibration_table* trt_dla_core
""".split()  # noqa: SIM905  (a line for each kind)
_OFF, _ON = ("", "0", "false"), ("1", "true")
# Gives the target for a device, where none is named.
DefaultChip = Callable[[str | None], str]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keywords of a session that a provider's options can set too."""

    device: str | None
    # Several have commas between them.
    target: str | None
    precision: str | None
    tune: bool
    # Where its programs are kept, if not in the usual cache.
    cache_dir: str | None = None

    def as_options(self) -> dict[str, str]:
        named = {"device": self.device, "target": self.target, "precision": self.precision}
        named["cache_dir"] = self.cache_dir
        return {key: str(value) for key, value in named.items() if value is not None}


def from_keywords(device: Any, target: Any, precision: Any, tune: Any) -> Settings:
    is_list = isinstance(target, list | tuple) and all(isinstance(name, str) and name for name in target)
    if not (is_list or isinstance(target, str | None)):
        raise Error(f'`target` must be the name of a chip, such as "gfx942", or a list, not {target!r:.80}')
    if not isinstance(precision, str | None):
        raise Error(f'`precision` must be a word, such as "f16", not {precision!r:.80}')
    if isinstance(tune, np.ndarray):
        raise Error(f"`tune` must be True or False, not {tune!r:.80}")
    names = ",".join(target) if is_list else target
    return Settings(None if device is None else str(device), names or None, precision, bool(tune))


def settings(keywords: Settings, providers: Any, provider_options: Any, default: DefaultChip) -> Settings:
    """The keywords, with what the provider's options add."""
    asked = listed(providers, provider_options)
    if not asked:
        return keywords
    kind = _kind(keywords, default)
    # Nothing is left for the providers after the CPU's.
    provider = next((name for name in asked if name in (*_FOR_GPUS[kind], CPU)), CPU)
    provider = next(iter(asked)) if provider == CPU else provider
    options = with_overrides(provider, asked[provider])
    index, chosen = options.pop("device_id", None), keywords
    for key, value in options.items():
        if key in ("device", "target", "precision"):
            chosen = _with(chosen, key, value, key)
        elif key in ("cache_dir", _MIGRAPHX_CACHE):
            chosen = _with(chosen, "cache_dir", str(Path(value).absolute()), key) if value else chosen
        elif key in _SWITCHES:
            chosen = _with(chosen, *_SWITCHES[key], key) if _is_on(key, value) else chosen
        elif key in _REFUSED:
            if value.lower() not in _OFF:
                raise Error(f'{provider}\'s option "{key}" is not supported: {_REFUSED[key]}')
        elif not any(fnmatch.fnmatchcase(key, pattern) for pattern in _IGNORED):
            raise Error(f'{provider}\'s option "{key}" is not known, and may change results; remove it')
    return chosen if index is None else _on_gpu(chosen, index, default)


def listed(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """Each provider's options as text, in order of precedence."""
    providers = [providers] if isinstance(providers, str) else [] if providers is None else providers
    if not isinstance(providers, Sequence):
        raise Error(f"`providers` must be a list, not {type(providers).__name__}")
    if isinstance(provider_options, np.ndarray) or provider_options:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise Error("`provider_options` must be a list with a dict for each of `providers`")
        providers = list(zip(providers, provider_options))
    found: dict[str, dict[str, str]] = {}
    for provider in providers:
        match (provider, {}) if isinstance(provider, str) else provider:
            case (str(name), Mapping() as options):
                found.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise Error(f"a provider is a name, or a name and a dict of options, not {provider!r:.80}")
    return found


def with_overrides(provider: str, options: dict[str, str]) -> dict[str, str]:
    """MIGraphX's provider lets a variable such as ORT_MIGRAPHX_FP16_ENABLE override each of its switches."""
    keys = (key for key in (*_SWITCHES, *_REFUSED) if provider == _MIGRAPHX and key.startswith("migraphx_"))
    return options | {key: value for key in keys if (value := os.environ.get(f"ORT_{key.upper()}"))}


def _is_on(key: str, value: str) -> bool:
    if value.lower() not in (*_OFF, *_ON):
        raise Error(f'the provider\'s option "{key}" must be true or false, not "{value}"')
    return value.lower() in _ON


def _with(chosen: Settings, keyword: str, value: Any, option: str) -> Settings:
    if (earlier := getattr(chosen, keyword)) and earlier != value:
        raise Error(f'the provider\'s option "{option}" asks for {keyword} "{value}", but it is "{earlier}"')
    return dataclasses.replace(chosen, **{keyword: value})


def _kind(chosen: Settings, default: DefaultChip) -> str:
    return devices.kind_of(chosen.target or default(chosen.device))


def _on_gpu(chosen: Settings, index: str, default: DefaultChip) -> Settings:
    if not (index.isascii() and index.isdecimal()):
        raise Error(f'the provider\'s option "device_id" must be the number of a GPU, not "{index}"')
    requested = devices.requested_name(chosen.device)
    is_simulated = requested in ("sim", "sim:check")
    # The first GPU is every provider's default, so it too allows simulating where there is none.
    if is_simulated or (int(index) == 0 and requested is None and devices.detect_target() is None):
        return chosen
    kind = requested.partition(":")[0] if requested else _kind(chosen, default)
    if chosen.device == kind:
        chosen = dataclasses.replace(chosen, device=None)
    return _with(chosen, "device", f"{kind}:{int(index)}", "device_id")
