"""Generates text greedily from a causal language model, through a session with a key-value cache.

The cache starts empty and grows with each token. The session compiles twice: for the prompt, and then for all
lengths, however many tokens and prompts follow.
It needs the `models` extra: PyTorch and transformers export the model, and take no part in running it.
"""

import argparse
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

import stridewise as sw


class Step(torch.nn.Module):
    """Reads some tokens. Gives the next token's logits, and the cache with a row more for each."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor, cache: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        past = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(cache):
            past.update(keys, values, layer)
        result = self.model(
            tokens, position_ids=positions, attention_mask=mask, past_key_values=past, logits_to_keep=1
        )
        grown = [torch.stack([layer.keys, layer.values]) for layer in result.past_key_values.layers]
        return result.logits[0, -1], torch.stack(grown)


def load(name: str) -> transformers.PreTrainedModel:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    return model.float().eval()


def export(model: transformers.PreTrainedModel, path: Path) -> None:
    tokens = torch.zeros((1, 3), dtype=torch.int64)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        layers = model(tokens, use_cache=True).past_key_values.layers
        cache = torch.stack([torch.stack([layer.keys, layer.values]) for layer in layers])
        torch.onnx.export(
            Step(model).eval(),
            (tokens[:, :2], torch.tensor([[3, 4]]), torch.zeros((1, 1, 2, 5)), cache),
            path,
            input_names=["tokens", "positions", "mask", "cache"],
            output_names=["logits", "new_cache"],
            dynamic_axes={
                "tokens": {1: "new"},
                "positions": {1: "new"},
                "mask": {2: "new", 3: "all"},
                "cache": {4: "length"},
            },
            dynamo=False,
        )


def generate(session: sw.InferenceSession, prompt: Sequence[int], count: int) -> Iterator[int]:
    declared = next(value.shape for value in session.get_inputs() if value.name == "cache")
    cache = np.zeros([0 if size == "length" else size for size in declared], np.float32)
    tokens, seen = list(prompt), 0
    for _ in range(count):
        positions = seen + np.arange(len(tokens))
        visible = np.arange(seen + len(tokens)) <= positions[:, None]
        mask = np.where(visible, 0, np.finfo(np.float32).min).astype(np.float32)
        feeds = {"tokens": np.array([tokens]), "positions": positions[None], "mask": mask[None, None]}
        logits, cache = session.run(["logits", "new_cache"], {**feeds, "cache": cache})
        tokens, seen = [int(logits.argmax())], seen + len(tokens)
        yield tokens[0]


def generate_in_pytorch(model: transformers.PreTrainedModel, prompt: Sequence[int], count: int) -> list[int]:
    """Without a cache: the whole text is read again for each token."""
    text = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            text.append(int(model(torch.tensor([text])).logits[0, -1].argmax()))
    return text[len(prompt) :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--tokens", type=int, default=12, help="how many to generate")
    parser.add_argument("--target")
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 unless PyTorch gives the same tokens"
    )
    options = parser.parse_args()

    model, tokenizer = load(options.model), transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt).input_ids
    if not prompt or options.tokens < 1:
        parser.error("give a prompt that is not empty, and at least one token to generate")
    with tempfile.TemporaryDirectory() as folder:
        export(model, path := Path(folder, "step.onnx"))
        session = sw.InferenceSession(
            path, target=options.target, device=options.device, precision=options.precision
        )
    tokens, started = [], time.perf_counter()
    for token in generate(session, prompt, options.tokens):
        tokens.append(token)
        print(f"{time.perf_counter() - started:8.3f} s  {tokenizer.decode(token)!r}", file=sys.stderr)
    print(tokenizer.decode(prompt + tokens))
    if options.check:
        expected = generate_in_pytorch(model, prompt, options.tokens)
        print(
            "PyTorch gives " + ("the same tokens" if tokens == expected else repr(tokenizer.decode(expected)))
        )
        return int(tokens != expected)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except sw.Error as error:
        sys.exit(f"error: {error}")
