"""Transcribes a WAV file with Whisper, in a loop of your own over two sessions.

On a GPU, the encoder's keys and values and the decoder's growing cache never leave it: a session that is fed
a GPU array gives GPU arrays. The decoder compiles twice, however long the speech is.
It needs the `models` extra: PyTorch and transformers export the model, and take no part in running it.
"""

import argparse
import sys
import tempfile
import warnings
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

import stridewise as sw

RATE, SECONDS = 16000, 30


def keys_and_values(attention: Any, x: Tensor) -> Tensor:
    return torch.stack([by_head(attention, project(x)) for project in (attention.k_proj, attention.v_proj)])


def by_head(attention: Any, x: Tensor) -> Tensor:
    return x.reshape(1, -1, attention.num_heads, attention.head_dim).transpose(1, 2)


def attend(attention: Any, x: Tensor, seen: Tensor) -> Tensor:
    mixed = torch.nn.functional.scaled_dot_product_attention(by_head(attention, attention.q_proj(x)), *seen)
    return attention.out_proj(mixed.reshape(x.shape))


class Encoder(torch.nn.Module):
    """Gives what each layer of the decoder attends to."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.model

    def forward(self, features: Tensor) -> Tensor:
        x = self.model.encoder(features).last_hidden_state
        return torch.stack([keys_and_values(layer.encoder_attn, x) for layer in self.model.decoder.layers])


class Step(torch.nn.Module):
    """Reads one token. Gives the likeliest next one, and the cache with a row more."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out
        self.barred = torch.zeros(model.config.vocab_size)
        self.barred[model.generation_config.suppress_tokens] = -torch.inf

    def forward(self, token: Tensor, position: Tensor, cache: Tensor, sound: Tensor) -> tuple[Tensor, Tensor]:
        x, grown = (
            (self.decoder.embed_tokens(token) + self.decoder.embed_positions.weight[position])[None],
            [],
        )
        for layer, past, heard in zip(self.decoder.layers, cache, sound):
            normed = layer.self_attn_layer_norm(x)
            grown.append(torch.cat([past, keys_and_values(layer.self_attn, normed)], 3))
            x = x + attend(layer.self_attn, normed, grown[-1])
            x = x + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), heard)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return (self.head(self.decoder.layer_norm(x))[0] + self.barred).argmax(1), torch.stack(grown)


def sessions(model: Any, **keywords: Any) -> tuple[sw.InferenceSession, sw.InferenceSession]:
    features, token = (
        torch.zeros(1, model.config.num_mel_bins, 100 * SECONDS),
        torch.zeros(1, dtype=torch.int64),
    )
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        encoder, step, sound = (
            Path(folder, "encoder.onnx"),
            Path(folder, "step.onnx"),
            Encoder(model)(features),
        )
        torch.onnx.export(Encoder(model).eval(), (features,), encoder, input_names=["features"], dynamo=False)
        torch.onnx.export(
            Step(model).eval(),
            (token, token + 2, sound[..., :2, :].clone(), sound),
            step,
            input_names=["token", "position", "cache", "sound"],
            dynamic_axes={"cache": {4: "length"}},
            dynamo=False,
        )
        return sw.InferenceSession(encoder, **keywords), sw.InferenceSession(step, **keywords)


def read_wav(path: str) -> np.ndarray:
    """As one channel at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise wave.Error("its samples are not of 16 bits")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        count = len(samples) * RATE // file.getframerate()
    if not count:
        raise wave.Error("it is empty")
    return np.fft.irfft(np.fft.rfft(samples.mean(1)), count) * count / len(samples) / 2**15


def transcribe(
    step: sw.InferenceSession, sound: Any, prompt: list[int], end: int, most: int
) -> Iterator[int]:
    cache, token = np.zeros((*sound.shape[:4], 0, sound.shape[5]), np.float32), prompt[0]
    for position in range(most):
        feeds = {"token": np.array([token]), "position": np.array([position]), "cache": cache, "sound": sound}
        likeliest, cache = step.run(None, feeds)
        if position + 1 < len(prompt):
            token = prompt[position + 1]
        elif (token := np.asarray(likeliest).item()) == end:
            return
        else:
            yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("wav", help="speech, in 16-bit samples")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a Hugging Face name, or a folder")
    parser.add_argument("--language", default="en")
    parser.add_argument("--target")
    parser.add_argument("--device")
    parser.add_argument("--precision")
    options = parser.parse_args()
    try:
        samples = read_wav(options.wav)
    except (EOFError, OSError, ValueError, wave.Error) as error:
        parser.error(f"cannot read {options.wav} as a WAV file: {error}")

    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model).float().eval()
    processor = transformers.WhisperProcessor.from_pretrained(options.model)
    forced = processor.get_decoder_prompt_ids(task="transcribe", language=options.language)
    prompt = [model.config.decoder_start_token_id, *(token for _, token in forced)]
    encoder, step = sessions(model, target=options.target, device=options.device, precision=options.precision)
    # ROCm's PyTorch calls its GPU "cuda" too.
    is_on_gpu = torch.cuda.is_available() and not (options.device or "").startswith("sim")
    for start in range(0, len(samples), RATE * SECONDS):
        features = processor(samples[start : start + RATE * SECONDS], sampling_rate=RATE).input_features
        (sound,) = encoder.run(None, {"features": torch.tensor(features).cuda() if is_on_gpu else features})
        tokens = transcribe(step, sound, prompt, model.config.eos_token_id, model.config.max_target_positions)
        print(processor.decode(list(tokens), skip_special_tokens=True).strip(), flush=True)
    print(f"{encoder.compilations + step.compilations} compilations", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except sw.Error as error:
        sys.exit(f"error: {error}")
