"""Piper's audio for two short sentences. With no noise, it is the same in every run."""

from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def main():
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + x) for x in ("", ".json")))
    chunks = voice.synthesize("Hi. Thank you.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return {str(n): chunk.audio_float_array for n, chunk in enumerate(chunks)}
