"""Optimum's causal language model with DistilGPT-2, which Optimum itself exports."""

import onnxruntime
import torch
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

MODEL = "distilbert/distilgpt2"


def main():
    has_gpu = "ROCMExecutionProvider" in onnxruntime.get_available_providers()
    provider = "ROCMExecutionProvider" if has_gpu else "CPUExecutionProvider"
    model = ORTModelForCausalLM.from_pretrained(MODEL, export=True, provider=provider)
    prompt = AutoTokenizer.from_pretrained(MODEL)("The best way to learn", return_tensors="pt")
    made = model.generate(
        **prompt, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return {"tokens": made.sequences.numpy(), "logits": torch.cat(made.logits).numpy()}
