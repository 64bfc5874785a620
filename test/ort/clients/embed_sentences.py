"""Optimum's feature extraction with MiniLM, for three batches of other sizes."""

import onnxruntime
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"


def main():
    has_gpu = "MIGraphXExecutionProvider" in onnxruntime.get_available_providers()
    provider = "MIGraphXExecutionProvider" if has_gpu else "CPUExecutionProvider"
    model = ORTModelForFeatureExtraction.from_pretrained(
        MODEL, subfolder="onnx", file_name="model.onnx", provider=provider
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batches = ["A cat."], ["It rains.", "The train was late again."], ["Hello", "Good night", "No"]
    return {
        texts[0]: model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state.numpy()
        for texts in batches
    }
