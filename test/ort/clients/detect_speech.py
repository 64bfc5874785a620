"""Silero's probability of speech, for some chunks of a vowel after silence."""

import numpy as np
import torch
from silero_vad import load_silero_vad


def main():
    model, results = load_silero_vad(onnx=True), {}
    for rate, chunk in (16000, 512), (8000, 256):
        seconds = np.arange(6 * chunk) / rate
        vowel = sum(np.sin(2 * np.pi * 130 * n * seconds) / (1 + abs(n - 5)) for n in range(1, 20))
        audio = torch.tensor(0.1 * vowel * (seconds > 0.05), dtype=torch.float32)
        results[str(rate)] = model.audio_forward(audio, rate).numpy()
    return results
